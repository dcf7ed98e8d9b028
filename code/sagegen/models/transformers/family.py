"""Puts a transformers model's layers on the kernels, and runs its own code over a step's packed tokens."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sagegen.errors import SagegenError
from sagegen.kernels.interface import CacheShape, EagerOps, Heads, Kernels
from sagegen.kernels.step import Step
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.config import Config, needs_remote_code
from sagegen.models.facts import ModelFacts
from sagegen.models.hf_runner.peft_adapters import Model
from sagegen.models.hf_runner.pretrained import load_pretrained
from sagegen.models.live.checkpoint import LiveCheckpoint
from sagegen.models.lora import Adapters
from sagegen.models.plan import Plan
from sagegen.models.runner import UnsupportedError
from sagegen.models.transformers import check
from sagegen.models.transformers.attention import PAGED, AttentionCall, attending_with, use_attention
from sagegen.models.transformers.layers import (
    Current,
)
from sagegen.models.transformers.older_attention import adapt_older_attention
from sagegen.models.transformers.recurrent import state_size_in
from sagegen.models.transformers.replacement import Replacement
from sagegen.models.transformers.survey import NUM_TOKENS, Survey
from sagegen.models.tuned_runner import Family
from sagegen.models.weights import Weights
from sagegen.sources import Source

logger = logging.getLogger(__name__)

_UNUSED_HEADS = Heads(1, 1, 16)  # a model with no attention still counts its tokens in blocks
_NO_ADAPTERS = Adapters(merged=None, selectable=[], numbers={})


def load_transformers_model(
    source: Source, facts: ModelFacts, config: Config, checkpoint: Checkpoint, plan: Plan
) -> tuple[Checkpoint, Family]:
    """Loads the model on the CPU, and returns its tensors with the family that takes them to the kernels.

    A 16-bit checkpoint is not widened, and so stays mapped from its files.
    """
    if needs_remote_code(source.weights):
        raise UnsupportedError(f"there is none for {config.model_type}, which brings its own code")
    dtype = plan.dtype
    if dtype == "float32" and facts.numbers["F32"] < facts.numbers.total() / 2:
        dtype = facts.dtype
    unrounded = plan.settings.model_copy(update={"quantize": "none"})
    on_cpu = replace(plan, device="cpu", dtype=dtype, settings=unrounded)
    model = load_pretrained(source, config, checkpoint, _NO_ADAPTERS, on_cpu)
    tensors = LiveCheckpoint(model)
    tensors.unread.clear()  # transformers has accounted for each
    return tensors, partial(TransformersModel, model, tensors, plan)


class TransformersModel:
    """A causal model as the tuned runner takes it. Making one raises UnsupportedError if it is not exact."""

    def __init__(
        self, model: Model, tensors: LiveCheckpoint, plan: Plan, config: Config, weights: Weights
    ) -> None:
        self.name = f"transformers' {config.model_type}"
        self._model = model
        kernels = weights.kernels
        self._current = Current(torch.float32 if kernels.packs_weights else getattr(torch, plan.dtype))
        with _refusing_failures("its code fails on a step's packed tokens"):
            adapt_older_attention(model, self._current)
            survey = Survey(model, plan.window.decoder)
            self.vocabulary = survey.vocabulary
            self._attention_calls = [_placed(call, kernels) for call in survey.attention_calls]
            self.cache = _cache_shape(model, survey)
            Replacement(model, self._current, survey, tensors, weights).run(torch.device(plan.device))
            self._check(kernels, plan)

    def decode_eagerly(self, ops: EagerOps) -> Tensor:
        """Runs the model's code on a step's tokens, and returns the logits of those that need them."""
        current = self._current
        current.ops = ops
        calls = iter(self._attention_calls)

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            return next(calls).run(ops, query, key, value, current.dtype)

        tokens, positions = ops.inputs()
        inputs = {"input_ids": tokens[None].contiguous()}
        if not current.is_plain:
            inputs["position_ids"] = positions[None].contiguous()
        try:
            with attending_with(attend):
                logits: Tensor = self._model(**inputs, use_cache=False, return_dict=True).logits[0]
        finally:
            del current.ops  # it holds the cache, which the runner may replace
        return logits.contiguous()

    def _check(self, kernels: Kernels, plan: Plan) -> None:
        """Compares packed steps with plain calls, on a small cache of its own."""
        kernels.allocate(self.cache, check.NUM_BLOCKS, check.NUM_STATES)
        use_attention(self._model, PAGED)
        packed = kernels.compile_eager(self.decode_eagerly, 2 * NUM_TOKENS, plan.window.decoder, graphs=False)

        def plain(step: Step) -> Tensor:
            """Runs one whole sequence with the model's own attention, recurrence and positions."""
            use_attention(self._model, "eager")
            self._current.is_plain = True
            logits = packed(step)
            self._current.is_plain = False
            use_attention(self._model, PAGED)
            return logits

        is_rounded = plan.dtype != "float32" or plan.settings.quantize != "none"
        check.check_packed(packed, plain, self.vocabulary, kernels.block_size, is_rounded)


@contextmanager
def _refusing_failures(reason: str) -> Iterator[None]:
    """Turns a failure of the model's own code in the `with` block into an UnsupportedError."""
    try:
        yield
    except (UnsupportedError, SagegenError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception:  # any model's code may fail in any way on inputs that it never met
        logger.debug("The model cannot run on the kernels", exc_info=True)
        raise UnsupportedError(reason) from None


def _placed(call: AttentionCall, kernels: Kernels) -> AttentionCall:
    """Returns a call of attention with its sinks, if it has any, in the kernels' form."""
    sinks = call.attention.sinks
    if sinks is None:
        return call
    return replace(call, attention=replace(call.attention, sinks=kernels.constant(sinks.detach())))


def _cache_shape(model: Model, survey: Survey) -> CacheShape:
    """Returns what the surveyed model keeps of a sequence."""
    heads = tuple(dict.fromkeys(call.attention.heads for call in survey.attention_calls))
    num_layers = sum(call.stores for call in survey.attention_calls)
    state_sizes = [
        state_size_in(cache, model.get_submodule(name).layer_idx) for name, cache in survey.recurrent.items()
    ]
    state_size = max(state_sizes, default=0)
    return CacheShape(max(num_layers, 1), heads or (_UNUSED_HEADS,), len(state_sizes), state_size)
