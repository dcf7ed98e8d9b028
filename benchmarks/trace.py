"""Counts the launches of one decode step and the bytes that they move, with no GPU.

The model runs on the meta device. A torch operation counts its arguments and results once each. A Triton
launch runs in the interpreter, and counts every address that each of its loads and stores touches, as if the
GPU had no cache. Run it with TRITON_INTERPRET=1.
"""

import math
import weakref
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks import report, weightless
from benchmarks.compare import step_shapes
from benchmarks.shapes import NEWER_LAYERS, SHAPES
from sagegen.kernels.interface import Heads
from sagegen.kernels.step import LENGTH, Span, Step
from sagegen.kernels.torch.forms import ExpertGroups
from sagegen.kernels.torch.layout import BLOCK_SIZE, HostLayout
from sagegen.kernels.torch.pieces import FIRST_ROW, PARTS
from sagegen.kernels.triton.attention import cuts_for
from sagegen.kernels.triton.target import Target
from sagegen.models.sizes import decoder_config, layer_heads, read_sizes

CONTEXT = 1030
A10G = Target(86, 80)
_ATEN = torch.ops.aten
_GATHERS = (_ATEN.embedding, _ATEN.index, _ATEN.index_select)
_SCATTERS = (_ATEN.index_copy_, _ATEN.index_fill_, _ATEN.index_put_)


class Trace(TorchDispatchMode):
    """Also follows how many bytes are held on the meta device."""

    def __init__(self):
        super().__init__()
        self.launches = self.moved = self.held = self.peak = 0
        self._uploads, self._counted = {}, {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        given, made = (
            [one for one in tree_leaves(tree) if isinstance(one, torch.Tensor) and one.is_meta]
            for tree in (arguments, result)
        )
        for storage in {one.untyped_storage() for one in made} - {one.untyped_storage() for one in given}:
            self._hold(storage)
        kind = operation.overloadpacket
        if kind is _ATEN._to_copy and made and not given:  # Triton's kernels need the step's real layout
            self._uploads[result.untyped_storage()._cdata] = arguments[0]
        if made and not operation.is_view and kind is not _ATEN._unsafe_view and "empty" not in kind.__name__:
            self.launches += 1
            if kind in _GATHERS:
                self.moved += 2 * result.nbytes
            else:
                self.moved += sum(
                    one.nbytes for one in (2 * given[1:] if kind in _SCATTERS else given + made)
                )
        return result

    def launch(self, kernel, grid, arguments, keywords):
        self.launches += 1
        described = [(one.shape, one.dtype) if torch.is_tensor(one) else one for one in arguments]
        key = repr((kernel.fn, grid, described, keywords))
        if key not in self._counted:  # the next layer's is the same
            with _disable_current_modes():
                self._counted[key] = _interpret(kernel, grid, list(map(self._real, arguments)), keywords)
        self.moved += self._counted[key]

    def _real(self, value):
        if not torch.is_tensor(value):
            return value
        if (upload := self._uploads.get(value.untyped_storage()._cdata)) is not None:
            return upload.as_strided(value.shape, value.stride(), value.storage_offset())
        extent = 1 + sum(
            (size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True)
        )
        memory = torch.from_numpy(np.zeros(extent * value.itemsize, np.uint8)).view(value.dtype)
        return memory.as_strided(value.shape, value.stride())

    def _hold(self, storage):
        self._change(storage.nbytes())
        weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def _interpret(kernel, grid, arguments, keywords):
    """Attention's programs do the same for every head of keys, so one head stands for all."""
    heads = keywords["KEY_HEADS"] if kernel.fn.__name__ == "_paged_attention" else 1
    if heads > 1:
        grid = (grid[0] // heads,)
        keywords = keywords | {"KEY_HEADS": 1}
    moved = 0

    def counting(access, mask_at):
        def counted(builder, pointers, *rest):
            nonlocal moved
            touched = np.unique(pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)])
            moved += len(touched) * math.ceil(pointers.get_element_ty().primitive_bitwidth / 8)
            return access(builder, pointers, *rest)

        return counted

    with (
        patch.object(
            InterpreterBuilder, "create_masked_load", counting(InterpreterBuilder.create_masked_load, 0)
        ),
        patch.object(
            InterpreterBuilder, "create_masked_store", counting(InterpreterBuilder.create_masked_store, 1)
        ),
    ):
        kernel.run(*arguments, grid=grid, warmup=False, **keywords)
    return moved * heads


def _spread_choices(chosen, num_experts, group=ExpertGroups.of):
    """Stands in for the routes, which the meta device lacks: the tokens take the experts in turn."""
    group(chosen, num_experts)  # for its launches
    real = group(torch.arange(chosen.numel()).view(chosen.shape) % num_experts, num_experts)
    return replace(real, order=real.order.to(chosen.device), ends=real.ends.to(chosen.device))


