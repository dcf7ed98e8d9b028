"""Counts the launches of `sample` and the bytes that they move, for 256 rows of 128,000 scores, with no GPU.

It counts as `benchmarks.trace` does. But what Triton's sampler reads depends on the scores, so its kernels
run on real ones, in a GPU's tiles. A few rows stand for all. Run it with TRITON_INTERPRET=1.
"""

import argparse
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks import report, weightless
from benchmarks.trace import Trace, _interpret
from sagegen.engine.sampler import SAMPLING, sample, sampling_record
from sagegen.engine.sequence import Sampling
from sagegen.kernels.triton.sampling import GPU_TILES, draw

ROWS, VOCABULARY = 256, 128_000
TOP_P = Sampling(0, top_p=0.9)
BATCHES = {  # rows take these in turn
    "top_p 0.9": [TOP_P],
    "top_p 0.9, temperature 2": [Sampling(0, temperature=2.0, top_p=0.9)],
    "top_k 50, top_p 0.9": [Sampling(0, top_k=50, top_p=0.9)],
    "no filter": [Sampling(0)],
    "top_p 0.9, half greedy": [TOP_P, None],
}


def peaked(rows):
    """Like a language model's: Zipf's law, with the likely tokens mostly at low ids, in bfloat16."""
    noise = torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(0))
    return (15 - 1.5 * torch.arange(1, VOCABULARY + 1).log() + 1.5 * noise).bfloat16().float()


def flat(rows):
    """Like those of random weights, in bfloat16: top_p 0.9 keeps 6 tokens in 10, and hundreds tie."""
    return torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(0)).bfloat16().float()


class SamplerTrace(Trace):
    """Runs each Triton launch on the first rows only, and keeps what it wrote for the next."""

    def __init__(self, scores, first_rows):
        """`scores` is on the meta device, and `first_rows` has the values of its first rows."""
        super().__init__()
        self._rows = len(first_rows)
        self._values = {scores.untyped_storage(): first_rows}

    def launch(self, kernel, grid, arguments, keywords):
        with _disable_current_modes():
            values = [self.values_of(one) if torch.is_tensor(one) else one for one in arguments]
            moved = _interpret(kernel, (self._rows, *grid[1:]), values, keywords)
        self.launches += 1
        self.moved += moved * grid[0] / self._rows

    def values_of(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self._values:
            self._values[storage] = self._real(tensor[: self._rows])
        return self._values[storage]


def trace_sample(first_rows, batch, fused=True):
    """The launches, the bytes moved as a multiple of the scores' own, and the first rows' tokens if fused."""
    scores = torch.empty(ROWS, VOCABULARY, device="meta")
    samplings = np.resize(np.array(list(map(sampling_record, batch)), SAMPLING), ROWS)
    form = partial(draw, tiles=GPU_TILES) if fused else None
    with SamplerTrace(scores, first_rows) as trace, weightless.launching(trace.launch):
        tokens = sample(scores, samplings, uniforms(ROWS), draw=form)
    return trace.launches, trace.moved / scores.nbytes, trace.values_of(tokens)


def uniforms(rows):
    return np.random.default_rng(0).random(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4, help="how many stand for all; an even number")
    rows = parser.parse_args().rows
    lines = []
    for name, batch in BATCHES.items():
        launches, when_peaked, _ = trace_sample(peaked(rows), batch)
        _, when_flat, _ = trace_sample(flat(rows), batch)
        torch_launches, by_torch, _ = trace_sample(flat(rows), batch, fused=False)
        lines.append(
            [name, f"{when_peaked:.2f}", f"{when_flat:.2f}", launches, f"{by_torch:.1f}", torch_launches]
        )
    print(f"Bytes moved, as a multiple of the scores' {4 * ROWS * VOCABULARY / 1e6:.0f} MB:")
    report.table(["batch", "peaked rows", "flat rows", "launches", "torch's", "torch's launches"], lines)


if __name__ == "__main__":
    main()
