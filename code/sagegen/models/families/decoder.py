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
    """Returns the kernels' name for a config's activation. Raises UnsupportedError if they lack it."""
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation is {name}")
    return _ACTIVATIONS[name]


def require_options(config: Config, **implemented: object) -> None:
    """Raises UnsupportedError if the config gives one of these options another value than is implemented."""
    for key, value in implemented.items():
        if getattr(config, key, value) != value:
            raise UnsupportedError(f"its {key} is {getattr(config, key)}")


@dataclass(frozen=True)
class Layer:
    """The weights of one block: attention, and then an MLP."""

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
    """A causal language model. A family sets these options, and reads its layers in its constructor."""

    activation: Activation
    gated = False
    parallel = False  # the MLP reads the residual stream as it was before attention
    clip = 0.0  # of queries, keys and values; 0 is none
    softcap = 0.0  # of the logits; likewise
    embedding_scale = 1.0
    positions: Tensor | None = None  # learned embeddings, [positions, width]
    embedding_norm: Norm | None = None

    def __init__(
        self,
        config: Config,
        weights: Weights,
        layers: list[Layer],
        *,
        final_norm: Norm,
        embedding: str,
        head: str = "lm_head",
        head_bias: bool = False,
    ) -> None:
        """Reads the token embeddings and the head, which `embedding` and `head` name in the checkpoint."""
        if not getattr(config, "is_causal", True):
            raise UnsupportedError("its is_causal is false")
        self.heads = layers[0].attention.heads
        self.cache_layers = len(layers)
        self._layers = layers
        self._final_norm = final_norm

        vocab_size = config.vocab_size
        width = config.hidden_size
        tied = (embedding, head) if config.tie_word_embeddings else ()
        self._embedding = weights.embedding(weights.first_saved(embedding, *tied), vocab_size, width)
        bias: Tensor | bool = False
        if head_bias:
            bias = weights.read(f"{head}.bias", vocab_size)
        self._head = weights.head(weights.first_saved(head, *tied), vocab_size, width, bias)

    def decode(self, ops: Ops[Rows]) -> Rows:
        """Runs the forward pass on a step's tokens, and returns the logits of those that need them."""
        x = ops.embed(self._embedding, self.embedding_scale, self.positions)  # [tokens, width]
        if self.embedding_norm:
            ops.norm(x, self.embedding_norm)  # in place
        for index, layer in enumerate(self._layers):
            normed = ops.norm(x, layer.attention_norm)
            qkv = ops.linear(normed, layer.qkv)
            ops.store(qkv, index, layer.rotary, self.clip)
            if self.parallel and layer.mlp_norm:
                normed = ops.norm(x, layer.mlp_norm)
            attended = ops.attend(qkv, index, layer.attention)
            if layer is self._layers[-1]:  # the other rows have left their last keys and values
                x = ops.outputs(x)
                normed = ops.outputs(normed)
                attended = ops.outputs(attended)
            x = _add_projection(ops, x, attended, layer.attention_out, layer.after_attention)

            if not self.parallel and layer.mlp_norm:
                normed = ops.norm(x, layer.mlp_norm)
            hidden = ops.activate(ops.linear(normed, layer.up), self.activation, self.gated)
            x = _add_projection(ops, x, hidden, layer.down, layer.after_mlp)

        logits = ops.linear(ops.norm(x, self._final_norm), self._head)
        if self.softcap:
            return ops.softcap(logits, self.softcap)
        return logits


def _add_projection(ops: Ops[Rows], x: Rows, hidden: Rows, matrix: Matrix, norm: Norm | None) -> Rows:
    """Adds `hidden` times `matrix` to the residual stream `x`, through `norm` if there is one."""
    if norm:
        return ops.norm(ops.linear(hidden, matrix), norm, x)
    return ops.linear(hidden, matrix, x)
