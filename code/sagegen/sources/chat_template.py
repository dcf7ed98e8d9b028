"""Reads the chat template in a folder that may have no tokenizer, such as an adapter's."""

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
