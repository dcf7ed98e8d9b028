"""How models write a call to a tool: reading such text, and the grammar that allows nothing else."""

import functools
import json
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sagegen.errors import RequestError
from sagegen.parameters import MAX_GRAMMAR_LENGTH
from sagegen.text.schemas import check_schema
from sagegen.types import Tools

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name
Call = tuple[str, str]  # a tool's name, and its arguments as JSON

MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>")
_JSON = json.JSONDecoder(strict=False)  # models leave line ends in strings
_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*(.*?)</function>(?=\s*(?:</tool_call>|\Z))", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class CallFormat:
    sign: str  # a pattern for how a template of this format starts a call to `probe`
    opener: str  # what calls follow; with none, they can only be the whole reply
    call: tuple[str, str, str]  # before a call's name, before its arguments, and after them
    between: str | None  # None allows one call a reply
    around: tuple[str, str] = ("", "")

    def write(self, name: str, arguments: str) -> str:
        return self.call[0] + name + self.call[1] + arguments + self.call[2]


# Qwen's XML lies in Hermes' tags, so one reader takes both. A grammar holds such a model to the JSON.
FORMATS = {
    "hermes": CallFormat(
        r'<tool_call>\s*(\{"name": "|<function=)probe',
        "<tool_call>",
        ('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
        "\n",
    ),
    "mistral-list": CallFormat(
        r'\[TOOL_CALLS\] ?\[\{"name": "probe',
        "[TOOL_CALLS]",
        ('{"name": "', '", "arguments": ', "}"),
        ", ",
        ("[TOOL_CALLS][", "]"),
    ),
    "mistral": CallFormat(r"\[TOOL_CALLS\]probe", "[TOOL_CALLS]", ("[TOOL_CALLS]", "[ARGS]", ""), ""),
    "llama": CallFormat(
        r'\{"name": "probe", "parameters": \{"key', "", ('{"name": "', '", "parameters": ', "}"), None
    ),
}
PLAIN = "hermes"  # what a model is asked for when its template has none of these


def read_calls(text: str, opener: str, schemas: Schemas) -> tuple[list[Call], str]:
    """The calls, and the rest of the text. What cannot be read as a call stays in the rest."""
    calls: list[Call] = []
    rest = ""
    while text:
        before, found, after = text.partition(opener) if opener else ("", "", text)
        rest += before
        try:
            own, text = _read_body(after.lstrip(), schemas) if opener else _read_bare(after, schemas)
            calls += own
        except (ValueError, RecursionError):
            rest, text = (rest + found, after) if opener else (rest + after, "")
    return calls, rest


def _read_bare(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """With no marker, only a tool's name tells a call from an answer in JSON."""
    calls, rest = _read_body(text.lstrip().removeprefix("<|python_tag|>").lstrip(), schemas)
    if any(name not in schemas for name, _ in calls):
        raise ValueError
    return calls, rest.lstrip().removeprefix(";")


def _read_body(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    if found := _FUNCTION.match(text):
        if _PARAMETER.sub("", found[2]):
            raise ValueError
        schema = schemas.get(found[1], {})
        arguments = {key: _typed(value, key, schema) for key, value in _PARAMETER.findall(found[2])}
        value, end = {"name": found[1], "arguments": arguments}, found.end()
    elif found := _NAMED.match(text):
        arguments, end = _JSON.raw_decode(text, found.end())
        value = {"name": found[1], "arguments": arguments}
    else:
        value, end = _JSON.raw_decode(text)
    calls = [_call(one) for one in (value if isinstance(value, list) and value else [value])]
    return calls, re.sub(r"^\s*</tool_call>", "", text[end:])


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError
    arguments = value.get("arguments", value.get("parameters", {}))
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict) or value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError
    return value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)


def _typed(text: str, key: str, schema: Mapping[str, Any]) -> Any:
    """The value of an argument in XML. That has only text, so the schema says whether `42` is a number."""
    options = []
    for whole in _alternatives(schema, schema):
        properties = whole.get("properties")
        if isinstance(properties, Mapping):
            options += _alternatives(properties.get(key, whole.get("additionalProperties")), schema)
    for option in options:
        listed = option.get("enum", [option.get("const")])
        if isinstance(listed, list) and text in listed:
            return text
    types = str([option.get("type") for option in options])
    if "string" not in types or ("null" in types and text in ("None", "null")):
        with suppress(ValueError):
            return _JSON.decode(_PYTHON_WORDS.get(text, text))
    return text


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A schema, with all that it combines or refers to."""
    found: dict[int, Mapping[str, Any]] = {}
    waiting = [schema]
    while waiting:
        option = waiting.pop()
        if not isinstance(option, Mapping) or id(option) in found:
            continue
        found[id(option)] = option
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(option.get(keyword), list):
                waiting += option[keyword]
        if isinstance(option.get("$ref"), str):
            with suppress(KeyError, TypeError):
                waiting.append(functools.reduce(operator.getitem, option["$ref"].split("/")[1:], root))
    return list(found.values())


def call_grammar(format: CallFormat, tools: Tools, tokens: Mapping[str, int], reasoning_end: str) -> str:
    """In llguidance's Lark. `tokens` are the markers that have one. Any open reasoning may end first."""

    def literal(text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})", text)
        return " ".join(
            f"<[{tokens[part]}]>" if part in tokens else json.dumps(part) for part in parts if part
        )

    rules = []
    for number, name in enumerate(tools.required):
        check_schema(tools.schemas[name], f"tools: {name}")
        schema = {"type": "object", **tools.schemas[name], "x-guidance": {"whitespace_pattern": " ?"}}
        if "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            schema.setdefault("additionalProperties", False)  # or a weak model invents arguments
        head = literal(format.call[0] + name + format.call[1])
        rules += [f"call{number}: {head} json{number} {literal(format.call[2])}"]
        rules += [f"json{number}: %json {json.dumps(schema)}"]
    if (size := sum(map(len, rules))) > MAX_GRAMMAR_LENGTH:
        raise RequestError(
            f"tool_choice: the tools' schemas have about {size:,} characters, over the limit of "
            f'{MAX_GRAMMAR_LENGTH:,}. Name one tool, or send "auto".'
        )
    more = f"({literal(format.between)} call)*" if tools.parallel and format.between is not None else ""
    thought = ""
    if reasoning_end:
        thought = r"thought /\n{0,2}/"
        rules += [f"thought{'' if reasoning_end in tokens else '[lazy]'}: /(?s:.*)/ {literal(reasoning_end)}"]
    start = f"start: {thought} {literal(format.around[0])} call {more} {literal(format.around[1])}"
    return "\n".join([start, f"call: {' | '.join(f'call{n}' for n in range(len(tools.required)))}", *rules])
