"""gpt-oss: attention with sinks, and a mixture of experts that has biases and may be saved in MXFP4."""

from dataclasses import replace

import torch
from torch import Tensor

from sagegen.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Matrix
from sagegen.models.families.decoder import require_options
from sagegen.models.families.llama import FULL, SLIDING, Llama
from sagegen.models.families.sublayers import Mixture, SelfAttention
from sagegen.models.weights import Weights


class GptOss(Llama):
    layer_kinds = (FULL, SLIDING)

    def read_attention(self, weights: Weights, module: str, layer_type: str) -> SelfAttention:
        """Reads an attention module, with its sinks."""
        mixer = super().read_attention(weights, module, layer_type)
        sinks = weights.kernels.constant(weights.read(f"{module}.sinks", self.heads.queries))
        return replace(mixer, attention=replace(mixer.attention, sinks=sinks))

    def read_mlp(self, weights: Weights, prefix: str) -> Mixture:
        """Reads a block's mixture. An expert's gates and values were saved in turns, and are put apart."""
        config = self.config
        require_options(config, swiglu_alpha=SWIGLU_ALPHA, swiglu_limit=SWIGLU_LIMIT)
        module = f"{prefix}.mlp"
        count = config.num_local_experts
        width = config.hidden_size
        ffn_size = config.intermediate_size
        gates_first = torch.arange(2 * ffn_size).view(-1, 2).T.flatten()
        return Mixture(
            router=weights.router({f"{module}.router": count}, width, bias=True),
            up=_read_experts(weights, f"{module}.experts.gate_up_proj", count, width, gates_first),
            down=_read_experts(weights, f"{module}.experts.down_proj", count, ffn_size, torch.arange(width)),
            activation="clamped_swiglu",
            num_chosen=config.num_experts_per_tok,
        )


def _read_experts(weights: Weights, name: str, count: int, inputs: int, order: Tensor) -> Matrix:
    """Reads the same layer of every expert, with its outputs in that order."""
    outputs = len(order)
    bias = weights.read(f"{name}_bias", count, outputs)[:, order].flatten()
    if weights.has(f"{name}_blocks"):
        rows = (torch.arange(count)[:, None] * outputs + order).flatten()
        return weights.experts([weights.mxfp4(name, count, (outputs, inputs))[rows]], count, bias)
    saved = weights.read(name, count, inputs, outputs)
    return weights.experts((expert.T[order].contiguous() for expert in saved), count, bias)
