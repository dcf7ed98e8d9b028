"""Keeps the users' text in a template from being read as control tokens.

A mark goes around every character of the users' text before the template sees it. So a control token that
the result spells without a break holds none of their characters. Marks never reach the tokenizer.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Message

MARK = "\ud800"  # half of a surrogate pair, which no valid text holds
ESCAPED_MARK = "\\ud800"  # as a template writes it in ASCII JSON, or in a printed list
_OWN_MARK = "\ud801"  # for the control tokens in a template's source
# SentencePiece starts a text with a space. So a piece from mid-text follows this, which merges with nothing.
_ANCHOR = "\u2603"


def mark(text: str) -> str:
    """Puts a mark around each character. Blanks at the ends get none, so that a template can trim them."""
    trimmed = text.strip()
    if not trimmed:
        return text
    before, _, after = text.partition(trimmed)
    return before + MARK + MARK.join(trimmed) + MARK + after


def unmark(text: str) -> str:
    return text.replace(MARK, "")


class ControlTokens:
    """The special tokens, and the added ones that serve as markers without that flag."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        added = {token: entry.content for token, entry in vocabulary.tokenizer.added_tokens_decoder.items()}
        markers = {token: text for token, text in added.items() if _is_marker(text, template)}
        # A lone character or a blank has no other spelling, as when "!" is borrowed for padding.
        self._texts = {
            token: text for token, text in (vocabulary.special | markers).items() if len(text.strip()) > 1
        }
        self.ids = {text: token for token, text in self._texts.items()}
        self._spelled = re.compile(f"({_any_of(self.ids) or '(?!)'})")
        self._ids = self._texts.keys() - {vocabulary.unknown}  # ordinary text gives that one too
        self._template_words = _words(template) - _words(" ".join(self.ids))
        [self._anchor] = vocabulary.encode([_ANCHOR])
        self._letters = functools.cache(self._letter_by_letter)

    def find(self, text: str) -> list[str]:
        """The control tokens that a text spells, in order."""
        return self._spelled.findall(text)

    def break_up(self, text: str, filler: str, spared: Collection[str] = ()) -> str:
        """Puts `filler` after the first character of each control token, but for the `spared` ones."""

        def broken(match: re.Match[str]) -> str:
            token = match[0]
            if token in spared:
                return token
            return token[0] + filler + token[1:]

        return self._spelled.sub(broken, text)

    def mark_message(self, message: Message) -> Message:
        """Marks all but the role, which has been checked to be one of the template's own."""
        marked = dict(message)
        for key, value in message.items():
            if key == "tool_calls":
                marked[key] = [self._mark_function(call) for call in value]
            elif key != "role":
                marked[key] = mark(value)
        return marked

    def mark_variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Marks the values of a template's variables, with `tools` among them."""
        marked = {}
        for name, value in variables.items():
            if name == "tools":
                marked[name] = [self._mark_function(tool) for tool in value]
            else:
                marked[name] = self._mark_data(value)
        return marked

    def _mark_function(self, holder: Mapping[str, Any]) -> dict[str, Any]:
        """Marks a tool or a call, but not the keys that OpenAI's form gives all of them."""
        function = {}
        for key, value in holder["function"].items():
            if key not in ("name", "description", "parameters", "arguments"):
                key = self._mark_data(key)
            function[key] = self._mark_data(value)
        marked = {**holder, "function": function}
        if "id" in holder:
            marked["id"] = mark(holder["id"])
        return marked

    def _mark_data(self, data: Any) -> Any:
        """Marks the keys and texts of JSON data.

        A word of the template, such as `properties` or `high`, stays as it is, since the template looks
        for it. But one that is also a control token's word, as `tool_call` is, gets its marks.
        """
        if isinstance(data, Mapping):
            return {self._mark_data(key): self._mark_data(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self._mark_data(value) for value in data]
        if isinstance(data, str) and data.lower() not in self._template_words:
            return mark(data)
        return data

    def tag_source(self, source: str) -> str:
        """Tags the control tokens in a template's source, which tells them from any others in its output."""
        return self.break_up(source, _OWN_MARK)

    def mark_untagged(self, text: str, spared: Collection[str]) -> str:
        """Turns what a tagged source wrote into marked text."""
        return self.break_up(text, MARK, spared).replace(_OWN_MARK, "")

    def encode(self, marked: str) -> list[int]:
        """Exactly the tokenizer's tokens, unless they hold a control token that `marked` does not spell."""
        text = unmark(marked)
        allowed = self.find(marked)
        if self.find(text) == allowed:
            [tokens] = self._vocabulary.encode([text])
            if Counter(self._texts[token] for token in tokens if token in self._ids) <= Counter(allowed):
                return tokens
        return self._encode_in_pieces(marked)

    def _encode_in_pieces(self, marked: str) -> list[int]:
        pieces = list(self._pieces(marked))
        texts = list({control + text for control, text in pieces})
        encoded = dict(zip(texts, self._vocabulary.encode(texts), strict=True))
        tokens = []
        for control, text in pieces:
            found = encoded[control + text]
            if control == _ANCHOR:
                found = self._without_anchor(found, text)
            elif control:
                tokens.append(found[0])
                found = found[1:]
            for token in found:
                # A normalizer can still make one, as T5's does of full-width brackets.
                tokens += self._letters(token) if token in self._ids else [token]
        return tokens

    def _pieces(self, marked: str) -> Iterator[tuple[str, str]]:
        """Each piece's lead and text, cut before the template's control tokens and inside the users'."""
        parts = ["", *self._spelled.split(marked)]
        for control, stretch in zip(parts[::2], parts[1::2], strict=True):
            text = unmark(stretch)
            cuts = [0, *(match.start() + 1 for match in self._spelled.finditer(text)), len(text)]
            for start, end in pairwise(cuts):
                yield _ANCHOR if start else control, text[start:end]

    def _without_anchor(self, tokens: list[int], text: str) -> list[int]:
        size = len(self._anchor)
        return tokens[size:] if tokens[:size] == self._anchor else self._vocabulary.encode([text])[0]

    def _letter_by_letter(self, token: int) -> list[int]:
        return [one for letter in self._vocabulary.encode(list(self._texts[token])) for one in letter]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _is_marker(text: str, template: str) -> bool:
    """Other added tokens are ordinary text: runs of spaces, HTML tags, a field's own words."""
    if re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", text):  # a template may put these together from a role
        return True
    return text in template and not text.isalnum() and any(map(str.isalpha, text))


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest of them. As a trie it takes no longer for a thousand words than for ten."""
    branches = [
        re.escape(initial) + _any_of([word[1:] for word in group])
        for initial, group in groupby(sorted(filter(None, words)), key=lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)}){'?' if '' in words else ''}" if branches else ""
