"""Turns one of a body's prompts into tokens, within the limit that holds for it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sagegen.errors import RequestError, quote
from sagegen.parameters import Parameters
from sagegen.protocol.bodies.base import AnyPrompt, Body
from sagegen.service.lengths import DEFAULT_NEW_TOKENS
from sagegen.service.served_model import ServedModel
from sagegen.settings.task import pipeline_of
from sagegen.text.prompts import Overflow, Prompt, Prompts


class PromptLimit(NamedTuple):
    max_tokens: int
    overflow: Overflow  # what happens to a longer prompt
    cut_to: int  # the length that it is then cut to


def find_prompt_limit(asked: Parameters, merged: Parameters, model: ServedModel) -> PromptLimit:
    """Returns the limit on a body's prompts, from the model's window and the parameters that allow a cut."""
    window = model.window
    settings = model.settings
    overflow = _overflow_rule(merged, model)
    limit = min(window.prompt, merged.truncate or window.prompt)
    if merged.truncation and pipeline_of(settings.task) and not settings.max_input_tokens:
        limit = min(limit, int(model.vocabulary.tokenizer.model_max_length))  # where the pipelines cut
    if overflow == "refuse" or model.seq2seq:
        return PromptLimit(limit, overflow, cut_to=limit)

    # A cut leaves room for the answer. But a default length shrinks before a prompt that fits is cut.
    answer_tokens = min(merged.max_new_tokens or DEFAULT_NEW_TOKENS, window.decoder // 2)
    limit_with_answer = min(limit, window.decoder - answer_tokens)
    if asked.max_new_tokens:
        return PromptLimit(limit_with_answer, overflow, cut_to=limit_with_answer)
    if limit == merged.truncate:
        return PromptLimit(limit, overflow, cut_to=limit)
    return PromptLimit(limit, overflow, cut_to=limit_with_answer)


def _overflow_rule(merged: Parameters, model: ServedModel) -> Overflow:
    """Returns what happens to too long a prompt: `truncate` and `truncation` override the setting."""
    if merged.truncate:
        return "keep_end"
    if merged.truncation is False:
        return "refuse"
    if not merged.truncation or model.settings.overflow != "refuse":
        return model.settings.overflow
    if model.vocabulary.tokenizer.truncation_side == "left":
        return "keep_end"
    return "keep_start"


def encode_prompt(
    given: AnyPrompt,
    body: Body,
    encoder: Prompts,
    limit: PromptLimit,
    *,
    seq2seq: bool,
    as_text: bool = False,
    check_call: Callable[[], None] = lambda: None,
) -> Prompt:
    """Returns the tokens that the model gets for one of the body's prompts, with its tools and variables.

    With `as_text` it spells no control token. `check_call` may raise while a cut is sought.
    """
    variables = dict(body.template_variables)
    unused = encoder.template.unused(variables) if variables else []
    for name in unused:
        del variables[name]
    tools = body.offered_tools
    if tools:
        variables["tools"] = tools.definitions
    prompt = encoder.encode(
        given,
        limit.max_tokens,
        limit.overflow,
        cut_to=limit.cut_to,
        ending=body.ending_of(given, seq2seq=seq2seq),
        check=check_call,
        variables=variables,
        as_text=as_text,
    )
    if not unused:
        return prompt
    warning = f"chat_template_kwargs: the template does not use {quote(unused)}."
    return replace(prompt, warnings=(*prompt.warnings, warning))


def check_known_tokens(prompt: Prompt, model: ServedModel) -> None:
    """Refuses a prompt with a token that the model has no embedding for."""
    highest = max(prompt.tokens)
    if highest < model.runner.vocabulary:
        return
    token: object = highest
    if prompt.text:
        token = model.vocabulary.tokenizer.convert_ids_to_tokens(highest)
    raise RequestError(f"The prompt holds {quote(token)}, a token that the model lacks. Remove it.")
