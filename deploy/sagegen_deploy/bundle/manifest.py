"""Plans a bundle: every file that a model needs to start with no network, and nothing else."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from sagegen.errors import LoadError, SettingsError, quote
from sagegen.hooks.script import find_script
from sagegen.hooks.user_code import UserCode
from sagegen.launcher import start
from sagegen.models.facts import ModelFacts
from sagegen.models.plan import Machine, make_plan
from sagegen.settings.task import check_task
from sagegen.sources import Source
from sagegen.sources.files import HANDLER, REQUIREMENTS
from sagegen_deploy.bundle import lock, requirements, user_files
from sagegen_deploy.bundle.code import code_files, endpoint_handlers
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.migration import migrate_handler
from sagegen_deploy.bundle.model import Files, model_files
from sagegen_deploy.bundle.pins import Pins
from sagegen_deploy.bundle.scripts import Scripts
from sagegen_deploy.bundle.secrets import refuse_secrets, without_saved_token
from sagegen_deploy.bundle.walk import WHEELS

Target = Literal["sagemaker", "hf-endpoint"]
# What becomes of an endpoint's own bundle. One that is kept is planned only to be sized.
Deployed = Literal["kept", "changed"]
_REQUIREMENTS_PATH = f"code/{REQUIREMENTS}"


@dataclass(frozen=True)
class Bundle:
    """The list of a bundle's files, and what is known of its model. Nothing has been copied yet."""

    source: Source
    entries: tuple[Entry, ...]  # sorted by name
    scripts: Scripts = field(default_factory=Scripts)
    pins: Pins = field(default_factory=Pins)  # the user's own requirements
    needs: tuple[str, ...] = ()  # sagegen's, each as name>=version
    left_out: Mapping[Path, str] = field(default_factory=dict)  # a user's files and folders, and why

    @property
    def inputs(self) -> list[Path]:
        """Returns the path of MODEL, and of each file that is read to write the bundle."""
        paths = [entry.content for entry in self.entries if isinstance(entry.content, Path)]
        return [Path(self.source.name), *paths]

    @property
    def copy_per_worker(self) -> bool:
        """Returns whether each toolkit worker will hold the model. `shared_engine` beats the guess."""
        settings = self.source.settings
        if "shared_engine" in settings.model_fields_set:
            return not settings.shared_engine
        return self.scripts.own_model

    @property
    def stock_image(self) -> requirements.Image:
        """Returns the AWS image that fits the version of transformers that the user asks for."""
        return requirements.stock_image(self.pins)

    @property
    def size(self) -> int:
        """Returns the total bytes of the files, before compression."""
        return sum(entry.size for entry in self.entries)

    def digest(self) -> str:
        """Returns a SHA-256 that changes when a file's name or content does, and only then."""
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
    source = found.source
    scripts = Scripts.of(found.code)
    pins = Pins.read(found.code.requirements)
    if not scripts.own_model:
        _require_engine_can_serve(source, pins, stock=stock)

    opens_any = source.local and (scripts.own_model or found.code.handler is not None)
    keep_place = bool(code or source.code or opens_any)
    model_parts = model_files(source, keep_place=keep_place, any_type=opens_any)
    bundled = [Path(model), *(part for part in model_parts.values() if isinstance(part, Path))]
    gathered = user_files.gather(
        source, found.code, code, pins, bundled=bundled, opens_any=opens_any, deployed=bool(deployed)
    )
    needs = requirements.needs(source, pins, scripts, server=server and target == "sagemaker")
    requirements_text = requirements.listing(pins, needs)

    files: Files = {**gathered.beside_model, **model_parts}
    for name, content in code_files(gathered.code, found.code).items():
        files[f"code/{name}"] = content
    files[_REQUIREMENTS_PATH] = requirements_text.encode()
    if target == "hf-endpoint":
        files |= _hf_endpoint_files(gathered.code, found.code, scripts, requirements_text)
    for name in (HANDLER, f"code/{HANDLER}"):
        handler = files.get(name)
        if isinstance(handler, Path):
            files[name] = migrate_handler(handler)
    entries = tuple(without_saved_token(Entry.of(name, files[name])) for name in sorted(files))
    if deployed != "kept":
        refuse_secrets(entries, pins, [Path.cwd(), *found.code.folders])
        user_files.report(gathered, model_parts, has_script=found.code.script is not None)

    bundle = Bundle(
        source=source,
        entries=entries,
        scripts=scripts,
        pins=pins,
        needs=tuple(needs),
        left_out=gathered.left_out,
    )
    # Any other bundle is for an image whose packages are unknown.
    if pinned and target == "sagemaker" and not requirements.misfit(pins, bundle.stock_image):
        bundle = with_pins(bundle, bundle.stock_image)
    if vendor:
        bundle = with_wheels(bundle, bundle.stock_image)
    return bundle


