"""Decode steps replayed from CUDA graphs. All are captured at start, for a short ladder of shapes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sagegen.kernels.step import Span
from sagegen.kernels.torch.layout import Layout, Padding, is_short, lay_out, table_widths

# Takes work on fixed tensors, and returns its result's tensor and a function that does the work on them.
Capture = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]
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


def captures_on(device: torch.device) -> Callable[[], Capture]:
    """Makes Captures that share one stream, since cuBLAS keeps a workspace for each."""
    stream = cache(lambda: torch.cuda.Stream(device))
    return lambda: CudaCapture(device, stream())


@dataclass(frozen=True)
class _Graph:
    padding: Padding  # the input, which each step overwrites
    logits: Tensor
    replay: Callable[[], None]

    def run(self, spans: Sequence[Span]) -> Tensor:
        selected = lay_out(spans, self.logits.device, self.padding).selected
        self.replay()
        return (
            self.logits[: sum(span.outputs for span in spans)] if selected is None else self.logits[selected]
        )


class Graphs:
    """`shapes` are (rows, blocks in a table). A step takes the first that holds it."""

    def __init__(
        self, forward: Callable[[Layout], Tensor], new_capture: Callable[[], Capture], device: torch.device,
        shapes: Sequence[tuple[int, int]],
    ) -> None:  # fmt: skip
        self.problem: str | None = None
        self._forward, self._device = forward, device
        self._graphs: list[_Graph] = []
        left = sorted(shapes, reverse=True)  # the smaller ones fit in the largest's memory
        while left and not self._graphs:
            try:
                capture = new_capture()
                self._graphs = [self._capture(capture, Padding.on(device, *shape)) for shape in left][::-1]
            except torch.OutOfMemoryError:
                self.problem = (
                    self.problem or f"some CUDA graphs, of up to {left[0][0]} rows, found no memory"
                )
                left = left[1:]
            except RuntimeError as error:
                self.problem = f"CUDA graphs are off: {str(error).strip().splitlines()[0]}"
                break

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, spans: Sequence[Span]) -> Tensor | None:
        """The step's logits, or None when it must run as a plain step."""
        if all(map(is_short, spans)):
            rows, blocks = sum(len(span.tokens) for span in spans), max(table_widths(spans))
            for graph in self._graphs:
                if rows <= graph.padding.rows and blocks <= graph.padding.blocks:
                    return graph.run(spans)
        return None

    def _capture(self, capture: Capture, padding: Padding) -> _Graph:
        """Captures a step of padding alone and checks it on tokens, so a graph with stale inputs differs."""
        blank = lay_out([], self._device, padding)
        graph = _Graph(padding, *capture(lambda: self._forward(blank.afresh())))

        tokens = [3, 1, 2][: padding.rows]
        spans = [Span(0, tokens, 0, [0], len(tokens), 0, [0], len(tokens))]
        graph.logits.fill_(torch.nan)  # what a graph that does nothing would leave
        replayed = graph.run(spans).clone()
        plain = self._forward(lay_out(spans, self._device, padding))[: len(tokens)]
        if not (replayed - plain).abs().max() <= _TOLERANCE * plain.abs().max():
            raise RuntimeError("a captured step differs from the plain one")
        return graph
