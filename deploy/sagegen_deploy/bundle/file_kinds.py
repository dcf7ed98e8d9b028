"""What a file or folder is, judged by its name."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from sagegen.settings import SETTINGS_FILE
from sagegen.sources.files import ADAPTER_CONFIG, MODEL_FILES, TOKENIZER_FILES


@dataclass(frozen=True)
class Kind:
    """A kind of file that stays out of a bundle unless a script needs it."""

    label: str
    needs_consent: bool = False  # being named by a script is not enough


TRAINING_STATE = Kind("training state", needs_consent=True)
TRAINING_DATA = Kind("training data", needs_consent=True)
CREDENTIALS = Kind("files that keep secrets", needs_consent=True)
CHECKPOINTS = Kind("checkpoints")
TRAINING_LOGS = Kind("training logs")
TABLES = Kind("tables that no script names")
NOTEBOOKS = Kind("notebooks")
ARCHIVES = Kind("archives")
ALL = (TRAINING_STATE, TRAINING_DATA, CREDENTIALS, CHECKPOINTS, TRAINING_LOGS, TABLES, NOTEBOOKS, ARCHIVES)

# Libraries find these in a folder by themselves, so a script need not name them.
_WEIGHTS = (
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".onnx_data", ".gguf", ".h5", ".keras",
    ".msgpack", ".pb",
)  # fmt: skip
_BESIDE_WEIGHTS = (*MODEL_FILES, *TOKENIZER_FILES, ADAPTER_CONFIG, "*.index.json", "*processor_config.json")

_FILES = {
    # What transformers' Trainer, accelerate, DeepSpeed and FSDP save to resume from.
    TRAINING_STATE: (
        "optimizer.pt", "optimizer.pth", "optimizer.bin", "optimizer_[0-9]*", "*-optimizer.pt", "*.distcp",
        "scheduler.pt", "scheduler.bin", "scheduler_[0-9]*", "scaler.pt", "rng_state*.pth",
        "random_states_*.pkl", "*_optim_states.pt", "trainer_state.json", "training_args.bin",
    ),
    TRAINING_LOGS: ("events.out.tfevents.*", "*.log", "nohup.out"),
    # No scanner can tell which of a list of variables is a password, or look into a key store.
    CREDENTIALS: (
        "*.env", "*.env.*", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.ppk", "*.tfstate*",
        f"{SETTINGS_FILE}*",
    ),
    NOTEBOOKS: ("*.ipynb",),
    ARCHIVES: ("*.tar", "*.tar.*", "*.tgz", "*.zip", "*.7z"),
}  # fmt: skip
_FOLDERS = {
    CHECKPOINTS: ("checkpoint[-_][0-9]*", "checkpoints", "global_step[0-9]*"),
    TRAINING_LOGS: ("runs", "wandb", "mlruns", "lightning_logs"),
}

_TABLE = re.compile(r".*\.(csv|tsv|jsonl|ndjson|parquet|arrow|feather|xlsx?|tfrecords?)(\.gz|\.zst)?")
_SPLIT = r"(train|training|valid|validation|val|eval|test)"
_TABLE_OF_A_SPLIT = re.compile(rf"(^|[\W_])({_SPLIT}|dev)[\W_\d]")
_TEXT_OF_A_SPLIT = re.compile(rf"{_SPLIT}([-_]?(data|set|dataset))?\.(json|txt)")


def kind_of_file(name: str) -> Kind | None:
    """The kind of the file with this path, or None for one that is packed."""
    name = name.lower()
    base_name = PurePosixPath(name).name
    if _TABLE.fullmatch(base_name):
        if _TABLE_OF_A_SPLIT.search(name):
            return TRAINING_DATA
        return TABLES
    if _TEXT_OF_A_SPLIT.fullmatch(base_name):
        return TRAINING_DATA
    return _match(base_name, _FILES)


def kind_of_folder(name: str) -> Kind | None:
    return _match(PurePosixPath(name).name.lower(), _FOLDERS)


def is_weights(name: str) -> bool:
    return name.endswith(_WEIGHTS) and kind_of_file(name) is None


def is_model_file(name: str) -> bool:
    """Whether it is weights, or a config or a vocabulary such as lies beside them."""
    base_name = PurePosixPath(name).name
    return is_weights(name) or any(fnmatchcase(base_name, pattern) for pattern in _BESIDE_WEIGHTS)


def _match(base_name: str, kinds: dict[Kind, tuple[str, ...]]) -> Kind | None:
    for kind, patterns in kinds.items():
        if any(fnmatchcase(base_name, pattern) for pattern in patterns):
            return kind
    return None
