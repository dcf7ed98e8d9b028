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
    """How one family of models writes tool calls."""

    sign: str  # a pattern for how a template of this format starts a call to `probe`
    opener: str  # what calls follow; with none, they can only be the whole reply
    call: tuple[str, str, str]  # before a call's name, before its arguments, and after them
    between: str | None  # what separates calls. None allows one call a reply
    around: tuple[str, str] = ("", "")  # before a reply's first call, and after its last

    def write(self, name: str, arguments: str) -> str:
        """Returns the text of one call, given its arguments as JSON."""
        return self.call[0] + name + self.call[1] + arguments + self.call[2]


# Qwen's XML lies in Hermes' tags, so one reader takes both. A grammar holds such a model to the JSON.
FORMATS = {
    "hermes": CallFormat(
        sign=r'<tool_call>\s*(\{"name": "|<function=)probe',
        opener="<tool_call>",
        call=('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
        between="\n",
    ),
    "mistral-list": CallFormat(
        sign=r'\[TOOL_CALLS\] ?\[\{"name": "probe',
        opener="[TOOL_CALLS]",
        call=('{"name": "', '", "arguments": ', "}"),
        between=", ",
        around=("[TOOL_CALLS][", "]"),
    ),
    "mistral": CallFormat(
        sign=r"\[TOOL_CALLS\]probe",
        opener="[TOOL_CALLS]",
        call=("[TOOL_CALLS]", "[ARGS]", ""),
        between="",
    ),
    "llama": CallFormat(
        sign=r'\{"name": "probe", "parameters": \{"key',
        opener="",
        call=('{"name": "', '", "parameters": ', "}"),
        between=None,
    ),
}
PLAIN = "hermes"  # what a model is asked for when its template has none of these


def read_calls(text: str, opener: str, schemas: Schemas) -> tuple[list[Call], str]:
    """Returns the calls that follow each `opener`, and the rest of the text, with whatever is no call."""
    if not opener:
        return _read_bare_calls(text, schemas)
    calls: list[Call] = []
    rest = ""
    while text:
        before, found, after = text.partition(opener)
        rest += before
        try:
            new_calls, text = _read_body(after.lstrip(), schemas)
            calls += new_calls
        except (ValueError, RecursionError):
            rest += found
            text = after
    return calls, rest


def _read_bare_calls(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """Returns the calls that the text starts with, in a format that has no marker, and the rest of it.

    Only a tool's name tells such a call from an answer in JSON.
    """
    calls: list[Call] = []
    while text:
        try:
            new_calls, rest = _read_body(text.lstrip().removeprefix("<|python_tag|>").lstrip(), schemas)
        except (ValueError, RecursionError):
            break
        if any(name not in schemas for name, _ in new_calls):
            break
        calls += new_calls
        text = rest.lstrip().removeprefix(";")
    return calls, text


def _read_body(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """Returns the call or the list of calls that the text starts with, and the text after it.

    Raises ValueError if it starts with neither.
    """
    value, end = _decode_body(text, schemas)
    values = [value]
    if isinstance(value, list) and value:
        values = value
    calls = [_as_call(entry) for entry in values]
    return calls, re.sub(r"^\s*</tool_call>", "", text[end:])


def _decode_body(text: str, schemas: Schemas) -> tuple[Any, int]:
    """Decodes the XML, `name[ARGS]` or JSON that the text starts with. Returns its data and where it ends."""
    function = _FUNCTION.match(text)
    if function:
        name, parameters = function.groups()
        if _PARAMETER.sub("", parameters):
            raise ValueError
        schema = schemas.get(name, {})
        arguments = {
            key: _typed_argument(value, key, schema) for key, value in _PARAMETER.findall(parameters)
        }
        return {"name": name, "arguments": arguments}, function.end()
    named = _NAMED.match(text)
    if named:
        arguments, end = _JSON.raw_decode(text, named.end())
        return {"name": named[1], "arguments": arguments}, end
    return _JSON.raw_decode(text)


def _as_call(value: Any) -> Call:
    """Returns decoded JSON as a Call. Raises ValueError if it does not have a call's form."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict) or value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError
    return value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)


def _typed_argument(text: str, key: str, schema: Mapping[str, Any]) -> Any:
    """Returns the value of the argument `key`, given its text in an XML call.

    XML has only text, so the schema says whether `42` is a number.
    """
    options = []
    for alternative in _alternatives(schema, schema):
        properties = alternative.get("properties")
        if isinstance(properties, Mapping):
            options += _alternatives(properties.get(key, alternative.get("additionalProperties")), schema)
    for option in options:
        enum = option.get("enum", [option.get("const")])
        if isinstance(enum, list) and text in enum:
            return text
    types = str([option.get("type") for option in options])
    if "string" not in types or ("null" in types and text in ("None", "null")):
        with suppress(ValueError):
            return _JSON.decode(_PYTHON_WORDS.get(text, text))
    return text


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns a schema, with all those that it combines or refers to. A `$ref` is looked up in `root`."""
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
    """Returns a grammar, in llguidance's Lark, that allows only calls to the required tools.

    `tokens` has the token of each marker that has one. With a `reasoning_end`, the open reasoning goes on up
    to that marker first. Raises RequestError for schemas that are faulty or too large.
    """

    rules = []
    for number, name in enumerate(tools.required):
        schema = _arguments_schema(name, tools.schemas[name])
        head = _lark_literal(format.call[0] + name + format.call[1], tokens)
        tail = _lark_literal(format.call[2], tokens)
        rules.append(f"call{number}: {head} json{number} {tail}")
        rules.append(f"json{number}: %json {json.dumps(schema)}")
    size = sum(map(len, rules))
    if size > MAX_GRAMMAR_LENGTH:
        raise RequestError(
            f"tool_choice: the tools' schemas have about {size:,} characters, over the limit of "
            f'{MAX_GRAMMAR_LENGTH:,}. Name one tool, or send "auto".'
        )

    more_calls = ""
    if tools.parallel and format.between is not None:
        more_calls = f"({_lark_literal(format.between, tokens)} call)*"
    thought = ""
    if reasoning_end:
        thought = r"thought /\n{0,2}/"
        rule_name = "thought" if reasoning_end in tokens else "thought[lazy]"
        rules.append(f"{rule_name}: /(?s:.*)/ {_lark_literal(reasoning_end, tokens)}")
    opening = _lark_literal(format.around[0], tokens)
    closing = _lark_literal(format.around[1], tokens)
    start = f"start: {thought} {opening} call {more_calls} {closing}"
    any_call = " | ".join(f"call{number}" for number in range(len(tools.required)))
    return "\n".join([start, f"call: {any_call}", *rules])


def _arguments_schema(name: str, declared: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the schema that a grammar holds a tool's arguments to. Raises RequestError for a faulty one."""
    check_schema(declared, f"tools: {name}")
    schema = {"type": "object", **declared, "x-guidance": {"whitespace_pattern": " ?"}}
    if "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        schema.setdefault("additionalProperties", False)  # or a weak model invents arguments
    return schema


def _lark_literal(text: str, tokens: Mapping[str, int]) -> str:
    """Returns the Lark that matches exactly this text. A marker in `tokens` is matched as its token."""
    markers = "|".join(map(re.escape, tokens)) or "(?!)"  # with no markers, it matches nothing
    terms = []
    for part in re.split(f"({markers})", text):
        if part in tokens:
            terms.append(f"<[{tokens[part]}]>")
        elif part:
            terms.append(json.dumps(part))
    return " ".join(terms)
