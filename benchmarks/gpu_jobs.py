"""The work of `benchmarks.gpu`'s child processes. Each job yields its findings as it gets them."""

import logging
import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer, BitsAndBytesConfig, CompileConfig

import sagegen
from benchmarks import loads, report
from benchmarks.children import reason
from benchmarks.compare import step_shapes
from benchmarks.contenders import PLAIN, CTranslate2, Transformers, Vllm, through
from benchmarks.loads import CLIENTS, Call
from benchmarks.shapes import save_random, sixteen_bits
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.device import default_threads

LONG_PROMPT = 1536  # its cache fits beside a 16-bit 7B model on a T4
ROUNDS, ENOUGH_SECONDS = 5, 3
# Bytes a weight. Four bits come with 32 bits of scale for 64 weights, here and in vLLM.
WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "nf4": 0.5 + 4 / 64}


@dataclass(frozen=True)
class Setup:
    folder: Path
    quantize: str
    device: str
    dtype: str


@dataclass(frozen=True)
class Contender:
    run: Callable
    about: str
    widths: dict  # bytes a weight, by the first key that is part of its name
    mixed_calls: int | None = None  # fewer, where each part of the load is as much work as the next


def _widths(setup):
    """Llama's head is not quantized, and beside float16 T5's `wo` stays float32."""
    plain = WIDTHS[setup.dtype]
    wide = 4 if setup.dtype == "float16" else plain
    return {".layers.": WIDTHS.get(setup.quantize, plain), ".wo.": wide, "": plain}


def _sagegen(setup, tokenizer, kernels):
    model = sagegen.load(setup.folder, device=setup.device, kernels=kernels, quantize=setup.quantize, **PLAIN)
    return Contender(through(model.answer), str(model.info), _widths(setup))


def _generate(setup, tokenizer, batched=False, compiled=False):
    options = {"dtype": setup.dtype, "device_map": setup.device}
    if setup.quantize == "int8":
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns of a cast at every product
        # Its search for outliers is the slow part, and the others make none.
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    elif setup.quantize == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=setup.dtype
        )
    peer = Transformers(setup.folder, tokenizer, **options)
    settings = peer.model.generation_config
    settings.use_cache = True  # MPT's config turns it off
    if compiled:
        # generate() would carry on without a word: uncompiled, or in pieces up to the limit of recompiles.
        quantizer = getattr(peer.model, "hf_quantizer", None)
        if not peer.model._can_compile_fullgraph or (quantizer and not quantizer.is_compileable):
            raise NotImplementedError("transformers cannot compile this model with a static cache")
        settings.cache_implementation, settings.compile_config = "static", CompileConfig(dynamic=False)
        settings.compile_config._compile_all_devices = True
    run = peer.batched if batched else peer.one_at_a_time
    about = setup.dtype if setup.quantize == "none" else f"bitsandbytes {setup.quantize}"
    return Contender(run, about, _widths(setup), CLIENTS if batched else 4)


def _vllm(setup, tokenizer):
    # Its formats of the same widths that need no prepared checkpoint.
    form = {"int8": "fp8_per_tensor", "nf4": "nvfp4_weight_only"}.get(setup.quantize)
    peer = Vllm(setup.folder, dtype=setup.dtype, quantization=form, max_model_len=LONG_PROMPT + 16)
    return Contender(peer, form or setup.dtype, _widths(setup))


def _ctranslate2(setup, tokenizer):
    if setup.quantize == "nf4":
        raise NotImplementedError("CTranslate2 takes 4 bits only from an AWQ checkpoint")
    form = f"int8_{setup.dtype}" if setup.quantize == "int8" else setup.dtype
    peer = CTranslate2(setup.folder, tokenizer, form, default_threads(), setup.device, setup.folder.parent)
    width = WIDTHS.get(setup.quantize, WIDTHS[setup.dtype])
    return Contender(peer, peer.model.compute_type, {"": width}, CLIENTS)


CONTENDERS = {
    "sagegen": partial(_sagegen, kernels="auto"),
    "torch": partial(_sagegen, kernels="torch"),
    "generate": _generate,
    "batched": partial(_generate, batched=True),
    "compiled": partial(_generate, batched=True, compiled=True),
    "vllm": _vllm,
    "ctranslate2": _ctranslate2,
}


def inspect(device):
    """The device's name, its dtype, and its bandwidth as measured and, where torch knows it, as rated."""
    bandwidth = {"measured": report.read_bandwidth(device)}
    if device == "cpu":
        yield report.processor(), "float32", bandwidth
        return
    gpu = torch.cuda.get_device_properties(device)
    if kilohertz := getattr(gpu, "memory_clock_rate", 0):
        bandwidth["rated"] = 2 * kilohertz * 1000 * gpu.memory_bus_width / 8
    yield gpu.name, str(sixteen_bits(device)).removeprefix("torch."), bandwidth


def save(folder, shape, device):
    partly = folder.with_name(f"{folder.name}.partly")  # a stopped job must not leave half a checkpoint
    save_random(partly, shape, device)
    yield partly.rename(folder)


def measure(build, setup, profile):
    """Yields each load's tokens a second, or the reason why it has none."""
    tokenizer = AutoTokenizer.from_pretrained(setup.folder)
    contender, chance = build(setup, tokenizer), random.Random(0)
    yield {"step bytes": _step_bytes(setup.folder, contender.widths), "about": contender.about}

    def numbered(calls):
        """The tokenizer knows none of the passage's words, so only their count is kept."""
        words = range(3, len(tokenizer))
        return [
            Call(" ".join(str(chance.choice(words)) for _ in call.prompt.split()), call.new_tokens)
            for call in calls
        ]

    work = {
        "single": numbered(loads.single(tokenizer)),
        "mixed": numbered(loads.mixed(tokenizer))[: contender.mixed_calls],
        "long": numbered([Call(loads.excerpt(tokenizer, LONG_PROMPT), 1)]),
    }
    rounds = 1 if setup.device == "cpu" else ROUNDS
    for load, calls in work.items():
        try:
            found = _speed(contender.run, calls, rounds) * (LONG_PROMPT if load == "long" else 1)
        except Exception as error:  # a batch may lack the memory that one long prompt has
            found = reason(error)
        yield {load: found}
    if profile:
        # The engine has its own thread. An older torch shows only the GPU's side of it.
        threads = {"profile_all_threads": True} if torch.__version__ >= "2.10" else {}
        config = torch.profiler._ExperimentalConfig(**threads)
        for title, calls in (("prefill", work["long"]), ("64 decode steps", [Call("3", 64)])):
            contender.run(calls)
            with torch.profiler.profile(experimental_config=config) as profiler:
                contender.run(calls)
            order = "self_cpu_time_total" if setup.device == "cpu" else "self_device_time_total"
            yield {f"profile of {title}": profiler.key_averages().table(sort_by=order, row_limit=25)}


def _speed(run, calls, rounds):
    run(calls)  # whatever compiles or captures for these shapes does it now
    speeds, enough = [], time.monotonic() + ENOUGH_SECONDS
    while len(speeds) < rounds and time.monotonic() < enough:
        speeds.append(loads.tokens_per_second(run, calls))
    return statistics.median(speeds)


def _step_bytes(folder, widths):
    return sum(
        math.prod(shape) * next(width for part, width in widths.items() if part in key)
        for key, shape in step_shapes(Checkpoint(folder)).items()
    )
