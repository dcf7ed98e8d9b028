"""What the bodies of all shapes have in common, and the steps in which one is read."""

import functools
import hashlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SkipValidation, StrictStr
from pydantic.json_schema import SkipJsonSchema

from sagegen.errors import NotFoundError, RequestError, quote, suggest
from sagegen.parameters import PARAMETER_NAMES, Parameters
from sagegen.protocol.attributes import ADAPTER_HEADER
from sagegen.protocol.bodies.fields import Flag, Ignored, must_be, validate, wrong_value
from sagegen.protocol.bodies.keys import (
    PARAMETER_TABLES,
    SUPPORTED_PARAMETERS,
    refuse_near_miss,
    refuse_unknown_key,
)
from sagegen.protocol.limits import MAX_STREAMED_ID
from sagegen.protocol.records import is_id
from sagegen.settings import Settings
from sagegen.types import Ending, Message, ModelInfo, TokenIds, Tools

AnyPrompt = str | Sequence[Message] | TokenIds
END_USER_KEYS = ("user", "safety_identifier", "cache_salt")
_NO_PARAMETERS = Parameters()


class Destination(NamedTuple):
    """Where a body was sent, which decides what it may ask for."""

    settings: Settings
    info: ModelInfo
    adapter: str | None = None  # named in SageMaker's header
    endpoint: str | None = None  # named in the request's path


def _check_id(value: object) -> object:
    """Returns the value, if it is text or a number that JSON can spell."""
    if not is_id(value):
        raise wrong_value("text or a number", value)
    return value


_Id = Annotated[SkipValidation[str | int | float], AfterValidator(_check_id)]
_EndUser = Annotated[
    SkipValidation[str | None], Field(description="Requests that differ in this share no cached prompt.")
]


