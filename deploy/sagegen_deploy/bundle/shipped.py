"""sagegen's own files, wherever this copy of it keeps them."""

from pathlib import Path

import sagegen

_PACKAGE = Path(__file__).parent.parent


def data_file(name: str) -> Path:
    """Returns where a file of the repository, such as code/inference.py, is in this copy of sagegen."""
    installed = _PACKAGE / "data" / Path(name).name  # a wheel has it as package data
    if installed.is_file():
        return installed
    return _PACKAGE.parent.parent / name


def runtime_files() -> dict[str, Path]:
    """Returns the files of the `sagegen` package, by paths such as sagegen/errors.py."""
    package = Path(sagegen.__file__).parent
    paths = (*package.rglob("*.py"), *package.rglob("*.toml"))
    return {path.relative_to(package.parent).as_posix(): path for path in sorted(paths)}
