"""Makes a row's request from the columns that `--template` or `--column` names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sagegen.errors import RequestError, UnreadableBodyError, quote
from sagegen.parameters import normalize_key
from sagegen.protocol.records import unreadable
from sagegen.protocol.table_header import missing_column
from sagegen.service.base import body_for
from sagegen_deploy.tables.cells import Cell

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_CONTROL_TOKEN = re.compile(r"<\|[^<>\s]+\|>|</?s>|\[/?INST\]|<(start|end)_of_turn>")
_MAY_BE_TOKEN = re.compile(r"[<\[＜][^\s<\[＜]+[>\]＞]")


class PromptTemplate:
    """The text of `--template`, or the one column of `--column`."""

    def __init__(self, template: str | None, column: str | None, *, full_text: bool = False) -> None:
        """Finds the columns that are named; with neither argument there are none. Raises RequestError."""
        if column and template:
            raise RequestError("--column NAME is short for --template {NAME}; give only one.")
        self._parameters = {"return_full_text": full_text}
        self._text = template or ""
        self.columns = [match[1] for match in _PLACEHOLDER.finditer(self._text) if match[1] is not None]
        if column:
            self.columns = [column]
        if template is not None and not self.columns:
            raise RequestError("--template names no column. Write one in braces, as in {body}.")
        token = _CONTROL_TOKEN.search(self._text)
        if token:
            raise RequestError(
                f"--template gives plain text, in which {token[0]} is no control token. The model's chat "
                "template is used by itself. For another format, put such tokens in the setting "
                "prompt_template."
            )
        self._is_one_cell = not self._text or bool(_PLACEHOLDER.fullmatch(self._text))

    def places(self, headings: Sequence[str]) -> dict[str, int]:
        """Returns where each of `columns` is. Its exact spelling comes first. Raises UnreadableBodyError."""
        places = {}
        for name in self.columns:
            found = [place for place, heading in enumerate(headings) if heading == name]
            if not found:
                key = normalize_key(name)
                found = [place for place, heading in enumerate(headings) if normalize_key(heading) == key]
            if not found:
                raise UnreadableBodyError(missing_column([name], headings))
            if len(found) > 1:
                raise UnreadableBodyError(f"The header has two {quote(name)} columns; rename one.")
            places[name] = found[0]
        return places

    def request(self, cells: Mapping[str, Cell]) -> dict[str, Any]:
        """Returns the request for a row's cells in `columns`, or what stands for an unreadable record."""
        for name, cell in cells.items():
            if _is_chat(cell.value) and self._is_one_cell:
                return body_for(cell.value, self._parameters)
            if _is_chat(cell.value):
                return unreadable(
                    f"{quote(name)} holds a chat, which cannot go into a text. Send it with --column alone."
                )
            if isinstance(cell.value, list | tuple | dict):
                return unreadable(
                    f"{quote(name)} holds a list or an object, {quote(cell.value)}. A prompt needs text, or "
                    "a list of messages with role and content."
                )
            if cell.problem:
                return unreadable(cell.problem)
        if not any(cell.text.strip() for cell in cells.values()):
            return unreadable(f"The row has nothing in {', '.join(cells)}.")

        prompt = self._fill(cells)
        # Only where it can matter, since a script's own model or an older endpoint may not know the key.
        if _MAY_BE_TOKEN.search(prompt):
            return body_for(prompt, self._parameters | {"split_special_tokens": True})
        return body_for(prompt, self._parameters)

    def _fill(self, cells: Mapping[str, Cell]) -> str:
        """Returns the template with each placeholder replaced by its cell's text."""

        def text_for(match: re.Match[str]) -> str:
            """Returns what replaces a placeholder or a doubled brace."""
            if match[1] is None:  # a doubled brace
                return match[0][0]
            return cells[match[1]].text

        if self._is_one_cell:
            return cells[self.columns[0]].text
        return _PLACEHOLDER.sub(text_for, self._text)


def _is_chat(value: Any) -> bool:
    """Returns whether a value is a list of messages, each with a role."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)