class Body(BaseModel):
    """A validated request. Each shape adds its prompt and its own fields."""

    model_config = ConfigDict(defer_build=True)  # every command imports the shapes, and few read one

    key: ClassVar[str]  # the field with the prompt, which tells this shape from the others
    default_top_k: ClassVar[int]  # the last fallback when sampling; 0 is off
    continues_assistant: ClassVar[bool]  # by default, an assistant's last message is continued
    splits_reply: ClassVar[bool] = False  # a reply's reasoning and calls are told from its content

    stream: Flag = Field(default=False, description="Answer in server-sent events.")
    id: _Id | None = Field(default=None, description="The response repeats it.")
    model: Annotated[StrictStr, must_be("text")] | None = Field(
        default=None, description="An adapter's name, the model's or the endpoint's."
    )
    user: _EndUser = None
    safety_identifier: _EndUser = None
    cache_salt: _EndUser = None
    continue_final_message: Flag | None = Field(default=None, description="Go on with a chat's last message.")
    add_generation_prompt: Flag | None = Field(default=None, description="Open a reply after a chat.")
    sagemaker_base_url: SkipJsonSchema[Ignored] = None  # LiteLLM leaves its own address option in the body

    # `read` fills these two from the keys that are no fields.
    parameters: Parameters = _NO_PARAMETERS
    ignored_keys: SkipJsonSchema[tuple[str, ...]] = ()

    @classmethod
    def read(cls, values: Mapping[str, Any], destination: Destination) -> Self:
        """Validates a body's flattened values. Raises RequestError."""
        field_keys = _field_keys(cls)
        fields = {}
        parameters = {}
        unknown = {}
        for key, value in values.items():
            if key in field_keys:
                fields[key] = value
            elif key in PARAMETER_NAMES:
                parameters[key] = value
            else:
                unknown[key] = value

        body = validate(cls, fields)
        body._check_model(destination)
        body._check_ending(destination.info)
        if unknown:
            body._ignore_or_refuse(unknown, destination.settings)
        body.parameters = body._read_parameters(parameters, destination)
        if body.stream:
            body._check_stream()
        return body

    @property
    @abstractmethod
    def prompts(self) -> Sequence[AnyPrompt]:
        """Returns the body's texts, chats or token ids: one or more."""

    @property
    def template_variables(self) -> Mapping[str, Any]:
        """Returns the variables that the request gives the chat template."""
        return {}

    @property
    def offered_tools(self) -> Tools | None:
        """Returns what the reply may or must call, or None when it is to call nothing."""
        return None

    @property
    def end_user(self) -> str:
        """Returns a digest of all that names the end user, or "" if nothing does."""
        return end_user_digest([getattr(self, key) for key in END_USER_KEYS])

    def implies_sampling(self, settings: Settings) -> bool:
        """Returns whether a temperature or a filter turns sampling on, without `do_sample`."""
        return True

    def ending_of(self, prompt: AnyPrompt, *, seq2seq: bool) -> Ending:
        """Returns what follows the last message of one of the body's prompts."""
        if isinstance(prompt, str | TokenIds) or self.add_generation_prompt:
            return "reply"
        if self.continue_final_message:
            return "continued"
        may_continue = self.continues_assistant and self.continue_final_message is None and not seq2seq
        if may_continue and prompt[-1]["role"] == "assistant":
            return "continued"
        if self.add_generation_prompt is False:
            return "closed"
        return "reply"

    def parameter_or_setting(self, name: str, settings: Settings) -> Any:
        """Returns a parameter as the request gives it, or else as the settings do, or else None."""
        value = getattr(self.parameters, name)
        if value is None:
            return getattr(settings.parameters, name)
        return value

    def _check_model(self, destination: Destination) -> None:
        """Refuses a `model` that is not served, where the base could be mistaken for an adapter.

        Elsewhere there is one model to answer, and clients put any word there, such as "dummy".
        """
        settings = destination.settings
        info = destination.info
        if not self.model or settings.unknown_models == "ignore":
            return
        if settings.unknown_models == "auto" and not (info.adapters or info.has_had_adapters):
            return
        endpoint = settings.endpoint_name or destination.endpoint
        served = [name for name in (info.name, endpoint, *info.adapters) if name]
        if self.model not in served:
            raise NotFoundError(
                f"model: {quote(self.model)} is not served here. Leave it out, or send one of "
                f"{', '.join(served)}.{suggest(self.model, served)}"
            )

    def _check_ending(self, info: ModelInfo) -> None:
        """Refuses `continue_final_message` and `add_generation_prompt` where they cannot be honoured."""
        if self.continue_final_message:
            key = "continue_final_message"
            if self.add_generation_prompt:
                raise RequestError(f"{key} and add_generation_prompt are both true; choose one.")
            if info.seq2seq:
                raise RequestError(f"{key}: a seq2seq model cannot continue text; leave it out.")
        elif self.add_generation_prompt is False:
            key = "add_generation_prompt"
        else:
            return
        if all(isinstance(prompt, str | TokenIds) for prompt in self.prompts):
            raise RequestError(f"{key}: is for a chat, and the prompt is text. Leave it out, or send a chat.")

    def _ignore_or_refuse(self, unknown: Mapping[str, Any], settings: Settings) -> None:
        """Notes unknown keys in `ignored_keys` if the settings allow it. A near miss is always refused."""
        known_keys = _known_keys(type(self))
        for key, value in unknown.items():
            if settings.unknown_keys != "warn":
                refuse_unknown_key(key, value, known_keys)
            refuse_near_miss(key, value, known_keys)
        self.ignored_keys = tuple(unknown)

    def _read_parameters(self, given: Mapping[str, Any], destination: Destination) -> Parameters:
        """Returns the validated parameters, with those that the shape's own fields stand for."""
        parameters = Parameters.parse(given)
        adapter = self._named_adapter(parameters, destination)
        if adapter == parameters.adapter_id:
            return parameters
        return parameters.model_copy(update={"adapter_id": adapter})

    def _named_adapter(self, parameters: Parameters, destination: Destination) -> str | None:
        """Returns the adapter that the header, `model` or `adapter_id` names. They must agree."""
        places = {}  # by the adapter's name
        if destination.adapter is not None:
            places[destination.adapter] = ADAPTER_HEADER
        if self.model is not None and self.model in destination.info.adapters:
            places[self.model] = "model"
        if parameters.adapter_id is not None:
            places[parameters.adapter_id] = "adapter_id"
        if len(places) > 1:
            first, second, *_ = places
            raise RequestError(
                f"{places[first]} names the adapter {quote(first)} and {places[second]} {quote(second)}; "
                "send only one."
            )
        return next(iter(places), None)

    def _check_stream(self) -> None:
        """Refuses what a stream's events cannot carry."""
        if len(str(self.id)) > MAX_STREAMED_ID:
            raise RequestError(f"id: every event repeats it, so it may have {MAX_STREAMED_ID:,} characters.")
        if self.parameters.decoder_input_details:
            raise RequestError("stream: a stream cannot score the prompt or spell its ids; leave it out.")


def end_user_digest(names: list[object]) -> str:
    """Returns a digest of the values of END_USER_KEYS. Only requests with the same share cached prompts."""
    if all(name is None for name in names):
        return ""
    return hashlib.sha256(ascii(names).encode()).hexdigest()


@functools.cache
def _field_keys(shape: type[Body]) -> frozenset[str]:
    """Returns the keys that go straight into a shape's fields."""
    return frozenset(shape.model_fields) - {"parameters", "ignored_keys"}


@functools.cache
def _known_keys(shape: type[Body]) -> frozenset[str]:
    """Returns the keys that an unknown one may have been meant as."""
    return _field_keys(shape).union(SUPPORTED_PARAMETERS, PARAMETER_TABLES)
