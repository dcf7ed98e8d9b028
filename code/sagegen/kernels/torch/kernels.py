"""The Kernels interface on any torch device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from sagegen.kernels.interface import Forward, Heads, LowRank, Pass, Quantized
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch.attention import attend
from sagegen.kernels.torch.forms import Forms, Lora
from sagegen.kernels.torch.graphs import Capture, Graphs
from sagegen.kernels.torch.layout import BLOCK_SIZE, RESERVED_BLOCKS, SHORT_SPAN, Layout, lay_out
from sagegen.kernels.torch.ops import TorchMatrix, TorchOps, widened
from sagegen.kernels.transfer import upload

logger = logging.getLogger(__name__)

_MAX_GRAPH_ROWS = 256
# torch's attention copies whole tables, so its graphs come in widths too. Past these, padding costs more
# than launches do.
_GRAPH_BLOCKS = (8, 16, 32, 64)


class TorchKernels:
    name = "torch"
    block_size = BLOCK_SIZE
    has_threads = packs_weights = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, batch: int = 1,
        new_capture: Callable[[], Capture] | None = None,
    ) -> None:  # fmt: skip
        """With `new_capture`, steps of up to `batch` sequences are replayed from graphs."""
        self.notes: list[str] = []
        self.asynchronous = device.type != "cpu"
        self._device, self._dtype, self._batch, self._new_capture = device, dtype, batch, new_capture
        self.forms = Forms()

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, torch.float32).contiguous()

    def table(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype)

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None, wide: bool = False, head: bool = False
    ) -> TorchMatrix:
        dtype = widened(self._dtype, wide)
        return TorchMatrix(
            weight.to(self._device, dtype) if isinstance(weight, Tensor) else weight,
            None if bias is None else bias.to(self._device, dtype),
            dtype,
        )

    def set_updates(self, matrix: TorchMatrix, updates: Sequence[LowRank]) -> None:
        place = partial(Tensor.to, device=self._device, dtype=matrix.dtype)
        matrix.lora = Lora.fuse(updates, matrix.weight.shape[0], place) if updates else None

    def updates(self, matrix: TorchMatrix) -> Sequence[LowRank]:
        return matrix.lora.split() if matrix.lora else ()

    def block_bytes(self, layers: int, heads: Heads) -> int:
        return layers * 2 * BLOCK_SIZE * heads.keys * heads.size * self._dtype.itemsize

    def allocate(self, layers: int, heads: Heads, blocks: int) -> None:
        shape = (layers, 2, RESERVED_BLOCKS + blocks, BLOCK_SIZE, heads.keys, heads.size)
        self._heads, self._cache = heads, torch.empty(shape, device=self._device, dtype=self._dtype)
        self._cache[:, :, :RESERVED_BLOCKS] = 0

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def top_scores(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return scores.topk(count)

    def compile(self, forward: Forward, max_rows: int, max_keys: int, decodes: bool) -> Pass:
        compute = partial(self._compute, forward, self._cache, self.forms)
        graphs = None
        if decodes and self._new_capture:
            with self._borrowing_first_block():
                graphs = Graphs(compute, self._new_capture, self._device, self._graph_shapes(max_keys))
            if graphs.problem:
                self._note(graphs.problem)
                self._new_capture = self._new_capture if len(graphs) else None

        def run(step: Step) -> Tensor:
            spans = list(step)
            for span in spans:
                if step.pending and span.pending >= 0:
                    span.pending = step.pending.tokens[span.pending : span.pending + 1]
            for source, target in step.copies + RESERVED_BLOCKS:
                self._cache[:, :, target] = self._cache[:, :, source]
            if attend in (self.forms.decode_attention, self.forms.prefill_attention):
                self._clear_new_blocks(spans)
            logits = graphs.run(spans) if graphs else None
            return compute(lay_out(spans, self._device)) if logits is None else logits

        return run

    def close(self) -> None:
        """Nothing runs in the background."""

    def _compute(self, forward: Forward, cache: Tensor, forms: Forms, layout: Layout) -> Tensor:
        logits: Tensor | None = forward(TorchOps(layout, cache, self._heads, forms))
        return torch.empty(0, 0) if logits is None else logits.float()

    @contextmanager
    def _borrowing_first_block(self) -> Iterator[None]:
        """A graph is checked on it, and a running request may own it."""
        block = self._cache[:, :, RESERVED_BLOCKS]
        kept = block.clone()
        block.zero_()
        try:
            yield
        finally:
            block.copy_(kept)

    def _graph_shapes(self, max_keys: int) -> list[tuple[int, int]]:
        most, widest = min(max(self._batch, SHORT_SPAN), _MAX_GRAPH_ROWS), -(-max_keys // BLOCK_SIZE)
        rows = {min(1 << power, most) for power in range(most.bit_length() + 1)}
        widths = _GRAPH_BLOCKS if self.forms.decode_attention is attend else (widest,)
        return sorted({(count, min(width, widest)) for count in rows for width in widths})

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            logger.warning(note)

    def _clear_new_blocks(self, spans: Sequence[Span]) -> None:
        """torch's attention reads whole blocks, and a mask cannot hide a NaN that an earlier owner left."""
        starts = ((span, -(-span.start // BLOCK_SIZE)) for span in spans)
        if new := [RESERVED_BLOCKS + block for span, first in starts for block in span.block_table[first:]]:
            self._cache.index_fill_(2, upload(new, self._device), 0)
