"""Turns a file, variables and `KEY=VALUE` flags into tables of the same shape."""

import contextlib
import datetime
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sagegen.errors import SettingsError, quote, suggest
from sagegen.parameters import PARAMETER_NAMES, normalize_key
from sagegen.settings.schema import Settings
from sagegen.text_file import read_text_file
from sagegen.version import __version__

FORMAT = 1
SETTINGS_FILE = "sagegen.toml"
PREFIX = "SAGEGEN_"
PRESETS = {path.stem: path for path in sorted((Path(__file__).parent.parent / "presets").glob("*.toml"))}

Table = dict[str, Any]

# `sampling` is a field, but is spelled parameters.sampling.
KEYS = tuple(name for name in Settings.model_fields if name != "sampling")

_DEPLOY = "deploy"
_TABLE_KEYS = ("parameters", "config", "adapters")
_TABLE_VARIABLE = re.compile(r"(?P<table>parameters_+sampling|parameters|config|adapters)(?:_+(?P<key>.+))?")
_MAX_DEPTH = 64
_MAX_INTEGER_BITS = 1000
_TOO_LARGE = "holds a number too long, or lists too deep, to read."
_LONG_DOTTED_KEY = re.compile(r"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){200}""")
_COUNT_SUFFIXES = ("_tokens", "_length", "_size", "_queue", "_memory", "truncate", "top_k", "seed")
_WHOLE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")  # would pass for a whole number a thousand times smaller
_TOML_RULES = (
    "Text needs quotes, and true and false are lower case. Use straight quotes and plain spaces, "
    "and put text that has backslashes in single quotes."
)


def read_file(path: Path) -> Table:
    """Returns the settings in a settings file, which are all but its [deploy] table. Raises SettingsError."""
    return {key: value for key, value in _read_tables(path).items() if normalize_key(key) != _DEPLOY}


def read_deploy_table(path: Path) -> Table:
    """Returns the [deploy] table of a settings file, with one spelling for each key. Raises SettingsError."""
    options: Table = {}
    for name, table in _read_tables(path).items():
        if normalize_key(name) != _DEPLOY:
            continue
        if not isinstance(table, dict):
            raise SettingsError(f"{path}: deploy must be a table, which begins with the line [deploy].")
        for key, value in table.items():
            if normalize_key(key) in options:
                raise SettingsError(f"{path}: [deploy] gives {quote(normalize_key(key))} twice.")
            options[normalize_key(key)] = value
    return options


def _read_tables(path: Path) -> Table:
    """Returns all that a settings file holds, less its `format` key. Raises SettingsError.

    The format is checked here, before the keys of a later one can be taken for mistakes.
    """
    text = read_text_file(path, SettingsError)
    text = re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")  # \x1a is DOS's mark for the end of a file
    if not text.strip():
        raise SettingsError(f"{path} is empty. Restore it, or remove it to use the defaults.")
    if "\0" in text:  # as a crash may leave it
        raise SettingsError(f"{path} holds zero bytes. Restore it, or save it as UTF-8.")
    try:
        table = _parse_toml(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}. {_TOML_RULES}") from None
    except (ValueError, RecursionError):
        raise SettingsError(f"{path} {_TOO_LARGE}") from None

    # With floats as they were typed, 2.000 can be told from 2.0.
    check_values(tomllib.loads(text, parse_float=str), str(path))
    for key in list(table):
        if normalize_key(key) == "format":
            _check_format(path, table.pop(key))
    return table


def read_variable(name: str, text: str) -> Table:
    """Returns the table that one variable sets, such as SAGEGEN_QUANTIZE or SAGEGEN_PARAMETERS_TOP_P."""
    key = name[len(PREFIX) :].lower()
    in_table = _TABLE_VARIABLE.fullmatch(key)
    if in_table:
        key_path = re.split("_+", in_table["table"])
        if in_table["key"]:
            key_path.append(in_table["key"])
    elif key in KEYS:
        key_path = [key]
    else:
        raise SettingsError(f"The variable {quote(name)} is not a setting.{_suggest_variable(key)}")
    return _nested_table(key_path, text.rstrip("\r"))  # a file of variables saved on Windows leaves the \r


