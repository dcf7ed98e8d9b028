"""Reads the chat template and its tokens from a folder that may have no vocabulary, such as an adapter's."""

from pathlib import Path
from typing import Any

from sagegen.errors import LoadError
from sagegen.sources.files import TOKENIZER_CONFIG, read_json

ChatTemplate = str | dict[str, str]  # one, or several by name

_ADDED_TOKEN_KEYS = (
    "added_tokens",
    "added_tokens_decoder",
    "additional_special_tokens",
    "extra_special_tokens",
)


def read_chat_template(folder: Path) -> ChatTemplate | None:
    """Returns the folder's chat template, from where transformers would take it. Raises LoadError."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    templates = {name: _read_jinja_file(path) for name, path in files.items()}
    if templates.keys() == {"default"}:
        return templates["default"]
    if templates:
        return templates

    for path in (folder / TOKENIZER_CONFIG, folder / "chat_template.json"):
        stored = _read_optional_json(path).get("chat_template")
        if stored:
            return _template_from_json(stored, path)
    return None


def read_named_tokens(folder: Path) -> dict[str, str]:
    """Returns the texts of the folder's `bos_token` and `eos_token`, which a template may write."""
    config = _read_optional_json(folder / TOKENIZER_CONFIG)
    tokens = {}
    for name in ("bos_token", "eos_token"):
        text = _token_text(config.get(name))
        if text is not None:
            tokens[name] = text
    return tokens


def read_added_tokens(folder: Path) -> set[str]:
    """Returns the texts of the added tokens that any of the folder's tokenizer files lists."""
    entries: list[object] = []
    for name in (TOKENIZER_CONFIG, "tokenizer.json"):
        stored = _read_optional_json(folder / name)
        for key in _ADDED_TOKEN_KEYS:
            listed = stored.get(key) or []
            if isinstance(listed, dict):
                listed = listed.values()
            entries += listed
    return {text for text in map(_token_text, entries) if text is not None}


def _read_jinja_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"{path} cannot be read: {error}.") from None


def _read_optional_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or {} if there is no such file."""
    if not path.is_file():
        return {}
    return read_json(path)


def _template_from_json(stored: object, path: Path) -> ChatTemplate:
    """Converts the `chat_template` value of the JSON file at `path`: text, or a list of named templates."""
    if isinstance(stored, str):
        return stored
    entries = stored if isinstance(stored, list) else [stored]
    templates = {}
    for entry in entries:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise LoadError(f"The chat_template in {path} must be text, or a list of named templates.")
    return templates


def _token_text(entry: object) -> str | None:
    """Returns the text of a token that is saved as a string or as {"content": ...}, or else None."""
    match entry:
        case str(text) | {"content": str(text)}:
            return text
    return None
