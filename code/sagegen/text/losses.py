"""Finds the characters that a tokenizer loses: as unknown tokens, in its normalizer, or without a trace."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice

from sagegen.errors import CANNOT_READ, RequestError, quote
from sagegen.text.truncation import counted
from sagegen.text.vocabulary import Vocabulary

_MAX_LOST_SHARE = 0.1  # of a text's letters and digits
_MAX_LISTED = 20  # characters in a warning or an error
_MAX_PROBED = 32  # new characters in a text. With more, the whole text is read back
_MAX_REMEMBERED = 1 << 16
_UNASSIGNED = "\U0010fffd"  # a character that no vocabulary has
# Raised and lowered digits, and fractions. Where a tokenizer flattens them, 10⁶ becomes 106.
_SMALL_DIGITS = "¹²³⁰⁴-⁻₀-₋¼-¾⅐-⅞"
_SMALL_DIGIT = re.compile(f"[{_SMALL_DIGITS}]")
_NUMBER_WITH_SMALL_DIGITS = re.compile(f"(?<![0-9])[0-9]+[{_SMALL_DIGITS}]+")


class Losses:
    """Checks prompts for characters that the model would never see. Safe to use from many threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._unknown = vocabulary.unknown
        if self._unknown is None:  # a tokenizer may use one without naming it, or borrow its end token
            [tokens] = vocabulary.encode([_UNASSIGNED])
            self._unknown = next((token for token in tokens if token in vocabulary.special), None)
        # The characters that never vanish without an unknown token in their place.
        self._traceable_ascii = bytes(code for code in range(128) if not self._vanishes(chr(code)))
        self._traceable: set[str] = set()

    def are_possible(self, text: str, tokens: list[int]) -> bool:
        """Returns whether a prompt may have lost characters, so that `check` is worth running.

        It is quick, and False for nearly all prompts that lose nothing.
        """
        if self._unknown is not None and self._unknown in tokens:
            return True
        untested = text.encode(errors="ignore").translate(None, self._traceable_ascii).decode()
        if self._traceable.issuperset(untested):
            return False
        new_characters = set(untested) - self._traceable
        for character in islice(new_characters, _MAX_PROBED):
            if self._vanishes(character):
                return True
            if len(self._traceable) < _MAX_REMEMBERED:
                self._traceable.add(character)
        return len(new_characters) > _MAX_PROBED

    def check(self, texts: Mapping[str, str]) -> list[str]:
        """Returns warnings that list what these texts lose, if anything. Their keys name them.

        Raises RequestError if any one of them loses too much.
        """
        total: Counter[str] = Counter()
        for name, text in texts.items():
            lost = self._lost_characters(text)
            if lost:
                _refuse_large_loss(name, text, lost)
                total += lost
        warnings = self._warn_of_changed_numbers(texts.values())
        if total:
            number = counted(total.total(), "character")
            listing = _list_characters(total)
            warnings.append(
                f"The model did not see {number} of the prompt, lost in its tokenizer: {listing}."
            )
        return warnings

    def _warn_of_changed_numbers(self, texts: Iterable[str]) -> list[str]:
        """Returns a warning for the numbers whose exponent or fraction joins their other digits, if any."""
        numbers = dict.fromkeys(
            number for text in texts for number in _NUMBER_WITH_SMALL_DIGITS.findall(text)
        )
        changes = []
        for number in islice(numbers, _MAX_LISTED):
            read_back = self._read_back(number)[0].strip()
            if read_back != number:
                changes.append(f"{quote(number)} as {quote(read_back)}")
        if not changes:
            return []
        return [f"The model's tokenizer reads {', '.join(changes)}. Write such a number as 10^6 or 1 1/2."]

    def _vanishes(self, character: str) -> bool:
        """Returns whether the tokenizer loses or flattens this character with no unknown token to show it."""
        if _SMALL_DIGIT.match(character):
            return self._read_back(character)[0].strip() != character
        [tokens] = self._vocabulary.encode([character])
        return self._unknown not in tokens and bool(self._lost_characters(character))

    def _lost_characters(self, text: str) -> Counter[str]:
        """Counts the characters that do not come back from a text's tokens."""
        read_back, has_unknown = self._read_back(text)
        sent = _count_base_characters(text)
        received = _count_base_characters(read_back)
        if not has_unknown and received.total() >= sent.total():
            return Counter()  # at most replaced, as a curly quotation mark is by a straight one
        missing = sent - received
        lost: Counter[str] = Counter()
        # Letters with accents come first, so that a lost "ř" is not taken for a lost "r".
        characters = Counter(unicodedata.normalize("NFC", text))
        for character in sorted(characters, key=lambda character: -len(_base_form(character))):
            parts = Counter(_base_form(character))
            number = min([characters[character], *(missing[part] // size for part, size in parts.items())])
            if parts and number:
                lost[character] = number
                missing.subtract({part: size * number for part, size in parts.items()})
        return lost + missing  # which still holds any accents that were taken off their letters

    def _read_back(self, text: str) -> tuple[str, bool]:
        """Returns what a text's known tokens decode to, and whether it has any unknown tokens."""
        vocabulary = self._vocabulary
        tokenizer = vocabulary.tokenizer
        if tokenizer.is_fast:
            [tokens] = vocabulary.encode([text])
            known = [token for token in tokens if token != self._unknown]
            return vocabulary.decode(known), len(known) < len(tokens)
        # Marian may decode ids by another vocabulary than the one that encodes.
        pieces = tokenizer.tokenize(text)
        known = [piece for piece in pieces if tokenizer.convert_tokens_to_ids(piece) != self._unknown]
        return tokenizer.convert_tokens_to_string(known), len(known) < len(pieces)


def _base_form(character: str) -> str:
    """Returns a character without what may change harmlessly: its case, width and composition.

    Nothing is left of blanks, or of invisible hints such as a soft hyphen or an emoji's variation selector.
    """
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(part for part in parts if not _is_blank(part))


def _is_blank(character: str) -> bool:
    """Returns whether the character is white space, or an invisible hint."""
    is_selector = "\ufe00" <= character <= "\ufe0f"
    return character.isspace() or is_selector or unicodedata.category(character) == "Cf"


def _count_base_characters(text: str) -> Counter[str]:
    """Counts the characters of the text, once each is in its `_base_form`."""
    parts: Counter[str] = Counter()
    for character, number in Counter(text).items():
        for part in _base_form(character):
            parts[part] += number
    return parts


def _refuse_large_loss(name: str, text: str, lost: Counter[str]) -> None:
    """Raises RequestError if the text loses over a tenth of its letters and digits, or all that it has."""
    characters = Counter(unicodedata.normalize("NFC", text))
    letters = sum(number for character, number in characters.items() if character.isalnum())
    lost_letters = sum(number for character, number in lost.items() if character.isalnum())
    if lost_letters > letters * _MAX_LOST_SHARE:
        amount = f"{lost_letters:,} of its {letters:,} letters and digits, which is more than a tenth"
    elif not any(_base_form(character) for character in characters - lost):
        amount = "all of its characters"
    else:
        return
    raise RequestError(
        f"{CANNOT_READ} {name}: its tokenizer loses {amount}: {_list_characters(lost)}. "
        "Write the text without them, or use a model that knows them."
    )


def _list_characters(characters: Counter[str]) -> str:
    """Returns the most frequent of these characters, quoted, for a message."""
    listing = ", ".join(repr(character) for character, _ in characters.most_common(_MAX_LISTED))
    if len(characters) > _MAX_LISTED:
        return f"{listing} and {len(characters) - _MAX_LISTED:,} others"
    return listing
