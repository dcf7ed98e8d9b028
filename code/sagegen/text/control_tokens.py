"""Keeps the users' text in a template from being read as control tokens.

A mark goes around every character of the users' text before the template sees it. So a control token that
the result spells without a break holds none of their characters. Marks never reach the tokenizer.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, groupby, pairwise
from typing import Any

from sagegen.text.vocabulary import Vocabulary
from sagegen.types import Message

MARK = "\ud800"  # half of a surrogate pair, which no valid text holds
ESCAPED_MARK = "\\ud800"  # as a template writes it in ASCII JSON, or in a printed list
_SOURCE_TAG = "\ud801"  # for the control tokens in a template's source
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
    """Returns the text without the marks that `mark` put in."""
    return text.replace(MARK, "")


class ControlTokens:
    """Finds a model's control tokens in text, and encodes marked text so that users cannot spell one.

    They are the special tokens, and the added ones that serve as markers without that flag.
    """

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        added = {token: entry.content for token, entry in vocabulary.tokenizer.added_tokens_decoder.items()}
        markers = {token: text for token, text in added.items() if _is_marker(text, template)}
        # A lone character or a blank has no other spelling, as when "!" is borrowed for padding.
        self._texts = {
            token: text for token, text in (vocabulary.special | markers).items() if len(text.strip()) > 1
        }
        self.ids = {text: token for token, text in self._texts.items()}
        pattern = _trie_pattern(self.ids) or "(?!)"  # with no control tokens, it matches nothing
        self._pattern = re.compile(f"({pattern})")
        self._guarded_ids = self._texts.keys() - {vocabulary.unknown}  # ordinary text gives that one too
        self._template_words = _words(template) - _words(" ".join(self.ids))
        [self._anchor] = vocabulary.encode([_ANCHOR])
        self._cached_letter_tokens = functools.cache(self._letter_tokens)

    def find(self, text: str) -> list[str]:
        """Returns the control tokens that a text spells, in order."""
        return self._pattern.findall(text)

    def break_up(self, text: str, filler: str, spared: Collection[str] = ()) -> str:
        """Puts `filler` after the first character of each control token, but for the `spared` ones."""

        def broken(match: re.Match[str]) -> str:
            """Returns the matched token with the filler in it, unless it is spared."""
            token = match[0]
            if token in spared:
                return token
            return token[0] + filler + token[1:]

        return self._pattern.sub(broken, text)

    def mark_message(self, message: Message) -> Message:
        """Returns the message with all but its role marked. That was checked to be one of the template's."""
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

    def _mark_function(self, tool_or_call: Mapping[str, Any]) -> dict[str, Any]:
        """Marks a tool or a call, but not the keys that OpenAI's form gives all of them."""
        function = {}
        for key, value in tool_or_call["function"].items():
            if key not in ("name", "description", "parameters", "arguments"):
                key = self._mark_data(key)
            function[key] = self._mark_data(value)
        marked = {**tool_or_call, "function": function}
        if "id" in tool_or_call:
            marked["id"] = mark(tool_or_call["id"])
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
        return self.break_up(source, _SOURCE_TAG)

    def mark_untagged(self, text: str, spared: Collection[str]) -> str:
        """Turns the output of a source from `tag_source` into marked text.

        The template's own tokens lose their tags. Any other control token is broken up, unless it is
        `spared`.
        """
        return self.break_up(text, MARK, spared).replace(_SOURCE_TAG, "")

    def encode(self, marked: str) -> list[int]:
        """Returns the tokens of a marked text, in which only an unbroken control token becomes one.

        They are exactly the tokenizer's, unless those hold a control token that `marked` does not spell.
        """
        text = unmark(marked)
        allowed = self.find(marked)
        if self.find(text) == allowed:
            [tokens] = self._vocabulary.encode([text])
            if Counter(self._texts[token] for token in tokens if token in self._guarded_ids) <= Counter(
                allowed
            ):
                return tokens
        return self._encode_in_pieces(marked)

    def _encode_in_pieces(self, marked: str) -> list[int]:
        """Encodes a marked text piece by piece, cut so that no user's text can form a control token."""
        pieces = list(self._pieces(marked))
        texts = list({lead + text for lead, text in pieces})
        encoded = dict(zip(texts, self._vocabulary.encode(texts), strict=True))
        tokens = []
        for lead, text in pieces:
            piece_tokens = encoded[lead + text]
            if lead == _ANCHOR:
                piece_tokens = self._without_anchor(piece_tokens, text)
            elif lead:
                tokens.append(piece_tokens[0])
                piece_tokens = piece_tokens[1:]
            for token in piece_tokens:
                # A normalizer can still make one, as T5's does of full-width brackets.
                if token in self._guarded_ids:
                    tokens += self._cached_letter_tokens(token)
                else:
                    tokens.append(token)
        return tokens

    def _pieces(self, marked: str) -> Iterator[tuple[str, str]]:
        """Yields each piece's lead and its unmarked text.

        The text is cut before the template's control tokens, and inside those that users spelled. A piece's
        lead is the control token before it, the anchor if it starts inside a user's, or else nothing.
        """
        parts = ["", *self._pattern.split(marked)]
        for control, stretch in zip(parts[::2], parts[1::2], strict=True):
            text = unmark(stretch)
            cuts = [0, *(match.start() + 1 for match in self._pattern.finditer(text)), len(text)]
            for start, end in pairwise(cuts):
                lead = _ANCHOR if start else control
                yield lead, text[start:end]

    def _without_anchor(self, tokens: list[int], text: str) -> list[int]:
        """Strips the anchor's tokens off those of anchor + `text`.

        If the two merged, it encodes `text` alone.
        """
        size = len(self._anchor)
        if tokens[:size] == self._anchor:
            return tokens[size:]
        return self._vocabulary.encode([text])[0]

    def _letter_tokens(self, token: int) -> list[int]:
        """Returns ordinary tokens that spell a control token's text, a letter at a time."""
        letters = list(self._texts[token])
        return list(chain.from_iterable(self._vocabulary.encode(letters)))


def _words(text: str) -> set[str]:
    """Returns the text's words in lower case."""
    return set(re.findall(r"\w+", text.lower()))


def _is_marker(text: str, template: str) -> bool:
    """Returns whether an added token with this text marks a chat's structure, as `<tool_call>` does.

    Other added tokens are ordinary text: runs of spaces, HTML tags, a field's own words.
    """
    if re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", text):  # a template may put these together from a role
        return True
    return text in template and not text.isalnum() and any(map(str.isalpha, text))


def _trie_pattern(words: Collection[str]) -> str:
    """Returns a regular expression that matches the longest of these words, or "" if there are none.

    As a trie it takes no longer for a thousand words than for ten.
    """
    branches = [
        re.escape(initial) + _trie_pattern([word[1:] for word in group])
        for initial, group in groupby(sorted(filter(None, words)), key=lambda word: word[0])
    ]
    if not branches:
        return ""
    pattern = f"(?:{'|'.join(branches)})"
    if "" in words:  # a word ends here, so the rest is optional
        pattern += "?"
    return pattern
