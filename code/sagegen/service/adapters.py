"""The adapters that requests can name, and how one is added or removed while they run."""

import hashlib
import itertools
import logging
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sagegen.errors import (
    AdapterError,
    AdapterMemoryError,
    ConflictError,
    LoadError,
    NotFoundError,
    RequestError,
    quote,
    suggest,
)
from sagegen.models.adapter_memory import check_adapter_fits
from sagegen.models.device import free_memory
from sagegen.models.loader import LoadedModel
from sagegen.models.lora import Adapter, Updates
from sagegen.protocol.bodies.base import Body
from sagegen.service.profiles import Profile, Profiles
from sagegen.settings import Settings
from sagegen.sources.digests import file_digest
from sagegen.sources.folder import Folder
from sagegen.sources.weight_files import adapter_files
from sagegen.types import ModelInfo

logger = logging.getLogger(__name__)

# It goes into headers, paths, the log and metrics' labels.
_NAME = re.compile(r"\w[\w.:/@-]{0,254}", re.ASCII)


@dataclass(eq=False)
class ServedAdapter:
    """An adapter that the runner has loaded, or the model without one."""

    number: int  # the runner's, which a later adapter may get
    profile: Profile
    serial: int = 0  # never given twice; 0 for those that came with the model
    digest: str = ""  # of an added one's name and files
    holders: int = 1  # its name, and each job that uses it. It is unloaded when none is left


AdapterTable = Mapping[str | None, ServedAdapter]  # None is a request that names no adapter


class ServedAdapters:
    """Keeps the adapters by name, and unloads each when nothing holds it. Any thread may call it."""

    def __init__(
        self,
        model: LoadedModel,
        profiles: Profiles,
        between_steps: Callable[[Callable[[], Any]], Future[Any]],
        publish_info: Callable[[ModelInfo], None],
    ) -> None:
        self._model = model
        self._profiles = profiles
        self._between_steps = between_steps
        self._publish_info = publish_info
        # Replaced and never changed, so a job keeps the one that it began with.
        self._table: AdapterTable = {
            name: ServedAdapter(number, profiles.for_name(name))
            for name, number in model.adapter_numbers.items()
        }
        self._serials = itertools.count(1)
        self._lock = threading.RLock()  # the collector may end a dropped stream's job on any thread
        self._adding = threading.Lock()

    def profile(self, name: str | None) -> Profile:
        """Returns an adapter's profile, or for None the model's own. Raises RequestError."""
        return find_adapter(name, self._table).profile

    def hold(self, names: Iterable[str | None]) -> tuple[AdapterTable, Callable[[], None]]:
        """Returns the adapters of this moment, and a function. The named stay loaded until it is called."""
        with self._lock:
            held = [self._table[name] for name in set(names) if name in self._table]
            for adapter in held:
                adapter.holders += 1
            return self._table, partial(self._release, held)

    def add(self, name: str, folder: Path) -> None:
        """Loads the LoRA in `folder` between two steps, and serves it as `name`."""
        if not _NAME.fullmatch(name):
            raise AdapterError(
                f"An adapter's name has up to 255 letters, digits and _.:/@-; got {quote(name)}."
            )
        merged = self._model.merged_adapter
        if merged:
            raise AdapterError(
                f"The adapter in {merged} is merged into this model's weights, so no other can be added. "
                "Serve its base as MODEL, and give that adapter with --adapter."
            )
        with self._adding:
            if name in self._table or name == self._model.info.name:
                raise ConflictError(f"{quote(name)} is served already. Remove it first, or use another name.")
            updates, profile = self._read_adapter(folder)
            digest = _digest(name, folder)
            number = self._between_steps(partial(self._model.runner.add_adapter, updates)).result()
            adapter = ServedAdapter(number, profile, serial=next(self._serials), digest=digest)
            with self._lock:
                self._set_table({**self._table, name: adapter})
        logger.info("Added the adapter %s from %r.", name, str(folder))

    def remove(self, name: str) -> None:
        """Takes an added adapter's name away. It is unloaded when its last job has ended."""
        with self._lock:
            adapter = self._table.get(name)
            if adapter is None:
                raise NotFoundError(no_such_adapter(name, self._table))
            if not adapter.serial:
                raise ConflictError(f"{quote(name)} came with the model. To remove it, start without it.")
            self._set_table({key: other for key, other in self._table.items() if key != name})
            self._release([adapter])
        logger.info("Removed the adapter %s.", name)

    def _read_adapter(self, folder: Path) -> tuple[Updates, Profile]:
        """Reads an adapter's weights and profile on the caller's thread, if its size fits."""
        runner = self._model.runner
        dtype = self._model.dtype
        try:
            adapter = Adapter.to_add(folder)
            check_adapter_fits(adapter.numbers() * dtype.itemsize, runner.adapter_room)
            if adapter.numbers() * torch.float32.itemsize > free_memory(torch.device("cpu")):
                raise AdapterMemoryError(f"The adapter in {folder} is larger than the host's free memory.")
            return adapter.updates(runner.linear_shapes, dtype), self._profiles.for_adapter(folder)
        except AdapterError:
            raise
        except LoadError as error:
            raise AdapterError(str(error)) from None
        except Exception as error:  # the system and safetensors raise many kinds
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            raise AdapterError(f"The adapter in {quote(str(folder))} cannot be read: {cause}") from None

    def _set_table(self, table: AdapterTable) -> None:
        """Serves these adapters from now on, and publishes the model's new info."""
        self._table = table
        names = tuple(name for name in table if name is not None)
        notes = tuple(self._model.runner.notes)
        added = tuple(sorted(adapter.digest for adapter in table.values() if adapter.digest))
        info = replace(self._model.info, adapters=names, notes=notes)
        self._publish_info(replace(info, added_adapters=added, has_had_adapters=True))

    def _release(self, held: list[ServedAdapter]) -> None:
        """Lets go of the adapters, and unloads each that has no holder left."""
        with self._lock:
            for adapter in held:
                adapter.holders -= 1
                if not adapter.holders:
                    self._between_steps(partial(self._model.runner.remove_adapter, adapter.number))


def _digest(name: str, folder: Path) -> str:
    """Returns a digest of an adapter's name and files, which tells it from an earlier one of that name."""
    digest = hashlib.sha256(name.encode())
    for path in adapter_files(Folder(folder, str(folder))):
        digest.update(file_digest(path).encode())
    return digest.hexdigest()[:16]


def adapter_name_of(body: Body, settings: Settings) -> str | None:
    """Returns the name of the adapter that is to answer: the body's, or else the settings', if any."""
    name: str | None = body.parameter_or_setting("adapter_id", settings)
    return name


def find_adapter(name: str | None, table: AdapterTable) -> ServedAdapter:
    """Returns the adapter that a request's `adapter_id` names. Raises RequestError."""
    if name not in table:
        raise RequestError(f"adapter_id: {no_such_adapter(name, table)}")
    return table[name]


def no_such_adapter(name: str | None, names: Iterable[str | None]) -> str:
    """Returns the message for a name that is no adapter's, with the names that are."""
    known = [other for other in names if other is not None]
    remedy = "This model has none; leave it out."
    if known:
        remedy = f"The adapters are {', '.join(known)}."
    return f"{quote(name)} is not an adapter. {remedy}{suggest(str(name), known)}"
