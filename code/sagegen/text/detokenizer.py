"""Turns generated tokens into text as they come, never showing what a later token could take back."""

from collections.abc import Collection, Sequence

from sagegen.text.partial_match import start_of_possible_match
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
    """The text of one sequence. Its fields hold only immutable values, so a shallow copy is a fork."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stops: Sequence[str],
        unescape: bool,
        clean_up: bool,
        show_special: bool = False,
        markers: Collection[int] = (),
    ) -> None:
        """`prompt` is what the text continues, if anything: it decides whether a first space shows.

        `markers` are special tokens that show in any case.
        """
        self.stopped = False
        self._vocabulary, self._stops = vocabulary, tuple(stops)
        self._skipped = {} if show_special else vocabulary.special
        self._markers = markers
        unescapes = [(escaped, plain) for plain, escaped in ESCAPES.items()]
        self._replacements = (*(_CLEAN_UPS if clean_up else ()), *(unescapes if unescape else ()))
        self._held = ("",) * (len(self._replacements) + 1)  # by each replacement, then by the stop strings

        # A token's text depends on those before it, so a window of recent tokens is decoded each time.
        context = tuple(token for token in prompt[-_CONTEXT_TOKENS:] if token not in self._skipped)
        while context and vocabulary.decode(context).startswith(_UNFINISHED):
            context = context[1:]
        self._restart(context)

    def fork(self) -> "Detokenizer":
        twin = object.__new__(Detokenizer)  # copy.copy takes ten times as long
        twin.__dict__ = self.__dict__.copy()
        return twin

    def add(self, token: int, last: bool) -> str:
        """The text that is now certain. The `last` token releases all but an unfinished character."""
        text = "" if token in self._skipped and token not in self._markers else self._decode(token)
        if not (self._replacements or self._stops):
            return text
        held = []
        for (old, new), waiting in zip(self._replacements, self._held, strict=False):
            *parts, rest = (waiting + text).split(old)
            certain = len(rest) if last else start_of_possible_match(rest, [old])
            text = new.join([*parts, rest[:certain]])
            held.append(rest[certain:])

        text = self._held[-1] + text
        if found := [text.find(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        certain = len(text) if last else start_of_possible_match(text, self._stops)
        self._held = (*held, text[certain:])
        return text[:certain]

    def pieces_of(self, tokens: Sequence[int]) -> list[str]:
        """The text that each of a whole answer's tokens brings. This object stays as it is."""
        fork = self.fork()
        return [fork.add(token, last=count == len(tokens)) for count, token in enumerate(tokens, 1)]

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
