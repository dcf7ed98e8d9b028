"""Writes a program for another processor that runs each format's tiles, and what they should give.

`python cross.py TRIPLE FOLDER`, with that processor's features in NUMBA_CPU_FEATURES. The program's
`main` hands each result to a `write(address, bytes)` that it does not define.
"""

import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite import ir
from numba import config

from sagegen.kernels.cpu import packing
from sagegen.kernels.cpu.intrinsics import I64
from sagegen.kernels.cpu.machine import HAS_AMX, PAGES_AHEAD, PANEL
from sagegen.kernels.cpu.memory import Arena
from sagegen.kernels.cpu.packing import _HADAMARD, _int16_words, pack
from sagegen.kernels.cpu.tiles import SIGNATURE, write_tile
from sagegen.kernels.cpu.tiles.check import trial_rows
from sagegen.kernels.cpu.tiles.formats import Format
from sagegen.kernels.interface import Quantized
from sagegen.models.quantization.rounding import quantize

INPUTS = 128
packing._gains = lambda _: torch.ones(INPUTS)  # they are applied outside the tiles


def cases():
    """Each is a weight, how to round it, and the values that the tile then multiplies."""
    weight = torch.randn(PANEL, INPUTS, generator=torch.Generator().manual_seed(0))
    for exact in (weight, weight.half(), weight.bfloat16()):
        yield exact, "none", exact.float()
    yield weight, "pairs", weight.bfloat16().float()
    words = _int16_words(weight)
    yield (
        weight,
        "int16",
        (words[..., :-1].view(torch.int16) * words[..., -1:].view(torch.float32)).flatten(1),
    )
    for kind in ("nf4", "int4"):
        held = quantize(weight, kind)
        codes = held.codes[torch.stack([held.levels >> 4, held.levels & 15], 2).flatten(1).long()]
        yield held, "none", codes * held.scales.repeat_interleave(held.group, 1)
    scales = weight[:, :2].abs()
    for kind, dtype in (("int8", torch.int8), ("fp8", torch.float8_e4m3fn)):
        levels = (weight * 20).to(dtype)
        saved = Quantized(kind, levels.view(torch.int8), scales)
        yield saved, "none", levels.float() * scales.repeat_interleave(saved.group, 1)
    for kind, peak in (("int8", 127), ("int4", 7)):  # whole levels after the transform, so rounding is exact
        levels = (weight * peak / 3).round().clamp(-peak, peak)
        levels[:, ::32] = -peak - (kind == "int4")
        rotated = (levels.view(PANEL, -1, 64) @ _HADAMARD).flatten(1)
        yield rotated, kind, levels


def matrices():
    """With AMX, only its own."""
    for weight, rounding, values in cases():
        matrix = pack(weight, None, rounding, Arena())
        if (rounding == "pairs") == HAS_AMX or rounding in ("int8", "int4"):
            yield (
                replace(matrix.format, amx=HAS_AMX),
                next(iter(matrix.parts.values())).numpy(),
                values.numpy(),
            )


def pages():
    """Of the KV cache. In int16 a word holds two steps of depth."""
    values = np.random.default_rng(0).integers(-2000, 2000, (INPUTS, PANEL), np.int16)
    for kind, together in (("float32", 1), ("float16", 1), ("int16", 2)):
        panel = values.astype(kind).reshape(INPUTS // PANEL, -1, together, PANEL).swapaxes(2, 3)
        yield Format(kind, paged=True), panel, values.T


def activations(rows, format):
    if format.kind == "pairs":
        return torch.from_numpy(rows).view(torch.bfloat16).float().numpy()
    if not format.integer_bits:
        return rows.view(np.float32)
    groups = rows.reshape(len(rows), INPUTS // 64, -1)
    levels = groups[..., :-16].view(np.int16 if format.integer_bits == 16 else np.int8)
    return (levels * groups[..., -16:-12].view(np.float32)).reshape(len(rows), -1)


def main(triple, folder):
    module, expected = ir.Module(), []
    start = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "main").append_basic_block())

    def stored(data):
        kind = ir.ArrayType(ir.IntType(8), len(data))
        variable = ir.GlobalVariable(module, kind, module.get_unique_name("data"))
        variable.initializer = kind(bytearray(data))
        return start.ptrtoint(variable, I64)

    write = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64]), "write")
    out = stored(bytes(4 * PANEL * INPUTS))
    for format, panel, values in [*matrices(), *(() if HAS_AMX else pages())]:
        tile = ir.Function(module, SIGNATURE, module.get_unique_name("tile"))
        write_tile(tile, format, format.shapes)
        tile.attributes.add("noinline")
        rows = laid_out = trial_rows(format, INPUTS)
        weights = stored(panel.tobytes() * max(panels for _, panels in format.shapes))
        if format.paged:
            first, weights = weights, stored(bytes(8 * (len(panel) + PAGES_AHEAD)))
            for page in range(len(panel)):
                place = start.inttoptr(start.add(weights, I64(8 * page)), I64.as_pointer())
                start.store(start.add(first, I64(page * panel[0].nbytes)), place, align=1)
        if format.paged and format.integer_bits:
            laid_out = rows.reshape(len(rows), INPUTS // 64, -1).swapaxes(0, 1)
        x, depth = stored(laid_out.tobytes()), format.depth(INPUTS)
        for count, panels in format.shapes:
            sizes = count, panels, 1, x, rows.strides[0], weights, depth, out, 4 * PANEL * panels, 0, 0, 0, 0
            start.call(tile, [I64(one) if isinstance(one, int) else one for one in sizes])
            # A tile of no rows gives its weights.
            right = (activations(rows, format)[:count] @ values.T).repeat(panels, 0) if count else values.T
            start.call(write, [out, I64(4 * right.size)])
            expected.append(right)
    start.ret_void()

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        features=config.CPU_FEATURES, codemodel="small"
    )
    module.triple, module.data_layout = triple, str(machine.target_data)
    code = llvm.parse_assembly(str(module))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(code, passes)
    Path(folder, "tiles.s").write_text(machine.emit_assembly(code))
    np.save(Path(folder, "expected.npy"), np.concatenate(expected))


if __name__ == "__main__":
    main(*sys.argv[1:])
