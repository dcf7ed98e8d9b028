"""Compiles the Triton kernels for a GPU that need not be here, and reads what each takes of it.

The kernels are those that real models launch at start, with the arguments of those launches. One process
compiles for one card, without TRITON_INTERPRET.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from benchmarks import report, weightless
from benchmarks.shapes import NEWER_LAYERS, SHAPES
from sagegen.kernels.interface import Quantized
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch.forms import ExpertGroups, Experts
from sagegen.kernels.torch.layout import BLOCK_SIZE
from sagegen.kernels.torch.sampling import SAMPLING
from sagegen.kernels.triton import quantized, sampling
from sagegen.kernels.triton.experts import expert_linear
from sagegen.kernels.triton.target import Target

# The most shared memory of a block in KiB, and the processors of the smallest such card on AWS.
CARDS = {75: (64, 40), 80: (163, 108), 86: (99, 80), 89: (99, 58), 90: (227, 132), 120: (99, 188)}
_LLAMA = SHAPES["Llama-2-7B"]
MODELS = {
    **{name: (SHAPES[name], {}) for name in ("flan-t5-xl", "Llama-2-7B", "MPT-7B")},
    "Llama-2-7B int8": (_LLAMA, {"quantize": "int8", "rank": 16}),
    "Llama-2-7B nf4": (_LLAMA, {"quantize": "nf4"}),
}
NEWER_MODELS = {
    **{name: (shape, {}) for name, shape in NEWER_LAYERS.items()},
    "Qwen3-MoE int8": (NEWER_LAYERS["Qwen3-MoE"], {"quantize": "int8"}),
    "Qwen3-MoE int4": (NEWER_LAYERS["Qwen3-MoE"], {"quantize": "int4"}),
}
OTHER_MODELS = {
    **{
        f"heads of {size}": (_LLAMA | {"head_dim": size, "num_key_value_heads": 8}, {})
        for size in (80, 96, 256)
    },
    "Qwen 3": ({"model_type": "qwen3", "num_key_value_heads": 8, "vocab_size": 1024}, {}),
    "Gemma 2": ({"model_type": "gemma2", "num_hidden_layers": 2, "vocab_size": 1024}, {}),
    "BART": ({"model_type": "bart", "encoder_layers": 1, "decoder_layers": 1}, {}),
    "int4": (_LLAMA | {"num_hidden_layers": 1}, {"quantize": "int4"}),
    "float32": (_LLAMA, {"dtype": torch.float32}),
}


def _pretend_card(capability):
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )


def compile_saved(capability):
    """A record for each kernel that multiplies the 8-bit or MXFP4 weights of a checkpoint saved so."""
    _pretend_card(capability)
    target = Target(capability, CARDS[capability][1])
    product = quantized.QuantizedLinear(target, weightless.META)
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    with weightless.META:
        levels = torch.empty(4096, 4096, dtype=torch.int8)
        by_group = torch.empty(4096, 32)
        weights = {
            "FP8": Quantized("fp8", levels, torch.empty(4096, 1)),
            "FP8 in blocks": Quantized("fp8", levels, by_group),
            "int8 in groups": Quantized("int8", levels, by_group, zeros=by_group),
        }
        scales = torch.empty(32 * 5760, 90, dtype=torch.uint8)
        mxfp4 = Quantized("mxfp4", scales.new_empty(32 * 5760, 1440), scales, codes=torch.empty(16))
    found = {}

    def compile_only(kernel, grid, arguments, keywords):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **keywords)
        found[compiled.hash] = {"model": name, "late": False, **_resources(compiled)}

    with weightless.launching(compile_only):
        for name, weight in weights.items():  # noqa: B007
            for rows in quantized.TRIAL_ROWS:
                product(levels.new_empty(rows, 4096, dtype=dtype), weight, quantized.dequantize)
        name = "MXFP4"
        for rows in (1, 512):
            x = levels.new_empty(rows, 2880, dtype=dtype)
            expert_linear(
                target, x, Experts(mxfp4, x.new_empty(32 * 5760), 32), ExpertGroups.of(x[:, :4], 32)
            )
    return list(found.values())


def compile_models(capability, models):
    """A record for each kernel. `late` marks one that no start-up trial launches, but later steps do."""
    _pretend_card(capability)
    found = {}

    def compile_only(kernel, grid, arguments, keywords):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **keywords)
        if compiled.hash not in found:
            found[compiled.hash] = {"model": name, "late": late, **_resources(compiled)}

    for name, (shape, options) in models.items():  # noqa: B007
        layers = {key: 2 for key in ("num_layers", "num_decoder_layers", "n_layers") if key in shape}
        options = {"dtype": torch.bfloat16 if capability >= 80 else torch.float16, **options}
        card = Target(capability, CARDS[capability][1])
        shallow = shape if models is NEWER_MODELS else shape | (layers or {"num_hidden_layers": 2})
        with weightless.launching(compile_only):
            late = False
            passes = weightless.passes(shallow, target=card, trials=True, **options)
            late = True
            for run in passes.values():
                for step in _traffic():
                    run(step)

    name = "sampler"
    with weightless.launching(compile_only):
        late = False
        for rows, offset in ((6, 0), (1, 0), (17, 3)):
            scores = torch.empty(rows, 128_000 + offset)[:, offset:]
            sampling.draw(scores, np.zeros(rows, SAMPLING), np.zeros(rows))
            late = True
    return list(found.values())


def _traffic():
    """Every pass gets these. A seq2seq decoder has long spans too, when a preempted request resumes."""
    mixes = [[1], [8], [1, 1, 1], [9], [1] * 16, [17], [1] * 32, [3, 2, 40], [64, 1], [1] * 129, [500, 33, 1]]
    mixes += [[100], [600, 600]]
    for number, lengths in enumerate(mixes):
        copies = np.tile([1, 2], (number, 1))
        for outputs in (0, 1):
            spans = [Span(0, [0] * size, 7, list(range(40)), outputs, 0, [1, 2], 17) for size in lengths]
            yield Step.of(spans, BLOCK_SIZE, copies=copies)


def _resources(compiled):
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": compiled.name.lstrip("_"),
        "registers": registers,
        "spilled bytes": spilled,
        "shared bytes": compiled.metadata.shared,
        "tensor cores": "mma." in compiled.asm["ptx"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=CARDS, help="as in sm_86")
    parser.add_argument("--others", action="store_true", help="other head sizes and float32, instead")
    parser.add_argument("--newer", action="store_true", help="experts and recurrent layers, instead")
    parser.add_argument(
        "--saved", action="store_true", help="products with saved 8-bit and MXFP4 weights, instead"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.saved:
        kernels = compile_saved(options.capability)
    elif options.newer:
        kernels = compile_models(options.capability, NEWER_MODELS)
    else:
        kernels = compile_models(options.capability, OTHER_MODELS if options.others else MODELS)
    if options.json:
        print(json.dumps(kernels))
    else:
        report.table(list(kernels[0]), [kernel.values() for kernel in kernels])


if __name__ == "__main__":
    main()