def needed_bytes(config, rows):
    """The weights in use and the keys and values in sight, read once. Recurrent states are also written."""
    decoder = decoder_config(config.to_dict())
    sizes = read_sizes(config.to_dict())
    num_chosen = rows * (decoder.get("num_experts_per_tok") or decoder.get("top_k_experts") or 0)
    numbers = 0
    for name, shape in step_shapes(weightless.NoCheckpoint(config)).items():
        numbers += (
            min(shape[0], num_chosen) * math.prod(shape[1:]) if ".experts." in name else math.prod(shape)
        )
    for index, kind in enumerate(decoder.get("layer_types") or ["full_attention"] * sizes.num_layers):
        if kind in ("full_attention", "sliding_attention"):
            keys = CONTEXT if kind == "full_attention" else min(CONTEXT, decoder["sliding_window"])
            keys += CONTEXT * config.is_encoder_decoder
            numbers += rows * keys * 2 * math.prod(layer_heads(decoder, index))
    return 2 * numbers + 2 * 4 * rows * sizes.state_numbers


def decode_step(shape, rows, target=A10G):
    """Launches, bytes moved and bytes needed, with CONTEXT tokens in each cache. `None` is torch's."""
    config, width = AutoConfig.for_model(**shape), -(-CONTEXT // BLOCK_SIZE)
    tables = [list(range(first, first + width)) for first in range(0, 2 * rows * width, width)]
    spans = [
        Span(
            row,
            [5],
            CONTEXT - 1,
            tables[row],
            1,
            0,
            *((tables[rows + row], CONTEXT) * config.is_encoder_decoder),
            state=row,
        )
        for row in range(rows)
    ]
    run = weightless.passes(shape, torch.bfloat16, target)[True]
    with (
        Trace() as trace,
        weightless.launching(trace.launch),
        weightless.fused_attention(),
        patch.object(ExpertGroups, "of", _spread_choices),
    ):
        run(Step.of(spans, BLOCK_SIZE))
    return trace.launches, trace.moved, needed_bytes(config, rows)


def block_copies(shape, rows=256, copies=70):
    """The launches and bytes that copies add to a decode step, and the bytes that they need."""
    spans = [Span(row, [5], 3, [row], 1, 0, [rows], 9) for row in range(rows)]
    pairs = np.array([(rows + 1 + number, number) for number in range(copies)])
    run = weightless.passes(shape, torch.bfloat16, A10G, blocks=rows + 1 + copies)[True]

    def traced(step):
        def launch(kernel, *rest):
            if kernel.fn.__name__ == "_copy_blocks":
                trace.launch(kernel, *rest)
            else:
                trace.launches += 1  # its bytes are the same in both steps, and slow to count

        with Trace() as trace, weightless.launching(launch):
            run(step)
        return trace

    without = traced(Step.of(spans, BLOCK_SIZE))
    with_copies = traced(Step.of(spans, BLOCK_SIZE, copies=pairs))
    block_bytes = 2 * BLOCK_SIZE * read_sizes(AutoConfig.for_model(**shape).to_dict()).kv_numbers_per_token
    return (
        with_copies.launches - without.launches,
        with_copies.moved - without.moved,
        2 * copies * block_bytes,
    )


def longest_program(shape, contexts):
    """The most keys that one program of attention reads, in a step that decodes after these contexts."""
    sizes = read_sizes(AutoConfig.for_model(**shape).to_dict())
    heads = Heads(sizes.num_heads, sizes.num_kv_heads, sizes.head_size)
    spans = [Span(0, [5], keys - 1, [0] * -(-keys // BLOCK_SIZE)) for keys in contexts]
    arrays = HostLayout(Step.of(spans, BLOCK_SIZE), cuts_for(A10G, heads, torch.bfloat16)).arrays
    keys = arrays["rows"][arrays["decode"][:, FIRST_ROW], LENGTH]
    return math.ceil((keys / arrays["decode"][:, PARTS]).max())


def main():
    lines = []
    for name in ("Llama-2-7B", "flan-t5-xl"):
        for rows in (1, 17, 32):
            launches, moved, needed = decode_step(SHAPES[name], rows)
            torch_launches, torch_moved, _ = decode_step(SHAPES[name], rows, None)
            figures = f"{moved / 1e9:.1f}", f"{moved / needed:.3f}", launches, f"{torch_moved / 1e9:.1f}"
            lines.append([name, rows, f"{needed / 1e9:.1f}", *figures, torch_launches])
    header = ["model", "rows", "GB needed", "GB moved", "ratio", "launches", "torch's GB", "torch's launches"]
    report.table(header, lines)

    lines = []
    for name, shape in NEWER_LAYERS.items():
        steps = [decode_step(shape, rows) for rows in (1, 4)]
        lines.append([name, *(f"{moved / needed:.3f}" for _, moved, needed in steps), steps[0][0]])
    report.table(["one layer of each kind", "ratio at 1 row", "at 4 rows", "launches"], lines)

    launches, moved, needed = block_copies(SHAPES["flan-t5-xl"])
    ratio = f"{moved / needed:.3f} times their bytes"
    print(f"\n70 block copies at 256 rows of flan-t5-xl: {launches} launch, which moves {ratio}")
    longest = longest_program(SHAPES["Llama-2-7B"], [4000] + [200] * 31)
    print(f"A context of 4,000 beside 31 of 200 in Llama-2-7B: the longest program reads {longest} keys")


if __name__ == "__main__":
    main()
