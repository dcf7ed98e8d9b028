"""Tells a key that was meant as one of ours from one that only its sender cares about."""

import difflib
import functools

_SIMILARITY = 0.8  # `max_len` passes as `max_length`, and `session_id` does not as `adapter_id`
# Short forms, and other servers' names, that look too little like ours.
_OTHER_NAMES = {
    "adapter_id": ("adapter_name", "lora", "lora_adapter", "lora_id", "lora_name", "lora_path"),
    "max_new_tokens": ("max_gen_len", "max_tokens_to_sample", "n_predict", "num_predict", "output_length"),
    "num_beams": ("beam_size", "beam_width", "beams"),
    "stop": ("stop_token", "stop_tokens", "stop_words"),
    "eos_token_id": ("stop_token_ids",),
    "grammar": ("guided_choice", "guided_json", "guided_regex", "json_schema", "structured_outputs"),
    "repetition_penalty": ("repeat_penalty",),
    "seed": ("random_seed",),
    "temperature": ("temp",),
    "src_lang": ("source_language",),
    "tgt_lang": ("target_lang", "target_language"),
}
_MEANINGS = {other: name for name, others in _OTHER_NAMES.items() for other in others}


@functools.lru_cache(1024)
def near_miss(key: str, known: frozenset[str]) -> str | None:
    """The one of `known` that `key` misspells or stands for, if any."""
    if _MEANINGS.get(key) in known:
        return _MEANINGS[key]
    names = [name for name in known if len(name) > 2]  # or else `uid` would be a miss of `id`
    close = difflib.get_close_matches(key, names, n=1, cutoff=_SIMILARITY)
    return close[0] if close else None
