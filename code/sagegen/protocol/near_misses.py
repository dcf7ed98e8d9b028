"""Tells a key that was meant as one of ours from one that only its sender cares about.

A request may have a million keys, so each costs only a few lookups.
"""

import functools

_LONG = 6  # letters. One letter more or less makes a shorter name another word: seed and speed
_LONGEST = 40
# Short forms, and other servers' names, that look too little like ours.
_OTHER_NAMES = {
    "adapter_id": ("adapter_name", "adapter_names", "lora", "lora_id", "lora_name", "lora_path"),
    "model": ("model_id", "model_name"),
    "max_new_tokens": (
        "max_gen_len",
        "max_output_tokens",
        "max_tokens_to_sample",
        "n_predict",
        "num_predict",
    ),
    "num_beams": ("beam_size", "beam_width", "beams"),
    "stop": ("stop_token", "stop_tokens", "stop_words"),
    "eos_token_id": ("stop_token_ids",),
    "grammar": ("guided_choice", "guided_json", "guided_regex", "json_schema", "structured_outputs"),
    "repetition_penalty": ("repeat_penalty",),
    "seed": ("random_seed",),
    "stream": ("streaming",),
    "temperature": ("temp",),
    "src_lang": ("source_lang", "source_language"),
    "tgt_lang": ("target_lang", "target_language"),
}


class _Spellings:
    """The ways in which some names are mistyped or shortened."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names = {_letters(name): name for name in names if len(name) > 2}  # `n` is no sign
        self._whole: dict[str, str] = {}  # a key, without its underscores, and the name that it means
        self._less_one: dict[str, str] = {}  # each name less one letter
        for letters, name in sorted(
            self._names.items(), key=lambda pair: (-len(pair[0]), pair)
        ):  # shortest last
            self._less_one.update(dict.fromkeys(_less_one(letters), name))
            self._whole.update({letters[:end]: name for end in range(_LONG, len(letters))})
            self._whole.update({_letters(other): name for other in _OTHER_NAMES.get(name, ())})
            self._whole[letters + "s"] = name

    def meant(self, key: str) -> str | None:
        """The name that `key` spells, shortens, or misses by one letter, if any."""
        letters = _letters(key)
        if len(letters) > _LONGEST:
            return None
        if name := self._names.get(letters) or self._whole.get(letters):
            return name
        if len(letters) >= _LONG and letters in self._less_one:  # a letter is missing
            return self._less_one[letters]
        for shorter in _less_one(letters):
            if len(shorter) >= _LONG and shorter in self._names:  # one too many
                return self._names[shorter]
            name = self._less_one.get(shorter)  # a wrong one, or two swapped
            if name and (len(letters) >= _LONG or "_" in name):
                return name
        return None


_spellings_of = functools.lru_cache(16)(_Spellings)  # each shape of body has its own few sets of names


def near_miss(key: str, names: frozenset[str]) -> str | None:
    """The one of `names` that `key` was meant as, if any."""
    return _spellings_of(names).meant(key)


def _letters(name: str) -> str:
    return name.replace("_", "")


def _less_one(letters: str) -> list[str]:
    return [letters[:place] + letters[place + 1 :] for place in range(len(letters))]
