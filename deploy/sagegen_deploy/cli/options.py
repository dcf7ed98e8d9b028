"""The arguments that several commands share."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import typer

from sagegen.errors import SettingsError, quote
from sagegen.settings import PRESETS, read_assignments
from sagegen.settings.parse import overlay
from sagegen.text.charsets import codec_name

aws = partial(typer.Option, rich_help_panel="AWS", show_default=False)
input_file = partial(typer.Option, "--input", metavar="FILE", exists=True, dir_okay=False)
_model = partial(typer.Option, rich_help_panel="Model")

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A Hub id, a folder, an archive, or an s3:// archive or prefix."),
]
Preset = Annotated[str | None, _model(metavar="NAME", help=f"Named settings: {', '.join(PRESETS)}.")]
Sets = Annotated[
    list[str] | None,
    _model(
        "--set",
        metavar="KEY=VALUE",
        help="A setting, such as quantize=int8 or parameters.top_p=0.9. Repeatable.",
    ),
]
Adapters = Annotated[
    list[str] | None,
    _model(
        "--adapter",
        metavar="NAME=PATH",
        help="A LoRA adapter that requests choose by name, from any place that MODEL can be. Repeatable.",
    ),
]
Code = Annotated[
    Path | None,
    _model(
        metavar="DIR",
        exists=True,
        file_okay=False,
        help="Your own files, laid over code/: an inference.py with any of the hooks, or a handler.py.",
    ),
]
NoInstall = Annotated[
    bool, _model("--no-install", help="Run your script with the packages here, not its requirements.txt.")
]
Vendor = Annotated[
    bool,
    typer.Option("--vendor", help="Bundle the wheels that the image lacks, to start with no network."),
]
Region = Annotated[str | None, aws("--region", metavar="REGION", help="The AWS region.")]
Profile = Annotated[str | None, aws(metavar="NAME", help="The AWS profile.")]
Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        callback=lambda name: name and codec_name(name),
        help="The input's encoding, such as cp1252 or gbk, when it is not Unicode.",
    ),
]
Format = Annotated[
    Literal["jsonl", "csv", "tsv", "text"] | None,
    typer.Option("--format", help="What the input holds.", show_default="from its name"),
]
Header = Annotated[
    str | None,
    typer.Option(
        "--header",
        metavar="present|absent|ROW",
        help="Whether a table's first row is a header, or the number of the row that is.",
    ),
]
Sheet = Annotated[
    str | None, typer.Option("--sheet", metavar="NAME", help="The workbook's sheet that holds the rows.")
]
Quoting = Annotated[
    Literal["present", "absent"] | None,
    typer.Option("--quoting", help="Whether double quotes enclose a table's cells, where that is unclear."),
]
Template = Annotated[
    str | None,
    typer.Option(
        "--template", metavar="TEXT", help='Makes a row\'s prompt from its columns: "Summarize: {body}".'
    ),
]
Column = Annotated[
    str | None, typer.Option("--column", metavar="NAME", help="The column that holds the prompt.")
]
Chat = Annotated[
    bool | None,
    typer.Option(
        "--chat/--raw",
        help="Send each prompt as a user's message, or as it is.",
        show_default="--chat for a model with a chat template",
    ),
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace an existing output even if sagegen did not write it.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def overrides(
    preset: str | None, sets: Sequence[str] | None, adapters: Sequence[str] | None
) -> dict[str, Any]:
    """The top layer of settings, from `--preset`, `--set` and `--adapter`."""
    table = read_assignments(sets or ())
    if preset is not None and table.setdefault("preset", preset) != preset:
        raise SettingsError("--preset and --set preset= name different presets; give only one.")
    named: dict[str, str] = {}
    for adapter in adapters or ():
        name, _, place = (part.strip() for part in adapter.partition("="))
        if not name or not place:
            raise SettingsError(f"--adapter takes NAME=PATH; got {quote(adapter)}.")
        if name in named:
            raise SettingsError(f"--adapter names {quote(name)} twice.")
        # A relative path in a setting is looked for in the model's folder first, but this one was typed here.
        named[name] = str(Path(place).absolute()) if Path(place).exists() else place
    return overlay(table, {"adapters": named}) if named else table


def print_json(result: object, file: TextIO | None = None) -> None:
    """Prints a result for `--json`. Being ASCII, it is safe for any terminal and pipe."""
    print(json.dumps(result, indent=2, default=str), file=file)
