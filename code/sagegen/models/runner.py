"""What the engine knows of a loaded model."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from sagegen.kernels.step import Step
from sagegen.kernels.torch.sampling import Draw
from sagegen.models.lora import Shape, Updates

NO_MEMORY_FOR_ADAPTER = (
    "The memory ran out while the adapter was placed. Remove one, or serve with a higher adapter_memory."
)


class UnsupportedError(Exception):
    """A tuned runner does not implement something in this model. The message says what."""


@dataclass(frozen=True)
class Capacity:
    block_size: int
    blocks: int
    # False when every sequence has its own cache, padded to the longest in its batch.
    shares_blocks: bool = True
    batches: bool = True  # False runs one request at a time
    asynchronous: bool = False  # a step returns before the device has run it, and takes pending tokens


class Runner:
    """A step that raises may be run again, whole or in parts."""

    name: str
    capacity: Capacity
    device: torch.device  # where the logits are
    vocabulary: int  # the width of the logits
    notes: list[str]  # why a fast path is off
    torch_threads: int  # how many threads torch may use on the engine's thread
    linear_shapes: Mapping[str, Shape]  # the layers that an added adapter may update
    adapter_room: int  # the bytes that all added adapters may take
    draw: Draw | None = None  # Triton's sampler, once the loader has checked it

    def encode(self, step: Step) -> None:
        """Runs the encoder. Each span is a whole prompt, with its encoder blocks as `block_table`."""

    def forward(self, step: Step) -> Tensor:
        """float32 [outputs, vocabulary]. The caller may change it, and it is valid until the next call."""
        raise NotImplementedError

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Of rows that `forward` gave, and perhaps in place."""
        return logits.log_softmax(1)

    def top_scores(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """As `topk`."""
        return scores.topk(count)

    def fork(self, parent: int, child: int) -> None:
        """For a runner that keeps a cache for each sequence: `child` starts as a copy of `parent`."""

    def release(self, sequence: int) -> None:
        """Likewise: the sequence has ended."""

    def add_adapter(self, updates: Updates) -> int:
        """Between steps. Returns the number for its spans, which may be that of one removed earlier.

        After an AdapterError nothing has changed. After any other the runner is of no further use.
        """
        raise NotImplementedError

    def remove_adapter(self, number: int) -> None:
        """Between steps, once no span will have this number."""
        raise NotImplementedError

    def close(self) -> None:
        """Lets go of the weights and the cache, though the runner itself may still be held."""
