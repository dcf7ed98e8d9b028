"""The types that the bodies' fields share, and how a field's fault is put into words."""

import json
import threading
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    StrictInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import ErrorDetails

from sagegen.errors import RequestError, explain, quote
from sagegen.parameters import encodable, require_inert
from sagegen.protocol.bodies.keys import check_object
from sagegen.protocol.limits import MAX_TOOL_TEXT
from sagegen.types import TokenIds

Model = TypeVar("Model", bound=BaseModel)

_BUILDING = threading.Lock()


class FieldError(ValueError):
    """A validator's words for a fault. `validate` puts the field's name before them."""


def build_model(model: type[BaseModel]) -> None:
    """Builds a model that has `defer_build`, once. pydantic's own building at first use has no lock."""
    if not model.__pydantic_complete__:
        with _BUILDING:
            model.model_rebuild()


def validate(model: type[Model], values: dict[str, Any]) -> Model:
    """Returns the model with these values. Raises RequestError, which names the first fault."""
    build_model(model)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        message = _describe_fault(error)
    raise RequestError(message)


def _describe_fault(error: ValidationError) -> str:
    """Returns the message for the first of pydantic's findings."""
    finding = error.errors(include_url=False)[0]
    cause = _worded_cause(finding)
    if cause is None:
        return explain(error)
    if isinstance(cause, FieldError):
        return f"{_field_path(finding)}: {cause}."
    return str(cause)


def _worded_cause(finding: ErrorDetails) -> FieldError | RequestError | None:
    """Returns the error that a validator of ours raised, or None for a finding in pydantic's own words."""
    cause = finding.get("ctx", {}).get("error")
    if isinstance(cause, FieldError | RequestError):
        return cause
    return None


def _field_path(finding: ErrorDetails) -> str:
    """Returns a finding's place, such as `messages[0].content`, without a union's tags, such as `<text>`."""
    path = ""
    for part in finding["loc"]:
        if isinstance(part, int):
            path += f"[{part}]"
        elif not part.startswith("<"):
            path += f".{part}"
    return path.removeprefix(".")


def wrong_value(expected: str, value: object) -> FieldError:
    """Returns the error that says what a field must be, and what it got."""
    return FieldError(f"must be {expected}; got {quote(value)}")


def must_be(expected: str) -> WrapValidator:
    """Returns an annotation that words a type's faults as "must be ...; got ...".

    A fault that a part of the value has worded already keeps its words and its place.
    """

    def word_faults(value: object, validate_type: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate_type(value)
        except ValidationError as error:
            if _worded_cause(error.errors(include_url=False)[0]):
                raise
        raise wrong_value(expected, value)

    return WrapValidator(word_faults)


def sent_as(given_type: object) -> GetPydanticSchema:
    """Returns an annotation that validates a field as the type that clients send. A later one converts it."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(given_type))


def only(*inert_values: object) -> AfterValidator:
    """Returns an annotation for a feature that sagegen lacks. Only these values pass, which ask for none."""

    def refuse_others(value: object, info: ValidationInfo) -> object:
        require_inert(str(info.field_name), value, inert_values)
        return value

    return AfterValidator(refuse_others)


def check_text(value: object) -> str:
    """Returns the value, if it is text that UTF-8 can spell."""
    if not isinstance(value, str):
        raise wrong_value("text", value)
    try:
        return encodable(value)
    except RequestError as error:
        raise FieldError(str(error)) from None


def _check_prompt_text(value: object) -> str:
    """Returns the value, if it is text and not empty."""
    text = check_text(value)
    if not text:
        raise FieldError("must not be empty; send the prompt there")
    return text


def check_json_size(value: object, field: str) -> None:
    """Refuses a value that is too long as JSON. A template gets it whole, so no cut can shorten it."""
    try:
        size = len(encodable(json.dumps(value, ensure_ascii=False), field))
    except (TypeError, RecursionError):
        raise RequestError(f"{field}: must be JSON data.") from None
    if size > MAX_TOOL_TEXT:
        raise RequestError(f"{field}: has {size:,} characters, over the limit of {MAX_TOOL_TEXT:,}.")


def _read_template_variables(given: object) -> dict[str, Any]:
    """Returns `chat_template_kwargs` as a dict, if it is an object within the limits."""
    variables = dict(check_object(given or {}, "chat_template_kwargs"))
    check_json_size(variables, "chat_template_kwargs")
    return {str(name): value for name, value in variables.items()}


Flag = Annotated[bool, must_be("true or false")]
Text = Annotated[str, BeforeValidator(check_text)]
PromptText = Annotated[str, Field(min_length=1), BeforeValidator(_check_prompt_text)]
Ignored = Annotated[Any, Field(description="Accepted, and changes no answer.")]
Unsupported = Annotated[Any, Field(description="Not supported: only a value that asks for nothing passes.")]
TemplateVariables = Annotated[
    dict[str, Any],
    Field(description="Variables for the chat template."),
    BeforeValidator(_read_template_variables),
]

_IntegerList = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
TokenIdList = Annotated[
    TokenIds,
    sent_as(_IntegerList),
    must_be("a list of token ids"),
    AfterValidator(lambda ids: TokenIds(ids)),
]
