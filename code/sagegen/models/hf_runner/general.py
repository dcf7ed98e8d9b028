"""Runs any transformers model, in the fastest way that gives the same logits as a plain call."""

import logging
from contextlib import suppress

import torch
from torch import Tensor

from sagegen.errors import AdapterMemoryError, LoadError
from sagegen.kernels.step import Span, Step
from sagegen.models.device import free_memory
from sagegen.models.facts import Window
from sagegen.models.hf_runner.added import AdapterHooks
from sagegen.models.hf_runner.calls import BatchedCalls, Calls, Past
from sagegen.models.hf_runner.peft_adapters import Model
from sagegen.models.lora import Updates
from sagegen.models.plan import GENERAL_CACHE_COPIES, adapter_room, cache_blocks, check_adapter_fits
from sagegen.models.runner import NO_MEMORY_FOR_ADAPTER, Capacity, Runner
from sagegen.settings import Settings

logger = logging.getLogger(__name__)

_BLOCK_SIZE = 16  # only a unit of accounting here
_CHECK_PROMPTS = ([11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21], [25, 24, 23])


class GeneralRunner(Runner):
    name = "general"

    def __init__(
        self,
        model: Model,
        adapters: int,
        settings: Settings,
        window: Window,
        decoder_start: int | None,
        threads: int,
    ) -> None:
        self.notes: list[str] = []
        self.torch_threads, self.device = threads, model.device
        self._states: dict[int, Past] = {}
        self._seq2seq = decoder_start is not None
        self._adapters = AdapterHooks(model, adapters)
        self.linear_shapes = self._adapters.linear_shapes()
        self._calls = self._choose_calls(model)

        batches = isinstance(self._calls, BatchedCalls)
        longest = window.decoder + (window.prompt if self._seq2seq else 0)
        block_bytes = GENERAL_CACHE_COPIES * _BLOCK_SIZE * self._token_bytes(model)
        devices = {weight.device for weight in model.parameters()}
        free = min(map(free_memory, devices)) * len(devices)
        blocks = cache_blocks(settings, free, block_bytes, _BLOCK_SIZE, longest)
        self.capacity = Capacity(_BLOCK_SIZE, blocks, shares_blocks=False, batches=batches)
        self.adapter_room = adapter_room(settings, free, blocks * block_bytes)

    def encode(self, step: Step) -> None:
        for span in step:  # the model's own first call runs the encoder
            self._states[span.sequence] = Past(prompt=span.tokens)

    def forward(self, step: Step) -> Tensor:
        spans = list(step)
        logits, states = self._calls.run(spans, [self._states.get(span.sequence, Past()) for span in spans])
        wanted = torch.cat([own[: span.outputs] for own, span in zip(logits, spans, strict=True)]).float()
        self._states.update(zip((span.sequence for span in spans), states, strict=True))
        return wanted

    def fork(self, parent: int, child: int) -> None:
        self._states[child] = self._states[parent]

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def add_adapter(self, updates: Updates) -> int:
        check_adapter_fits(self._adapters.nbytes(updates), self.adapter_room)
        with suppress(torch.OutOfMemoryError):
            return self._adapters.add(updates)
        raise AdapterMemoryError(NO_MEMORY_FOR_ADAPTER)

    def remove_adapter(self, number: int) -> None:
        self._adapters.remove(number)

    def close(self) -> None:
        self._states.clear()
        del self._calls, self._adapters

    def _choose_calls(self, model: Model) -> Calls:
        plain = Calls(model, self._adapters, use_cache=False)
        try:
            expected = self._trial(plain)
        except Exception as error:
            raise LoadError(
                f"The model's forward fails on a short prompt: {type(error).__name__}: {error}"
            ) from error
        self.vocabulary: int = expected.shape[1]
        # Rounding differs with the batch, by much more than a float32 step once weights are narrow.
        exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
        tolerance = (0.01 if exact else 0.3) * float(expected.std())

        candidates: dict[str, type[Calls]] = {"batching": BatchedCalls, "the model's cache": Calls}
        for feature, kind in candidates.items():
            calls = kind(model, self._adapters)
            try:
                difference = self._trial(calls) - expected
                # A model that is not finite even in plain calls is refused later, by its warm-up.
                if float(difference.std(dim=1).max()) <= tolerance or not expected.isfinite().all():
                    return calls
                problem = "it changes the logits"
            except Exception as error:  # any model's code may fail in any way on inputs that it never met
                logger.debug("The check of %s failed", feature, exc_info=True)
                problem = f"{type(error).__name__}: {str(error)[:120]}"
            self.notes.append(f"{feature} is off ({problem})")
        return plain

    def _trial(self, calls: Calls) -> Tensor:
        """The logits of two unequal sequences, prefilled in two chunks and then decoded together."""
        states = []
        for prompt in _CHECK_PROMPTS:
            state = Past(prompt=prompt if self._seq2seq else None)
            for start, chunk in ((0, prompt[:1]), (1, prompt[1:])):
                _, (state,) = calls.run([Span(0, chunk, start, [])], [state])
            states.append(state)
        spans = [Span(0, [7], len(prompt), []) for prompt in _CHECK_PROMPTS]
        return torch.cat(calls.run(spans, states)[0]).float()

    def _token_bytes(self, model: Model) -> int:
        if isinstance(self._calls, BatchedCalls):
            state = Past(prompt=[7] if self._seq2seq else None)
            _, (state,) = self._calls.run([Span(0, [7], 0, [])], [state])
            return sum(tensor.nbytes for tensor in state.past[0].tensors)
        config = model.config.get_text_config()
        size = getattr(config, "num_hidden_layers", 1) * getattr(config, "hidden_size", 1)
        return int(2 * size * model.dtype.itemsize)
