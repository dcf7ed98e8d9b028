"""T5Gemma: an encoder and a decoder of Gemma 2's layers, to which the decoder adds cross attention."""

from dataclasses import dataclass, replace

from torch import Tensor

from sagegen.kernels.interface import (
    Attention,
    CacheShape,
    Heads,
    Matrix,
    Norm,
    Ops,
    Rotary,
    Rows,
    SpecialToken,
)
from sagegen.models.config import Config
from sagegen.models.families.llama import FULL, SLIDING, read_gated_mlp
from sagegen.models.families.positions import rope_frequencies, rotary_angles
from sagegen.models.families.sublayers import Mlp, SelfAttention, add_projection
from sagegen.models.runner import UnsupportedError
from sagegen.models.weights import Weights

HEAD = "lm_head.out_proj"
_EMBEDDING = "model.decoder.embed_tokens"


@dataclass(frozen=True)
class _Surroundings:
    """What lies around an attention: the norm of its input, its last projection, and the norm of that."""

    norm_before: Norm
    out: Matrix
    norm_after: Norm


@dataclass(frozen=True)
class CrossAttention:
    queries: Matrix
    keys_and_values: Matrix  # the encoder's pass runs it
    around: _Surroundings


@dataclass(frozen=True)
class _Layer:
    self_attention: SelfAttention
    around: _Surroundings
    cross_attention: CrossAttention | None
    mlp_norm: Norm
    mlp: Mlp


class Stack:
    """The encoder or the decoder, whose layers' names start with `body`."""

    special: SpecialToken | None = None

    def __init__(self, config: Config, weights: Weights, body: str, embedding: str) -> None:
        self._config = config
        self._weights = weights
        self._encodes = "encoder" in body
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        self.cross = Attention(
            self.heads,
            scale=config.query_pre_attn_scalar**-0.5,
            kind="cross",
            softcap=config.attn_logit_softcapping or 0.0,
        )
        self._angles = self._angles_by_layer_type()
        self.layers = [
            self._read_layer(f"{body}.layers.{index}", layer_type)
            for index, layer_type in enumerate(config.layer_types)
        ]
        self.final_norm = self._read_norm(f"{body}.norm")
        self._embedding = weights.embedding(embedding, config.vocab_size, config.hidden_size)
        del self._weights

    def run(self, ops: Ops[Rows]) -> Rows:
        """Returns the residual stream after the last layer."""
        x = ops.embed(self._embedding, self._config.hidden_size**0.5, special=self.special)
        for index, layer in enumerate(self.layers):
            cache_layer = 0 if self._encodes else index  # the encoder's own keys are scratch
            around = layer.around
            attended = layer.self_attention.mix(ops, ops.norm(x, around.norm_before), cache_layer)
            x = add_projection(ops, x, attended, around.out, around.norm_after)
            if layer.cross_attention:
                around = layer.cross_attention.around
                queries = ops.linear(ops.norm(x, around.norm_before), layer.cross_attention.queries)
                x = add_projection(
                    ops, x, ops.attend(queries, index, self.cross), around.out, around.norm_after
                )
            x = layer.mlp.add(ops, ops.norm(x, layer.mlp_norm), x)
        return x

    def _angles_by_layer_type(self) -> dict[str, Tensor]:
        """Returns the rotary table of each type of layer."""
        return dict.fromkeys((FULL, SLIDING), self._make_angles(None))

    def _make_angles(self, layer_type: str | None) -> Tensor:
        size = self.heads.size
        frequencies, factor = rope_frequencies(self._config, size, layer_type)
        return rotary_angles(self._weights, size, frequencies, factor, self._encodes)

    def _read_layer(self, prefix: str, layer_type: str) -> _Layer:
        """Reads the block whose tensors' names start with `prefix`."""
        if layer_type not in (FULL, SLIDING):
            raise UnsupportedError(f"it has a layer of {layer_type}")
        config = self._config
        qkv = self._read_projections(f"{prefix}.self_attn", "qkv", config.hidden_size)
        rotary = Rotary(self._angles[layer_type], self._read_head_norms(f"{prefix}.self_attn"))
        mlp = read_gated_mlp(config, self._weights, f"{prefix}.mlp", config.intermediate_size)
        return _Layer(
            self_attention=SelfAttention(qkv, rotary, self._self_attention(layer_type)),
            around=self._read_surroundings(prefix, "self_attn"),
            cross_attention=None if self._encodes else self._read_cross_attention(prefix),
            mlp_norm=self._read_norm(f"{prefix}.pre_feedforward_layernorm"),
            mlp=replace(mlp, norm_after=self._read_norm(f"{prefix}.post_feedforward_layernorm")),
        )

    def _read_head_norms(self, module: str) -> Norm | None:
        """Reads the norms of queries and keys, in a model that has them."""
        return None

    def _read_cross_attention(self, prefix: str) -> CrossAttention | None:
        """Reads the cross attention of a decoder's block."""
        module = f"{prefix}.cross_attn"
        return CrossAttention(
            queries=self._read_projections(module, "q", self._config.hidden_size),
            keys_and_values=self._read_projections(module, "kv", self._config.cross_attention_hidden_size),
            around=self._read_surroundings(prefix, "cross_attn"),
        )

    def _self_attention(self, layer_type: str) -> Attention:
        """Returns how a layer attends. An encoder's sliding window includes the keys at its ends."""
        window = 0
        if layer_type == SLIDING:
            window = self._config.sliding_window + int(self._encodes)
        return replace(self.cross, kind="full" if self._encodes else "causal", window=window)

    def _read_projections(self, module: str, letters: str, inputs: int) -> Matrix:
        """Reads the projections that `letters` picks from q, k and v, as one matrix."""
        heads = self.heads
        counts = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
        outputs = {f"{module}.{letter}_proj": counts[letter] * heads.size for letter in letters}
        return self._weights.linear(outputs, inputs, bias=self._config.attention_bias)

    def _read_surroundings(self, prefix: str, name: str) -> _Surroundings:
        """Reads what lies around a block's attention of that name."""
        outputs = {f"{prefix}.{name}.o_proj": self._config.hidden_size}
        inputs = self.heads.queries * self.heads.size
        return _Surroundings(
            norm_before=self._read_norm(f"{prefix}.pre_{name}_layernorm"),
            out=self._weights.linear(outputs, inputs, bias=self._config.attention_bias),
            norm_after=self._read_norm(f"{prefix}.post_{name}_layernorm"),
        )

    def _read_norm(self, module: str) -> Norm:
        return self._weights.norm(module, self._config.hidden_size, self._config.rms_norm_eps, offset=1.0)