def read_assignments(assignments: Iterable[str]) -> Table:
    """Returns the table that `--set` flags make, such as `quantize=int8` and `parameters.top_p=0.9`."""
    table: Table = {}
    for assignment in assignments:
        dotted_key, equals, text = assignment.partition("=")
        if not equals or not dotted_key.strip():
            raise SettingsError(f"--set takes KEY=VALUE; got {quote(assignment)}.")
        key_path = [part.strip() for part in dotted_key.split(".", _MAX_DEPTH)]
        key_path[0] = normalize_key(key_path[0])
        table = overlay(table, _nested_table(key_path, text))
    return table


def overlay(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Table:
    """Returns `lower` updated with `upper`. Inner tables merge key by key, but a grammar is replaced."""
    merged = dict(lower)
    for key, value in upper.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping) and key != "grammar":
            merged[key] = overlay(merged[key], value)
        else:
            merged[key] = value
    return merged


def check_values(value: object, origin: str, key_path: tuple[str, ...] = ()) -> None:
    """Raises SettingsError for a date, an ambiguous count, a huge integer or deep nesting in a table.

    A field would misread these, or could not even show them in its error. `origin` begins the message, and
    `key_path` holds the keys that lead to `value`.
    """
    is_huge = isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS
    if is_huge or len(key_path) > _MAX_DEPTH:
        raise SettingsError(f"{origin}: {quote(key_path[0])} {_TOO_LARGE}")
    if isinstance(value, datetime.date | datetime.time):
        raise SettingsError(f"{origin}: {quote(key_path[-1])} is a date or a time; put it in quotes.")

    if isinstance(value, Mapping):
        for key, item in value.items():
            check_values(item, origin, (*key_path, normalize_key(key)))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check_values(item, origin, (*key_path, str(index)))
    elif isinstance(value, str) and key_path[0] not in ("config", "adapters"):
        problem = unclear_count(key_path[-1], value)
        if problem:
            raise SettingsError(f"{origin}: {problem}")


def unclear_count(name: str, text: str) -> str | None:
    """Returns an error message if `name` is a count and `text` is like 2.000, which may be 2 or 2000."""
    text = text.strip()
    if name.endswith(_COUNT_SUFFIXES) and _WHOLE_THOUSANDS.fullmatch(text):
        return f"{name} {text} may be {text.removesuffix('.000')} or thousands; write digits alone."
    return None


def _parse_toml(text: str) -> Table:
    """Calls tomllib, but raises ValueError at once for a dotted key of hundreds of parts."""
    if _LONG_DOTTED_KEY.search(text):  # tomllib's time grows with the square of the number of parts
        raise ValueError("a dotted key has too many parts")
    return tomllib.loads(text)


def _check_format(path: Path, value: object) -> None:
    """Raises SettingsError unless the file's `format` is the one that this release reads."""
    given = str(value).strip()
    if given.isdecimal() and float(given) > FORMAT:
        raise SettingsError(
            f"{path} is in format {given}, but sagegen {__version__} reads formats up to {FORMAT}. "
            "Upgrade sagegen, or package the model again with this version."
        )
    if given != str(FORMAT):
        raise SettingsError(f"{path}: format must be {FORMAT}; got {quote(value)}.")


def _suggest_variable(key: str) -> str:
    """Returns a sentence that offers the variable nearest to SAGEGEN_<key>, or nothing when none is near."""
    if key in PARAMETER_NAMES:
        key = f"parameters_{key}"
    known_keys = [*KEYS, *(f"parameters_{parameter}" for parameter in PARAMETER_NAMES)]
    return re.sub(r"'(\w+)'", lambda quoted: PREFIX + quoted[1].upper(), suggest(key, known_keys))


def _nested_table(key_path: list[str], text: str) -> Table:
    """Returns {"a": {"b": value}} for the key path ["a", "b"] and the value's text."""
    value = _parse_value(key_path[0], text)
    for key in reversed(key_path[1:]):
        value = {key: value}
    return {key_path[0]: value}


def _parse_value(top_key: str, text: str) -> Any:
    """Returns the value that a flag's or a variable's text stands for.

    What is quoted, a list, a table or in [config] is read as JSON or else as TOML. Any other text stays
    text, for its field to convert.
    """
    is_quoted = text.lstrip().startswith('"')
    is_list_or_table = top_key in _TABLE_KEYS and text.lstrip().startswith(("[", "{"))
    if not (is_quoted or is_list_or_table or top_key == "config"):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, RecursionError):
        return _parse_toml(f"value = {text}")["value"]
    return text
