"""Checks the instance types that were given, or chooses the smallest with room for a useful batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sagegen_deploy.aws.arguments import SERVERLESS_MEMORY, AnyOptions, EndpointOptions
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.aws.sizing.fit import HOST, LAUNCHER, WORKER, Fit, amount
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.instances import CPU_CHOICES, GPU_CHOICES, Instance, accelerator, lookup

GPU_ABOVE_PARAMETERS = 1_000_000_000
USEFUL_BATCH = 8


@dataclass(frozen=True)
class Sizing:
    """For a pool, each number is the least among its types."""

    instance_type: str | None  # "A,B" for a pool, and None for serverless
    memory: int | None  # MB, for serverless
    workers: int  # that the toolkit has memory for, whichever server is asked for
    reason: str
    engines: int = 1  # that a toolkit would run: one on each GPU when the model fits one
    requests: int | None = None  # that an instance runs at once; None where that is not known
    tensor_parallel: int | None = None  # vLLM's degree
    warnings: tuple[str, ...] = ()

    @property
    def instance_types(self) -> list[str]:
        return self.instance_type.split(",") if self.instance_type else []

    @property
    def gpu(self) -> bool:
        return any(accelerator(name) == "gpu" for name in self.instance_types)


@dataclass(frozen=True)
class Sizer:
    footprint: Footprint
    own_model: bool  # a script's own model_fn: every worker holds a copy
    choices: Sequence[str] = (*CPU_CHOICES, *GPU_CHOICES)  # those that the region has
    toolkit: bool = False  # it is to serve, and is not just the fall-back
    batch: bool = False
    vllm: bool = False
    tensor_parallel: int | None = None  # the user's own choice

    def place(self, names: Sequence[str] = (), workers: int | None = None) -> Sizing:
        """Checks the instance types `names`, or chooses one. Raises DeployError, saying what would fit."""
        why = "fits"
        if not names:
            chosen, why = self._choose(workers)
            names = [chosen.instance.name]
        instances = [instance for name in names if (instance := lookup(name))]
        for instance in instances:
            self._check_device(instance)
        fits = [self._fit(instance, pool=instances) for instance in instances]
        for fit in fits:
            if not fit.fits:
                raise self._misfit(fit)
            if workers and workers > fit.most_workers:
                raise self._too_many(fit, workers)
        unknown = [name for name in names if lookup(name) is None]
        workers = workers or (1 if unknown else min(fit.workers for fit in fits))
        reasons = [f"{fit.instance.name} {why}: {fit.budget}.{self._load(fit, workers)}" for fit in fits]
        reasons += [
            f"{name}: sagegen has no figures for this hardware, so the fit is unchecked." for name in unknown
        ]
        return Sizing(
            ",".join(names),
            None,
            workers,
            "\n".join(reasons),
            min((fit.engines for fit in fits), default=1),
            None if self.own_model else min((self._requests(fit, workers) for fit in fits), default=None),
            fits[0].tensor_parallel if fits else self.tensor_parallel,
            tuple(warning for fit in fits for warning in self._warnings(fit)),
        )

    def place_serverless(self, memory: int | None) -> Sizing:
        sizes = [Instance(f"{size} MB of serverless memory", 1, size << 20) for size in SERVERLESS_MEMORY]
        self._check_device(sizes[0])
        fitting = [size for size in sizes if self._fit(size).fits]
        asked = sizes[SERVERLESS_MEMORY.index(memory)] if memory else (fitting or sizes[-1:])[0]
        if asked not in fitting:
            remedy = f"Give --memory {fitting[0].memory >> 20}." if fitting else None
            raise self._misfit(self._fit(asked), remedy=remedy)
        why = "fits" if memory else "is the least that fits"
        return Sizing(None, asked.memory >> 20, 1, f"{asked.name} {why}: {self._fit(asked).budget}.")

    def _fit(self, instance: Instance, pool: Sequence[Instance] = ()) -> Fit:
        if not self.vllm:
            return Fit(self.footprint, instance, self.own_model)
        gpus = math.gcd(instance.gpus, *(each.gpus for each in pool))  # one degree must suit a whole pool
        degree = self.tensor_parallel or self.footprint.tensor_parallel_degree(gpus)
        return Fit(self.footprint, instance, tensor_parallel=degree)

    def _choose(self, workers: int | None) -> tuple[Fit, str]:
        gpu, because = self._wants_gpu()
        kind, candidates = "GPU" if gpu else "CPU", self._candidates()
        if not candidates:
            raise DeployError(
                f"A {kind} is wanted ({because}), and this region has no such type that sagegen would "
                "choose. Give --instance-type, or another --region."
            )
        if not (found := self._best(workers)):
            raise self._misfit(candidates[-1], even=True)
        batch = "" if self._batchless or self._tight(found) else f" a batch of {self._useful}"
        return found, f"is the smallest {kind} instance that fits{batch} ({because})"

    def _wants_gpu(self) -> tuple[bool, str]:
        settings, count = self.footprint.settings, self.footprint.parameters
        if self.vllm:
            return True, "the engine is vLLM"
        if settings.device != "auto":
            return settings.device != "cpu", f"device is {settings.device}"
        if count > GPU_ABOVE_PARAMETERS:
            return True, f"{count / 1e9:.1f} billion parameters are too slow on a CPU"
        return False, f"{count:,} parameters need no GPU"

    def _candidates(self) -> list[Fit]:
        gpu = self._wants_gpu()[0]
        return [
            self._fit(each)
            for name in self.choices
            if (each := lookup(name)) and bool(each.gpus) == gpu and each.gpus >= (self.tensor_parallel or 0)
            if each.bfloat16 or not (gpu and self.footprint.needs_bfloat16)
        ]

    def _best(self, workers: int | None = None) -> Fit | None:
        """Under sagegen's engine a small batch on one GPU beats a large one on several, which take turns."""

        def faults(fit: Fit) -> tuple[bool, ...]:
            too_few = fit.most_workers < (workers or 1)
            if self.toolkit and not workers and not self._batchless:  # each worker takes one request
                too_few = fit.workers < self._useful
            return fit.instance.gpus > 1 and not self.vllm, too_few, self._tight(fit)

        fitting = [fit for fit in self._candidates() if fit.fits]
        roomy = [fit for fit in fitting if fit.most_workers >= (workers or 0)]
        return min(roomy, key=faults) if roomy else fitting[-1] if fitting else None

    @property
    def _useful(self) -> int:
        return min(USEFUL_BATCH, self.footprint.settings.max_batch_size)

    @property
    def _batchless(self) -> bool:
        """A script's own model takes one request at a time, and `cache_memory` is the user's own choice."""
        return self.own_model or bool(self.footprint.settings.cache_memory)

    def _tight(self, fit: Fit) -> bool:
        return not self._batchless and fit.requests() < self._useful

    def _requests(self, fit: Fit, workers: int) -> int:
        return min(workers, fit.engines * fit.requests(workers)) if self.toolkit else fit.requests()

    def _load(self, fit: Fit, workers: int) -> str:
        if self.own_model:
            return ""
        requests = _some(self._requests(fit, workers), "request")
        said = f" It runs {requests} of {fit.request_tokens:,} tokens at once"
        if self.toolkit:
            return f"{said}, through {_some(workers, 'toolkit worker')}."
        return (
            f"{said}, split over {fit.needs.gpus} GPUs." if self.vllm and fit.needs.gpus > 1 else f"{said}."
        )

    def _warnings(self, fit: Fit) -> Iterator[str]:
        name, gpus, used = fit.instance.name, fit.instance.gpus, fit.needs.gpus
        if self._tight(fit):
            best = self._best()
            larger = best and not self._tight(best) and f"--instance-type {best.instance.name} has more"
            ways = "".join(f"; {way}" for way in (larger, self._shrinking()) if way)
            yield f"{name} has room for only {_some(fit.requests(), 'request')} at once{ways}."
        if not fit.most_workers and not self.vllm:
            yield f"{name} may run out of memory if the toolkit serves, even with one worker."
        if self.vllm and used < gpus and not self.tensor_parallel:
            yield (
                f"vLLM will use {used} of the {gpus} GPUs of {name}: the number must divide the model's "
                "heads, and the GPUs of every type in the pool."
            )
        if used > 1 and self.footprint.suits_vllm and not (self.vllm or self.own_model or self.batch):
            yield (
                f"On {name} the model is spread over {used} GPUs layer by layer, so one works at a time. "
                "--engine vllm makes them work together."
            )

    def _misfit(self, fit: Fit, *, even: bool = False, remedy: str | None = None) -> DeployError:
        name = f"even {fit.instance.name}" if even else fit.instance.name
        if fit.tensor_parallel and fit.tensor_parallel < fit.instance.gpus:
            name += f", of whose {fit.instance.gpus} GPUs vLLM can use {fit.tensor_parallel} here"
        return DeployError(f"The model does not fit {name}: {fit.budget}. {remedy or self._remedy()}")

    def _too_many(self, fit: Fit, workers: int) -> DeployError:
        each = "a copy of the model" if self.own_model else f"{WORKER / 2**30:.2f} GB"
        return DeployError(
            f"--workers {workers} is too many: {fit.instance.name} has memory for {fit.most_workers}. "
            f"Each takes {each}, and the toolkit's launcher {amount(LAUNCHER)}."
        )

    def _check_device(self, instance: Instance) -> None:
        device = self.footprint.settings.device
        if self.vllm and (not instance.gpus or ".p3." in instance.name):
            raise DeployError(
                f"AWS's vLLM image needs a GPU that CUDA 13 supports, and {instance.name} has none. "
                f"{self._remedy()}"
            )
        if instance.gpus < (self.tensor_parallel or 0):
            raise DeployError(
                f"vLLM is to use {self.tensor_parallel} GPUs, and {instance.name} has {instance.gpus}."
            )
        if device.startswith("cuda") and not instance.gpus:
            raise DeployError(f"device is {device}, but {instance.name} has no GPU. {self._remedy()}")
        if device == "cpu" and instance.gpus:
            raise DeployError(f"device is cpu, so the GPU of {instance.name} would be paid for and idle.")

    def _remedy(self) -> str:
        best = self._best()
        cache = "max_input_tokens=N shortens the window" if self.vllm else "cache_memory=SIZE sets the cache"
        ways = (
            best and f"--instance-type {best.instance.name} would fit",
            self._shrinking(),
            f"--set {cache}",
        )
        return "; ".join(way for way in ways if way) + "."

    def _shrinking(self) -> str:
        if self.vllm:
            return "an AWQ, GPTQ or FP8 checkpoint is smaller"
        if self.footprint.keeps_float32 and not self.own_model:
            return "--set dtype=bfloat16 halves the weights, and rounds them"
        smaller = {"none": "int8", "int8": "nf4"}.get(self.footprint.settings.quantize)
        return (
            f"--set quantize={smaller} shrinks the weights"
            if smaller and not self.footprint.model.scheme
            else ""
        )


