"""The Kernels interface on a CPU. Sums are float32 whatever the weights' width."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from sagegen.kernels.cpu import precompile, tape
from sagegen.kernels.cpu.attention import head_bytes, scratch_floats
from sagegen.kernels.cpu.machine import GROUP, HAS_AVX2, HAS_FLOAT16, PANEL, PART, TILE_ROWS
from sagegen.kernels.cpu.memory import Arena
from sagegen.kernels.cpu.packing import PackedMatrix, pack
from sagegen.kernels.cpu.recorder import Recorder
from sagegen.kernels.cpu.replay import ThreadPool
from sagegen.kernels.cpu.tiles import Format
from sagegen.kernels.cpu.tiles.check import trial_pages
from sagegen.kernels.cpu.tiles.choice import checked_tile, linear_tiles, rounding_for, uses_amx
from sagegen.kernels.interface import Forward, Heads, LowRank, Pass, Quantized
from sagegen.kernels.step import ADAPTER, ENCODER_LENGTH, LENGTH, POSITION, Ints, Step


class CpuKernels:
    name = "numba"
    block_size = PANEL
    asynchronous = False
    has_threads = packs_weights = True

    def __init__(self, threads: int, quantize: str = "none", dtype: str = "float32") -> None:
        self.notes: list[str] = []
        self._uses_amx = cache(partial(uses_amx, self.notes))  # asked only for weights that it multiplies
        self._quantize = rounding_for(dtype, self._uses_amx) if quantize == "none" else quantize
        # Beside rounded weights, reading a float32 cache would take most of a batch's time.
        narrow = "int16" if HAS_AVX2 else "float16" if HAS_FLOAT16 else "float32"
        self._cache_kind = narrow if quantize in ("int8", "int4") or dtype != "float32" else "float32"
        self._arena, self._pool = Arena(), ThreadPool(threads)
        self._compiler = ThreadPoolExecutor(1, "sagegen-compiler")  # works while the weights are packed
        self._tiles: dict[Format, Future[dict[str, int]]] = {}
        paged = Format(self._cache_kind, paged=True)
        self._cache_tile = self._compiler.submit(checked_tile, paged, trial_pages(), GROUP, self.notes)

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def table(self, tensor: Tensor) -> Tensor:
        return tensor  # still mapped from its file, so only the rows in use take memory

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None, wide: bool = False, head: bool = False
    ) -> PackedMatrix:
        rounding = "int8" if self._quantize == "int4" and (wide or head) else self._quantize
        threads = torch.get_num_threads()
        try:  # torch's threads spin for one that has lost its core to the compiler
            torch.set_num_threads(max(threads - precompile.is_running(), 1))
            matrix = pack(weight, bias, rounding, self._arena)
        finally:
            torch.set_num_threads(threads)
        if matrix.format not in self._tiles:
            steps, panels = next(iter(matrix.parts.items()))
            trial = matrix.format, panels[0].numpy(), len(steps) * matrix.format.step_inputs
            self._tiles[matrix.format] = self._compiler.submit(
                linear_tiles, *trial, self._uses_amx, self.notes
            )
        return matrix

    def set_updates(self, matrix: PackedMatrix, updates: Sequence[LowRank]) -> None:
        matrix.updates = [
            LowRank(one.column, one.down.float().contiguous(), one.up.float().contiguous()) for one in updates
        ]

    def updates(self, matrix: PackedMatrix) -> Sequence[LowRank]:
        return matrix.updates

    def block_bytes(self, layers: int, heads: Heads) -> int:
        return layers * heads.keys * head_bytes(heads.size, self._cache_kind)

    def allocate(self, layers: int, heads: Heads, blocks: int) -> None:
        self._heads = heads
        memory = Arena().take(layers, blocks, heads.keys, head_bytes(heads.size, self._cache_kind))
        self._cache = memory.view(getattr(torch, self._cache_kind))

    def log_softmax(self, logits: Tensor) -> Tensor:
        self._pool.on_rows(len(logits), kind=tape.LOG_SOFTMAX, **_fields("x", logits))
        return logits

    def top_scores(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        found = torch.empty(2, len(scores), count)  # the scores, and their tokens
        self._pool.on_rows(
            len(scores),
            kind=tape.TOP,
            **_fields("x", scores),
            **_fields("out", found[0]),
            size=found[0].nbytes,
        )
        return found[0], found[1].long()

    def compile(self, forward: Forward, max_rows: int, max_keys: int, decodes: bool) -> Pass:
        recorder = Recorder(self._cache, self._heads, max_rows, self._tiles, self._cache_tile)
        result = forward(recorder)
        logits = torch.empty(0, 0) if result is None else result.memory[:, : result.width]
        operations = recorder.operations()
        # For attention, or for two widened panels; in whole cache lines.
        floats = max(scratch_floats(self._heads.size, max_keys), 2 * PANEL * PART)
        scratch = torch.empty(self._pool.threads, floats + -floats % PANEL).numpy()
        blocks = self._cache.shape[1]
        precompile.wait()

        def run(step: Step) -> Tensor:
            rows = step.rows()
            # The kernels use raw addresses, so a mistake above must stop here.
            highest = rows.max(0).tolist()
            longest = max(highest[LENGTH], highest[ENCODER_LENGTH])
            unknown = recorder.adapters and highest[ADAPTER] >= recorder.adapters
            if len(rows) > max_rows or longest > max_keys or step.blocks.max() >= blocks or unknown:
                raise IndexError("a step exceeds the sizes that its pass was compiled for")
            if len(step.copies):
                self._copy_blocks(step.copies)
            embedded, table, scale, positions = recorder.embedding
            x = embedded[: len(rows)].copy_(table.index_select(0, torch.from_numpy(step.tokens)))
            if scale != 1:
                x *= scale
            if positions is not None:
                x += positions.index_select(0, torch.from_numpy(rows[:, POSITION].copy()))
            selected = step.output_rows()
            records = (
                rows.view(tape.ROW).ravel(),
                step.runs(TILE_ROWS).view(tape.RUN).ravel(),
                step.encoder_runs(TILE_ROWS).view(tape.RUN).ravel(),
            )
            self._pool.replay(operations, (*records, step.blocks, selected), scratch)
            return logits[: len(selected)]

        return run

    def close(self) -> None:
        self._compiler.shutdown()
        self._pool.close()

    def _copy_blocks(self, copies: Ints) -> None:
        """Each copy is an operation of one tape, whose rows are the layers."""
        if copies.max() >= self._cache.shape[1]:
            raise IndexError("a step copies a block that the cache lacks")
        first, size = self._cache.data_ptr(), self._cache[0, 0].nbytes
        sources, targets = first + size * copies.T
        strides = dict.fromkeys(("x_stride", "out_stride"), self._cache[0].nbytes)
        self._pool.on_rows(
            len(self._cache), kind=tape.COPY, x=sources, out=targets, x_width=size // 4, **strides
        )


def _fields(name: str, rows: Tensor) -> dict[str, int]:
    return {name: rows.data_ptr(), f"{name}_stride": 4 * rows.stride(0), f"{name}_width": rows.shape[1]}
