"""The bodies in Text Generation Inference's manner: `inputs` and `ask`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag

from sagegen.protocol.bodies.base import AnyPrompt, Body, Destination
from sagegen.protocol.bodies.fields import PromptText, TemplateVariables, must_be
from sagegen.protocol.bodies.keys import check_object, refuse_parameters_in
from sagegen.protocol.bodies.messages import Chat
from sagegen.protocol.limits import MAX_WORK, check_count
from sagegen.settings import Settings
from sagegen.settings.task import pipeline_of

# They changed no answer of a seq2seq pipeline, where return_text did not ask for the prompt.
_INERT_IN_PIPELINES = ("return_text", "batch_size", "num_workers")


def _check_hub_options(given: object) -> Mapping[str, Any]:
    """Returns the Hub API's `options`. Refuses a parameter there, where it would have no effect."""
    options = check_object(given or {}, "options")
    refuse_parameters_in("options", options)
    return options


def _kind_of_prompt(given: object) -> str | None:
    """Returns the tag of a text or a chat, or None for what is neither."""
    if isinstance(given, str):
        return "<text>"
    if isinstance(given, list | tuple) and given:
        return "<chat>"
    return None


def _kind_of_inputs(given: object) -> str:
    """Returns the tag of one prompt, or of a list of them."""
    if isinstance(given, list | tuple) and given and not isinstance(given[0], Mapping):
        return "<list>"
    return "<prompt>"


def _check_prompt_count(given: list[object]) -> list[object]:
    """Refuses too long a list before any of its prompts is read."""
    check_count(len(given), "prompts in inputs")
    return given


_TextOrChat = Annotated[
    Annotated[PromptText, Tag("<text>")] | Annotated[Chat, Tag("<chat>")],
    Discriminator(_kind_of_prompt),
    must_be("text, a list of texts, or a list of objects with role and content"),
]
_PromptList = Annotated[
    list[_TextOrChat], Field(max_length=MAX_WORK, fail_fast=True), BeforeValidator(_check_prompt_count)
]
_Inputs = Annotated[
    Annotated[_TextOrChat, Tag("<prompt>")] | Annotated[_PromptList, Tag("<list>")],
    Discriminator(_kind_of_inputs),
]


class TgiBody(Body):
    """What `inputs` and `ask` have in common."""

    # As in transformers' pipeline.
    default_top_k = 50
    continues_assistant = True

    chat_template_kwargs: TemplateVariables | None = None
    options: Annotated[dict[Any, Any], BeforeValidator(_check_hub_options)] | None = Field(
        default=None, description="The Hub API's wait_for_model and use_cache, which change no answer."
    )

    @property
    def template_variables(self) -> Mapping[str, Any]:
        return self.chat_template_kwargs or {}


class AskBody(TgiBody):
    """One question, whose answer comes back as `answer`."""

    key = "ask"

    ask: PromptText

    @property
    def prompts(self) -> Sequence[AnyPrompt]:
        return [self.ask]


class InputsBody(TgiBody):
    """What transformers' pipelines and TGI take."""

    key = "inputs"

    inputs: _Inputs = Field(description="A text, a chat, or a list of either.")

    @classmethod
    def read(cls, values: Mapping[str, Any], destination: Destination) -> Self:
        """Validates as for any body, but under a task drops the keys that its pipeline ignored."""
        if pipeline_of(destination.settings.task):
            values = {key: value for key, value in values.items() if key not in _INERT_IN_PIPELINES}
        return super().read(values, destination)

    @property
    def has_prompt_list(self) -> bool:
        """Returns whether `inputs` is a list of prompts, even of one, and not a single text or chat."""
        return _kind_of_inputs(self.inputs) == "<list>"

    @property
    def prompts(self) -> Sequence[Any]:
        if self.has_prompt_list:
            return self.inputs
        return [self.inputs]

    def implies_sampling(self, settings: Settings) -> bool:
        """Returns False under a task, since no pipeline sampled without `do_sample`."""
        return not pipeline_of(settings.task)
