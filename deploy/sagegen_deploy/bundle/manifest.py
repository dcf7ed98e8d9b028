"""Plans a bundle: every file that a model needs to start with no network, and nothing else."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from sagegen.errors import LoadError, SettingsError, quote
from sagegen.hooks.script import find_script
from sagegen.models.facts import ModelFacts
from sagegen.models.plan import Machine, make_plan
from sagegen.settings.task import check_task
from sagegen.sources import Source
from sagegen.sources.files import HANDLER, REQUIREMENTS
from sagegen_deploy.bundle import lock, requirements, user_files
from sagegen_deploy.bundle.code import WHEELS, Scripts, code_files, endpoint_handler
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.model import Files, model_files
from sagegen_deploy.bundle.pins import Pins
from sagegen_deploy.bundle.secrets import refuse_secrets, without_saved_token

Target = Literal["sagemaker", "hf-endpoint"]
# What becomes of an endpoint's own bundle. One that is kept is planned only to be sized.
Deployed = Literal["kept", "changed"]
_LISTING = f"code/{REQUIREMENTS}"


@dataclass(frozen=True)
class Bundle:
    """A list of files. Nothing has been copied yet."""

    source: Source
    entries: tuple[Entry, ...]  # sorted by name
    scripts: Scripts = field(default_factory=Scripts)
    pins: Pins = field(default_factory=Pins)  # the user's own requirements
    needs: tuple[str, ...] = ()  # sagegen's, each as name>=version
    left_out: Mapping[Path, str] = field(default_factory=dict)  # a user's files and folders, and why

    @property
    def inputs(self) -> list[Path]:
        """MODEL, and the files that are read to write the bundle."""
        paths = [entry.content for entry in self.entries if isinstance(entry.content, Path)]
        return [Path(self.source.name), *paths]

    @property
    def stock_image(self) -> requirements.Image:
        return requirements.stock_image(self.pins)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def digest(self) -> str:
        """A SHA-256 that changes when a file's name or content does, and only then."""
        listing = [(entry.name, entry.digest()) for entry in self.entries]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()


def plan(
    model: str | Path,
    *,
    overrides: Mapping[str, Any] = {},
    code: Path | None = None,
    target: Target = "sagemaker",
    vendor: bool = False,
    pinned: bool = True,
    server: bool = True,
    stock: bool = True,
    deployed: Deployed | None = None,
) -> Bundle:
    """Finds `model` and lists its bundle. `code` is laid over code/; `vendor` adds the wheels it needs.

    For SageMaker, its requirements are `pinned` for the stock image and include those of sagegen's `server`.
    An image that is not a `stock` one may load models that sagegen cannot.
    `deployed` is given when `model` is an endpoint's own bundle. Raises LoadError if a file holds a secret.
    """
    if target not in get_args(Target):
        raise SettingsError(f"target must be {' or '.join(get_args(Target))}; got {quote(target)}.")
    if vendor and target != "sagemaker":
        raise SettingsError("--vendor fetches wheels for SageMaker's image; leave it out for hf-endpoint.")
    found = find_script(model, overrides, code, hf_endpoint=target == "hf-endpoint")
    source, scripts, pins = found.source, Scripts.of(found.code), Pins.read(found.code.requirements)
    if source.problem and not scripts.own_model:
        raise LoadError(source.problem)
    if not scripts.own_model:
        check_task(source.settings.task)
        if stock:
            requirements.check_loadable(make_plan(ModelFacts.of(source), source.settings, Machine(0)), pins)
    opens_any = source.local and (scripts.own_model or found.code.handler is not None)
    parts = model_files(source, keep_place=bool(code or source.code or opens_any), any_type=opens_any)
    bundled = [path for path in (Path(model), *parts.values()) if isinstance(path, Path)]
    gathered = user_files.gather(
        source, found.code, code, pins, bundled=bundled, opens_any=opens_any, deployed=bool(deployed)
    )
    theirs = gathered.code
    needs = requirements.needs(source, pins, scripts, server=server and target == "sagemaker")
    listing = requirements.listing(pins, needs)

    files: Files = {**gathered.beside_model, **parts}
    for name, content in code_files(theirs, found.code).items():
        files[f"code/{name}"] = content
    files[_LISTING] = listing.encode()
    if target == "hf-endpoint":
        if scripts.import_the_toolkit:
            listing += f"{requirements.TOOLKIT}\n"
        files[HANDLER] = endpoint_handler(theirs, found.code)
        files[REQUIREMENTS] = listing.encode()
    entries = tuple(without_saved_token(Entry.of(name, files[name])) for name in sorted(files))
    if deployed != "kept":
        refuse_secrets(entries, pins, [Path.cwd(), *found.code.folders])
        user_files.report(gathered, parts, has_script=found.code.script is not None)

    bundle = Bundle(source, entries, scripts, pins, tuple(needs), gathered.left_out)
    # Any other bundle is for an image whose packages are unknown.
    if pinned and target == "sagemaker" and not requirements.misfit(pins, bundle.stock_image):
        bundle = with_pins(bundle, bundle.stock_image)
    return with_wheels(bundle, bundle.stock_image) if vendor else bundle


def with_pins(bundle: Bundle, image: requirements.Image) -> Bundle:
    """`bundle` with a bound on the version of all that it adds to `image`."""
    text = requirements.listing(bundle.pins, lock.pinned(bundle.needs, bundle.pins, image))
    return _with_entries(bundle, Entry.of(_LISTING, text.encode()))


def with_wheels(bundle: Bundle, image: requirements.Image) -> Bundle:
    """`bundle` with the wheels that `image` lacks, and pip pointed at them alone."""
    text = next(entry for entry in bundle.entries if entry.name == _LISTING).read().decode()
    wheels = requirements.vendor(text, requirements.under(bundle.pins, image))
    if not wheels:
        return bundle
    added = [Entry.of(f"code/{WHEELS}/{wheel.name}", wheel) for wheel in wheels]
    added.append(Entry.of(_LISTING, f"{text}--no-index\n--find-links {WHEELS}\n".encode()))
    return _with_entries(bundle, *added)


def _with_entries(bundle: Bundle, *added: Entry) -> Bundle:
    entries = {entry.name: entry for entry in (*bundle.entries, *added)}
    return replace(bundle, entries=tuple(entries[name] for name in sorted(entries)))