def size(
    options: AnyOptions,
    footprint: Footprint,
    choices: Sequence[str],
    *,
    own_model: bool = False,
    toolkit: bool = False,
) -> Sizing:
    batch, vllm = options.mode == "batch", options.engine == "vllm"
    sizer = Sizer(
        footprint, own_model, choices, toolkit, batch, vllm, options.tensor_parallel if vllm else None
    )
    if isinstance(options, EndpointOptions) and options.mode == "serverless":
        return sizer.place_serverless(options.memory)
    return sizer.place(options.instance_types, options.workers)


def unsized(options: AnyOptions, files: int) -> Sizing:
    """For a model that only its script can load. `files` is the bundle's bytes."""
    unknown = f"only your script knows what memory and device it needs (the bundle has {amount(files)})"
    memory = options.memory if isinstance(options, EndpointOptions) else None
    names = ",".join(options.instance_types) or None
    if not (place := names or (memory and f"{memory} MB of serverless memory")):
        flag = "--memory" if options.mode == "serverless" else "--instance-type"
        raise DeployError(f"Give {flag}: sagegen cannot read this model, so {unknown}.")
    for instance in filter(None, map(lookup, options.instance_types)):
        if (options.workers or 0) > (most := (instance.memory - HOST - LAUNCHER) // WORKER):
            raise DeployError(
                f"--workers {options.workers} is too many: {instance.name} has memory for {most}, even "
                "before they load your model."
            )
    return Sizing(names, memory, options.workers or 1, f"{place}: the fit is unchecked, as {unknown}.")


def _some(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count > 1)}"
