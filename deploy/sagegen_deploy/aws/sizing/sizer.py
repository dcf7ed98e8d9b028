"""Checks the instance types that were given, or chooses the smallest with room for a useful batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sagegen_deploy.aws.arguments import SERVERLESS_MEMORY
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.sizing import advice
from sagegen_deploy.aws.sizing.fit import LAUNCHER, WORKER, Fit, amount
from sagegen_deploy.aws.sizing.instances import CPU_CHOICES, GB, GPU_CHOICES, Instance, has_gpu, known, lookup
from sagegen_deploy.aws.sizing.memory_model import MemoryModel


@dataclass(frozen=True, kw_only=True)
class Sizing:
    """The hardware that a model gets. For an instance pool, each number is the least among its types."""

    instance_types: Sequence[str] = ()  # in order of priority; none for serverless
    memory: int | None = None  # MB, for serverless
    workers: int = 1  # that the toolkit has memory for, whichever server is asked for
    gpus: int = 0  # that the model may use on an instance; 0 also where that is not known
    fits: Sequence[Fit] = ()  # one for each instance type that sagegen has figures for
    verdict: str = "fits"  # what is said of each of `fits`
    remarks: Sequence[str] = ()  # about any other hardware
    warnings: Sequence[str] = ()

    @property
    def has_gpu(self) -> bool:
        return has_gpu(self.instance_types)

    @property
    def engines(self) -> int:
        """How many engines the toolkit would run: one on each GPU when the model fits one."""
        return min((fit.engines for fit in self.fits), default=1)

    @property
    def requests(self) -> int | None:
        """How many requests one engine has memory to run at once. None where that is not known."""
        return min((fit.requests() for fit in self.fits if fit.batches), default=None)

    def describe(self, describe_load: Callable[[Fit, int], str]) -> list[str]:
        """Returns a line for each kind of hardware. `describe_load` takes a fit and the number of workers."""
        lines = []
        for fit in self.fits:
            line = f"{fit.instance.name} {self.verdict}: {fit.budget}."
            if fit.batches:
                line += f" {describe_load(fit, self.workers)}."
            lines.append(line)
        return [*lines, *self.remarks]


@dataclass(frozen=True)
class Sizer:
    memory_model: MemoryModel
    choices: Sequence[str] = (*CPU_CHOICES, *GPU_CHOICES)  # the instance types that the region has
    has_quota: Callable[[str], bool] = lambda name: True  # whether the account may run an instance type

    def place(self, names: Sequence[str] = (), workers: int | None = None) -> Sizing:
        """Checks the instance types `names`, or chooses one. Raises DeployError, saying what would fit."""
        verdict = "fits"
        if not names:
            name, verdict = self._choose(workers)
            names = [name]
        fits = self._checked_fits(known(names), workers)
        unknown = [name for name in names if lookup(name) is None]
        if not workers:
            workers = 1 if unknown else min(fit.workers for fit in fits)
        unchecked = "sagegen has no figures for this hardware, so the fit is unchecked"
        return Sizing(
            instance_types=names,
            workers=workers,
            gpus=fits[0].gpus if fits else self.memory_model.asked_gpus,
            fits=fits,
            verdict=verdict,
            remarks=[f"{name}: {unchecked}." for name in unknown],
            warnings=[warning for fit in fits for warning in self._warnings(fit)],
        )

    def best_with_quota(self) -> str | None:
        """Returns the best instance type that the account may run, whatever its price, if any fits."""
        allowed = list(filter(self.has_quota, self.choices))
        best = replace(self, choices=allowed)._best()
        if best is None and self.memory_model.footprint.settings.device == "auto":  # a GPU will do too
            on_gpus = (self.memory_model.fit(instance) for instance in known(allowed) if instance.gpus)
            best = next((fit for fit in on_gpus if fit.fits), None)
        return best.instance.name if best else None

    def place_serverless(self, memory: int | None, quota: int = SERVERLESS_MEMORY[-1]) -> Sizing:
        """Checks `memory`, in MB, or chooses the least that fits. Raises DeployError, saying what would.

        A script's model goes without the engine if only that keeps it within the `quota`.
        """
        self.memory_model.check_device(_serverless(SERVERLESS_MEMORY[0]), self._remedy)
        fits = {size: self.memory_model.fit(_serverless(size)) for size in SERVERLESS_MEMORY}
        least = next((size for size, fit in fits.items() if fit.fits), None)
        least_for_engine = next((size for size, fit in fits.items() if fit.script_engine), None)
        size = memory or least_for_engine or least or SERVERLESS_MEMORY[-1]
        if not memory and least and least <= quota < size:
            size = least
        fit = fits[size]
        if not fit.fits:
            remedy = f"Give --memory {least}." if least else self._remedy()
            raise advice.misfit(fit.instance.name, fit, remedy)
        verdict = "fits" if memory else "is the least that fits"
        warnings = []
        if self.memory_model.lacks_engine(fit):
            roomier = f"--memory {least_for_engine}" if least_for_engine else None
            warnings.append(advice.no_engine_warning(fit, roomier))
        return Sizing(
            memory=size, remarks=[f"{fit.instance.name} {verdict}: {fit.budget}."], warnings=warnings
        )

    def _checked_fits(self, pool: Sequence[Instance], workers: int | None) -> list[Fit]:
        """Returns the model's fit on each instance. Raises DeployError for one that cannot serve."""
        for instance in pool:
            self.memory_model.check_device(instance, self._remedy)
        fits = [self.memory_model.fit(instance, pool) for instance in pool]
        for fit in fits:
            if not fit.fits:
                raise advice.misfit(self.memory_model.describe_instance(fit), fit, self._remedy())
            if workers and workers > fit.most_workers:
                raise advice.too_many_workers(fit, workers)
        return fits

    def _choose(self, workers: int | None) -> tuple[str, str]:
        """Returns the best instance type, and a clause that says why. Raises DeployError if none fits."""
        memory_model = self.memory_model
        wants_gpu, because = memory_model.wants_gpu()
        kind = "GPU" if wants_gpu else "CPU"
        if not self._candidates:
            raise DeployError(
                f"A {kind} is wanted ({because}), and this region has no such type that sagegen would "
                "choose. Give --instance-type, or another --region."
            )
        best = self._best(workers)
        if best is None:
            largest = self._candidates[-1]
            raise advice.misfit(f"even {memory_model.describe_instance(largest)}", largest, self._remedy())
        if not self.has_quota(best.instance.name):
            stand_in = self._like_with_quota(best.instance, workers)
            if stand_in:
                lack = f"the account has no quota left for {best.instance.name}"
                return stand_in.instance.name, f"is chosen since {lack} ({because})"
        verdict = f"is the smallest {kind} instance that fits"
        if memory_model.useful_batch and not memory_model.is_tight(best):
            verdict += f" a batch of {memory_model.useful_batch}"
        return best.instance.name, f"{verdict} ({because})"

    def _like_with_quota(self, wanted: Instance, workers: int | None) -> Fit | None:
        """Returns the best type with a quota among those that cost about as much as `wanted`."""
        names = []
        for other in known(self.choices):
            is_same_class = other.gpus == wanted.gpus and other.name.startswith(
                "ml.p"
            ) == wanted.name.startswith("ml.p")
            if is_same_class and other.vcpus <= 2 * wanted.vcpus and self.has_quota(other.name):
                names.append(other.name)
        return replace(self, choices=names)._best(workers)

    @cached_property
    def _candidates(self) -> list[Fit]:
        """The model's fit on each of the region's types that has the right device, smallest first."""
        memory_model = self.memory_model
        wants_gpu, _ = memory_model.wants_gpu()
        needs_bfloat16 = wants_gpu and memory_model.footprint.needs_bfloat16
        fits = []
        for instance in known(self.choices):
            has_the_gpus = bool(instance.gpus) == wants_gpu and instance.gpus >= memory_model.asked_gpus
            if has_the_gpus and (instance.bfloat16 or not needs_bfloat16):
                fits.append(memory_model.fit(instance))
        return fits

    def _best(self, workers: int | None = None) -> Fit | None:
        """Returns the smallest candidate with the mildest faults, or None if the model fits none."""
        fitting = [fit for fit in self._candidates if fit.fits]
        if not fitting:
            return None
        roomy = [fit for fit in fitting if fit.most_workers >= (workers or 0)]
        if not roomy:
            return fitting[-1]
        return min(roomy, key=lambda fit: self._faults(fit, workers))

    def _faults(self, fit: Fit, workers: int | None) -> tuple[bool, bool, bool, bool]:
        """Returns a candidate's faults: GPUs that take turns, too few workers, no engine, a small batch.

        They are in that order because a small batch on one GPU beats a large one on GPUs that take turns.
        """
        memory_model = self.memory_model
        takes_turns = fit.instance.gpus > 1 and memory_model.gpus_take_turns
        lacks_workers = not workers and memory_model.lacks_workers(fit)
        return takes_turns, lacks_workers, memory_model.lacks_engine(fit), memory_model.is_tight(fit)

    def _warnings(self, fit: Fit) -> list[str]:
        """Returns what the user should know about an instance that the model fits."""
        warnings = list(self.memory_model.warnings(fit))
        best = self._best()
        if self.memory_model.lacks_engine(fit):
            roomier = f"--instance-type {best.instance.name}" if best and best.script_engine else None
            warnings.insert(0, advice.no_engine_warning(fit, roomier))
        elif self.memory_model.is_tight(fit):
            warnings.insert(0, advice.small_batch_warning(self.memory_model, fit, best))
        return warnings

    def _remedy(self) -> str:
        """Returns a sentence that lists the ways to make the model fit."""
        return advice.remedy(self.memory_model, self._best())


