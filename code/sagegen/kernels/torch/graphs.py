"""Steps replayed from CUDA graphs. All are captured at start, for a ladder of shapes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sagegen.kernels.step import COLUMNS, Span, Step
from sagegen.kernels.torch.layout import (
    BLOCK_SIZE,
    RESERVED_BLOCKS,
    SHORT_SPAN,
    HostLayout,
    Layout,
    Padding,
    Shape,
    lay_out,
)
from sagegen.kernels.torch.pieces import Cuts

# Takes work on fixed tensors, and returns its result's tensor and a function that does the work on them.
Capture = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]
NewCapture = Callable[[bool], Capture]  # for the pass that decodes, or for the encoder's
CHECKED_BLOCKS = 2  # graphs are checked on the cache's first blocks
_STEP_NUMBERS = 1 << 19  # the room for a step's block tables: 4 MiB, for eight million tokens
_TOLERANCE = 0.02  # of the largest logit: the same kernels ran, but 16-bit sums may be ordered otherwise


class CudaCapture:
    """A Capture. Its graphs never run together, so they share their memory.

    They also share their stream's cuBLAS workspace, which torch may free with any one of them. So they must
    be dropped together, and after a failure a new CudaCapture takes over.
    """

    def __init__(self, device: torch.device, stream: "torch.cuda.Stream | None" = None) -> None:
        self._device, self._stream = device, stream or torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        torch.cuda.synchronize(self._device)
        # Not torch.cuda.graph, which leaves the thread on its stream when a capture is invalidated.
        with torch.cuda.stream(self._stream):
            work()  # kernels compile and cuBLAS takes this stream's workspace, which a capture forbids
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()  # a capture cannot reclaim what torch keeps
            try:
                return self._capture(work)
            except RuntimeError:
                self._recover()
                raise

    def _capture(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with suppress(RuntimeError):  # it would hide the cause
                graph.capture_end()
            raise
        graph.capture_end()
        return result, graph.replay

    def _recover(self) -> None:
        """An invalidated capture leaves torch's allocator and its random numbers thinking that it goes on."""
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):  # the latter in 2.6
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(self._device.index, self._pool)
        self._pool = torch.cuda.graph_pool_handle()
        with suppress(RuntimeError):  # a capture that ends well resets the generator
            self._capture(lambda: torch.zeros(1, device=self._device))


def captures_on(device: torch.device) -> NewCapture:
    """Makes Captures with one stream for each pass.

    cuBLAS keeps a workspace for each stream, so they are few. But one pass's graphs may be dropped while the
    other's stay, so the two cannot share one.
    """
    stream_for = cache(lambda decodes: torch.cuda.Stream(device))
    return lambda decodes: CudaCapture(device, stream_for(decodes))


@dataclass(frozen=True)
class Graph:
    padding: Padding  # the input, which each step overwrites
    logits: Tensor
    replay: Callable[[], None]

    def run(self, layout: Layout, num_outputs: int) -> Tensor:
        """The logits of the step that was last laid out in `padding`."""
        self.replay()
        if layout.selected is None or self.padding.shape.prefill_pieces:  # those select for themselves
            return self.logits[:num_outputs]
        return self.logits[layout.selected]


