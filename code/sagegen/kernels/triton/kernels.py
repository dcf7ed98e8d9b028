"""The torch kernels' passes, with Triton's form of each kernel that proves itself on this card and model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from sagegen.errors import LoadError
from sagegen.kernels.interface import CacheShape, Forward, LowRank, Pass
from sagegen.kernels.step import Step
from sagegen.kernels.torch.attention import attend
from sagegen.kernels.torch.forms import Forms
from sagegen.kernels.torch.graphs import NewCapture
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.torch.layout import RESERVED_BLOCKS, HostLayout, lay_out
from sagegen.kernels.torch.ops import TorchMatrix
from sagegen.kernels.torch.pieces import Cuts, shared_cut
from sagegen.kernels.transfer import upload
from sagegen.kernels.triton import copies, experts, lora, quantized, recurrent, rowwise
from sagegen.kernels.triton.attention import PagedAttention, cuts_for
from sagegen.kernels.triton.check import Check
from sagegen.kernels.triton.target import INTERPRETED, Target
from sagegen.kernels.triton.trials import trial_steps

_TRIAL_COPIES = [(3, 0), (1, 1), (1, 2)]
_LORA_TRIAL_ROWS = 32  # the same kernels serve any number of rows


def triton_forms(target: Target, device: torch.device) -> Forms:
    """Returns Triton's function for each kernel, with tiles chosen for the target card."""
    attention = PagedAttention(target, device)
    return Forms(
        add_norm=rowwise.add_norm,
        activate=rowwise.activate,
        apply_gates=rowwise.apply_gates,
        store=rowwise.store,
        decode_attention=attention,
        prefill_attention=attention,
        convolve=recurrent.convolve,
        delta_rule=partial(recurrent.delta_rule, target),
        expert_linear=partial(experts.expert_linear, target),
        dequantize=quantized.dequantize,
        quantized_linear=quantized.QuantizedLinear(target, device),
        add_lora=partial(lora.add_lora, target),
        copy_blocks=copies.copy_blocks,
    )


