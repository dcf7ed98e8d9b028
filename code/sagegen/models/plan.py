"""How a model will run on a machine: its runner, kernels, precision, window and memory.

The loader follows this plan, and a deployment sizes instances by it. So it needs no torch.
"""

from dataclasses import dataclass, replace

from sagegen.errors import AdapterMemoryError, LoadError
from sagegen.models.facts import WINDOW_KEYS, ModelFacts, Window, stored_width
from sagegen.models.quantization.schemes import BITSANDBYTES, Scheme
from sagegen.models.registry import FAMILIES
from sagegen.settings import Settings

GENERAL_CACHE_COPIES = 3  # a step of the general runner holds the old batch, the regrouped one and the new
OWN_FORMATS = ("int8", "int4")  # the CPU kernels round to these in a way of their own
SAMPLER_ROWS = 32  # that are sorted at once, in float64
_QUANTIZED_BYTES = {"int8": 1.07, "int4": 0.63, "nf4": 0.57}  # a weight, scales included
_QUANTIZED_RUN = 32  # as in the kernels: saved weights in groups of another size are widened
_FLOATS = ("F64", "F32", "F16", "BF16")
_GPU_HEADROOM = 1 << 30  # for activations, graphs and a first cache
_TYPICAL_NEW_TOKENS = 256
REQUEST_TOKENS = 1024  # a prompt and its answer, for counting the requests that fit
_GPU_BATCHES, _GPU_STEP_TOKENS = (256, 128, 64), 2048  # the defaults where a GPU's cache has room for them
_TYPICAL_TOKENS = 2048  # the default cache holds a full batch of sequences this long


@dataclass(frozen=True)
class Machine:
    memory: int
    gpus: tuple[int, ...] = ()  # the free memory of each; none means that the model runs on the CPU
    bfloat16: bool = True
    gpu: int = 0  # the one that this process was given
    fp8: bool = False  # without it, transformers widens an FP8 checkpoint as it loads


@dataclass(frozen=True)
class Plan:
    device: str
    dtype: str
    window: Window
    kernels: str  # the tuned runner's, unless they turn out not to work here
    why_general: str | None  # None for the tuned runner
    weight_bytes: int  # with the room that `adapter_memory` keeps
    cache_bytes: int  # for one request with the longest prompt, or as `cache_memory` says
    settings: Settings  # with the batch and step sizes that suit the machine, unless the user set them
    scheme: Scheme | None  # of a checkpoint that was saved quantized
    merges_adapter: bool  # or else the model's own adapter runs on top of weights that keep their width
    spread: bool = False  # over every GPU, through accelerate


def make_plan(
    model: ModelFacts, settings: Settings, machine: Machine, why_general: str | None = None
) -> Plan:
    """`why_general` is what loading found that the tuned runner lacks."""
    on_gpu, window = bool(machine.gpus), model.window(settings)
    dtype = choose_dtype(model, settings, machine)

    kernels: str = settings.kernels
    if kernels == "auto":
        kernels = "triton" if on_gpu else "numba"
    why_general = why_general or _why_general(model, settings, on_gpu or kernels != "torch")

    on_numba = kernels == "numba" and not why_general
    new_tokens = settings.parameters.max_new_tokens or _TYPICAL_NEW_TOKENS
    tokens = min(window.prompt + new_tokens, window.decoder + model.seq2seq * window.prompt)
    token: float = model.cache_numbers * (GENERAL_CACHE_COPIES if why_general else 1)
    rounds = on_numba and (dtype != "float32" or settings.quantize in OWN_FORMATS)
    token *= 2 + 4 / model.head_size if rounds else stored_width(dtype)  # int16 has a scale for each head
    cache = settings.cache_memory or int(tokens * token)
    widened = bool(why_general and model.scheme and model.scheme.name == "fp8" and not machine.fp8)
    weights = _weight_bytes(model, settings.quantize, dtype, on_numba, widened) + settings.adapter_memory
    device = f"cuda:{machine.gpu}" if on_gpu else "cpu"
    # Larger steps take more memory themselves, which must not cost the cache its one full window.
    if (
        on_gpu
        and not why_general
        and cache <= (room := machine.gpus[machine.gpu] - weights - 3 * _GPU_HEADROOM)
    ):
        settings = _sized_for(
            settings, (settings.cache_memory or room) / max(min(tokens, REQUEST_TOKENS) * token, 1)
        )
    merges = _merges_adapter(model, settings.quantize, dtype, on_numba)
    plan = Plan(device, dtype, window, kernels, why_general, weights, cache, settings, model.scheme, merges)

    if len(machine.gpus) < 2 or ":" in settings.device:
        return plan
    # Spreading costs a model the tuned runner, which is worth more than a window that nobody chose.
    chosen = settings.max_input_tokens or settings.config.keys() & WINDOW_KEYS
    counts_cache = why_general or (chosen and not settings.demands_tuned_runner())
    if weights + (plan.cache_bytes if counts_cache else 0) + _GPU_HEADROOM <= machine.gpus[machine.gpu]:
        return plan
    if why_general:
        return replace(plan, spread=True)
    return make_plan(model, settings, machine, "the model needs several GPUs")


