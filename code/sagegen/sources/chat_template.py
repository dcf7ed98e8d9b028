"""Reads the chat template and its tokens from a folder that may have no vocabulary, such as an adapter's."""

from pathlib import Path

from sagegen.errors import LoadError
from sagegen.sources.files import TOKENIZER_CONFIG, read_json

ChatTemplate = str | dict[str, str]  # one, or several by name


def read_chat_template(folder: Path) -> ChatTemplate | None:
    """The folder's template, from the place that transformers would take it from. Raises LoadError."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    templates = {name: _read_text(path) for name, path in files.items()}
    if templates.keys() == {"default"}:
        return templates["default"]
    if templates:
        return templates

    for path in (folder / TOKENIZER_CONFIG, folder / "chat_template.json"):
        stored = read_json(path).get("chat_template") if path.is_file() else None
        if stored:
            return _from_json(stored, path)
    return None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"{path} cannot be read: {error}.") from None


def _from_json(stored: object, path: Path) -> ChatTemplate:
    if isinstance(stored, str):
        return stored
    templates = {}
    for entry in stored if isinstance(stored, list) else [stored]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise LoadError(f"The chat_template in {path} must be text, or a list of named templates.")
    return templates


def read_named_tokens(folder: Path) -> dict[str, str]:
    """The texts of the folder's `bos_token` and `eos_token`, which a template may write."""
    path = folder / TOKENIZER_CONFIG
    stored = read_json(path) if path.is_file() else {}
    tokens = {}
    for name in ("bos_token", "eos_token"):
        match stored.get(name):
            case str(text) | {"content": str(text)}:
                tokens[name] = text
    return tokens


def read_added_tokens(folder: Path) -> set[str]:
    """The texts of the added tokens that any of the folder's tokenizer files lists."""
    entries: list[object] = []
    for name in (TOKENIZER_CONFIG, "tokenizer.json"):
        stored = read_json(folder / name) if (folder / name).is_file() else {}
        for key in (
            "added_tokens",
            "added_tokens_decoder",
            "additional_special_tokens",
            "extra_special_tokens",
        ):
            listed = stored.get(key) or []
            entries += listed.values() if isinstance(listed, dict) else listed
    tokens = set()
    for entry in entries:
        match entry:
            case str(text) | {"content": str(text)}:
                tokens.add(text)
    return tokens
