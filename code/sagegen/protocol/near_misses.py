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
        # Each has a key's letters, and the name that they mean.
        self._other_forms: dict[str, str] = {}  # beginnings, plurals and other servers' names
        self._missing_a_letter: dict[str, str] = {}
        # The shortest comes last, so it wins a spelling that several share.
        longest_first = sorted(self._names, key=lambda letters: (-len(letters), letters))
        for letters in longest_first:
            name = self._names[letters]
            self._missing_a_letter.update(dict.fromkeys(_without_each_letter(letters), name))
            self._other_forms.update({letters[:end]: name for end in range(_LONG, len(letters))})
            self._other_forms.update({_letters(other): name for other in _OTHER_NAMES.get(name, ())})
            self._other_forms[letters + "s"] = name

    def intended_name(self, key: str) -> str | None:
        """Returns the name that `key` spells, shortens, or misses by one letter, if any."""
        letters = _letters(key)
        if len(letters) > _LONGEST:
            return None
        name = self._names.get(letters) or self._other_forms.get(letters)
        if name:
            return name
        if len(letters) >= _LONG and letters in self._missing_a_letter:
            return self._missing_a_letter[letters]
        for shorter in _without_each_letter(letters):
            if len(shorter) >= _LONG and shorter in self._names:  # one too many
                return self._names[shorter]
            name = self._missing_a_letter.get(shorter)  # a wrong one, or two swapped
            if name and (len(letters) >= _LONG or "_" in name):
                return name
        return None


_spellings_of = functools.lru_cache(16)(_Spellings)  # each shape of body has its own few sets of names


def near_miss(key: str, names: frozenset[str]) -> str | None:
    """Returns the one of `names` that `key` was meant as, if any."""
    return _spellings_of(names).intended_name(key)


def _letters(name: str) -> str:
    """Returns a name without its underscores."""
    return name.replace("_", "")


def _without_each_letter(letters: str) -> list[str]:
    """Returns every text that leaving one of the letters out gives."""
    return [letters[:place] + letters[place + 1 :] for place in range(len(letters))]
