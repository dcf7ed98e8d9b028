"""The Kernels interface on a CPU. Sums are float32 whatever the weights' width."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from sagegen.kernels.cpu import precompile, tape
from sagegen.kernels.cpu.attention import head_bytes
from sagegen.kernels.cpu.machine import GROUP, HAS_AVX2, HAS_FLOAT16, PANEL
from sagegen.kernels.cpu.memory import Arena
from sagegen.kernels.cpu.packing import PackedMatrix, pack
from sagegen.kernels.cpu.recorder import Recorder
from sagegen.kernels.cpu.replay import ThreadPool
from sagegen.kernels.cpu.tape_pass import TapePass
from sagegen.kernels.cpu.tiles.check import trial_pages
from sagegen.kernels.cpu.tiles.choice import (
    LinearTiles,
    amx_is_usable,
    checked_tile,
    linear_tiles,
    rounding_for,
)
from sagegen.kernels.cpu.tiles.formats import Format
from sagegen.kernels.interface import Forward, Heads, LowRank, Pass, Quantized


class CpuKernels:
    """Implements Kernels with packed weights, and passes that are tapes."""

    name = "numba"
    block_size = PANEL
    asynchronous = False
    has_threads = True
    packs_weights = True

    def __init__(self, threads: int, quantize: str = "none", dtype: str = "float32") -> None:
        self.notes: list[str] = []
        # It is asked only for weights that AMX multiplies, and once.
        self._can_use_amx = cache(partial(amx_is_usable, self.notes))
        self._rounding = quantize
        if quantize == "none":
            self._rounding = rounding_for(dtype, self._can_use_amx)
        self._cache_dtype = _choose_cache_dtype(quantize, dtype)
        self._arena = Arena()
        self._pool = ThreadPool(threads)
        self._compiler = ThreadPoolExecutor(1, "sagegen-compiler")  # works while the weights are packed
        self._tiles: dict[Format, Future[LinearTiles]] = {}
        paged = Format(self._cache_dtype, paged=True)
        self._paged_tile = self._compiler.submit(checked_tile, paged, trial_pages(), GROUP, self.notes)

    def constant(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous float32 copy, which the tape can point to."""
        return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def table(self, tensor: Tensor) -> Tensor:
        """Returns an embedding table as it is: mapped from its file, so only the rows in use take memory."""
        return tensor

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None, wide: bool = False, head: bool = False
    ) -> PackedMatrix:
        """Packs a linear layer into panels, and starts compiling its tiles if its format is new."""
        rounding = self._rounding
        if rounding == "int4" and (wide or head):
            rounding = "int8"
        torch_threads = torch.get_num_threads()
        try:
            if precompile.is_running():  # torch's threads spin for one that has lost its core to the compiler
                torch.set_num_threads(max(torch_threads - 1, 1))
            matrix = pack(weight, bias, rounding, self._arena)
        finally:
            torch.set_num_threads(torch_threads)
        if matrix.format not in self._tiles:
            self._tiles[matrix.format] = self._start_compiling_tiles(matrix)
        return matrix

    def set_updates(self, matrix: PackedMatrix, updates: Sequence[LowRank]) -> None:
        """Replaces the matrix's adapters with these, in float32."""
        matrix.updates = [
            LowRank(update.column, update.down.float().contiguous(), update.up.float().contiguous())
            for update in updates
        ]

    def updates(self, matrix: PackedMatrix) -> Sequence[LowRank]:
        """Returns the matrix's adapters."""
        return matrix.updates

    def block_bytes(self, layers: int, heads: Heads) -> int:
        """Returns the bytes that one block of the KV cache takes, in all layers together."""
        return layers * heads.keys * head_bytes(heads.size, self._cache_dtype)

    def allocate(self, layers: int, heads: Heads, blocks: int) -> None:
        """Makes a new KV cache. It has an arena of its own, so that its memory goes when it does."""
        self._heads = heads
        memory = Arena().take(layers, blocks, heads.keys, head_bytes(heads.size, self._cache_dtype))
        self._cache = memory.view(getattr(torch, self._cache_dtype))

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Turns rows of logits into log probabilities in place, and returns them."""
        self._pool.run_rowwise(
            len(logits),
            kind=tape.LOG_SOFTMAX,
            x=logits.data_ptr(),
            x_stride=4 * logits.stride(0),
            x_width=logits.shape[1],
        )
        return logits

    def top_scores(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns each row's `count` highest scores, the best first, and their tokens."""
        best = torch.empty(len(scores), count)
        tokens = torch.empty(len(scores), count)  # the kernel writes them as float32
        self._pool.run_rowwise(
            len(scores),
            kind=tape.TOP,
            x=scores.data_ptr(),
            x_stride=4 * scores.stride(0),
            x_width=scores.shape[1],
            out=best.data_ptr(),
            out_stride=4 * count,
            out_width=count,
            out_tokens=tokens.data_ptr(),
        )
        return best, tokens.long()

    def compile(self, forward: Forward, max_rows: int, max_keys: int, decodes: bool) -> Pass:
        """Records `forward` as a tape, and returns the pass that replays it."""
        recorder = Recorder(self._cache, self._heads, max_rows, self._tiles, self._paged_tile)
        result = forward(recorder)
        tape_pass = TapePass(recorder, result, self._pool, self._heads.size, max_keys)
        precompile.wait()
        return tape_pass

    def close(self) -> None:
        """Ends the compiler's thread and the kernels' threads."""
        self._compiler.shutdown()
        self._pool.close()

    def _start_compiling_tiles(self, matrix: PackedMatrix) -> Future[LinearTiles]:
        """Has the compiler's thread make the tiles of a matrix's format, and check them on one panel."""
        steps, panels = next(iter(matrix.parts.items()))
        inputs = len(steps) * matrix.format.step_inputs
        return self._compiler.submit(
            linear_tiles, matrix.format, panels[0].numpy(), inputs, self._can_use_amx, self.notes
        )


def _choose_cache_dtype(quantize: str, dtype: str) -> str:
    """Returns the dtype of the KV cache for these settings.

    It has 16 bits beside rounded weights, where reading a float32 cache would take most of a batch's time.
    """
    if quantize not in ("int8", "int4") and dtype == "float32":
        return "float32"
    if HAS_AVX2:
        return "int16"
    if HAS_FLOAT16:
        return "float16"
    return "float32"
