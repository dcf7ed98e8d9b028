"""The pre-norm decoder that the causal families share. Each reads its own checkpoint into these layers."""

from dataclasses import dataclass

from torch import Tensor

from sagegen.kernels.interface import Activation, Attention, Matrix, Norm, Ops, Rotary, Rows
from sagegen.models.config import Config
from sagegen.models.runner import UnsupportedError
from sagegen.models.weights import Weights

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh"),
}


def activation_of(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation is {name}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    rotary: Rotary | None
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm | None  # None: the MLP has attention's input
    up: Matrix  # when gated, the gate and then the value
    down: Matrix
    after_attention: Norm | None = None  # these two norm a result before it joins the residual stream
    after_mlp: Norm | None = None


class Decoder:
    activation: Activation
    gated = False
    parallel = False  # the MLP reads the residual stream as it was before attention
    clip = 0.0  # of queries, keys and values; 0 is none
    softcap = 0.0  # of the logits; likewise
    embedding_scale = 1.0
    positions: Tensor | None = None
    embedding_norm: Norm | None = None

    def __init__(
        self, config: Config, weights: Weights, layers: list[Layer], table: str, norm: Norm,
        head: str = "lm_head", head_bias: bool = False,
    ) -> None:  # fmt: skip
        """`table` names the token embeddings, and `norm` comes before the head."""
        if not getattr(config, "is_causal", True):
            raise UnsupportedError("its is_causal is false")
        self.heads, self.cache_layers = layers[0].attention.heads, len(layers)
        self._layers, self._norm = layers, norm
        tied, shape = (
            (table, head) if config.tie_word_embeddings else (),
            (config.vocab_size, config.hidden_size),
        )
        self._embedding = weights.table(weights.first(table, *tied), *shape)
        bias = weights.read(f"{head}.bias", shape[0]) if head_bias else False
        self._head = weights.head(weights.first(head, *tied), *shape, bias)

    def decode(self, ops: Ops[Rows]) -> Rows:
        def add(hidden: Rows, matrix: Matrix, after: Norm | None) -> Rows:
            return ops.norm(ops.linear(hidden, matrix), after, x) if after else ops.linear(hidden, matrix, x)

        x = ops.embed(self._embedding, self.embedding_scale, self.positions)  # [tokens, width]
        if self.embedding_norm:
            ops.norm(x, self.embedding_norm)
        for number, layer in enumerate(self._layers):
            normed = ops.norm(x, layer.attention_norm)
            qkv = ops.linear(normed, layer.qkv)
            ops.store(qkv, number, layer.rotary, self.clip)
            if self.parallel and layer.mlp_norm:
                normed = ops.norm(x, layer.mlp_norm)
            attended = ops.attend(qkv, number, layer.attention)
            if layer is self._layers[-1]:  # the other rows have left their last keys and values
                x, normed, attended = map(ops.outputs, (x, normed, attended))
            x = add(attended, layer.attention_out, layer.after_attention)
            if not self.parallel and layer.mlp_norm:
                normed = ops.norm(x, layer.mlp_norm)
            hidden = ops.activate(ops.linear(normed, layer.up), self.activation, self.gated)
            x = add(hidden, layer.down, layer.after_mlp)
        logits = ops.linear(ops.norm(x, self._norm), self._head)
        return ops.softcap(logits, self.softcap) if self.softcap else logits