class Graphs:
    """One pass's graphs. A step takes the smallest that holds it.

    They never run together, so they share one input and one tensor of logits.
    """

    def __init__(
        self, forward: Callable[[Layout], Tensor | None], new_capture: Callable[[], Capture], cache: Tensor,
        shapes: Sequence[Shape], cuts: Cuts,
    ) -> None:  # fmt: skip
        """`forward` returns logits of any type. An encoder's returns None, and only writes to `cache`."""
        self.problem: str | None = None
        self.cannot_capture = False  # not even a decode step, so a later try would fail too
        self._forward = forward
        self._cuts = cuts
        self._device = cache.device
        self._graphs: list[Graph] = []
        self._checked_blocks = cache[:, :, RESERVED_BLOCKS : RESERVED_BLOCKS + CHECKED_BLOCKS]
        kept = self._checked_blocks.clone()  # running requests may own them
        try:
            self._capture_what_fits(new_capture, sorted(shapes))
        finally:
            self._checked_blocks.copy_(kept)

    def __len__(self) -> int:
        return len(self._graphs)

    def find(self, host: HostLayout) -> Graph | None:
        """The graph for this step, or None when it must run as a plain step."""
        if host.size() > _STEP_NUMBERS:
            return None
        first = bisect_left(self._graphs, len(host.step.tokens), key=lambda graph: graph.padding.shape.rows)
        for graph in self._graphs[first:]:
            if host.fits(graph.padding.shape):
                return graph
        return None

    def _capture_what_fits(self, new_capture: Callable[[], Capture], shapes: list[Shape]) -> None:
        while shapes and not self._graphs:
            largest = shapes[-1].rows
            try:
                self._graphs = self._capture_all(new_capture(), shapes)
            except RuntimeError as error:
                reason = str(error).strip().partition("\n")[0]
                decoding = [shape for shape in shapes if not shape.prefill_pieces]
                # The driver's own memory holds a graph, and torch reports a lack of that as any other error.
                if isinstance(error, torch.OutOfMemoryError) or "out of memory" in reason:
                    self.problem = (
                        self.problem or f"some CUDA graphs, of up to {largest} rows, found no memory"
                    )
                    shapes = [shape for shape in shapes if shape.rows <= largest // 2]
                elif len(decoding) < len(shapes):
                    self.problem = f"CUDA graphs are off for prompts: {reason}"
                    shapes = decoding
                else:
                    self.problem = f"CUDA graphs are off: {reason}"
                    self.cannot_capture = True
                    return

    def _capture_all(self, capture: Capture, shapes: list[Shape]) -> list[Graph]:
        padded_numbers = max(COLUMNS * sum(shape.lengths().values()) for shape in shapes)  # rows are widest
        memory = torch.zeros(padded_numbers + _STEP_NUMBERS, dtype=torch.int64, device=self._device)
        most_outputs = max(shape.outputs for shape in shapes)
        logits: Tensor | None = None
        graphs = []
        for shape in reversed(shapes):  # the smaller ones fit in the largest's memory
            padding = Padding(shape, memory)
            expected = self._run_trial_plainly(padding)
            if logits is None:
                logits = torch.empty(most_outputs, expected.shape[1], device=self._device)
            graph = self._capture(capture, padding, logits[: shape.outputs])
            self._check(graph, expected)
            graphs.append(graph)
        return graphs[::-1]

    def _capture(self, capture: Capture, padding: Padding, logits: Tensor) -> Graph:
        """Captures a step of padding alone, so a graph with stale inputs fails its check on tokens."""
        blank = lay_out(HostLayout(Step.of([], BLOCK_SIZE)), self._device, padding)

        def work() -> Tensor:
            result = self._forward(blank.afresh())
            return logits if result is None else logits.copy_(result)

        return Graph(padding, *capture(work))

    def _lay_out_trial(self, padding: Padding) -> tuple[Layout, int]:
        """A step for each of the shape's groups, on cleared blocks. Returns it and its number of outputs."""
        shape = padding.shape
        tokens = [3, 1, 2][: shape.rows]
        spans = [Span(0, tokens, 0, [0], min(len(tokens), shape.outputs), 0, [0], len(tokens))]
        if shape.prefill_pieces:
            prompt = list(range(SHORT_SPAN + 1))
            spans.append(Span(1, prompt, 0, [1], min(1, shape.outputs), 0, [1], len(prompt)))
        host = HostLayout(Step.of(spans, BLOCK_SIZE), self._cuts)
        self._checked_blocks.zero_()
        return lay_out(host, self._device, padding), host.num_outputs

    def _run_trial_plainly(self, padding: Padding) -> Tensor:
        """Its logits, or the keys and values that an encoder leaves."""
        layout, num_outputs = self._lay_out_trial(padding)
        logits = self._forward(layout)
        if logits is None:
            return self._encoded()
        return logits[:num_outputs].to(torch.float32, copy=True)

    def _encoded(self) -> Tensor:
        return self._checked_blocks.flatten(0, -2).to(torch.float32, copy=True)

    def _check(self, graph: Graph, expected: Tensor) -> None:
        graph.logits.fill_(torch.nan)  # what a graph that does nothing would leave
        replayed = graph.run(*self._lay_out_trial(graph.padding))
        if not graph.padding.shape.outputs:
            replayed = self._encoded()
        if not (replayed - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise RuntimeError("a captured step differs from the plain one")
