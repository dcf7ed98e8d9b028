"""The BART family: BART, mBART, Marian, M2M100 and NLLB, and Pegasus."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sagegen.kernels.interface import Attention, Heads, Matrix, Norm, Ops, Rows
from sagegen.models.config import Config
from sagegen.models.families.decoder import activation_of
from sagegen.models.families.positions import learned_positions, sinusoids
from sagegen.models.runner import UnsupportedError
from sagegen.models.weights import Weights

_POST_NORM = ("bart", "marian")
_LEARNED_POSITIONS = ("bart", "mbart")  # these also norm their embeddings
_TIED = ("model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head")


@dataclass(frozen=True)
class _Sublayer:
    """x + out(f(into(norm(x)))), where f is attention or the activation.

    A post-norm model is the same with each norm moved on to the next sublayer, and replacing x there.
    """

    norm: Norm | None
    into: Matrix
    out: Matrix
    attention: Attention | None
    layer: int  # of the KV cache


@dataclass(frozen=True)
class _Stack:
    table: Tensor
    positions: Tensor
    embedding_norm: Norm | None
    sublayers: list[_Sublayer]
    last_norm: Norm


class Bart:
    def __init__(self, config: Config, weights: Weights) -> None:
        count, width = config.decoder_attention_heads, config.d_model
        if config.encoder_attention_heads != count:
            raise UnsupportedError("its encoder and decoder have different heads")
        if not getattr(config, "share_encoder_decoder_embeddings", True):
            raise UnsupportedError("its encoder and decoder have different vocabularies")
        self.heads, self.cache_layers = Heads(count, count, width // count), config.decoder_layers
        self._activation = activation_of(config.activation_function)
        self._scale = width**0.5 if config.scale_embedding else 1.0
        self._encoder, self._decoder = (self._stack(config, weights, side) for side in ("encoder", "decoder"))
        self._cross_keys_and_values = [
            weights.linear(
                {f"model.decoder.layers.{number}.encoder_attn.{of}_proj": width for of in "kv"}, width, True
            )
            for number in range(config.decoder_layers)
        ]
        vocabulary, biased = config.vocab_size, weights.has("final_logits_bias")
        bias = weights.read("final_logits_bias", 1, vocabulary)[0] if biased else False
        weights.skip("model.shared.weight")  # each stack may have a table of its own
        self._head = weights.head(_tied(config, weights, "lm_head"), vocabulary, width, bias)

    def encode(self, ops: Ops[Rows]) -> None:
        """Leaves every decoder layer's cross-attention keys and values in the spans' blocks."""
        x = ops.norm(self._run(ops, self._encoder), self._encoder.last_norm)
        for number, matrix in enumerate(self._cross_keys_and_values):
            ops.store(ops.linear(x, matrix), number)

    def decode(self, ops: Ops[Rows]) -> Rows:
        x = ops.outputs(self._run(ops, self._decoder))
        return ops.linear(ops.norm(x, self._decoder.last_norm), self._head)

    def _run(self, ops: Ops[Rows], stack: _Stack) -> Rows:
        x = ops.embed(stack.table, self._scale, stack.positions)  # [tokens, width]
        if stack.embedding_norm:
            ops.norm(x, stack.embedding_norm)
        for part in stack.sublayers:
            hidden = ops.linear(ops.norm(x, part.norm), part.into)
            if part.attention is None:
                hidden = ops.activate(hidden, self._activation, gated=False)
            else:
                if part.attention.kind != "cross":
                    ops.store(hidden, part.layer)
                hidden = ops.attend(hidden, part.layer, part.attention)
            x = ops.linear(hidden, part.out, add_to=x)
        return x

    def _stack(self, config: Config, weights: Weights, side: str) -> _Stack:
        root, kind, width = f"model.{side}", config.model_type, config.d_model
        hidden, post_norm = getattr(config, f"{side}_ffn_dim"), kind in _POST_NORM
        attentions = {"self_attn": Attention(self.heads, self.heads.size**-0.5, "full")}
        if side == "decoder":
            attentions = {
                "self_attn": Attention(self.heads, self.heads.size**-0.5, "causal"),
                "encoder_attn": Attention(self.heads, self.heads.size**-0.5, "cross"),
            }
        names: list[str] = []
        parts: list[tuple[Matrix, Matrix, Attention | None, int]] = []
        for number in range(getattr(config, f"{side}_layers")):
            at, layer = (
                f"{root}.layers.{number}",
                number if side == "decoder" else 0,
            )  # scratch, for an encoder
            for name, attention in attentions.items():
                into = {
                    f"{at}.{name}.{of}_proj": width for of in ("q" if attention.kind == "cross" else "qkv")
                }
                out = weights.linear({f"{at}.{name}.out_proj": width}, width, True)
                parts.append((weights.linear(into, width, True), out, attention, layer))
            up = weights.linear({f"{at}.fc1": hidden}, width, True)
            parts.append((up, weights.linear({f"{at}.fc2": width}, hidden, True), None, layer))
            names += [f"{at}.{name}_layer_norm" for name in (*attentions, "final")]

        first = None
        if kind in _LEARNED_POSITIONS:
            first = weights.layer_norm(f"{root}.layernorm_embedding", width, replaces=True)
        norms = [weights.layer_norm(name, width, replaces=post_norm) for name in names]
        last = norms.pop() if post_norm else weights.layer_norm(f"{root}.layer_norm", width)
        before = [first, *norms] if post_norm else norms
        table = weights.table(_tied(config, weights, f"{root}.embed_tokens"), config.vocab_size, width)
        sublayers = [_Sublayer(norm, *part) for norm, part in zip(before, parts, strict=True)]
        placed = _positions(config, weights, f"{root}.embed_positions")
        return _Stack(table, placed, None if post_norm else first, sublayers, last)


def _tied(config: Config, weights: Weights, module: str) -> str:
    return weights.first(module, *(_TIED if config.tie_word_embeddings else ()))


def _positions(config: Config, weights: Weights, module: str) -> Tensor:
    count, width, half = config.max_position_embeddings, config.d_model, config.d_model // 2
    if config.model_type in _LEARNED_POSITIONS:
        return learned_positions(weights, module, count, width, offset=2)
    if config.model_type == "m2m_100":  # positions start after the padding token's id
        rates = torch.exp(torch.arange(half) * (-torch.tensor(10_000.0).log() / (half - 1)))
        return weights.kernels.constant(sinusoids(torch.arange(count) + config.pad_token_id + 1.0, rates))
    if weights.has(f"{module}.weight"):  # sines all the same, but perhaps in an earlier order
        return learned_positions(weights, module, count, width)
    rates = 10_000 ** (torch.arange(half, dtype=torch.float64) / -half)
    return weights.kernels.constant(sinusoids(torch.arange(count), rates))
