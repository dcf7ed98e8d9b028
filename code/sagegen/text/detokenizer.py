"""Turns generated tokens into text as they come, never showing what a later token could take back."""

from collections.abc import Collection, Iterator, Sequence

from sagegen.text.held_text import HeldText, Replacement
from sagegen.text.templates import ESCAPES
from sagegen.text.vocabulary import Vocabulary

_UNFINISHED = "\ufffd"  # how part of a character decodes
_CONTEXT_TOKENS = 8
_MAX_UNFINISHED_TOKENS = 16
# transformers' clean_up_tokenization_spaces, in its order.
_CLEAN_UPS = [
    *((f" {mark}", mark) for mark in ".?!,"),
    (" ' ", "'"),
    *((f" {ending}", ending) for ending in ("n't", "'m", "'s", "'ve", "'re")),
]


class Detokenizer:
    """Decodes one sequence's tokens as they come, into one piece of text for each token."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stops: Sequence[str],
        unescape: bool,
        clean_up: bool,
        show_special: bool = False,
        markers: Collection[int] = (),
        hidden: Collection[int] = (),
    ) -> None:
        """Starts an empty text, which ends before the first of the `stops` that it meets.

        `prompt` is what the text continues, if anything: it decides whether a first space shows. `unescape`
        undoes the setting escape_whitespace, and `clean_up` is transformers' clean_up_tokenization_spaces.

        Special tokens give no text, unless `show_special` is set or they are among the `markers`. `hidden`
        are plain tokens that count as special.
        """
        self._vocabulary = vocabulary
        self._skipped: Collection[int] = vocabulary.special
        if show_special:
            self._skipped = ()
        elif hidden:
            self._skipped = {*vocabulary.special, *hidden}
        self._markers = markers
        self._replacements: list[Replacement] = []
        if clean_up:
            self._replacements += _CLEAN_UPS
        if unescape:
            self._replacements += [(escaped, plain) for plain, escaped in ESCAPES.items()]
        self._held: HeldText | None = None
        if self._replacements or stops:
            self._held = HeldText(self._replacements, stops)

        # A token's text depends on those before it, so a window of recent tokens is decoded each time.
        context = tuple(token for token in prompt[-_CONTEXT_TOKENS:] if token not in self._skipped)
        while context and vocabulary.decode(context).startswith(_UNFINISHED):
            context = context[1:]
        self._restart_window(context)

    @property
    def stopped(self) -> bool:
        """Returns whether the text has met a stop string."""
        return self._held is not None and self._held.stopped

    def fork(self) -> "Detokenizer":
        """Returns a copy that goes on from the same text, independently of this one."""
        twin = object.__new__(Detokenizer)  # copy.copy takes ten times as long
        twin.__dict__ = self.__dict__.copy()
        if self._held:  # the only field that is changed in place
            twin._held = self._held.fork()
        return twin

    def add(self, token: int, last: bool) -> list[str]:
        """Takes the next token, and returns the pieces that have become certain: as a rule just its own.

        A token is held back while its text may be the start of a stop string or a replacement, and the `last`
        token releases all. A character that takes several tokens is in the piece of the last of them.
        """
        text = ""
        if token not in self._skipped or token in self._markers:
            text = self._decode_next(token)
        if self._held is None:
            return [text]
        self._held.add(text)
        return self._held.release(last)

    def rest(self) -> list[str]:
        """Returns the pieces that are still held back, for a sequence that ends without another token."""
        if self._held is None:
            return []
        return self._held.release(last=True)

    def pieces_of(self, tokens: Sequence[int]) -> Iterator[str]:
        """Yields the piece of each token of a whole text. This object stays as it is."""
        fork = self.fork()
        for count, token in enumerate(tokens, 1):
            yield from fork.add(token, last=count == len(tokens))

    def text_of(self, tokens: Sequence[int]) -> str:
        """Returns the text that `pieces_of` would join to, decoded at once. It looks for no stop strings."""
        shown = [token for token in tokens if token not in self._skipped or token in self._markers]
        text = self._vocabulary.decode([*self._window, *shown])
        if _UNFINISHED in text:  # how broken bytes read depends on where the text is cut
            return "".join(self.pieces_of(tokens))
        text = text[self._num_chars_shown :]
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text

    def _decode_next(self, token: int) -> str:
        """Adds a token to the window, and returns the characters that it completes.

        The window holds some tokens whose text has been shown, as context, and then the new ones. Once all of
        its text is shown, the new tokens become the next window's context.
        """
        self._window += (token,)
        decoded = self._vocabulary.decode_window(self._window)
        finished = decoded.rstrip(_UNFINISHED)
        new_tokens = self._window[self._num_context_tokens :]
        has_waited_long = len(new_tokens) >= _MAX_UNFINISHED_TOKENS
        if has_waited_long and finished != decoded and len(finished) <= self._num_chars_shown:
            finished = decoded  # these bytes will never make a character
        text = finished[self._num_chars_shown :]
        if finished == decoded and text:
            self._restart_window(new_tokens)
        else:
            self._num_chars_shown += len(text)
        return text

    def _restart_window(self, context: tuple[int, ...]) -> None:
        """Starts a new window from tokens whose text has been shown already."""
        self._window = context
        self._num_context_tokens = len(context)
        self._num_chars_shown = len(self._vocabulary.decode_window(context))
