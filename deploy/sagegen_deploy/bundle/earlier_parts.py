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
    """Returns the model's files and folders in a bundle that is being packaged again.

    They are not to be packed as a user's own files: a part that is still used is packed as that part.
    `opens_any` says that a script loads the model, and may open any file beside it.
    """
    root = source.root
    if not is_bundle(root) or source.problem:
        return []
    saved = read_file(root / SETTINGS_FILE)
    paths = [root / place for place in saved.get("adapters", {}).values()]
    if saved.get("base_model") == "base" and not _is_same_place(source.weights, root / "base"):
        paths.append(root / "base")
    if saved.get("tokenizer") == "tokenizer" and not _is_same_place(source.tokenizer, root / "tokenizer"):
        paths.append(root / "tokenizer")

    main = root / saved.get("model", ".")
    if opens_any and _is_same_place(source.adapter or source.weights, main):
        return paths
    patterns: tuple[str, ...] = (*MODEL_FILES, *TOKENIZER_FILES, ADAPTER_CONFIG, *_WEIGHTS)
    if saved.get("trust_remote_code") and not opens_any:
        patterns += REMOTE_CODE
    return paths + Folder(main, str(main)).take(patterns)


def _is_same_place(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve()
