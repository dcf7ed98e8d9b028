"""The files of an earlier bundle that belong to its model, and so must not outlive a replaced part."""

from pathlib import Path

from sagegen.settings import SETTINGS_FILE
from sagegen.settings.parse import read_file
from sagegen.sources import Source
from sagegen.sources.files import ADAPTER_CONFIG, MODEL_FILES, REMOTE_CODE, TOKENIZER_FILES
from sagegen.sources.folder import Folder
from sagegen_deploy.bundle.walk import is_bundle

_WEIGHTS = ("model.safetensors*", "model-*.safetensors", "pytorch_model*.bin*", "adapter_model*")


def earlier_parts(source: Source, *, opens_any: bool) -> list[Path]:
    """What is not to be packed as a user's own file. A part that is still used is packed as that part."""
    root = source.root
    if not is_bundle(root) or source.problem:
        return []
    saved = read_file(root / SETTINGS_FILE)
    paths = [root / home for home in saved.get("adapters", {}).values()]
    if saved.get("base_model") == "base" and not _is_at(source.weights, root / "base"):
        paths.append(root / "base")
    if saved.get("tokenizer") == "tokenizer" and not _is_at(source.tokenizer, root / "tokenizer"):
        paths.append(root / "tokenizer")

    main = root / saved.get("model", ".")
    if opens_any and _is_at(source.adapter or source.weights, main):
        return paths
    patterns: tuple[str, ...] = (*MODEL_FILES, *TOKENIZER_FILES, ADAPTER_CONFIG, *_WEIGHTS)
    if saved.get("trust_remote_code") and not opens_any:
        patterns += REMOTE_CODE
    return paths + Folder(main, str(main)).take(patterns)


def _is_at(part: Path, home: Path) -> bool:
    return part.resolve() == home.resolve()
