"""Compares an adapter's chat template and generation config with those of its base."""

from collections.abc import Collection
from pathlib import Path

from sagegen.sources.chat_template import read_chat_template
from sagegen.sources.files import GENERATION_CONFIG, read_json
from sagegen_deploy.aws.client import Json


def generation_config(folder: Path) -> Json:
    """Returns the generation config in `folder`, which is empty if there is none."""
    path = folder / GENERATION_CONFIG
    return read_json(path) if path.is_file() else {}


def has_own_template(adapter: Path, tokenizer: Path) -> bool:
    """Whether the adapter has a chat template that differs from the one in the folder `tokenizer`."""
    template = read_chat_template(adapter)
    return template is not None and template != read_chat_template(tokenizer)


def differing_defaults(adapter: Json, base: Json, keys: Collection[str]) -> list[str]:
    """Returns those of `keys` that the adapter's generation config changes, and any new end token's key."""
    differing = [key for key in keys if adapter.get(key) not in (None, base.get(key))]
    if not _end_tokens(adapter) <= _end_tokens(base):
        differing.append("eos_token_id")
    return differing


def _end_tokens(generation: Json) -> set[object]:
    """Returns the ids of a generation config's end tokens, of which it may have none, one or a list."""
    ids = generation.get("eos_token_id")
    return set(ids) if isinstance(ids, list) else {ids} - {None}
