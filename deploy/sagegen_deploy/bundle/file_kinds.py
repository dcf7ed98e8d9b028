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
DATA = Kind("data that no script names")
NOTEBOOKS = Kind("notebooks")
ARCHIVES = Kind("archives")
GIT_IGNORED = Kind("named by .gitignore")
UNUSED = Kind("not needed by the engine")
ALL = (
    TRAINING_STATE, TRAINING_DATA, CREDENTIALS, CHECKPOINTS, TRAINING_LOGS, TABLES, DATA, NOTEBOOKS, ARCHIVES,
    GIT_IGNORED,
)  # fmt: skip

# Libraries find these in a folder by themselves, so a script need not name them.
_WEIGHTS = (
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".onnx_data", ".gguf", ".h5", ".keras",
    ".msgpack", ".pb",
)  # fmt: skip
_BESIDE_WEIGHTS = (*MODEL_FILES, *TOKENIZER_FILES, ADAPTER_CONFIG, "*.index.json", "*processor_config.json")

_FILES = {
    # What transformers' Trainer, accelerate, DeepSpeed and FSDP save to resume from.
    TRAINING_STATE: (
        "optimizer_[0-9]*", "*.distcp", "scheduler_[0-9]*", "scaler.pt", "rng_state*.pth",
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

_OPTIMIZER_STATE = re.compile(
    r"(.*[-_.])?(optim|optimizer|scheduler)([-_]states?|[-_]state_dict)?([-_]\d+)?"
    r"\.(pt|pth|bin|safetensors|ckpt|pkl|msgpack)"
)
_COMPRESSED = r"(\.gz|\.zst|\.bz2|\.xz)?"
_TABLE = re.compile(rf".*\.(csv|tsv|jsonl|ndjson|parquet|arrow|feather|xlsx?|tfrecords?){_COMPRESSED}")
_SPLIT = r"(train|training|valid|validation|val|eval|test)"
_TABLE_OF_A_SPLIT = re.compile(rf"(^|[\W_])({_SPLIT}|dev)[\W_\d]")
_RECORDS = r"json|txt|pkl|pickle|npy|npz|hdf5|source|target|src|tgt"
_WHOLE_SPLIT = re.compile(rf"{_SPLIT}([-_]?(data|set|dataset))?\.({_RECORDS}|bin|h5){_COMPRESSED}")
# These only may be data, so a script that names one gets it.
_DATABASE = re.compile(r".*\.(sqlite3?|db|duckdb)")
_MAY_HOLD_RECORDS = re.compile(rf".*\.({_RECORDS}|jpe?g|png|wav|flac|mp3){_COMPRESSED}")
_WORD_FOR_DATA = re.compile(r"(^|[\W_])(train|validation|val|eval|test|data|dataset|corpus)[\W_\d]")
_FOLDER_OF_A_SPLIT = re.compile(r"(^|/)(train|valid|validation|val|eval|test)/([^/]+/)?[^/]+$")
_WORD_FOR_SETTINGS = re.compile(r"config|args|params|settings|label|vocab|merges|token|modules|index")


def kind_of_file(name: str) -> Kind | None:
    """Returns the kind of the file with this relative path, or None for one that is packed."""
    name = name.lower()
    base_name = PurePosixPath(name).name
    if _TABLE.fullmatch(base_name):
        if _TABLE_OF_A_SPLIT.search(name):
            return TRAINING_DATA
        return TABLES
    if _WHOLE_SPLIT.fullmatch(base_name):
        return TRAINING_DATA
    if _OPTIMIZER_STATE.fullmatch(base_name):
        return TRAINING_STATE
    kind = _first_matching_kind(base_name, _FILES)
    if kind is None and _may_be_data(name, base_name):
        return DATA
    return kind


def _may_be_data(name: str, base_name: str) -> bool:
    """Returns whether the file is a database, or may hold records and has a name or folder like data's."""
    if _DATABASE.fullmatch(base_name):
        return True
    if not _MAY_HOLD_RECORDS.fullmatch(base_name) or _WORD_FOR_SETTINGS.search(base_name):
        return False
    return bool(_WORD_FOR_DATA.search(base_name) or _FOLDER_OF_A_SPLIT.search(name))


def kind_of_folder(name: str) -> Kind | None:
    """Returns the kind of the folder with this relative path, or None for one that is packed."""
    return _first_matching_kind(PurePosixPath(name).name.lower(), _FOLDERS)


def is_weights(name: str) -> bool:
    """Returns whether the file is named like a model's weights, and not like training state or data."""
    return name.endswith(_WEIGHTS) and kind_of_file(name) is None


def is_model_file(name: str) -> bool:
    """Returns whether the file is weights, or a config or a vocabulary such as lies beside them."""
    base_name = PurePosixPath(name).name
    return is_weights(name) or any(fnmatchcase(base_name, pattern) for pattern in _BESIDE_WEIGHTS)


def _first_matching_kind(base_name: str, kinds: dict[Kind, tuple[str, ...]]) -> Kind | None:
    """Returns the first of `kinds` with a pattern that fits the name, or None."""
    for kind, patterns in kinds.items():
        if any(fnmatchcase(base_name, pattern) for pattern in patterns):
            return kind
    return None
