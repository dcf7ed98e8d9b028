"""What a prompt decides about its reply: where it ends, how it is split, and how its tokens become text."""

from typing import NamedTuple

from sagegen.engine.sequence import GenerationOptions
from sagegen.errors import RequestError
from sagegen.parameters import Parameters
from sagegen.protocol.bodies.base import Body
from sagegen.service.profiles import Profile
from sagegen.service.served_model import ServedModel
from sagegen.text.detokenizer import Detokenizer
from sagegen.text.grammar import Constraint
from sagegen.text.prompts import Prompt
from sagegen.text.tool_calls import FORMATS, call_grammar
from sagegen.types import Ending, ReplyFormat


class TurnEnds(NamedTuple):
    """What ends a chat's turn, beside the end tokens and stop strings of the parameters."""

    tokens: tuple[int, ...] = ()
    stops: tuple[str, ...] = ()


def find_turn_ends(
    prompt: Prompt, asked: Parameters, merged: Parameters, profile: Profile, model: ServedModel
) -> TurnEnds:
    """Returns the tokens and stop strings that end the turn which the prompt opens.

    A user's `eos_token_id` is the whole list, and a grammar decides alone where its text ends.
    """
    if merged.ignore_eos:
        return TurnEnds()
    user_set_end_tokens = asked.eos_token_id is not None or model.settings.parameters.eos_token_id is not None
    tokens: tuple[int, ...] = ()
    if prompt.is_templated_chat and not user_set_end_tokens:
        tokens = profile.prompts.end_of_turn
    if merged.grammar:
        return TurnEnds(tokens)
    return TurnEnds(tokens, prompt.stops)


def with_turn_ends(merged: Parameters, turn_ends: TurnEnds, num_logits: int) -> Parameters:
    """Returns the parameters with a turn's ends among their end tokens and stop strings."""
    end_tokens = merged.eos_token_id or []
    missing = [token for token in turn_ends.tokens if token not in end_tokens and token < num_logits]
    if not missing and not turn_ends.stops:
        return merged
    stops = [*(merged.stop or ()), *turn_ends.stops]
    return merged.model_copy(update={"eos_token_id": end_tokens + missing, "stop": stops})


def find_format_and_grammar(
    prompt: Prompt,
    ending: Ending,
    body: Body,
    options: GenerationOptions,
    profile: Profile,
    model: ServedModel,
) -> tuple[ReplyFormat, Constraint | None]:
    """Returns how the reply marks its reasoning and calls, and the grammar that it is held to, if any."""
    tools = body.offered_tools
    if tools and options.grammar:
        raise RequestError('response_format allows no tool call. Leave it out, or send tool_choice: "none".')
    if options.grammar or not body.splits_reply:
        return ReplyFormat(), options.grammar
    template = profile.prompts.template
    reply_format = template.reply_format(prompt.text, ending, has_tools=bool(tools))
    if not (tools and tools.required and reply_format.calls):
        return reply_format, None

    reasoning_end = reply_format.reasoning[1] if reply_format.in_reasoning else ""
    grammar = call_grammar(FORMATS[reply_format.calls], tools, template.markers, reasoning_end)
    try:
        return reply_format, model.grammars.compile(grammar, options.end_tokens)
    except RequestError as error:
        raise RequestError(f"tool_choice: a call cannot be held to the tools' schemas. {error}") from None


def make_detokenizer(
    prompt: Prompt,
    reply_format: ReplyFormat,
    options: GenerationOptions,
    profile: Profile,
    model: ServedModel,
    *,
    show_special: bool,
) -> Detokenizer:
    """Returns what turns the reply's tokens into its text.

    It shows the markers at which the reply will be split, and hides the end of a turn.
    """
    markers = profile.prompts.template.markers
    shown = {token for text, token in markers.items() if reply_format.calls or text in reply_format.reasoning}
    hidden = []
    if prompt.is_templated_chat:
        hidden = [token for token in profile.prompts.end_of_turn if token not in model.vocabulary.special]
    preceding_tokens = [] if model.seq2seq else prompt.tokens
    return Detokenizer(
        model.vocabulary,
        preceding_tokens,
        options.stops,
        model.settings.escape_whitespace,
        clean_up=options.clean_up,
        show_special=show_special,
        markers=shown,
        hidden=hidden,
    )