class T5Gemma:
    def __init__(self, config: Config, weights: Weights) -> None:
        tied = (_EMBEDDING, HEAD) if config.tie_word_embeddings else ()
        self._encoder = Stack(config.encoder, weights, "model.encoder", "model.encoder.embed_tokens")
        self._decoder = Stack(
            config.decoder, weights, "model.decoder", weights.first_saved(_EMBEDDING, *tied)
        )
        self._read_head(config, weights, weights.first_saved(HEAD, *tied))

    def _read_head(self, config: Config, weights: Weights, head: str) -> None:
        """Reads the head, once both stacks are there."""
        self.cache = CacheShape(len(self._decoder.layers), (self._decoder.heads, self._encoder.heads))
        self.vocabulary = config.decoder.vocab_size
        self._head = weights.head(head, self.vocabulary, config.decoder.hidden_size)
        self._softcap = config.decoder.final_logit_softcapping

    def encode(self, ops: Ops[Rows]) -> None:
        """Runs the encoder, and stores each decoder layer's cross-attention keys and values in the cache."""
        x = ops.norm(self._encoder.run(ops), self._encoder.final_norm)
        for index, layer in enumerate(self._decoder.layers):
            assert layer.cross_attention
            ops.store(ops.linear(x, layer.cross_attention.keys_and_values), index)

    def decode(self, ops: Ops[Rows]) -> Rows:
        """Runs the decoder on a step's tokens, and returns the logits of those that need them."""
        x = ops.norm(ops.outputs(self._decoder.run(ops)), self._decoder.final_norm)
        logits = ops.linear(x, self._head)
        if self._softcap:
            return ops.softcap(logits, self._softcap)
        return logits
