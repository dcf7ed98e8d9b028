"""The work of `benchmarks.gpu`'s child processes. Each job yields its findings as it gets them."""

import logging
import math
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
from benchmarks.compare import beams_of, step_shapes
from benchmarks.contenders import PLAIN, CTranslate2, Transformers, Vllm, through
from benchmarks.gpu_report import Machine, Section
from benchmarks.interpreter import mend_interpreter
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

    @property
    def crowd(self):
        """How many clients a heavy load has. A rehearsal takes few."""
        return 8 if self.device == "cpu" else 256

    def calls(self, load):
        """The calls of one of `loads`' functions, in this model's words."""
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        calls = loads.numbered(load(tokenizer), tokenizer)
        if beams_of(self.folder) > 1:
            return loads.for_beams(calls)
        return calls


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
    # cuDNN's attention, which torch 2.11 prefers on an H100, plans anew for each length. Timed cold it would
    # hurt the peer, and warmed on the very same calls it would meet no new length, as real traffic does.
    torch.backends.cuda.enable_cudnn_sdp(False)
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
    """Yields the `Machine`."""
    bandwidth = {"measured": report.read_bandwidth(device)}
    if device == "cpu":
        yield Machine(report.processor(), device, "float32", bandwidth)
        return
    gpu = torch.cuda.get_device_properties(device)
    if kilohertz := getattr(gpu, "memory_clock_rate", 0):
        bandwidth["rated"] = 2 * kilohertz * 1000 * gpu.memory_bus_width / 8
    yield Machine(gpu.name, device, str(sixteen_bits(device)).removeprefix("torch."), bandwidth)


def save(folder, shape, device):
    partly = folder.with_name(f"{folder.name}.partly")  # a stopped job must not leave half a checkpoint
    save_random(partly, shape, device)
    yield partly.rename(folder)


def measure(build, setup):
    """Yields each load's tokens a second, or the reason why it has none."""
    contender = build(setup, AutoTokenizer.from_pretrained(setup.folder))
    yield {"step bytes": _step_bytes(setup.folder, contender.widths), "about": contender.about}

    work = {"single": setup.calls(loads.single), "mixed": setup.calls(loads.mixed)[: contender.mixed_calls]}
    if beams_of(setup.folder) == 1:  # a Marian model's window is too short
        work["long"] = setup.calls(lambda tokenizer: [Call(loads.excerpt(tokenizer, LONG_PROMPT), 1)])
    rounds = 1 if setup.device == "cpu" else ROUNDS
    for load, calls in work.items():
        try:
            found = _speed(contender.run, calls, rounds) * (LONG_PROMPT if load == "long" else 1)
        except Exception as error:  # a batch may lack the memory that one long prompt has
            found = reason(error)
        yield {load: found}


def time_kernels(setup):
    """Yields a table of each Triton kernel's time beside its torch form's."""
    from benchmarks.kernel_times import kernel_times  # it needs Triton, which the other jobs can do without

    if setup.device == "cpu":
        mend_interpreter()
    rows = [
        [name, shape, f"{triton_ms:.3f}", f"{torch_ms:.3f}", f"{triton_ms / torch_ms:.2f}"]
        for name, shape, triton_ms, torch_ms in kernel_times(setup.folder, setup.quantize, setup.device)
    ]
    header = ["kernel", "shape", "Triton, ms", "torch, ms", "Triton / torch"]
    yield {"kernels' times": Section(report.markdown(header, rows))}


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
