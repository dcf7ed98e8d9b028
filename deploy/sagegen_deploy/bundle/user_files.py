"""Gathers a user's own files: those of --code, of the model's code/, and those beside the model."""

import logging
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sagegen.hooks.user_code import UserCode, is_shipped
from sagegen.settings import SETTINGS_FILE
from sagegen.sources import Source
from sagegen.sources.files import HANDLER, REQUIREMENTS
from sagegen_deploy.bundle import file_kinds
from sagegen_deploy.bundle.earlier_parts import earlier_parts
from sagegen_deploy.bundle.mentions import Mentions
from sagegen_deploy.bundle.pins import Pins
from sagegen_deploy.bundle.selection import Role, select
from sagegen_deploy.bundle.walk import IGNORE_FILE, WHEELS, Listing, importable_files, is_bundle

logger = logging.getLogger(__name__)

_MOST_NAMES = 20  # in one line of the report


@dataclass
class UserFiles:
    """The files of a user's that a bundle takes, and those that it leaves out."""

    code: dict[str, Path] = field(default_factory=dict)  # by path inside code/
    beside_model: dict[str, Path] = field(default_factory=dict)  # by path inside the bundle
    left_out: dict[Path, str] = field(default_factory=dict)  # files and whole folders, each with its reason


def gather(
    source: Source,
    code: UserCode,
    given: Path | None,
    pins: Pins,
    *,
    bundled: Sequence[Path],
    opens_any: bool,
    deployed: bool,
) -> UserFiles:
    """Selects the files to pack beside those that are `bundled` as the model's own. `given` is --code.

    A script with its own model `opens_any` file of the model's folder. A `deployed` bundle keeps all its
    files, but for those that a flag replaces.
    """
    scripts = [script for script in (code.script, *code.unused) if script]
    mentions = Mentions.of(scripts, importable_files(code.folders), pins)
    listings: list[Listing] = []
    gathered = UserFiles()
    if source.local:
        beside_model = _select_beside_model(
            source, given, mentions, bundled, opens_any=opens_any, deployed=deployed
        )
        listings.append(beside_model)
        gathered.beside_model = beside_model.files
    given_code = None
    if given is not None:
        given_code = _select_given_code(source, given, mentions, bundled)
    if source.code:
        role: Role = "code"
        if deployed and given is not None and code.script and code.script.parent == given.resolve():
            role = "earlier code"
        models_code = _select_models_code(source.code, role, mentions, given_code)
        listings.append(models_code)
        gathered.code |= models_code.files
    if given_code:
        listings.append(given_code)
        gathered.code |= given_code.files
    gathered.left_out = _left_out(listings, bundled)
    for name, path in list(gathered.code.items()):
        if "/" not in name and is_shipped(path):
            del gathered.code[name]
    return gathered


def report(files: UserFiles, model_files: Container[str], *, has_script: bool) -> None:
    """Logs which of a user's files are packed, and which are not."""
    packed = [name for name in files.beside_model if name not in model_files]
    packed += [f"code/{name}" for name in files.code]
    if packed:
        logger.info("Packed with the model: %s.", _join_first_names(packed))
    by_reason = defaultdict(list)
    for path, reason in files.left_out.items():
        by_reason[reason].append(_as_typed(path))
    if not by_reason:
        return
    lines = [f"  {reason}: {_join_first_names(names)}" for reason, names in sorted(by_reason.items())]
    level = logging.INFO
    if has_script:
        level = logging.WARNING
        lines.append(f"If your script needs one, add the line `!PATH` to a {IGNORE_FILE} beside its files.")
    logger.log(level, "Left out:\n%s", "\n".join(lines))


def _select_beside_model(
    source: Source,
    given: Path | None,
    mentions: Mentions,
    bundled: Sequence[Path],
    *,
    opens_any: bool,
    deployed: bool,
) -> Listing:
    """Selects the user's files in the model's folder, outside code/. The arguments are those of `gather`."""
    skip = [source.root / "code", source.root / SETTINGS_FILE, *earlier_parts(source, opens_any=opens_any)]
    if given is not None:
        skip.append(given)
    spared = _spared_kinds(source.root)
    if deployed:
        spared.append(file_kinds.UNUSED)
    if not opens_any:
        skip += [*bundled, source.root / HANDLER, source.root / REQUIREMENTS]
        return select(source.root, "engine's model", mentions, skip=skip, spared=spared)
    if source.problem:  # the model may be in one of them
        spared.append(file_kinds.CHECKPOINTS)
    return select(source.root, "script's model", mentions, skip=skip, spared=spared)


def _select_models_code(folder: Path, role: Role, mentions: Mentions, given: Listing | None) -> Listing:
    """Selects the user's files in the model's own code/ folder. `given` is the selection from --code."""
    # An earlier bundle's copy of sagegen, and its wheels, give way to this version's.
    skip = [folder / "sagegen"]
    if (folder / "sagegen").is_dir():
        skip.append(folder / WHEELS)
    if given and is_bundle(folder.parent):  # it may hold a copy of what --code now leaves out
        skip += [folder / name for name in given.left_out]
    return select(folder, role, mentions, skip=skip, spared=_spared_kinds(folder.parent))


def _select_given_code(source: Source, given: Path, mentions: Mentions, bundled: Sequence[Path]) -> Listing:
    """Selects the user's files in `given`, the folder of --code."""
    # `--code .` often holds the model too, or is its folder.
    parts = [source.root, source.weights, source.adapter, source.code, *source.adapters.values()]
    skip = [*filter(None, parts), *bundled, source.root / SETTINGS_FILE, given / "model.tar.gz"]
    skip += [path for path in source.root.iterdir() if file_kinds.is_weights(path.name)]
    skip += source.root.glob("checkpoint-*")
    return select(given, "code", mentions, skip=skip)


def _spared_kinds(root: Path) -> list[file_kinds.Kind]:
    """Returns the kinds of file to pack from `root` unasked: all if it is a bundle, or else none.

    What a bundle holds was chosen when it was made.
    """
    if is_bundle(root):
        return list(file_kinds.ALL)
    return []


def _left_out(listings: Sequence[Listing], bundled: Sequence[Path]) -> dict[Path, str]:
    """Returns what no listing packs, with the reasons. A folder stands for its files if none is packed."""
    packed = {path.absolute() for path in bundled}
    reasons: dict[Path, tuple[Path, str]] = {}  # of two listings of one folder, the later one's
    for listing in listings:
        top = listing.top.absolute()
        packed.update(top / name for name in listing.files)
        reasons.update({top / name: (top, reason) for name, reason in listing.left_out.items()})
    in_use = packed.union(*(path.parents for path in packed))

    outermost = defaultdict(set)
    for path, (top, reason) in reasons.items():
        if path in in_use:
            continue
        while path.parent != top and path.parent not in in_use:
            path = path.parent
        outermost[path].add(reason)
    return {path: " or ".join(sorted(found)) for path, found in outermost.items()}


def _as_typed(path: Path) -> str:
    """Returns the path as a user would type it here. A folder's ends in a slash."""
    name = str(path)
    if path.is_relative_to(Path.cwd()):
        name = str(path.relative_to(Path.cwd()))
    if path.is_dir():
        name += "/"
    return name


def _join_first_names(names: Sequence[str]) -> str:
    """Returns the first few names, outermost first and joined by commas, with a count of the rest."""
    outermost_first = sorted(names, key=lambda name: (name.rstrip("/").count("/"), name))
    shown = ", ".join(outermost_first[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        return f"{shown} and {len(names) - _MOST_NAMES:,} more"
    return shown
