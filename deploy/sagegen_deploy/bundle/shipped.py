"""sagegen's own files, wherever this copy of it keeps them."""

from pathlib import Path

import sagegen

_PACKAGE = Path(__file__).parent.parent


def data_file(name: str) -> Path:
    """A file by its path in the repository, such as code/inference.py. A wheel has it as package data."""
    installed = _PACKAGE / "data" / Path(name).name
    return installed if installed.is_file() else _PACKAGE.parent.parent / name


def runtime_files() -> dict[str, Path]:
    """The `sagegen` package, by each file's path from the folder that holds the package."""
    package = Path(sagegen.__file__).parent
    paths = (*package.rglob("*.py"), *package.rglob("*.toml"))
    return {path.relative_to(package.parent).as_posix(): path for path in sorted(paths)}
