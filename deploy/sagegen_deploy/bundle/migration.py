"""Brings a `handler.py` of bundle format 1 that its user has edited up to today's public names.

The first release's handler imported two modules from inside sagegen, and one of them is gone. An unedited
handler is simply replaced.
"""

import re
from pathlib import Path

from sagegen.errors import LoadError
from sagegen_deploy.bundle.entry import Entry

_LINE_END = rb"[ \t]*(?:#[^\r\n]*)?(?=\r?$)"
_OLD_IMPORT = re.compile(rb"^from sagegen\.hooks\.hooked import HookedModel(?:, as_data)?" + _LINE_END, re.M)
_CALL_IMPORT = re.compile(rb"^from sagegen\.service\.call import Call" + _LINE_END + rb"\r?\n", re.M)
_OLD_REQUEST = re.compile(rb"([\w.]+)\.send\((.+), Call\(hosted=True\)\)")
_OLD_NAMES = re.compile(rb"^[^#\n]*(\bhooks\.hooked\b|\bservice\.call\b|\bCall\(|\bmodel\.send\()", re.M)

# `send` gave the response's bytes, and `as_data` parsed them. The user's lines between the two still can.
_NEW_IMPORT = b"""from json import dumps as as_json, loads as as_data  # noqa: E402

from sagegen.hooks import HookedModel  # noqa: E402"""
_NEW_REQUEST = rb"as_json(\1.invoke(\2), ensure_ascii=False).encode()"


def migrate_handler(path: Path) -> Path | bytes:
    """Returns the handler's new text, or its path if it needs no change. Raises LoadError."""
    text = Entry.of(path.name, path).read()
    if b"sagegen.hooks.hooked" not in text:
        return path
    text = _OLD_IMPORT.sub(_NEW_IMPORT, text)
    text = _CALL_IMPORT.sub(b"", text)
    text = _OLD_REQUEST.sub(_NEW_REQUEST, text)
    leftover = _OLD_NAMES.search(text)
    if leftover:
        raise LoadError(
            f"{path} uses {leftover[1].decode().rstrip('(')} in a way that sagegen cannot bring up to date. "
            "Import HookedModel from sagegen.hooks, and answer a request with its invoke(data)."
        )
    return text
