"""Reads a small text file that a user typed, such as sagegen.toml or requirements.txt."""

import json
from pathlib import Path

from sagegen.errors import SagegenError


def read_text_file(path: Path, error_class: type[SagegenError], *, errors: str = "strict") -> str:
    """Returns the text of a file in UTF-8, UTF-16 or UTF-32. Raises `error_class` for any other.

    `errors` is as for `bytes.decode`.
    """
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data), errors)  # `>` writes UTF-16 in PowerShell
    except OSError as error:
        raise error_class(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        # A guess at a legacy code page could change a prompt without anyone noticing.
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_class(f"{path}, line {line}, is not Unicode text. Save the file as UTF-8.") from None
