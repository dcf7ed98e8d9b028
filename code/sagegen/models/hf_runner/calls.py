"""Two ways to call a model's `forward` for a step: on a padded batch, or on one sequence at a time."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from sagegen.kernels.step import Span
from sagegen.models.hf_runner.added import AdapterHooks
from sagegen.models.hf_runner.padded import PaddedBatch, Row, as_cache, gather, tensors_of
from sagegen.models.hf_runner.peft_adapters import Model, without_peft

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class SequenceState:
    """What the model has computed for one sequence. A step makes a new one, and leaves the old as it is."""

    prompt: list[int] | None = None  # the encoder's input
    encoded: Any = None  # the encoder's output
    cache: Any = None  # the decoder's cache
    tokens: tuple[int, ...] = ()  # kept only for a model that has no cache


@dataclass
class _Encoded(BaseModelOutput):  # type: ignore[misc]
    """An encoder's output, with the field that models with experts read."""

    router_logits: None = None


def _logits_to_keep(spans: Sequence[Span]) -> int:
    """Returns how many of the last tokens need logits in a call on these spans, which is at least one."""
    return max(1, *(span.outputs for span in spans))


class Calls:
    """Calls the model for one sequence at a time, with whatever cache the model itself makes, or none."""

    def __init__(self, model: Model, adapters: AdapterHooks, use_cache: bool = True) -> None:
        self._model = model
        self._adapters = adapters
        self._use_cache = use_cache
        self._base = without_peft(model)
        self._forward_parameters = inspect.signature(self._base.forward).parameters
        accepted_names = [name for name in _CACHE_NAMES if name in self._forward_parameters]
        self._cache_name = accepted_names[0] if accepted_names else "past_key_values"

    def run(
        self, spans: Sequence[Span], states: Sequence[SequenceState]
    ) -> tuple[list[Tensor], list[SequenceState]]:
        """Runs the spans. Returns each one's logits, for its outputs or its last token, and its new state."""
        results = [self._run_one(span, state) for span, state in zip(spans, states, strict=True)]
        return [logits for logits, _ in results], [state for _, state in results]

    def _run_one(self, span: Span, state: SequenceState) -> tuple[Tensor, SequenceState]:
        """Runs one span, and returns its logits and its sequence's new state."""
        tokens = self._on_device([[*state.tokens, *span.tokens]])
        inputs = {"input_ids": tokens}
        if state.prompt:
            inputs = {"decoder_input_ids": tokens, **self._encoder_inputs(state.prompt, state.encoded)}
        if state.cache is not None:
            inputs[self._cache_name] = copy.deepcopy(state.cache)  # the model changes it, and forks share it
        output = self._forward([span], inputs)
        logits = output.logits[0, -_logits_to_keep([span]) :]
        encoded = output.encoder_last_hidden_state if state.prompt else None
        if self._use_cache:
            return logits, replace(state, encoded=encoded, cache=self._cache_of(output))
        return logits, replace(state, encoded=encoded, tokens=(*state.tokens, *span.tokens))

    def _encoder_inputs(self, prompt: list[int], encoded: Tensor | None) -> dict[str, Any]:
        """Returns `forward`'s argument for the encoder: the prompt, or its output once that is known."""
        inputs: dict[str, Any] = {}
        if encoded is None or not self._use_cache:  # with neither, FSMT's decoder would see later tokens
            inputs["input_ids"] = self._on_device([prompt])
        if encoded is not None:
            inputs["encoder_outputs"] = _Encoded(last_hidden_state=encoded)
        return inputs

    def _forward(self, spans: Sequence[Span], inputs: dict[str, Any]) -> Any:
        """Calls the model with `inputs` and each span's adapter, and returns its output."""
        inputs |= self._adapters.select(spans)
        if "logits_to_keep" in self._forward_parameters:
            inputs["logits_to_keep"] = _logits_to_keep(spans)
        return self._model(**inputs, use_cache=self._use_cache, return_dict=True)

    def _cache_of(self, output: Any) -> Any:
        """Returns the cache in a model's output, under whichever name that model gives it."""
        return next(output[name] for name in _CACHE_NAMES if name in output)

    def _on_device(self, values: Any) -> Tensor:
        """Returns the values as a tensor on the model's device."""
        return torch.tensor(values, device=self._model.device)


