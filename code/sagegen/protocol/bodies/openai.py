"""OpenAI's bodies: the chat completion's `messages`, and the text completion's `prompt`."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    SkipValidation,
    StrictBool,
    Tag,
    model_validator,
)

from sagegen.errors import RequestError
from sagegen.parameters import MAX_TOP_TOKENS, Parameters, refuse_flag
from sagegen.protocol.bodies.base import AnyPrompt, Body, Destination
from sagegen.protocol.bodies.fields import (
    Flag,
    Ignored,
    PromptText,
    TemplateVariables,
    TokenIdList,
    Unsupported,
    must_be,
    only,
)
from sagegen.protocol.bodies.keys import PARAMETER_TABLES, flatten, refuse_near_miss
from sagegen.protocol.bodies.messages import Chat
from sagegen.protocol.bodies.tools import ToolChoice, ToolList, check_tools, offer_tools
from sagegen.protocol.limits import MAX_WORK, check_count
from sagegen.settings import Settings
from sagegen.types import TokenIds, Tools

_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_TOKENS), BeforeValidator(refuse_flag)]
_A_TOP_COUNT = must_be(f"a whole number from 0 to {MAX_TOP_TOKENS}")


class StreamOptions(BaseModel):
    include_usage: Flag = Field(default=False, description="End the stream with an event that has `usage`.")

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: object) -> dict[str, Any]:
        """Returns the options in one spelling. Clients' other options pass, unless they are near misses."""
        options = flatten(given or {}, "stream_options")
        for key, value in options.items():
            if key not in cls.model_fields:
                refuse_near_miss(key, value, frozenset((*cls.model_fields, *PARAMETER_TABLES)))
        return options


class OpenAIBody(Body):
    """What `messages` and `prompt` have in common."""

    default_top_k = 0
    continues_assistant = False

    stream_options: StreamOptions | None = None
    store: Annotated[Unsupported, only(False)] = None
    decoder_input_details: Annotated[Unsupported, only(False)] = None
    # Labels for OpenAI's own bookkeeping.
    metadata: Ignored = None
    prompt_cache_key: Ignored = None
    service_tier: Ignored = None

    @abstractmethod
    def _num_alternatives(self) -> int | None:
        """Returns how many alternatives come with each log-probability, or None if neither is asked for."""

    def _read_parameters(self, given: Mapping[str, Any], destination: Destination) -> Parameters:
        """Returns the parameters, with `logprobs` as details and with sampling if `n` needs it."""
        parameters = super()._read_parameters(given, destination)
        num_alternatives = self._num_alternatives()
        if num_alternatives is None and (parameters.details or parameters.top_n_tokens):
            num_alternatives = parameters.top_n_tokens or 0
        implied = {"details": num_alternatives is not None, "top_n_tokens": num_alternatives or 0}
        if parameters.do_sample is None and _needs_sampling(parameters, destination.settings):
            implied["do_sample"] = True
        return parameters.model_copy(update=implied)


def _needs_sampling(parameters: Parameters, settings: Settings) -> bool:
    """Returns whether `n` asks for different answers without beams, which greedy search cannot give."""
    num_sequences = parameters.num_return_sequences or settings.parameters.num_return_sequences or 1
    num_beams = parameters.num_beams or settings.parameters.num_beams or 1
    return num_sequences > 1 and num_beams == 1