class TritonKernels(TorchKernels):
    """TorchKernels that run Triton's kernels. One that fails its check at start gives way to torch's."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, batch: int = 1,
        new_capture: NewCapture | None = None, *, required: bool = False, target: Target | None = None,
    ) -> None:  # fmt: skip
        """Makes the kernels, which `compile` then checks. Raises LoadError on a CPU with no interpreter.

        When they are `required`, a kernel that fails is an error. `target` defaults to the device's own.
        """
        if device.type == "cpu" and not INTERPRETED:
            raise LoadError(
                'kernels is "triton", which needs a GPU, and the model is on the CPU. Use "auto", or set '
                "TRITON_INTERPRET=1 to run the kernels slowly in Triton's interpreter."
            )
        super().__init__(device, dtype, batch, new_capture)
        self.name = "triton"
        self.asynchronous = True
        self._target = target or Target.of(device)
        self._required = required
        self.forms = triton_forms(self._target, device)
        self._num_adapters = 1
        self._lora_shapes: dict[int, tuple[int, ...]] = {}  # by matrix; each shape compiles on its own
        # The LoRA shapes with which each pass has been checked, by whether it decodes.
        self._checked: dict[bool, set[tuple[int, ...]]] = {}

    def set_updates(self, matrix: TorchMatrix, updates: Sequence[LowRank]) -> None:
        """Replaces the matrix's LoRA updates, and notes their shape, which `compile` checks if it is new."""
        super().set_updates(matrix, updates)
        self._lora_shapes.pop(id(matrix), None)
        if matrix.lora:
            self._num_adapters = len(matrix.lora.up)
            self._lora_shapes[id(matrix)] = (*matrix.lora.down.shape[1:], *matrix.lora.up.shape[1:])

    def allocate(self, shape: CacheShape, blocks: int, states: int = 0) -> None:
        """Allocates the KV cache, and chooses how attention's work is cut for these heads."""
        super().allocate(shape, blocks, states)
        self._choose_cuts()

    def _compile(
        self, forward: Forward, max_rows: int, max_keys: int, decodes: bool, with_graphs: bool
    ) -> Pass:
        """Checks the kernels that `forward` calls, replaces any faulty ones, and then compiles the pass.

        A pass that was checked before has only `add_lora` checked again, and only for new shapes.
        """
        shapes = set(self._lora_shapes.values())
        if decodes not in self._checked:
            self._checked[decodes] = set()
            check = Check(self.forms, self._dtype)
            self._check(check, forward, max_keys, decodes)
            if all(getattr(self.forms, name) is getattr(Forms(), name) for name in check.called):
                self.name = "torch"
        elif shapes - self._checked[decodes]:
            self._check_lora(forward, max_keys, decodes)
        self._checked[decodes] |= shapes
        self._choose_cuts()
        return super()._compile(forward, max_rows, max_keys, decodes, with_graphs)

    def try_steps(self, forward: Forward, forms: Forms, steps: Iterable[Step]) -> None:
        """Runs the steps on `forms` and on a scratch cache, in which one layer serves for all."""
        layers, _, _, *block = self._cache.shape
        for step in steps:
            layer = self._cache.new_zeros(2, RESERVED_BLOCKS + int(step.blocks.max()) + 1, *block)
            states = self._states.new_zeros(int(step.states.max()) + 1, self._states.shape[2])
            cache = layer.expand(layers, *layer.shape)
            layout = lay_out(HostLayout(step, self._cuts), self._device)
            self._compute(forward, cache, states.expand(len(self._states), *states.shape), forms, layout)

    def _choose_cuts(self) -> None:
        """Sets how steps are cut into pieces. A group that uses torch's attention gets none."""
        kinds = [cuts_for(self._target, heads, self._dtype) for heads in self._heads]
        self._cuts = Cuts(
            decode=shared_cut([cuts.decode for cuts in kinds if cuts.decode]),
            prefill=shared_cut([cuts.prefill for cuts in kinds if cuts.prefill]),
        )
        if self.forms.decode_attention is attend:
            self._cuts = replace(self._cuts, decode=None)
        if self.forms.prefill_attention is attend:
            self._cuts = replace(self._cuts, prefill=None)

    def _trial_steps(self, max_keys: int, decodes: bool) -> Iterator[Step]:
        """Returns the made-up steps on which this pass's kernels are checked."""
        seq2seq = self._has_encoder or not decodes
        return trial_steps(max_keys, decodes, seq2seq, self._num_adapters)

    def _run_trials(self, forward: Forward, forms: Forms, max_keys: int, decodes: bool) -> None:
        """Runs the trial steps and a block copy on `forms`, which launches every kernel that traffic can."""
        self.try_steps(forward, forms, self._trial_steps(max_keys, decodes))
        if decodes:
            two_layers = self._cache.new_zeros(2, 2, 4, *self._cache.shape[3:])
            forms.copy_blocks(two_layers, upload(_TRIAL_COPIES, self._device))

    def _check(self, check: Check, forward: Forward, max_keys: int, decodes: bool) -> None:
        """Runs the trials under `check`, and replaces the kernels that fail it."""
        self._run_trials(forward, check.forms, max_keys, decodes)
        self._replace_faulty(check.problems)

    def _check_lora(self, forward: Forward, max_keys: int, decodes: bool) -> None:
        """Compares only add_lora, on the smallest trials: requests wait, and little memory is free."""
        check = Check(self.forms, self._dtype)
        steps = [
            step for step in self._trial_steps(max_keys, decodes) if len(step.tokens) <= _LORA_TRIAL_ROWS
        ]
        self.try_steps(forward, replace(self.forms, add_lora=check.forms.add_lora), steps)
        self._replace_faulty(check.problems)

    def _replace_faulty(self, problems: dict[str, str]) -> None:
        """Puts torch's form in the place of each kernel that has a problem, and notes why.

        Raises LoadError instead if Triton's kernels are required.
        """
        torch_forms = Forms()
        for reason in dict.fromkeys(problems.values()):
            names = ", ".join(name for name in problems if problems[name] == reason)
            if self._required:
                raise LoadError(f'kernels is "triton", but Triton\'s {names} cannot be used: {reason}.')
            self._note(f"torch stands in for Triton's {names}: {reason}")
        self.forms = replace(self.forms, **{name: getattr(torch_forms, name) for name in problems})
