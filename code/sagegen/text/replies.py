"""Splits a chat's reply, as it comes, into its reasoning, its content and its tool calls."""

from dataclasses import dataclass, field
from typing import Literal

from sagegen.text.partial_match import start_of_possible_match
from sagegen.text.tool_calls import FORMATS, Call, Schemas, read_calls
from sagegen.types import ReplyFormat

_BARE_CALLS = ("{", "<|python_tag|>")  # how a call starts in a format that has no marker
_Part = Literal["start", "reasoning", "content", "calls"]  # at the start, reasoning may still open


@dataclass
class Reply:
    """The parts of a reply, or of one piece of a streamed reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """Splits one reply into its parts, piece by piece.

    However the text is cut into pieces, their parts join to the same reply. Calls come with the last.
    """

    def __init__(self, format: ReplyFormat, schemas: Schemas) -> None:
        self._schemas = schemas
        self._begin, self._end = format.reasoning
        self._opener = FORMATS[format.calls].opener if format.calls else None  # "" if calls have no marker
        self._part: _Part = "content"
        if format.in_reasoning:
            self._part = "reasoning"
        elif self._begin:
            self._part = "start"
        self._held = ""  # the text that has not been returned yet
        self._is_fresh = True  # until the part has given any text
        self._trims = format.in_reasoning  # the blanks around reasoning belong to its markers

    def add(self, text: str, last: bool) -> Reply:
        """Takes the reply's next piece of text, and returns what has become certain with it."""
        self._held += text
        reply = Reply()
        if self._part == "start":
            self._find_reasoning(last)
        if self._part == "reasoning":
            reply.reasoning = self._take_reasoning(last)
        if self._part == "content" and self._opener == "" and self._is_fresh:
            start = self._held.lstrip()
            if start.startswith(_BARE_CALLS):
                self._part = "calls"
            elif start and not last and any(opener.startswith(start) for opener in _BARE_CALLS):
                return reply  # it may yet become a call
        if self._part == "content":
            reply.content = self._take_until(self._opener, last, "calls")
        if self._part == "calls" and last:
            self._add_calls(reply)
        return reply

    def _find_reasoning(self, last: bool) -> None:
        """Decides whether the reply starts with reasoning or with content, once enough text has come."""
        start = self._held.lstrip()
        if start.startswith(self._begin):
            self._part = "reasoning"
            self._held = start.removeprefix(self._begin)
            self._trims = True
        elif last or not self._begin.startswith(start):
            self._part = "content"

    def _take_reasoning(self, last: bool) -> str:
        """Removes and returns the held text that is certain to be reasoning, and drops its closing marker."""
        reasoning = self._take_until(self._end, last, "content")
        if self._part == "content":
            self._held = self._held.lstrip().removeprefix(self._end)
            self._is_fresh = True
        return reasoning

    def _take_until(self, marker: str | None, last: bool, next_part: _Part) -> str:
        """Removes and returns the held text that is certain to lie before `marker` and the blanks next to it.

        If the marker itself has come, the parser moves on to `next_part`.
        """
        text = self._held
        if self._is_fresh and self._trims:
            text = text.lstrip()
        if marker and marker in text:
            certain = text[: text.index(marker)].rstrip()
            self._part = next_part
        elif last or marker is None:
            certain = text
        else:
            certain = text[: start_of_possible_match(text, [marker])].rstrip()
        self._held = text[len(certain) :]
        if certain:
            self._is_fresh = False
        return certain

    def _add_calls(self, reply: Reply) -> None:
        """Reads the held text's calls into the reply. Whatever is no call is added to its content."""
        reply.calls, rest = read_calls(self._held, self._opener or "", self._schemas)
        if reply.calls:
            rest = rest.rstrip()
        if self._is_fresh and (reply.calls or self._trims):
            rest = rest.lstrip()
        reply.content += rest