def choose_dtype(model: ModelFacts, settings: Settings, machine: Machine) -> str:
    """The setting's type. "auto" is one that holds the checkpoint's values, unless `quantize` rounds them."""
    if settings.dtype != "auto":
        return settings.dtype
    if not machine.gpus:
        return "float32"
    dtype = model.dtype
    if dtype == "float32" and settings.quantize != "none":
        dtype = "bfloat16"
    if dtype == "bfloat16" and not machine.bfloat16:
        dtype = "float16"
    if dtype == "float16" and model.type == "longt5":  # it overflows, and transformers keeps none of it wide
        dtype = "float32"
    return dtype


def _merges_adapter(model: ModelFacts, quantize: str, dtype: str, on_numba: bool) -> bool:
    """Whether an update can be added to the weights. 16 bits would lose most of a small one."""
    if model.scheme or dtype != "float32":
        return False
    if not on_numba:
        return quantize == "none"
    if quantize == "none":  # 16-bit weights stay so, and their sum would take twice the memory
        return model.numbers["F32"] > model.numbers.total() / 2
    return quantize in OWN_FORMATS


def _sized_for(settings: Settings, requests: float) -> Settings:
    """For a GPU whose cache holds that many typical requests. Few rows would leave it idle."""
    rows = next((rows for rows in _GPU_BATCHES if rows <= requests), None)
    sizes = {"max_batch_size": rows, "max_step_tokens": _GPU_STEP_TOKENS} if rows else {}
    return settings.model_copy(update={key: sizes[key] for key in sizes.keys() - settings.model_fields_set})


def _why_general(model: ModelFacts, settings: Settings, quantizes_well: bool) -> str | None:
    narrow = model.scheme.name if model.scheme else settings.quantize
    if settings.runner == "general":
        return 'runner = "general"'
    if model.type not in FAMILIES:
        return f"there is none for {model.type}"
    if model.scheme and model.scheme.unread:
        return f"the checkpoint is quantized with {narrow}, and sagegen does not read {model.scheme.unread}"
    if narrow in BITSANDBYTES and not quantizes_well and settings.runner != "tuned":
        return f"{narrow} runs on bitsandbytes here"
    return None


def _weight_bytes(model: ModelFacts, quantize: str, dtype: str, on_numba: bool, widened: bool = False) -> int:
    """`widened` says that a checkpoint's 8-bit weights are held in `dtype`."""
    floats = {kind: count for kind, count in model.numbers.items() if kind in _FLOATS}
    # A group of saved weights has a scale and a zero point, in float32.
    group = (model.scheme and model.scheme.group) or 1024
    widths = {"Q4": 0.5 + 8 / group, "Q8": max(1 + 8 / group, _QUANTIZED_BYTES["int8"])}
    if group % _QUANTIZED_RUN or widened:
        widths = dict.fromkeys(widths, stored_width(dtype))
    others = {kind: count for kind, count in model.numbers.items() if kind not in _FLOATS}
    packed = sum(count * widths.get(kind, stored_width(kind)) for kind, count in others.items())

    total, plain = sum(floats.values()), stored_width(dtype)
    if on_numba:  # weights keep the checkpoint's width
        plain = min(plain, sum(count * stored_width(kind) for kind, count in floats.items()) / max(total, 1))
        plain *= 1 if dtype == "float32" else 66 / 64  # with a scale for each group
    narrow = plain if model.scheme else _QUANTIZED_BYTES.get(quantize, plain)
    if on_numba and quantize in OWN_FORMATS:
        plain = _QUANTIZED_BYTES["int8"]
    exact = min(model.embedding_numbers, total)
    wide = min(model.wide_numbers, total - exact)
    wide_bytes = 4 if dtype == "float16" and not on_numba else plain
    held = (total - exact - wide) * narrow + exact * plain + wide * wide_bytes
    return int(packed + held + model.adapter_bytes)


