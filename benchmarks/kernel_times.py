"""Times each Triton kernel against its torch form, on the calls that a model's steps really make.

A call is repeated on the same tensors, so weights that fit the GPU's L2 cache are read from there.
"""

import time
from dataclasses import fields
from functools import partial
from itertools import pairwise

import torch

from sagegen.kernels.interface import Attention, Quantized
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch.forms import Forms
from sagegen.kernels.torch.graphs import captures_on
from sagegen.kernels.torch.layout import BLOCK_SIZE
from sagegen.kernels.triton.check import signature
from sagegen.models.device import current
from sagegen.models.loader import load_model
from sagegen.sources import locate

# (sequences, new tokens in each, tokens that each then has). The interpreter takes milliseconds for a tile.
_STEPS = {"cuda": [(1, 1, 1024), (32, 1, 512), (256, 1, 128), (1, 512, 512)], "cpu": [(2, 1, 20), (1, 9, 9)]}
_COPIES = {"cuda": 70, "cpu": 2}
_REPEATS = 8


@torch.no_grad()
def kernel_times(folder, quantize, device):
    """A list of (kernel, what it was called on, Triton's milliseconds, torch's)."""
    device = torch.device(device)
    settings = {"device": str(device), "kernels": "triton", "quantize": quantize, "cuda_graphs": False}
    settings["cache_memory"] = (
        "1500MB" if device.type == "cuda" else "1MB"
    )  # holds the blocks that are copied
    loaded = load_model(locate(folder, settings), tokenizer_size=0)
    runner = loaded.runner
    try:
        with current(runner.device):
            return _time_steps(runner, loaded.window, loaded.info.seq2seq)
    finally:
        runner.close()


def _time_steps(runner, window, seq2seq):
    kernels, model, device = runner._kernels, runner._model, runner.device
    timer = _Timer(kernels.forms, device)
    for sequences, new_tokens, tokens in _STEPS[device.type]:
        tokens = min(tokens, window.prompt, window.decoder)
        new_tokens = min(new_tokens, tokens)
        timer.step_name = f"{sequences} x {new_tokens} of {tokens} tokens"
        encodes = seq2seq and new_tokens > 1
        step = _step(sequences, new_tokens, tokens, crosses=seq2seq and not encodes)
        kernels.try_steps(model.encode if encodes else model.decode, timer.forms, [step])

    count = min(_COPIES[device.type], runner.capacity.blocks // 2)
    timer.step_name = f"{count} blocks"
    timer.forms.copy_blocks(kernels._cache, torch.arange(2 * count, device=device).view(-1, 2))
    return timer.times


def _step(sequences, new_tokens, tokens, crosses):
    """No two sequences share a block, and each encoder's prompt is as long as its sequence."""
    width = -(-tokens // BLOCK_SIZE)
    spans = []
    for number in range(sequences):
        blocks = list(range(2 * number * width, 2 * (number + 1) * width))
        span = Span(number, [5] * new_tokens, tokens - new_tokens, blocks[:width])
        if crosses:
            span.encoder_table = blocks[width:]
            span.encoder_length = tokens
        spans.append(span)
    return Step.of(spans, BLOCK_SIZE)


class _Timer:
    """Run a model on `forms`. The first call of each shape in a step is timed."""

    def __init__(self, triton_forms, device):
        self.forms = Forms(**{field.name: partial(self._call, field.name) for field in fields(Forms)})
        self.step_name = ""
        self.times = []
        self._triton_forms = triton_forms
        self._seen = set()
        self._milliseconds = _on_the_host
        if device.type == "cuda":
            self._milliseconds = partial(_on_the_gpu, captures_on(device))

    def _call(self, name, *arguments):
        launches = []
        for forms in (self._triton_forms, Forms()):
            # A quantized product is handed the function that widens its weights.
            given = [forms.dequantize if callable(argument) else argument for argument in arguments]
            launches.append(partial(getattr(forms, name), *given))
        key = self.step_name, name, signature(arguments)
        if key not in self._seen:
            self._seen.add(key)
            self.times.append(
                (name, f"{self.step_name}: {_describe(arguments)}", *self._milliseconds(launches))
            )
        return launches[0]()


def _describe(arguments):
    words = [" x ".join(map(str, arguments[0].shape))]
    for argument in arguments:
        if isinstance(argument, Quantized):
            words.append(f"{argument.format} to {argument.shape[0]}")
        elif isinstance(argument, Attention):
            words.append(argument.kind)
    return ", ".join(words)


def _on_the_host(launches):
    times = []
    for launch in launches:
        started = time.perf_counter()
        launch()
        times.append(1000 * (time.perf_counter() - started))
    return times


def _on_the_gpu(new_capture, launches):
    """Replays them from graphs, as steps are, or else Python would be timed. The best of five counts."""
    capture = new_capture(True)
    replays = [capture(partial(_repeat, launch))[1] for launch in launches]
    times = []
    for replay in replays:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for event in events:
            replay()
            event.record()
        events[-1].synchronize()
        times.append(min(start.elapsed_time(end) for start, end in pairwise(events)) / _REPEATS)
    return times


def _repeat(launch):
    for _ in range(_REPEATS):
        launch()
