"""Runs transformers' recurrent layers, such as Mamba's, on the states that the kernels keep."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sagegen.kernels.step import Ints, Step, ranges
from sagegen.kernels.transfer import upload
from sagegen.models.transformers.layers import Current


def _entries(cache: Any, layer_idx: int) -> list[tuple[dict[int, Tensor], int]]:
    """Returns the dictionary and the key of each tensor of a layer's state, in a transformers cache."""
    layer = cache.layers[layer_idx]
    tables = [getattr(layer, name, None) for name in ("conv_states", "recurrent_states")]
    return [
        (table, key) for table in tables if isinstance(table, dict) for key in table if table[key] is not None
    ]


def state_size_in(cache: Any, layer_idx: int) -> int:
    """Returns how many numbers a transformers cache of one sequence holds as that layer's state."""
    return sum(table[key].numel() for table, key in _entries(cache, layer_idx))


def _calls(step: Step, resumes_in_chunks: bool) -> Iterator[tuple[Ints, Ints]]:
    """Yields the spans and the rows of each call: all spans of one token, and then each longer one.

    A layer that does not resume in chunks takes a prompt's later chunks token by token.
    """
    first_rows = step.first_rows()
    single = (step.counts == 1).nonzero()[0]
    if len(single):
        yield single, first_rows[single]
    for span in np.argwhere(step.counts > 1):
        rows = ranges(first_rows[span], step.counts[span])
        if resumes_in_chunks or step.starts[span] == 0:
            yield span, rows
        else:
            yield from ((span, row) for row in rows[:, None])


class RecurrentLayer:
    """Calls a module for each group of a step's spans, with their states in a transformers cache."""

    def __init__(self, current: Current, module: Any, cache: Any, layer: int) -> None:
        """`cache` is the one that the module filled in the survey, and `layer` its place among the states."""
        self._current = current
        self._module = module
        self._cache = cache
        self._layer = layer
        self._entries = _entries(cache, module.layer_idx)
        self._shapes = [table[key].shape[1:] for table, key in self._entries]
        self._convolutions = cache.layers[module.layer_idx].conv_states
        # The first Mamba's scan starts from zeros. Only that has a projection of the time step.
        self._resumes_in_chunks = not any(name.startswith("dt_proj") for name in dir(module))

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """Takes and returns [1, the step's tokens, width], and advances the states."""
        current = self._current
        if current.is_plain:
            plain: Tensor = type(self._module).forward(self._module, hidden_states, *arguments, **options)
            return plain
        ops = current.ops
        step = ops.step
        device = hidden_states.device
        out = torch.zeros_like(hidden_states)
        for spans, rows in _calls(step, self._resumes_in_chunks):
            selected = upload(rows, device)
            slots = upload(step.states[spans], device)
            states = ops.states[self._layer, slots]
            states.index_fill_(0, upload((step.starts[spans] == 0).nonzero()[0], device), 0)
            current.ops = ops.on_rows(rows)
            x = hidden_states[0, selected].unflatten(0, (len(spans), -1))
            out[0, selected] = self._call(x, states).flatten(0, 1).to(out.dtype)
            ops.states[self._layer].index_copy_(0, slots, states)
        current.ops = ops
        return out

    def _call(self, x: Tensor, states: Tensor) -> Tensor:
        """Runs the module on [sequences, tokens, width], and advances `states` in place."""
        sizes = [shape.numel() for shape in self._shapes]
        parts = states[:, : sum(sizes)].split(sizes, dim=1)
        views = [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]
        for (table, key), view in zip(self._entries, views, strict=True):
            table[key] = view.to(x.dtype) if table is self._convolutions else view
        result: Tensor = type(self._module).forward(self._module, x, cache=self._cache)
        for (table, key), view in zip(self._entries, views, strict=True):
            if table[key] is not view:
                view.copy_(table[key])
            table[key] = view.new_empty(0)  # or every layer would keep a copy of the batch's states
        return result
