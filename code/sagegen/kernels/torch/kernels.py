"""The Kernels interface on any torch device."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sagegen.kernels.interface import Forward, Heads, LowRank, Pass, Quantized
from sagegen.kernels.step import POSITION, SLOT, Step
from sagegen.kernels.torch import shapes
from sagegen.kernels.torch.attention import attend
from sagegen.kernels.torch.forms import Forms, Lora
from sagegen.kernels.torch.graphs import Graphs, NewCapture
from sagegen.kernels.torch.layout import (
    BLOCK_SIZE,
    RESERVED_BLOCKS,
    SHORT_SPAN,
    HostLayout,
    Layout,
    Shape,
    lay_out,
)
from sagegen.kernels.torch.ops import TorchMatrix, TorchOps, widened
from sagegen.kernels.torch.pieces import NO_CUTS
from sagegen.kernels.transfer import upload

logger = logging.getLogger(__name__)


class TorchKernels:
    name = "torch"
    block_size = BLOCK_SIZE
    has_threads = packs_weights = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, batch: int = 1,
        new_capture: NewCapture | None = None,
    ) -> None:  # fmt: skip
        """With `new_capture`, steps of up to `batch` sequences are replayed from graphs."""
        self.notes: list[str] = []
        self.asynchronous = device.type != "cpu"
        self._device, self._dtype, self._batch, self._new_capture = device, dtype, batch, new_capture
        self.forms = Forms()
        self._cuts = NO_CUTS
        self._has_encoder = False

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
        self._has_encoder |= not decodes
        forms = self.forms
        cuts = self._cuts
        compute = partial(self._compute, forward, self._cache, forms)
        graphs = None
        graph_shapes = self._graph_shapes(max_rows, max_keys, decodes) if self._new_capture else []
        if self._new_capture and graph_shapes:
            new_capture = partial(self._new_capture, decodes)
            graphs = Graphs(compute, new_capture, self._cache, graph_shapes, cuts)
            if graphs.problem:
                self._note(graphs.problem)
            if graphs.cannot_capture:
                self._new_capture = None

        def run(step: Step) -> Tensor:
            host = HostLayout(step, cuts)
            graph = graphs.find(host) if graphs else None
            layout = lay_out(host, self._device, graph.padding if graph else None)
            if len(layout.copies):  # first, since a source may have been given away as a new block
                forms.copy_blocks(self._cache, layout.copies)
            if attend in (self.forms.decode_attention, self.forms.prefill_attention):  # in either pass
                self._clear_new_blocks(host)
            if graph:
                return graph.run(layout, host.num_outputs)
            logits = compute(layout)
            return torch.empty(0, 0) if logits is None else logits.float()

        return run

    def close(self) -> None:
        """Nothing runs in the background."""

    def _compute(self, forward: Forward, cache: Tensor, forms: Forms, layout: Layout) -> Tensor | None:
        logits: Tensor | None = forward(TorchOps(layout, cache, self._heads, forms))
        return logits

    def _graph_shapes(self, max_rows: int, max_keys: int, decodes: bool) -> list[Shape]:
        decode = self._cuts.decode
        prefill = self._cuts.prefill
        if decode is None:
            return shapes.gathering_shapes(self._batch, max_keys) if decodes else []
        found = shapes.decode_shapes(self._batch, decode) if decodes else []
        if decodes and self._has_encoder:  # such a decoder prefills only after a preemption
            return found
        if prefill is None or max_keys <= 2 * SHORT_SPAN:  # so short a window has no room for their check
            return found
        return found + shapes.prompt_shapes(self._batch, max_rows, decode, prefill, has_logits=decodes)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            logger.warning(note)

    def _clear_new_blocks(self, host: HostLayout) -> None:
        """torch's attention reads whole blocks, and a mask cannot hide a NaN that an earlier owner left."""
        rows = host.arrays["rows"]
        new_blocks = rows[rows[:, POSITION] % BLOCK_SIZE == 0, SLOT] // BLOCK_SIZE
        if len(new_blocks):
            self._cache.index_fill_(2, upload(new_blocks, self._device), 0)
