"""The adapters of a tuned model, stacked beside each matrix. An adapter's number is its slot in every stack.

A stack has as many slots and as high a rank as its adapters need, so a model with none has no stack. It is
made anew whenever they change, from the one before.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count

import torch

from sagegen.kernels.interface import Kernels, LowRank, Matrix
from sagegen.models.lora import Shape, Updates

Ranks = Mapping[int, Mapping[str, int]]  # by slot, then by layer


@dataclass(frozen=True)
class _FusedMatrix:
    """A matrix of the kernels', with the linear layers that it was made of."""

    matrix: Matrix
    shapes: Mapping[str, Shape]  # of its layers, whose results lie side by side
    orders: Mapping[str, torch.Tensor]  # of the outputs of those that were rearranged
    itemsize: int

    def held_shapes(self) -> dict[str, Shape]:
        """Returns its layers' shapes as the kernels have them. An order may repeat outputs."""
        return {
            module: (len(self.orders[module]) if module in self.orders else outputs, inputs)
            for module, (outputs, inputs) in self.shapes.items()
        }


class LoraSlots:
    """Keeps each matrix's stacks of LoRA weights up to date as adapters come and go."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self.shapes: dict[str, Shape] = {}  # of every linear layer
        self._kernels = kernels
        self._device = device
        self._matrices: list[_FusedMatrix] = []
        self._ranks: dict[int, dict[str, int]] = {}

    def track(
        self,
        matrix: Matrix,
        shapes: Mapping[str, Shape],
        orders: Mapping[str, torch.Tensor],
        itemsize: int,
        bundled: Mapping[int, Updates],
    ) -> None:
        """Registers a matrix as the model loads, and stacks its part of the `bundled` adapters, by slot."""
        fused = _FusedMatrix(matrix, shapes, orders, itemsize)
        self._matrices.append(fused)
        self.shapes |= shapes
        for slot, updates in bundled.items():
            self._ranks.setdefault(slot, {}).update(_ranks_by_layer(updates))
        self._restack(fused, bundled)

    def free_slot(self) -> int:
        """Returns the lowest slot that holds no adapter. Slot 0 is the base's."""
        return next(slot for slot in count(1) if slot not in self._ranks)

    def nbytes(self, added: Updates | None = None) -> int:
        """Returns the most memory that the stacks take, or would take with the adapter `added`."""
        ranks = dict(self._ranks)
        if added:
            ranks[self.free_slot()] = _ranks_by_layer(added)
        num_slots = max(ranks, default=0) + 1
        return num_slots * sum(_slot_bytes(fused, ranks) for fused in self._matrices)

    def fill(self, slot: int, updates: Updates) -> None:
        """Puts an adapter into a slot of every stack. If this raises, `clear` undoes what it did."""
        self._ranks[slot] = _ranks_by_layer(updates)
        for fused in self._matrices:
            self._restack(fused, {slot: updates})

    def clear(self, slot: int) -> None:
        """Takes a slot's adapter out of every stack."""
        del self._ranks[slot]
        for fused in self._matrices:
            self._restack(fused, {})

    def _restack(self, fused: _FusedMatrix, new: Mapping[int, Updates]) -> None:
        """Rebuilds a matrix's stacks. The `new` slots get these updates, and the others keep theirs."""
        old_stacks = {stack.column: stack for stack in self._kernels.updates(fused.matrix)}
        stacks = []
        column = 0
        for module, (outputs, inputs) in fused.held_shapes().items():
            ranks = _ranks_by_slot(self._ranks, module)
            if ranks:
                num_slots = max(self._ranks) + 1
                max_rank = max(ranks.values())
                down = torch.zeros(num_slots, max_rank, inputs, device=self._device)
                up = torch.zeros(num_slots, max_rank, outputs, device=self._device)
                for slot, rank in ranks.items():
                    if slot in new:
                        down[slot, :rank], saved_up = new[slot][module]
                        up[slot, :rank] = saved_up[:, fused.orders.get(module, slice(None))]
                    else:
                        down[slot, :rank] = old_stacks[column].down[slot, :rank]
                        up[slot, :rank] = old_stacks[column].up[slot, :rank]
                stacks.append(LowRank(column, down, up))
            column += outputs
        self._kernels.set_updates(fused.matrix, stacks)


def _slot_bytes(fused: _FusedMatrix, ranks: Ranks) -> int:
    """Returns the most memory that one slot takes in a matrix's stacks, padded to their highest rank."""
    max_rank = 0
    width = 0
    for module, (outputs, inputs) in fused.held_shapes().items():
        layer_rank = max(_ranks_by_slot(ranks, module).values(), default=0)
        max_rank = max(max_rank, layer_rank)
        width += outputs
        if layer_rank:
            width += inputs
    return max_rank * width * fused.itemsize


def _ranks_by_layer(updates: Updates) -> dict[str, int]:
    """Returns one adapter's rank in each layer that it updates."""
    return {module: len(down) for module, (down, _) in updates.items()}


def _ranks_by_slot(ranks: Ranks, module: str) -> dict[int, int]:
    """Returns the rank of each adapter that updates the layer `module`."""
    return {slot: by_layer[module] for slot, by_layer in ranks.items() if module in by_layer}