def with_pins(bundle: Bundle, image: requirements.Image) -> Bundle:
    """Returns `bundle` with a bound on the version of all that it adds to `image`."""
    optional = requirements.KERNELS_AND_GRAMMARS if bundle.scripts.own_model else ()
    text = requirements.listing(bundle.pins, lock.pinned(bundle.needs, bundle.pins, image, optional))
    return _with_entries(bundle, Entry.of(_REQUIREMENTS_PATH, text.encode()))


def with_wheels(bundle: Bundle, image: requirements.Image) -> Bundle:
    """Returns `bundle` with the wheels that `image` lacks, and with pip pointed at them alone."""
    entries = {entry.name: entry for entry in bundle.entries}
    text = entries[_REQUIREMENTS_PATH].read().decode()
    wheels = requirements.vendor(text, requirements.without_replaced_packages(image, bundle.pins))
    if not wheels:
        return bundle
    listing = Entry.of(_REQUIREMENTS_PATH, f"{text}--no-index\n--find-links {WHEELS}\n".encode())
    return _with_entries(bundle, listing, *map(_wheel_entry, wheels))


def with_library_wheels(bundle: Bundle) -> Bundle:
    """Returns a vendored `bundle` with the wheels of the libraries that its launcher installs, too."""
    index_options = filter(start.INDEX_OPTION.match, bundle.pins.lines)
    text = "\n".join([*index_options, *(f"{name}=={version}" for name, version in start.LIBRARIES.items())])
    wheels = requirements.vendor(text, replace(bundle.stock_image, packages={}), "--no-deps")
    return _with_entries(bundle, *map(_wheel_entry, wheels))


def _wheel_entry(wheel: Path) -> Entry:
    """Returns a wheel as one of the bundle's vendored files."""
    return Entry.of(f"code/{WHEELS}/{wheel.name}", wheel)


def _require_engine_can_serve(source: Source, pins: Pins, *, stock: bool) -> None:
    """Raises the error that sagegen's engine would raise at start, for this model and its settings."""
    if source.problem:
        raise LoadError(source.problem)
    check_task(source.settings.task)
    if stock:
        model_plan = make_plan(ModelFacts.of(source), source.settings, Machine(0))
        requirements.check_loadable(model_plan, pins)


def _hf_endpoint_files(
    users_files: dict[str, Path], code: UserCode, scripts: Scripts, requirements_text: str
) -> Files:
    """Returns the handler.py and requirements.txt that Inference Endpoints looks for at a bundle's root."""
    if scripts.import_the_toolkit:
        requirements_text += f"{requirements.TOOLKIT}\n"
    return endpoint_handlers(users_files, code) | {REQUIREMENTS: requirements_text.encode()}


def _with_entries(bundle: Bundle, *added: Entry) -> Bundle:
    """Returns `bundle` with these entries, each of which replaces any of the same name."""
    entries = {entry.name: entry for entry in (*bundle.entries, *added)}
    return replace(bundle, entries=tuple(entries[name] for name in sorted(entries)))
