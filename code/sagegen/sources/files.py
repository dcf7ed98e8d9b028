"""Which of a folder's files a model needs, judged by their names."""

import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sagegen.errors import LoadError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
INFERENCE = "inference.py"
HANDLER = "handler.py"
REQUIREMENTS = "requirements.txt"

MODEL_FILES = (CONFIG, GENERATION_CONFIG)
CHAT_TEMPLATE_FILES = (TOKENIZER_CONFIG, "chat_template.*", "additional_chat_templates/*.jinja")
REMOTE_CODE = ("*.py",)
VOCABULARIES = (
    "tokenizer.json", "tokenizer.model*", "tekken.json", "*vocab.json", "vocab.txt", "vocab-*.json",
    "*.model", "*.spm", "*.tiktoken",
)  # fmt: skip
# config.json names the tokenizer's class when tokenizer_config.json does not.
TOKENIZER_FILES = (
    *VOCABULARIES, *CHAT_TEMPLATE_FILES, CONFIG, "merges.txt", "bpe.codes", "added_tokens.json",
    "special_tokens_map.json",
)  # fmt: skip


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Returns the names that fit any of the patterns, sorted. Hidden files never do."""
    patterns = tuple(patterns)
    visible = [name for name in names if not name.startswith(".")]
    return sorted(name for name in visible if any(_fits(name, pattern) for pattern in patterns))


def _fits(name: str, pattern: str) -> bool:
    """Returns whether a relative path fits a shell pattern, whose `*` stays within one folder."""
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file. Raises LoadError."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return content
