"""Plans a bundle: every file that a model needs to start with no network, and nothing else."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from sagegen.errors import SettingsError, quote
from sagegen.sources import Source, locate
from sagegen_deploy.bundle import requirements
from sagegen_deploy.bundle.code import ENDPOINT_HANDLER, REQUIREMENTS, WHEELS, code_files, user_files
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.model import model_files
from sagegen_deploy.bundle.secrets import without_tokens

Target = Literal["sagemaker", "hf-endpoint"]


@dataclass(frozen=True)
class Bundle:
    """A list of files. Nothing has been copied yet."""

    source: Source
    entries: tuple[Entry, ...]  # sorted by name
    user_code: tuple[str, ...] = ()  # the names of the user's Python files

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def digest(self) -> str:
        """A SHA-256 that changes when a file's name or content does, and only then."""
        listing = [(entry.name, entry.digest()) for entry in self.entries]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()


def local_model(model: str | Path, region: str | None, profile: str | None) -> str | Path:
    """MODEL as `plan` and `locate` take it: an s3:// archive is downloaded first."""
    if not str(model).startswith("s3://"):
        return model
    from sagegen_deploy import download  # boto3 is slow to import

    return download.fetch(str(model), region=region, profile=profile)


def plan(
    model: str | Path,
    *,
    overrides: Mapping[str, Any] = {},
    code: Path | None = None,
    target: Target = "sagemaker",
    vendor: bool = False,
) -> Bundle:
    """Finds `model` and lists its bundle. `code` is laid over code/; `vendor` adds the wheels it needs."""
    if target not in get_args(Target):
        raise SettingsError(f"target must be {' or '.join(get_args(Target))}; got {quote(target)}.")
    if vendor and target != "sagemaker":
        raise SettingsError("--vendor fetches wheels for SageMaker's image; leave it out for hf-endpoint.")
    source = locate(model, overrides)
    files = model_files(source, keep_place=bool(code or source.code))
    theirs = user_files(source, code, bundled=[Path(model), *files.values()])
    inside = code_files(theirs)
    inside[REQUIREMENTS] = requirements.requirements(source, theirs.get(REQUIREMENTS)).encode()
    files |= {f"code/{name}": content for name, content in inside.items()}
    if target == "hf-endpoint":
        files |= {"handler.py": ENDPOINT_HANDLER, REQUIREMENTS: inside[REQUIREMENTS]}
    entries = tuple(without_tokens(Entry.of(name, files[name])) for name in sorted(files))
    bundle = Bundle(source, entries, tuple(f"code/{name}" for name in theirs if name.endswith(".py")))
    return with_wheels(bundle, requirements.STOCK_IMAGE) if vendor else bundle


def with_wheels(bundle: Bundle, image: requirements.Image) -> Bundle:
    """`bundle` with the wheels that `image` lacks, and pip pointed at them alone."""
    entries, listing = {entry.name: entry for entry in bundle.entries}, f"code/{REQUIREMENTS}"
    text = entries[listing].read().decode()
    wheels = requirements.vendor(text, image)
    if not wheels:
        return bundle
    added = [Entry.of(f"code/{WHEELS}/{wheel.name}", wheel) for wheel in wheels]
    added.append(Entry.of(listing, f"{text}--no-index\n--find-links {WHEELS}\n".encode()))
    entries |= {entry.name: without_tokens(entry) for entry in added}
    return replace(bundle, entries=tuple(entries[name] for name in sorted(entries)))
