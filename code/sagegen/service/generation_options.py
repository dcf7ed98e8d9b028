"""Settles a request's parameters: its own, then the settings', then the model's, then ours."""

import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any

from sagegen.engine.ngrams import Phrases
from sagegen.engine.sequence import GenerationOptions, Sampling
from sagegen.errors import RequestError
from sagegen.parameters import SAME_LIMITS, SAMPLING_NAMES, Parameters
from sagegen.settings import Settings
from sagegen.text.grammar import Grammars
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Task

DEFAULT_NEW_TOKENS = 256
_NO_PARAMETERS = Parameters()
_GREEDY_TEMPERATURE = 1e-5  # below this only ties would be sampled, and scores overflow


def merge(task: Task, settings: Settings, model: Parameters) -> Parameters:
    """One layer, in which `do_sample` is decided."""
    asked = task.parameters
    if task.implies_sampling and hints_at_sampling(asked):
        asked = asked.model_copy(update={"do_sample": True})
    merged = _overlay(model, settings.parameters, asked)
    if merged.do_sample:
        sampled = _overlay(model, settings.parameters, settings.sampling, asked)
        if sampled.temperature is None or sampled.temperature >= _GREEDY_TEMPERATURE:
            top_k = task.default_top_k if sampled.top_k is None else sampled.top_k
            return sampled.model_copy(update={"top_k": top_k})
    return merged.model_copy(update={"do_sample": False})


def hints_at_sampling(asked: Parameters) -> bool:
    return asked.do_sample is None and not SAMPLING_NAMES.isdisjoint(asked.given())


def _overlay(*layers: Parameters) -> Parameters:
    values: dict[str, Any] = {}
    for layer in layers:
        given = layer.given()
        hidden = {key for pair in SAME_LIMITS if pair & given.keys() for key in pair}
        values = {key: value for key, value in values.items() if key not in hidden} | given
    return _NO_PARAMETERS.model_copy(update=values)


def new_token_range(
    asked: Parameters, merged: Parameters, before: int, window: int, fits_cache: Callable[[int], bool]
) -> tuple[int, int]:
    """The least and the most new tokens after the `before` that the decoder starts with."""
    most = merged.max_new_tokens or (merged.max_length or 0) - before
    least = merged.min_new_tokens if merged.min_new_tokens is not None else (merged.min_length or 0) - before
    least_asked = asked.min_new_tokens is not None or asked.min_length is not None
    room = max(window - before, 0)
    if not fits_cache(room):
        room = bisect_right(range(1, room + 1), False, key=lambda count: not fits_cache(count))
    limit = f"the model's window of {window:,} tokens" if room == window - before else "the KV cache"
    if room == 0:
        raise RequestError(f"The request does not fit {limit}. Send less, or raise the setting cache_memory.")

    if asked.max_new_tokens or asked.max_length:
        field = "max_new_tokens" if asked.max_new_tokens else "max_length"
        if most < 1:
            raise RequestError(
                f"max_length is {merged.max_length}, but it counts the {before:,} tokens that the output "
                "starts with. Raise it, or send max_new_tokens."
            )
        if most > room:
            raise RequestError(
                f"{field}: {getattr(asked, field):,} does not fit {limit}, which has room for {room:,} new "
                f"tokens after the first {before:,}. Lower it, or shorten the prompt."
            )
    else:
        most = min(max(most if most > 0 else DEFAULT_NEW_TOKENS, least if least_asked else 0), room)
    if least > most and least_asked:
        field = "min_length" if asked.min_new_tokens is None else "min_new_tokens"
        raise RequestError(f"{field} asks for {least:,} new tokens, but at most {most:,} may come. Lower it.")
    return max(least, 0), most


def to_options(
    merged: Parameters, vocabulary: Vocabulary, grammars: Grammars, width: int
) -> GenerationOptions:
    """What a body's prompts share: all but the lengths and the seed. `width` is the number of logits."""
    beams, sequences = merged.num_beams or 1, merged.num_return_sequences or 1
    if beams > 1 and sequences > beams:
        raise RequestError(
            f"num_return_sequences is {sequences}, but num_beams is only {beams}; raise num_beams."
        )
    if beams == 1 and sequences > 1 and not merged.do_sample:
        raise RequestError(
            f"num_return_sequences is {sequences}, but greedy decoding has one answer. "
            "Send do_sample or num_beams."
        )

    def known(field: str, tokens: Iterable[int | None] | None) -> tuple[int, ...]:
        listed = tuple(token for token in tokens or () if token is not None)
        if listed and max(listed) >= width:
            raise RequestError(f"{field}: token {max(listed)} is outside the vocabulary of {width:,} tokens.")
        return listed

    if merged.ignore_eos and merged.grammar:
        raise RequestError("ignore_eos: a grammar finishes with the end token, so send only one of the two.")
    ends = () if merged.ignore_eos else known("eos_token_id", merged.eos_token_id)
    biases = merged.logit_bias or {}
    bad_words = [known("bad_words_ids", word) for word in merged.bad_words_ids or ()]
    bad_tokens = (word[0] for word in bad_words if len(word) == 1 and word[0] not in ends)
    known("forced_bos_token_id", [merged.forced_bos_token_id])
    stops = tuple(merged.stop or ())
    return GenerationOptions(
        max_time=merged.max_time,
        end_tokens=ends,
        stop_tokens=tuple(token for token, text in vocabulary.special.items() if text in stops)
        if stops
        else (),
        stops=stops,
        repetition_penalty=merged.repetition_penalty or 1.0,
        frequency_penalty=merged.frequency_penalty or 0.0,
        presence_penalty=merged.presence_penalty or 0.0,
        biased_tokens=known("logit_bias", map(int, biases)),
        biases=tuple(biases.values()),
        no_repeat_ngram_size=merged.no_repeat_ngram_size or 0,
        banned_tokens=(*bad_tokens, *known("suppress_tokens", merged.suppress_tokens)),
        banned_first_tokens=known("begin_suppress_tokens", merged.begin_suppress_tokens),
        banned_phrases=Phrases(word for word in bad_words if len(word) > 1),
        forced_first_token=merged.forced_bos_token_id,
        forced_last_tokens=known("forced_eos_token_id", merged.forced_eos_token_id),
        grammar=grammars.compile(merged.grammar, ends) if merged.grammar else None,
        sequences=sequences,
        beams=beams,
        length_penalty=1.0 if merged.length_penalty is None else merged.length_penalty,
        early_stopping=merged.early_stopping or False,
        clean_up=bool(merged.clean_up_tokenization_spaces),
        logprobs=bool(merged.details or merged.top_n_tokens or merged.decoder_input_details),
        top_tokens=merged.top_n_tokens or 0,
    )


def to_sampling(merged: Parameters) -> Sampling:
    return Sampling(
        seed=secrets.randbits(53) if merged.seed is None else merged.seed,  # 53 bits survive JavaScript
        temperature=merged.temperature or 1.0,
        top_k=max(merged.top_k or 0, 0),
        top_p=1.0 if merged.top_p is None else merged.top_p,
        min_p=merged.min_p or 0.0,
        typical_p=merged.typical_p or 1.0,
    )
