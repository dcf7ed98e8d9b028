"""Models of any size on torch's meta device, where a tensor has a shape and no memory."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelInterface

from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.triton.kernels import TritonKernels
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.facts import ModelFacts
from sagegen.models.lora import Adapters
from sagegen.models.plan import Machine, make_plan
from sagegen.models.registry import family_of
from sagegen.models.weights import Weights
from sagegen.settings import Settings

META = torch.device("meta")


class NoCheckpoint(Checkpoint):
    """The tensors that transformers would save for a config."""

    def __init__(self, config):
        self.unread = set()
        auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        with META:
            self.shapes = {
                name: tuple(one.shape) for name, one in auto_class.from_config(config).state_dict().items()
            }
        if config.model_type not in ("t5", "umt5") and config.tie_word_embeddings:
            self.shapes = {
                name: shape for name, shape in self.shapes.items() if not name.startswith("lm_head")
            }

    def read(self, name):
        if name.endswith("layer_scalar"):  # the host reads it
            return torch.tensor([0.5])
        return torch.empty(self.shapes[name], device=META, dtype=torch.bfloat16)


class NoAdapter:
    """A LoRA on every linear layer."""

    def __init__(self, rank):
        self._rank = rank

    def beyond_plain_lora(self):
        return None

    def read_updates(self, shapes):
        return {
            module: (torch.zeros(self._rank, inputs), torch.zeros(self._rank, outputs))
            for module, (outputs, inputs) in shapes.items()
        }


class UncheckedKernels(TritonKernels):
    """The meta device has no results to check. With `trials`, the check's steps are still launched."""

    trials = False

    def _check(self, check, forward, max_keys, decodes):
        check.called.add("decode_attention")
        if self.trials:
            self._run_trials(forward, self.forms, max_keys, decodes)


def plan_for(config, dtype, quantize="none"):
    plan = make_plan(ModelFacts(config.to_dict(), Counter()), Settings(quantize=quantize), Machine(0))
    return replace(plan, device="meta", dtype=str(dtype).removeprefix("torch."))


def weights_of(shape, dtype, target=None, quantize="none", rank=0, trials=False, **options):
    """A config and its Weights, on the torch kernels or on Triton's for `target`."""
    config = AutoConfig.for_model(**shape)
    if target:
        kernels = UncheckedKernels(META, dtype, target=target, **options)
        kernels.trials = trials
    else:
        kernels = TorchKernels(META, dtype, **options)
    adapters = Adapters(None, [NoAdapter(rank)] if rank else [], {None: 0})
    return config, Weights(NoCheckpoint(config), adapters, kernels, plan_for(config, dtype, quantize))


def passes(shape, dtype, target=None, blocks=8192, **options):
    """The model's passes, by whether they decode."""
    config, weights = weights_of(shape, dtype, target, **options)
    model, kernels = family_of(config.model_type)(config, weights), weights.kernels
    kernels.allocate(model.cache, blocks, states=64)
    forwards = {False: model.encode} if config.is_encoder_decoder else {}
    forwards[True] = model.decode
    return {decodes: kernels.compile(forward, 4096, 4096, decodes) for decodes, forward in forwards.items()}


def fused_attention():
    """On the meta device torch would spell its attention out, where CUDA has one kernel."""

    def attention(queries, keys, values, mask, scale):
        return torch.ops.aten._scaled_dot_product_efficient_attention(queries, keys, values, mask, False)[0]

    return patch("sagegen.kernels.torch.attention.scaled_dot_product_attention", attention)


@contextmanager
def launching(launch):
    """Every Triton launch calls `launch(kernel, grid, arguments, keywords)` instead."""

    def with_grid(kernel, grid):
        return lambda *arguments, **keywords: launch(kernel, grid, arguments, keywords)

    with ExitStack() as patches:
        for kind in (KernelInterface, InterpretedFunction):  # in Triton 3.2 they are not related
            patches.enter_context(patch.object(kind, "__getitem__", with_grid))
        yield
