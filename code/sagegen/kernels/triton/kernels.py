"""The torch kernels' passes, with Triton's form of each kernel that proves itself on this card and model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from sagegen.errors import LoadError
from sagegen.kernels.interface import Forward, LowRank, Pass
from sagegen.kernels.step import Span
from sagegen.kernels.torch.forms import Forms
from sagegen.kernels.torch.graphs import Capture, captures_on
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.torch.layout import BLOCK_SIZE, RESERVED_BLOCKS, SHORT_SPAN, lay_out
from sagegen.kernels.torch.ops import TorchMatrix
from sagegen.kernels.triton import lora, quantized, rowwise
from sagegen.kernels.triton.attention import PagedAttention
from sagegen.kernels.triton.check import Check, Stopwatch, cuda_stopwatch
from sagegen.kernels.triton.target import INTERPRETED, Target

_TRIAL_BLOCKS = 128
# (tokens in each span, tokens before each). Together they reach every tile size, so that nothing is compiled
# under traffic. The interpreter compiles nothing, and takes milliseconds for a tile.
_TRIALS = [([1], 1000), ([1] * 7 + [3], 500), ([1] * 24, 250), ([1, 256], 250)]
_INTERPRETED_TRIALS = [([1, 9], 20)]


def triton_forms(target: Target, device: torch.device) -> Forms:
    attention = PagedAttention(target, device)
    return Forms(
        add_norm=rowwise.add_norm,
        activate=rowwise.activate,
        store=rowwise.store,
        decode_attention=attention,
        prefill_attention=attention,
        dequantize=quantized.dequantize,
        quantized_linear=partial(quantized.quantized_linear, target),
        add_lora=partial(lora.add_lora, target),
    )


class TritonKernels(TorchKernels):
    def __init__(
        self, device: torch.device, dtype: torch.dtype, batch: int = 1,
        new_capture: Callable[[], Capture] | None = None, *, required: bool = False,
    ) -> None:  # fmt: skip
        """When they are `required`, a kernel that fails is an error, and none is timed."""
        if device.type == "cpu" and not INTERPRETED:
            raise LoadError(
                'kernels is "triton", which needs a GPU, and the model is on the CPU. Use "auto", or set '
                "TRITON_INTERPRET=1 to run the kernels slowly in Triton's interpreter."
            )
        super().__init__(device, dtype, batch, new_capture)
        self.name, self.asynchronous = "triton", True
        self.forms, self._required = triton_forms(Target.of(device), device), required
        self._adapters = 1
        self._lora_shapes: dict[int, tuple[int, ...]] = {}  # by matrix; each shape compiles on its own
        self._checked: dict[bool, set[tuple[int, ...]]] = {}  # those of each pass, by whether it decodes
        self.stopwatch: Stopwatch | None = None
        if device.type == "cuda" and not required:
            self.stopwatch = partial(cuda_stopwatch, new_capture and captures_on(device))

    def set_updates(self, matrix: TorchMatrix, updates: Sequence[LowRank]) -> None:
        super().set_updates(matrix, updates)
        self._lora_shapes.pop(id(matrix), None)
        if matrix.lora:
            self._adapters = len(matrix.lora.up)
            self._lora_shapes[id(matrix)] = (*matrix.lora.down.shape[1:], *matrix.lora.up.shape[1:])

    def compile(self, forward: Forward, max_rows: int, max_keys: int, decodes: bool) -> Pass:
        shapes = set(self._lora_shapes.values())
        if decodes not in self._checked:
            self._checked[decodes] = set()
            check = Check(self.forms, self._dtype, self.stopwatch)
            self._check(check, forward, max_keys, decodes)
            if all(getattr(self.forms, name) is getattr(Forms(), name) for name in check.called):
                self.name = "torch"
        elif shapes - self._checked[decodes]:
            # Requests are waiting, so only the kernel that changes is compared, and it is not timed.
            check = Check(Forms(add_lora=self.forms.add_lora), self._dtype, None)
            self._check(check, forward, max_keys, decodes)
        self._checked[decodes] |= shapes
        return super().compile(forward, max_rows, max_keys, decodes)

    def _check(self, check: Check, forward: Forward, max_keys: int, decodes: bool) -> None:
        layers, _, _, *block = self._cache.shape
        one = self._cache.new_zeros(2, RESERVED_BLOCKS + _TRIAL_BLOCKS, *block)  # serves every layer
        cache, seq2seq = one.expand(layers, *one.shape), False in self._checked
        for spans in trial_steps(max_keys, decodes, seq2seq, self._adapters):
            self._compute(forward, cache, check.forms, lay_out(spans, self._device))

        problems, torch_forms = check.problems(), Forms()
        for reason in dict.fromkeys(problems.values()):
            names = ", ".join(name for name in problems if problems[name] == reason)
            if self._required:
                raise LoadError(f'kernels is "triton", but Triton\'s {names} cannot be used: {reason}.')
            self._note(f"torch stands in for Triton's {names}: {reason}")
        self.forms = replace(self.forms, **{name: getattr(torch_forms, name) for name in problems})


def trial_steps(max_keys: int, decodes: bool, seq2seq: bool, adapters: int) -> Iterator[list[Span]]:
    """A step's spans read the same blocks, and write to blocks of their own."""
    for lengths, before in _INTERPRETED_TRIALS if INTERPRETED else _TRIALS:
        spans, unused = [], iter(reversed(range(_TRIAL_BLOCKS)))
        longest = SHORT_SPAN if seq2seq and decodes else max_keys  # such a decoder never prefills
        for number, length in enumerate(min(length, longest, max_keys) for length in lengths):
            start = min(before if decodes else 0, max_keys - length)
            shared = list(range(start // BLOCK_SIZE))
            own = [next(unused) for _ in range(len(shared), -(-(start + length) // BLOCK_SIZE))]
            tokens, adapter = [(7 * at + number) % 31 for at in range(length)], (number + 1) % adapters
            encoded = max(len(shared) * BLOCK_SIZE - 3, 1)
            spans.append(Span(number, tokens, start, shared + own, 1, adapter, shared or [0], encoded))
        yield spans
