"""Settles a request's parameters: its own, then the settings', then the model's, then ours."""

import secrets
from collections.abc import Iterable
from typing import Any

from sagegen.engine.ngrams import Phrases
from sagegen.engine.sequence import GenerationOptions, Sampling
from sagegen.errors import RequestError
from sagegen.parameters import MAX_BEAM_END_TOKENS, SAME_LIMITS, SAMPLING_NAMES, Parameters
from sagegen.settings import Settings
from sagegen.text.grammar import Grammars
from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Task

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
    if beams > 1 and len(ends) > MAX_BEAM_END_TOKENS:
        raise RequestError(
            f"eos_token_id has {len(ends):,} tokens, and with num_beams the limit is {MAX_BEAM_END_TOKENS}. "
            "Send fewer, or use no beams."
        )
    biases = {int(token): bias for token, bias in (merged.logit_bias or {}).items()}
    known("logit_bias", biases)
    phrases = {known("sequence_bias", phrase): bias for phrase, bias in merged.sequence_bias or ()}
    for phrase, bias in phrases.items():
        if len(phrase) == 1:
            biases[phrase[0]] = biases.get(phrase[0], 0.0) + bias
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
        biased_tokens=tuple(biases),
        biases=tuple(biases.values()),
        biased_phrases=Phrases((one[:-1], (one[-1], bias)) for one, bias in phrases.items() if len(one) > 1),
        no_repeat_ngram_size=merged.no_repeat_ngram_size or 0,
        no_prompt_ngram_size=merged.encoder_no_repeat_ngram_size or 0,
        banned_tokens=(*bad_tokens, *known("suppress_tokens", merged.suppress_tokens)),
        banned_first_tokens=known("begin_suppress_tokens", merged.begin_suppress_tokens),
        banned_phrases=Phrases((word[:-1], word[-1]) for word in bad_words if len(word) > 1),
        forced_first_token=merged.forced_bos_token_id,
        forced_last_tokens=known("forced_eos_token_id", merged.forced_eos_token_id),
        grammar=grammars.compile(merged.grammar, ends) if merged.grammar else None,
        sequences=sequences,
        beams=beams,
        length_penalty=1.0 if merged.length_penalty is None else merged.length_penalty,
        early_stopping=merged.early_stopping or False,
        renormalize=bool(merged.renormalize_logits),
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