class ChatBody(OpenAIBody):
    """OpenAI's chat completion."""

    key = "messages"
    splits_reply = True

    messages: Chat
    logprobs: Flag = Field(default=False, description="List each token's log-probability.")
    top_logprobs: Annotated[_TopCount, _A_TOP_COUNT] | None = Field(
        default=None, description="List this many alternatives to each token."
    )
    tools: ToolList = Field(default_factory=list, description="The functions that the reply may call.")
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Flag = Field(default=True, description="A reply may make several calls.")
    chat_template_kwargs: TemplateVariables | None = None
    functions: Annotated[Unsupported, only([])] = None
    function_call: Annotated[Unsupported, only("none", "auto")] = None
    modalities: Annotated[Unsupported, only(["text"])] = None
    reasoning_effort: Annotated[Unsupported, only("none")] = None
    audio: Annotated[Unsupported, only(None)] = None
    prediction: Annotated[Unsupported, only(None)] = None

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        check_tools(self.tools, self.tool_choice)
        return self

    @property
    def prompts(self) -> Sequence[AnyPrompt]:
        return [self.messages]

    @property
    def template_variables(self) -> Mapping[str, Any]:
        return self.chat_template_kwargs or {}

    @property
    def offered_tools(self) -> Tools | None:
        return offer_tools(self.tools, self.tool_choice, parallel=self.parallel_tool_calls)

    def _num_alternatives(self) -> int | None:
        if self.top_logprobs:
            return self.top_logprobs
        return 0 if self.logprobs else None

    def _read_parameters(self, given: Mapping[str, Any], destination: Destination) -> Parameters:
        """Returns the parameters, and refuses `return_full_text`."""
        parameters = super()._read_parameters(given, destination)
        if parameters.return_full_text:
            raise RequestError(
                "return_full_text: a chat completion holds the reply alone; send the chat as inputs."
            )
        return parameters


def _kind_of_prompt(given: object) -> str:
    """Returns the tag of token ids for a list, and that of a text for anything else."""
    if isinstance(given, list) and given:
        return "<ids>"
    return "<text>"


def _kind_of_prompts(given: object) -> str:
    """Returns the tag of one prompt, or of a list of them."""
    if isinstance(given, list) and given and not isinstance(given[0], int):
        return "<list>"
    return "<prompt>"


def _check_prompt_count(given: list[object]) -> list[object]:
    """Refuses too long a list before any of its prompts is read."""
    check_count(len(given), "prompts")
    return given


_TextOrIds = Annotated[
    Annotated[PromptText, Tag("<text>")] | Annotated[TokenIdList, Tag("<ids>")],
    Discriminator(_kind_of_prompt),
]
_PromptList = Annotated[
    list[_TextOrIds], Field(max_length=MAX_WORK, fail_fast=True), BeforeValidator(_check_prompt_count)
]
_Prompts = Annotated[
    Annotated[_TextOrIds, Tag("<prompt>")] | Annotated[_PromptList, Tag("<list>")],
    Discriminator(_kind_of_prompts),
]


class CompletionBody(OpenAIBody):
    """OpenAI's text completion."""

    key = "prompt"

    prompt: _Prompts = Field(description="A text, token ids, or a list of either.")
    echo: Flag = Field(default=False, description="Begin each text with its prompt.")
    logprobs: Annotated[StrictBool | _TopCount, _A_TOP_COUNT] | None = Field(
        default=None, description="List each token's log-probability, and this many alternatives to it."
    )
    max_tokens: SkipValidation[int | None] = Field(  # validated as a parameter
        default=None, description="With echo, 0 gives the prompt alone."
    )
    suffix: Annotated[Unsupported, only("")] = None

    @property
    def prompts(self) -> Sequence[AnyPrompt]:
        if isinstance(self.prompt, list):
            return self.prompt
        return [self.prompt]

    @property
    def wants_prompt_alone(self) -> bool:
        """Returns whether the response is to hold the prompt and no new token."""
        return self.echo and not self.stream and self.max_tokens in (0, "0")

    def _num_alternatives(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs

    def _read_parameters(self, given: Mapping[str, Any], destination: Destination) -> Parameters:
        """Returns the parameters, which have the prompt scored if it is echoed with scores or as ids."""
        # The engine always gives a token, which the response then leaves out.
        max_tokens = 1 if self.wants_prompt_alone else self.max_tokens
        parameters = super()._read_parameters({"max_tokens": max_tokens, **given}, destination)
        if not (self.echo or parameters.return_full_text):
            return parameters
        # Scoring a prompt also spells out its token ids.
        if parameters.details or any(isinstance(prompt, TokenIds) for prompt in self.prompts):
            return parameters.model_copy(update={"decoder_input_details": True})
        return parameters