def check_fits(model: ModelFacts, machine: Machine, plan: Plan) -> None:
    """Raises LoadError, with the sizes and the remedies, for weights that cannot fit."""
    kind, free, needed = "memory", machine.memory, plan.weight_bytes
    if machine.gpus:
        gpus = machine.gpus if plan.spread else [machine.gpus[machine.gpu]]
        kind, free = "GPU memory", sum(memory - _GPU_HEADROOM for memory in gpus)
    if needed > free:
        kinds = [
            name for name in _QUANTIZED_BYTES if not (model.scheme or (name == "int4" and plan.why_general))
        ]
        dtype = plan.dtype
        smaller = {}
        if machine.gpus and dtype == "float32":
            dtype = "bfloat16" if machine.bfloat16 else "float16"
            smaller[f'dtype = "{dtype}"'] = _weight_bytes(model, plan.settings.quantize, dtype, False)
        smaller |= {f'quantize = "{name}"': _weight_bytes(model, name, dtype, False) for name in kinds}
        remedies = [f"{setting} ({_size(size)})" for setting, size in smaller.items() if size <= free]
        raise LoadError(
            f"The weights need {_size(needed)}, but {_size(free)} of {kind} is free for them. "
            f"Use {' or '.join([*remedies, f'a machine with more {kind}'])}."
        )


def sampler_bytes(rows: int, vocabulary: int) -> int:
    """The most that sampling takes beside the logits."""
    return (12 * rows + 80 * min(rows, SAMPLER_ROWS)) * vocabulary


def cache_blocks(
    settings: Settings, free: int, block_bytes: int, block_size: int, longest: int, left: int | None = None
) -> int:
    """`longest` is the most tokens that one sequence can have in the cache.

    `left` is the memory that the largest step was measured to leave. Without it, a share is kept back.
    """
    free = max(free - settings.adapter_memory, 0)
    left = None if left is None else left - settings.adapter_memory
    if settings.cache_memory is None:
        spare = 2 * settings.max_batch_size  # for blocks that are partly filled
        rows = settings.max_batch_size
        batch, window, most = (
            (tokens // block_size + spare) * block_bytes
            for tokens in (rows * min(longest, _TYPICAL_TOKENS), longest, rows * longest)
        )
        share = int(max(min(batch, 0.6 * free), min(window, 0.9 * free)))
        budget = share if left is None else min(most, max(left, 0))
    elif settings.cache_memory > free:
        raise LoadError(
            f"cache_memory is {_size(settings.cache_memory)}, but the weights leave {_size(free)} free."
        )
    else:
        budget = settings.cache_memory
    if budget < 2 * block_bytes:
        raise LoadError(
            f"The KV cache has {_size(budget)} and needs at least {_size(2 * block_bytes)}. "
            f"Raise cache_memory, lower {'adapter_memory or ' if settings.adapter_memory else ''}"
            "max_step_tokens, quantize the model, or find more memory."
        )
    return budget // block_bytes


def adapter_room(settings: Settings, free: int, cache: int, left: int | None = None) -> int:
    """What adapters that are added later may take. Unless `left` was measured, half stays for the steps."""
    return max(settings.adapter_memory, (free - cache) // 2 if left is None else left - cache)


def check_adapter_fits(needed: int, room: int) -> None:
    if needed > room:
        raise AdapterMemoryError(
            f"The added adapters would need {_size(needed)} with this one, and have room for {_size(room)}. "
            "Remove one, or serve with a higher adapter_memory."
        )


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"
