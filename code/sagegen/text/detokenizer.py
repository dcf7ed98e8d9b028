"""Turns generated tokens into text as they come, never showing what a later token could take back."""

from collections.abc import Collection, Iterator, Sequence

from sagegen.text.held_text import HeldText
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
    """The text of one sequence, as one piece for each token."""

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
        """`prompt` is what the text continues, if anything: it decides whether a first space shows.

        `markers` are special tokens that show in any case. `hidden` are plain tokens that count as special.
        """
        self._vocabulary = vocabulary
        self._skipped: Collection[int] = vocabulary.special
        if show_special:
            self._skipped = ()
        elif hidden:
            self._skipped = {*vocabulary.special, *hidden}
        self._markers = markers
        unescapes = [(escaped, plain) for plain, escaped in ESCAPES.items()]
        self._replacements = (*(_CLEAN_UPS if clean_up else ()), *(unescapes if unescape else ()))
        self._held = HeldText(self._replacements, stops) if self._replacements or stops else None

        # A token's text depends on those before it, so a window of recent tokens is decoded each time.
        context = tuple(token for token in prompt[-_CONTEXT_TOKENS:] if token not in self._skipped)
        while context and vocabulary.decode(context).startswith(_UNFINISHED):
            context = context[1:]
        self._restart(context)

    @property
    def stopped(self) -> bool:
        """Whether the text has met a stop string."""
        return self._held is not None and self._held.stopped

    def fork(self) -> "Detokenizer":
        twin = object.__new__(Detokenizer)  # copy.copy takes ten times as long
        twin.__dict__ = self.__dict__.copy()
        twin._held = self._held and self._held.fork()  # the only field that is changed in place
        return twin

    def add(self, token: int, last: bool) -> list[str]:
        """The pieces of the tokens that are now certain, which as a rule is this one alone.

        A character that takes several tokens is in the piece of the last.
        """
        text = "" if token in self._skipped and token not in self._markers else self._decode(token)
        if self._held is None:
            return [text]
        self._held.add(text)
        return self._held.release(last)

    def rest(self) -> list[str]:
        """The pieces that are still held, for a sequence that ends without another token."""
        return self._held.release(last=True) if self._held else []

    def pieces_of(self, tokens: Sequence[int]) -> Iterator[str]:
        """The piece of each of a whole text's tokens. This object stays as it is."""
        fork = self.fork()
        for count, token in enumerate(tokens, 1):
            yield from fork.add(token, last=count == len(tokens))

    def text_of(self, tokens: Sequence[int]) -> str:
        """What `pieces_of` joins to, decoded at once. There are no stop strings."""
        shown = [token for token in tokens if token not in self._skipped or token in self._markers]
        text = self._vocabulary.decode([*self._window, *shown])
        if _UNFINISHED in text:  # how broken bytes read depends on where the text is cut
            return "".join(self.pieces_of(tokens))
        text = text[self._shown :]
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text

    def _decode(self, token: int) -> str:
        self._window += (token,)
        decoded = self._vocabulary.decode_window(self._window)
        whole = decoded.rstrip(_UNFINISHED)
        pending = self._window[self._context :]
        if len(pending) >= _MAX_UNFINISHED_TOKENS and whole != decoded and len(whole) <= self._shown:
            whole = decoded  # these bytes will never make a character
        text = whole[self._shown :]
        if whole == decoded and text:
            self._restart(pending)
        else:
            self._shown += len(text)
        return text

    def _restart(self, context: tuple[int, ...]) -> None:
        self._window, self._context = context, len(context)
        self._shown = len(self._vocabulary.decode_window(context))
