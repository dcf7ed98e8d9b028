"""OpenAI's `tools` and `tool_choice`, and the calls in a chat's history.

They are typed dicts, which pydantic validates into the plain dicts that chat templates take.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    SkipValidation,
    Tag,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from typing_extensions import TypedDict  # pydantic cannot read typing's before Python 3.12

from sagegen.errors import RequestError, quote, suggest
from sagegen.protocol.bodies.fields import check_json_size, must_be
from sagegen.protocol.json_text import loads
from sagegen.protocol.limits import MAX_TOOLS
from sagegen.types import Tools


def _or_no_arguments(schema: object) -> object:
    """Returns the schema of a function without arguments in place of an empty value."""
    return schema or {"type": "object", "properties": {}}


def _read_arguments(given: object) -> object:
    """Returns a call's arguments as an object. OpenAI's clients send them as JSON text."""
    if not given:
        return {}
    if not isinstance(given, str):
        return given
    try:
        return loads(given)
    except RequestError:
        return given


def _keep_order_and_other_keys(given: Any, validate_function: ValidatorFunctionWrapHandler) -> object:
    """Validates a function, and keeps its keys as they were sent: a template writes it into the prompt."""
    validated = validate_function(given)
    return {**given, **validated}


def _function_if_null(kind: object) -> object:
    return "function" if kind is None else kind


_FunctionType = Annotated[Literal["function"], BeforeValidator(_function_if_null), Field(default="function")]
_FunctionName = Annotated[
    str,
    Field(strict=True, pattern=r"^[A-Za-z0-9_.-]{1,128}$"),
    must_be("1 to 128 letters, digits, _, . or -"),
]
# Templates expect a description and parameters, so a missing one is filled in as an empty one is.
_FILLED_IN = Field(default=None, validate_default=True)


class NamedFunction(TypedDict):
    name: _FunctionName


class Function(NamedFunction):
    """A function that the reply may call."""

    description: Annotated[SkipValidation[str], BeforeValidator(lambda text: text or ""), _FILLED_IN]
    parameters: Annotated[
        dict[Any, Any], BeforeValidator(_or_no_arguments), must_be("a JSON schema of an object"), _FILLED_IN
    ]


class CalledFunction(NamedFunction):
    arguments: Annotated[
        dict[Any, Any],
        BeforeValidator(_read_arguments, json_schema_input_type=str | dict[str, Any]),
        must_be("a JSON object"),
        _FILLED_IN,
    ]


class Tool(TypedDict):
    type: _FunctionType
    function: Annotated[Function, WrapValidator(_keep_order_and_other_keys)]


class ChosenTool(TypedDict):
    """The one function that the reply must call."""

    type: _FunctionType
    function: NamedFunction


class ToolCall(TypedDict):
    """A call that the assistant made earlier in the chat."""

    id: Annotated[str, BeforeValidator(lambda given: str(given or "")), _FILLED_IN]
    type: _FunctionType
    function: CalledFunction


def _kind_of_choice(given: object) -> str:
    """Returns the tag of a named function for an object, and that of a word for anything else."""
    return "<function>" if isinstance(given, Mapping) else "<word>"


_A_FUNCTION = must_be('{"type": "function", "function": {"name": ...}}')
_FUNCTIONS = must_be(f"a list of at most {MAX_TOOLS} functions")

ToolList = Annotated[
    list[Annotated[Tool, _A_FUNCTION]],
    Field(max_length=MAX_TOOLS, fail_fast=True),
    BeforeValidator(lambda given: given or []),
    _FUNCTIONS,
]
ToolCalls = Annotated[
    list[Annotated[ToolCall, _A_FUNCTION]], Field(max_length=MAX_TOOLS, fail_fast=True), _FUNCTIONS
]
ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("<word>")]
    | Annotated[ChosenTool, _A_FUNCTION, Tag("<function>")],
    Discriminator(_kind_of_choice),
    must_be('"auto", "none", "required" or a function'),
]


def check_tools(tools: list[Tool], choice: ToolChoice) -> None:
    """Refuses tools that share a name or are too long, and a choice that none of them can meet."""
    names = _names_of(tools)
    for name in names:
        if names.count(name) > 1:
            raise RequestError(f"tools: two are named {quote(name)}; rename one.")
    if not tools and choice not in ("auto", "none"):
        raise RequestError("tool_choice asks for a call, but the request has no tools.")
    if not isinstance(choice, str):
        chosen = choice["function"]["name"]
        if chosen not in names:
            raise RequestError(f"tool_choice: {quote(chosen)} is not in tools.{suggest(chosen, names)}")
    if tools and choice != "none":
        check_json_size(tools, "tools")


def offer_tools(tools: list[Tool], choice: ToolChoice, *, parallel: bool) -> Tools | None:
    """Returns what the reply may or must call, or None when it is to call nothing."""
    if not tools or choice == "none":
        return None
    if not isinstance(choice, str):
        return Tools(tools, required=(choice["function"]["name"],), parallel=False)
    if choice == "required":
        return Tools(tools, required=_names_of(tools), parallel=parallel)
    return Tools(tools, parallel=parallel)


def _names_of(tools: list[Tool]) -> tuple[str, ...]:
    return tuple(tool["function"]["name"] for tool in tools)
