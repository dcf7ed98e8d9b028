"""MPT: layer norm, ALiBi in place of positions, and a head that is tied to the embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sagegen.kernels.interface import Attention, Heads, Matrix, Norm, Ops, Rows
from sagegen.models.config import Config
from sagegen.models.runner import UnsupportedError
from sagegen.models.weights import Weights

_IMPLEMENTED = {"attn_type": "multihead_attention", "alibi": True, "qk_ln": False, "prefix_lm": False}


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


class Mpt:
    def __init__(self, config: Config, weights: Weights) -> None:
        options, width = config.attn_config, config.d_model
        for key, value in _IMPLEMENTED.items():
            if getattr(options, key) != value:
                raise UnsupportedError(f"its {key} is {getattr(options, key)}")
        if not config.no_bias or config.logit_scale or "layernorm" not in config.norm_type:
            raise UnsupportedError("it has biases, a logit_scale or another norm_type")
        self.heads = Heads(config.n_heads, config.n_heads, width // config.n_heads)
        self.cache_layers = config.n_layers
        self._clip = options.clip_qkv or 0.0
        slopes = weights.kernels.constant(_alibi_slopes(config.n_heads, options.alibi_bias_max))
        self._attention = Attention(self.heads, options.softmax_scale or self.heads.size**-0.5, slopes=slopes)

        def norm(module: str) -> Norm:
            return weights.norm(module, width, config.layer_norm_epsilon, centered=True)

        hidden = int(config.expansion_ratio * width)
        self._layers = [
            _Layer(
                norm(f"{layer}.norm_1"),
                weights.linear({f"{layer}.attn.Wqkv": 3 * width}, width),
                weights.linear({f"{layer}.attn.out_proj": width}, width),
                norm(f"{layer}.norm_2"),
                weights.linear({f"{layer}.ffn.up_proj": hidden}, width),
                weights.linear({f"{layer}.ffn.down_proj": width}, hidden),
            )
            for layer in (f"transformer.blocks.{number}" for number in range(config.n_layers))
        ]
        tied = ("transformer.wte", "lm_head") if config.tie_word_embeddings else ()
        self._embedding = weights.table(weights.first("transformer.wte", *tied), config.vocab_size, width)
        self._norm = norm("transformer.norm_f")
        self._head = weights.head(weights.first("lm_head", *tied), config.vocab_size, width)

    def decode(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self._embedding)  # [tokens, width]
        for number, layer in enumerate(self._layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm), layer.qkv)
            ops.store(qkv, number, clip=self._clip)
            x = ops.linear(ops.attend(qkv, number, self._attention), layer.attention_out, add_to=x)
            hidden = ops.linear(ops.norm(x, layer.mlp_norm), layer.up)
            x = ops.linear(ops.activate(hidden, "gelu", gated=False), layer.down, add_to=x)
        return ops.linear(ops.norm(ops.outputs(x), self._norm), self._head)


def _alibi_slopes(heads: int, bias_max: float) -> Tensor:
    """A geometric series down to 2 ** -bias_max. Heads short of a power of two take its even terms first."""
    terms = 1 << (heads - 1).bit_length()
    slopes: Tensor = 2 ** (torch.arange(1, terms + 1) * (-bias_max / terms))
    return slopes if terms == heads else torch.cat([slopes[1::2], slopes[::2]])[:heads]