class BatchedCalls(Calls):
    """Calls the model once for all sequences that add one token, on a cache that is padded on the left."""

    def __init__(self, model: Model, adapters: AdapterHooks) -> None:
        super().__init__(model, adapters)
        self._encoder_batch: tuple[list[Row], PaddedBatch] | None = None  # reused while the members stay

    def run(
        self, spans: Sequence[Span], states: Sequence[SequenceState]
    ) -> tuple[list[Tensor], list[SequenceState]]:
        """Runs all decoding spans in one call, and each prefilling span in a call of its own."""
        decoding = [index for index, span in enumerate(spans) if span.start and len(span.tokens) == 1]
        groups = [[index] for index in range(len(spans)) if index not in decoding]
        if decoding:
            groups.insert(0, decoding)
        results: dict[int, tuple[Tensor, SequenceState]] = {}
        for group in groups:
            group_spans = [spans[index] for index in group]
            logits, new_states = self._run_batch(group_spans, [states[index] for index in group])
            results |= zip(group, zip(logits, new_states, strict=True), strict=True)
        ordered = [results[index] for index in range(len(spans))]
        return [logits for logits, _ in ordered], [state for _, state in ordered]

    def _run_batch(
        self, spans: Sequence[Span], states: Sequence[SequenceState]
    ) -> tuple[Tensor, list[SequenceState]]:
        """Runs spans of one length in one call, and returns their logits and their new states."""
        tokens = self._on_device([span.tokens for span in spans])
        starts = [span.start for span in spans]
        num_new = tokens.shape[1]
        padded_length = max(starts) + num_new
        positions = self._on_device(starts)[:, None] + torch.arange(num_new, device=tokens.device)
        num_padding = padded_length - 1 - positions[:, -1:]
        mask = (torch.arange(padded_length, device=tokens.device) >= num_padding).long()
        if starts[0]:
            cache = as_cache(gather([state.cache for state in states], pad_left=True).tensors)
        else:
            cache = as_cache([])

        if states[0].prompt:
            inputs = {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
            if states[0].encoded is None:
                output, encoded = self._start_seq2seq(spans, states[0].prompt, inputs, cache)
            else:
                encoded = [state.encoded for state in states]
                output = self._continue_seq2seq(spans, encoded, inputs, cache, positions)
            cache = self._cache_of(output).self_attention_cache
        else:
            inputs = {"input_ids": tokens, "attention_mask": mask, self._cache_name: cache}
            if "position_ids" in self._forward_parameters:
                inputs["position_ids"] = positions
            output = self._forward(spans, inputs)
            encoded = [None] * len(spans)
            cache = self._cache_of(output)

        batch = PaddedBatch(tensors_of(cache), [start + num_new for start in starts])
        if any(tensor.shape[-2] != padded_length for tensor in batch.tensors):
            raise ValueError("the model's cache does not hold one entry a token")
        new_states = [
            SequenceState(state.prompt, encoded[row], cache=(batch, row)) for row, state in enumerate(states)
        ]
        return output.logits[:, -_logits_to_keep(spans) :], new_states

    def _start_seq2seq(
        self, spans: Sequence[Span], prompt: list[int], inputs: dict[str, Any], cache: Any
    ) -> tuple[Any, list[Any]]:
        """Makes one sequence's first call, which runs the encoder. Returns the output, and its encoded row.

        That row holds the encoder's output, and then the cross-attention keys and values.
        """
        inputs["input_ids"] = self._on_device([prompt])
        inputs[self._cache_name] = EncoderDecoderCache(cache, as_cache([]))
        output = self._forward(spans, inputs)
        cross = tensors_of(self._cache_of(output).cross_attention_cache)
        encoded = PaddedBatch([output.encoder_last_hidden_state, *cross], [len(prompt)])
        return output, [(encoded, 0)]

    def _continue_seq2seq(
        self, spans: Sequence[Span], encoded: list[Row], inputs: dict[str, Any], cache: Any, positions: Tensor
    ) -> Any:
        """Calls the decoder for sequences whose prompts are already `encoded`, and returns its output."""
        if self._encoder_batch is None or self._encoder_batch[0] != encoded:
            self._encoder_batch = encoded, gather(encoded, pad_left=False)
        batch = self._encoder_batch[1]
        columns = torch.arange(max(batch.lengths), device=positions.device)
        inputs["attention_mask"] = (columns < self._on_device(batch.lengths)[:, None]).long()
        inputs["encoder_outputs"] = _Encoded(last_hidden_state=batch.tensors[0])
        inputs[self._cache_name] = EncoderDecoderCache(cache, as_cache(batch.tensors[1:]))

        # BART and its kin take no position_ids, and would give every row the longest one's position.
        table = getattr(self._base.get_decoder(), "embed_positions", None)
        if not isinstance(table, torch.nn.Embedding):
            return self._forward(spans, inputs)
        embeddings = table.weight[positions.to(table.weight.device) + getattr(table, "offset", 0)]
        with table.register_forward_hook(lambda *_: embeddings):
            return self._forward(spans, inputs)
