"""The arguments that several commands share. A flag that is also a deploy option is taken from there."""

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
from sagegen_deploy.aws.arguments import BatchOptions, model_flag

_DECLARED = BatchOptions.flags()

input_file = partial(typer.Option, "--input", metavar="FILE", exists=True, dir_okay=False)


def _check_encoding(name: str | None) -> str | None:
    """Returns Python's name for the encoding of `--encoding`. Raises ContentTypeError."""
    if not name:
        return name
    return codec_name(name)


Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A Hub id, a folder, an archive, or an s3:// archive or prefix."),
]
Preset = Annotated[str | None, model_flag(metavar="NAME", help=f"Named settings: {', '.join(PRESETS)}.")]
Sets = Annotated[
    list[str] | None,
    model_flag(
        "--set",
        metavar="KEY=VALUE",
        help="A setting, such as quantize=int8 or parameters.top_p=0.9. Repeatable.",
    ),
]
Adapters = Annotated[
    list[str] | None,
    model_flag(
        "--adapter",
        metavar="NAME=PATH",
        help="A LoRA adapter that requests choose by name, from any place that MODEL can be. Repeatable.",
    ),
]
Code = Annotated[Path | None, _DECLARED["code"]]
NoInstall = Annotated[
    bool, model_flag("--no-install", help="Run your script with the packages here, not its requirements.txt.")
]
Vendor = Annotated[bool, typer.Option("--vendor", help=_DECLARED["vendor"].help)]
Region = Annotated[str | None, _DECLARED["region"]]
Profile = Annotated[str | None, _DECLARED["profile"]]
Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        callback=_check_encoding,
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
Chat = Annotated[bool | None, _DECLARED["chat"]]
Force = Annotated[bool, _DECLARED["force"]]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def overrides(
    preset: str | None, sets: Sequence[str] | None, adapters: Sequence[str] | None
) -> dict[str, Any]:
    """Returns the top layer of settings, from `--preset`, `--set` and `--adapter`."""
    settings = read_assignments(sets or ())
    if preset is not None:
        if settings.get("preset", preset) != preset:
            raise SettingsError("--preset and --set preset= name different presets; give only one.")
        settings["preset"] = preset
    if adapters:
        settings = overlay(settings, {"adapters": _adapter_places(adapters)})
    return settings


def _adapter_places(assignments: Sequence[str]) -> dict[str, str]:
    """Returns the place of each `--adapter NAME=PATH`, by name. Raises SettingsError."""
    places: dict[str, str] = {}
    for assignment in assignments:
        name, _, place = (part.strip() for part in assignment.partition("="))
        if not name or not place:
            raise SettingsError(f"--adapter takes NAME=PATH; got {quote(assignment)}.")
        if name in places:
            raise SettingsError(f"--adapter names {quote(name)} twice.")
        # A relative path in a setting is looked for in the model's folder first, but this one was typed here.
        if Path(place).exists():
            place = str(Path(place).absolute())
        places[name] = place
    return places


def print_json(result: object, file: TextIO | None = None) -> None:
    """Prints a result for `--json`. Being ASCII, it is safe for any terminal and pipe."""
    print(json.dumps(result, indent=2, default=str), file=file)
