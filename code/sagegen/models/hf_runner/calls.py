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
from sagegen.models.hf_runner.peft_adapters import Model

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Past:
    """What a sequence has computed. A step makes a new one."""

    prompt: list[int] | None = None  # the encoder's input
    encoded: Any = None  # the encoder's output
    past: Any = None  # the decoder's cache
    tokens: tuple[int, ...] = ()  # kept only for a model that has no cache


def _kept(spans: Sequence[Span]) -> int:
    return max(1, *(span.outputs for span in spans))


class Calls:
    """One sequence a call, with whatever cache the model itself makes, or none."""

    def __init__(self, model: Model, adapters: AdapterHooks, use_cache: bool = True) -> None:
        self._model, self._adapters, self._use_cache = model, adapters, use_cache
        self._base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._accepted = inspect.signature(self._base.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "past_key_values")

    def run(self, spans: Sequence[Span], states: Sequence[Past]) -> tuple[list[Tensor], list[Past]]:
        """Each span's logits for its outputs or at least its last token, and its state afterwards."""
        results = [self._run_one(span, state) for span, state in zip(spans, states, strict=True)]
        return [logits for logits, _ in results], [state for _, state in results]

    def _run_one(self, span: Span, state: Past) -> tuple[Tensor, Past]:
        tokens = self._tensor([[*state.tokens, *span.tokens]])
        inputs = {"input_ids": tokens}
        if state.prompt:
            inputs = {"decoder_input_ids": tokens, **self._encoder_inputs(state.prompt, state.encoded)}
        if state.past is not None:
            inputs[self._cache_name] = copy.deepcopy(state.past)  # the model changes it, and forks share it
        output = self._call([span], inputs)
        state = replace(state, encoded=output.encoder_last_hidden_state if state.prompt else None)
        if self._use_cache:
            return output.logits[0, -_kept([span]) :], replace(state, past=self._cache_of(output))
        return output.logits[0, -_kept([span]) :], replace(state, tokens=(*state.tokens, *span.tokens))

    def _encoder_inputs(self, prompt: list[int], encoded: Tensor | None) -> dict[str, Any]:
        if encoded is None:
            return {"input_ids": self._tensor([prompt])}
        return {"encoder_outputs": BaseModelOutput(last_hidden_state=encoded)}

    def _call(self, spans: Sequence[Span], inputs: dict[str, Any]) -> Any:
        inputs |= self._adapters.select(spans)
        if "logits_to_keep" in self._accepted:
            inputs["logits_to_keep"] = _kept(spans)
        return self._model(**inputs, use_cache=self._use_cache, return_dict=True)

    def _cache_of(self, output: Any) -> Any:
        return next(output[name] for name in _CACHE_NAMES if name in output)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._model.device)


class BatchedCalls(Calls):
    """Sequences that add one token share a call, on a cache that is padded on the left."""

    def __init__(self, model: Model, adapters: AdapterHooks) -> None:
        super().__init__(model, adapters)
        self._encoder_batch: tuple[list[Row], PaddedBatch] | None = None  # reused while the members stay

    def run(self, spans: Sequence[Span], states: Sequence[Past]) -> tuple[list[Tensor], list[Past]]:
        decoding = [number for number, span in enumerate(spans) if span.start and len(span.tokens) == 1]
        groups = [[number] for number in range(len(spans)) if number not in decoding]
        results: dict[int, tuple[Tensor, Past]] = {}
        for group in filter(None, [decoding, *groups]):
            logits, after = self._run_batch([spans[n] for n in group], [states[n] for n in group])
            results |= zip(group, zip(logits, after, strict=True), strict=True)
        ordered = [results[number] for number in range(len(spans))]
        return [logits for logits, _ in ordered], [state for _, state in ordered]

    def _run_batch(self, spans: Sequence[Span], states: Sequence[Past]) -> tuple[Tensor, list[Past]]:
        tokens, starts = self._tensor([span.tokens for span in spans]), [span.start for span in spans]
        count, width = tokens.shape[1], max(starts) + tokens.shape[1]
        positions = self._tensor(starts)[:, None] + torch.arange(count, device=tokens.device)
        mask = (torch.arange(width, device=tokens.device) >= width - 1 - positions[:, -1:]).long()
        cache = as_cache(gather([state.past for state in states], pad_left=True).tensors if starts[0] else [])

        if states[0].prompt:
            output, encoded = self._call_seq2seq(spans, states, tokens, mask, positions, cache)
            cache = self._cache_of(output).self_attention_cache
        else:
            inputs = {"input_ids": tokens, "attention_mask": mask, self._cache_name: cache}
            if "position_ids" in self._accepted:
                inputs["position_ids"] = positions
            output, encoded = self._call(spans, inputs), [None] * len(spans)
            cache = self._cache_of(output)
        batch = PaddedBatch(tensors_of(cache), [start + count for start in starts])
        if any(tensor.shape[-2] != width for tensor in batch.tensors):
            raise ValueError("the model's cache does not hold one entry a token")
        return output.logits[:, -_kept(spans) :], [
            Past(state.prompt, encoded[n], (batch, n)) for n, state in enumerate(states)
        ]

    def _call_seq2seq(
        self, spans: Sequence[Span], states: Sequence[Past], tokens: Tensor, mask: Tensor, positions: Tensor,
        cache: Any,
    ) -> tuple[Any, list[Any]]:  # fmt: skip
        """A state's `encoded` is a row of the encoder's output, then its cross-attention keys and values."""
        inputs: dict[str, Any] = {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
        prompt, rows = states[0].prompt or [], [state.encoded for state in states]
        if rows[0] is None:
            inputs |= self._encoder_inputs(prompt, None)
            output = self._call(spans, inputs | {self._cache_name: EncoderDecoderCache(cache, as_cache([]))})
            cross = tensors_of(self._cache_of(output).cross_attention_cache)
            return output, [(PaddedBatch([output.encoder_last_hidden_state, *cross], [len(prompt)]), 0)]

        if self._encoder_batch is None or self._encoder_batch[0] != rows:
            self._encoder_batch = rows, gather(rows, pad_left=False)
        batch = self._encoder_batch[1]
        seen = torch.arange(max(batch.lengths), device=tokens.device) < self._tensor(batch.lengths)[:, None]
        inputs |= self._encoder_inputs(prompt, batch.tensors[0]) | {"attention_mask": seen.long()}
        inputs[self._cache_name] = EncoderDecoderCache(cache, as_cache(batch.tensors[1:]))
        # BART and its kin take no position_ids, and would give every row the longest one's position.
        table = getattr(self._base.get_decoder(), "embed_positions", None)
        if not isinstance(table, torch.nn.Embedding):
            return self._call(spans, inputs), rows
        own = table.weight[positions.to(table.weight.device) + getattr(table, "offset", 0)]
        with table.register_forward_hook(lambda *_: own):
            return self._call(spans, inputs), rows