def unsized(
    names: Sequence[str], memory: int | None, workers: int | None, bundle_bytes: int, flag: str
) -> Sizing:
    """Accepts the instance types `names`, or the serverless `memory`, for a model of unknown size.

    Raises DeployError, which asks for `flag`, if neither is given.
    """
    why = f"only your script knows what memory and device it needs (the bundle has {amount(bundle_bytes)})"
    if not names and not memory:
        raise DeployError(f"Give {flag}: sagegen cannot read this model, so {why}.")
    for instance in known(names):
        most_workers = (instance.memory - instance.system_memory - LAUNCHER) // WORKER
        if workers and workers > most_workers:
            raise DeployError(
                f"--workers {workers} is too many: {instance.name} has memory for {most_workers}, even "
                "before they load your model."
            )
    place = ",".join(names) or f"{memory} MB of serverless memory"
    remark = f"{place}: the fit is unchecked, as {why}."
    return Sizing(instance_types=names, memory=memory, workers=workers or 1, remarks=[remark])


def _serverless(megabytes: int) -> Instance:
    """Describes a serverless container as an instance. The system's own memory is not part of it."""
    name = f"{megabytes} MB of serverless memory"
    return Instance(name, vcpus=1, memory=megabytes << 20, system_memory=GB // 2)
