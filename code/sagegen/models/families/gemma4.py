"""Gemma 4. Of a model that also sees and hears, this is the language model alone.

Beyond Gemma 3, its full layers have heads of their own size, and its last layers may read earlier ones' keys.
The small models give each layer an embedding of its own, and the 26B has experts beside each MLP.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from sagegen.kernels.interface import Attention, CacheShape, Heads, Matrix, Norm, Ops, Rotary, Rows
from sagegen.models.config import Config, as_mapping
from sagegen.models.families.decoder import activation_of, require_options
from sagegen.models.families.llama import FULL, SLIDING, read_gated_mlp
from sagegen.models.families.positions import default_frequencies, rotary_angles
from sagegen.models.families.qwen import read_experts
from sagegen.models.families.sublayers import Mlp, add_projection
from sagegen.models.runner import UnsupportedError
from sagegen.models.sizes import layer_heads
from sagegen.models.weights import Weights


@dataclass(frozen=True)
class _Attention:
    norm: Norm
    qkv: Matrix  # only queries, in a layer that reads another's keys
    heads: Heads  # those of `qkv`
    rotary: Rotary
    attention: Attention
    cache_layer: int
    out: Matrix
    norm_after: Norm


@dataclass(frozen=True)
class _Experts:
    """A mixture beside the MLP. Each has a norm after it, and their sum has the MLP's own."""

    router_norm: Norm
    router: Matrix
    scales: Tensor  # [experts]
    norm: Norm
    up: Matrix
    down: Matrix
    norm_after: Norm
    norm_after_mlp: Norm


@dataclass(frozen=True)
class _LayerInput:
    """The way in which a layer's own embedding joins the residual stream."""

    gate: Matrix
    out: Matrix
    norm_after: Norm


@dataclass(frozen=True)
class _Layer:
    attention: _Attention
    mlp_norm: Norm
    mlp: Mlp
    experts: _Experts | None
    layer_input: _LayerInput | None
    scale: float  # of the residual stream after it


class Gemma4:
    def __init__(self, config: Config, weights: Weights) -> None:
        is_tied = config.tie_word_embeddings
        self._config = config = config.get_text_config()
        require_options(config, is_causal=True, attention_bias=False)
        self._weights = weights
        self._activation = activation_of(config.hidden_activation)
        self._input_width: int = getattr(config, "hidden_size_per_layer_input", 0) or 0
        self._angles: dict[str, Tensor] = {}  # by the type of layer
        self._last_stored: dict[str, _Attention] = {}  # likewise
        self._num_stored = config.num_hidden_layers - config.num_kv_shared_layers

        body = weights.language_model()
        self._layers = [
            self._read_layer(f"{body}.layers.{index}", index) for index in range(config.num_hidden_layers)
        ]
        self.cache = CacheShape(
            self._num_stored, tuple({layer.attention.attention.heads: 0 for layer in self._layers})
        )
        self._final_norm = self._read_norm(f"{body}.norm")
        width = config.hidden_size
        embedding = f"{body}.embed_tokens"
        tied = (embedding, "lm_head") if is_tied else ()
        self._embedding = weights.embedding(weights.first_saved(embedding, *tied), config.vocab_size, width)
        self._head = weights.head(weights.first_saved("lm_head", *tied), config.vocab_size, width)
        if self._input_width:
            self._read_layer_inputs(body)
        del self._weights

    def decode(self, ops: Ops[Rows]) -> Rows:
        """Runs the forward pass on a step's tokens, and returns the logits of those that need them."""
        x = ops.embed(self._embedding, self._config.hidden_size**0.5)
        layer_inputs = self._layer_inputs(ops, x) if self._input_width else None
        for index, layer in enumerate(self._layers):
            attention = layer.attention
            qkv = ops.linear(ops.norm(x, attention.norm), attention.qkv)
            ops.store(qkv, attention.cache_layer, attention.rotary, heads=attention.heads)
            attended = ops.attend(qkv, attention.cache_layer, attention.attention)
            x = add_projection(ops, x, attended, attention.out, attention.norm_after)
            x = self._add_mlp(ops, x, layer)
            if layer.layer_input and layer_inputs is not None:
                own_input = ops.columns(layer_inputs, index * self._input_width, self._input_width)
                gates = ops.linear(ops.norm(x, None), layer.layer_input.gate)
                gated = ops.gate(ops.activate(gates, self._activation, gated=False), own_input, "identity")
                x = add_projection(ops, x, gated, layer.layer_input.out, layer.layer_input.norm_after)
            if layer.scale != 1:
                x = ops.scale(x, layer.scale)

        logits = ops.linear(ops.norm(ops.outputs(x), self._final_norm), self._head)
        softcap = self._config.final_logit_softcapping
        return ops.softcap(logits, softcap) if softcap else logits

    def _layer_inputs(self, ops: Ops[Rows], x: Rows) -> Rows:
        """Returns every layer's own input, side by side: an embedding, plus a projection of the first."""
        embedded = ops.embed(self._input_table, (self._input_width / 2) ** 0.5)
        projected = ops.linear(ops.norm(x, None), self._input_projection)
        return ops.norm(ops.norm(projected, self._input_norm, add_to=embedded), None)

    def _add_mlp(self, ops: Ops[Rows], x: Rows, layer: _Layer) -> Rows:
        """Adds the result of a layer's MLP, and of any experts, to the residual stream."""
        normed = ops.norm(x, layer.mlp_norm)
        experts = layer.experts
        if experts is None:
            return layer.mlp.add(ops, normed, x)
        scores = ops.linear(ops.norm(x, experts.router_norm), experts.router)
        routes = ops.route(scores, self._config.top_k_experts, renormalize=True, scales=experts.scales)
        activate = partial(ops.activate, activation=self._activation, gated=True)
        mixed = ops.experts(ops.norm(x, experts.norm), routes, experts.up, activate, experts.down)
        dense = ops.norm(layer.mlp.run(ops, normed), experts.norm_after_mlp)
        both = ops.norm(mixed, experts.norm_after, add_to=dense)
        return ops.norm(both, layer.mlp.norm_after, add_to=x)

    def _read_layer(self, prefix: str, index: int) -> _Layer:
        """Reads the block whose tensors' names start with `prefix`."""
        config = self._config
        ffn_size = config.intermediate_size
        if config.use_double_wide_mlp and index >= self._num_stored:
            ffn_size *= 2
        mlp = read_gated_mlp(config, self._weights, f"{prefix}.mlp", ffn_size)
        return _Layer(
            attention=self._read_attention(prefix, index),
            mlp_norm=self._read_norm(f"{prefix}.pre_feedforward_layernorm"),
            mlp=replace(mlp, norm_after=self._read_norm(f"{prefix}.post_feedforward_layernorm")),
            experts=self._read_experts(prefix) if getattr(config, "enable_moe_block", False) else None,
            layer_input=self._read_layer_input(prefix) if self._input_width else None,
            scale=float(self._weights.read(f"{prefix}.layer_scalar", 1)),
        )

    def _read_attention(self, prefix: str, index: int) -> _Attention:
        """Reads a block's attention, with the norms around it."""
        config = self._config
        layer_type = config.layer_types[index]
        if layer_type not in (FULL, SLIDING):
            raise UnsupportedError(f"it has a layer of {layer_type}")
        heads = Heads(config.num_attention_heads, *layer_heads(as_mapping(config), index))
        module = f"{prefix}.self_attn"
        stores = index < self._num_stored
        qkv, head_norm = self._read_qkv(module, heads, layer_type, stores)
        if layer_type not in self._angles:
            self._angles[layer_type] = self._make_angles(layer_type, heads.size)
        attention = _Attention(
            norm=self._read_norm(f"{prefix}.input_layernorm"),
            qkv=qkv,
            heads=heads if stores else replace(heads, keys=0),
            rotary=Rotary(self._angles[layer_type], head_norm, normalizes_values=stores),
            attention=Attention(
                heads, scale=1.0, window=config.sliding_window if layer_type == SLIDING else 0
            ),
            cache_layer=index if stores else self._last_stored[layer_type].cache_layer,
            out=self._weights.linear({f"{module}.o_proj": config.hidden_size}, heads.queries * heads.size),
            norm_after=self._read_norm(f"{prefix}.post_attention_layernorm"),
        )
        if stores:
            self._last_stored[layer_type] = attention
        return attention

    def _read_qkv(self, module: str, heads: Heads, layer_type: str, stores: bool) -> tuple[Matrix, Norm]:
        """Reads a layer's projections as one matrix, and the norms of their heads as one."""
        weights = self._weights
        query_norm = self._read_norm(f"{module}.q_norm", heads.size)
        gains = [query_norm.weight] * heads.queries
        outputs = {f"{module}.q_proj": heads.queries * heads.size}
        orders = {}
        kv_size = heads.keys * heads.size
        if stores:
            gains += [self._read_norm(f"{module}.k_norm", heads.size).weight] * heads.keys
            gains += [torch.ones_like(query_norm.weight)] * heads.keys
            outputs[f"{module}.k_proj"] = kv_size
            if self._config.attention_k_eq_v and layer_type == FULL:  # the values start as the keys do
                orders[f"{module}.k_proj"] = torch.arange(kv_size).repeat(2)
            else:
                outputs[f"{module}.v_proj"] = kv_size
        else:
            for name in ("k_proj", "v_proj", "k_norm"):
                weights.skip(f"{module}.{name}.weight")
        qkv = weights.linear(outputs, self._config.hidden_size, orders=orders)
        return qkv, Norm(torch.stack(gains), query_norm.eps)

    def _make_angles(self, layer_type: str, head_size: int) -> Tensor:
        """Returns the rotary table of a type of layer. A "proportional" one turns only the fastest pairs."""
        rope = self._config.rope_parameters[layer_type]
        frequencies = default_frequencies(rope["rope_theta"], head_size)
        if rope["rope_type"] == "proportional":
            num_pairs = int(rope.get("partial_rotary_factor", 1) * head_size // 2)
            frequencies = frequencies[:num_pairs] / rope.get("factor", 1)
        elif rope["rope_type"] != "default":
            raise UnsupportedError(f"its rope_type is {rope['rope_type']}")
        return rotary_angles(self._weights, head_size, frequencies)

    def _read_experts(self, prefix: str) -> _Experts:
        """Reads a block's mixture of experts."""
        config = self._config
        weights = self._weights
        width = config.hidden_size
        router_gain = weights.read(f"{prefix}.router.scale", width).float() * width**-0.5
        up, down = read_experts(config, weights, f"{prefix}.experts")
        return _Experts(
            router_norm=Norm(weights.kernels.constant(router_gain), config.rms_norm_eps),
            router=weights.router({f"{prefix}.router.proj": config.num_experts}, width),
            scales=weights.kernels.constant(
                weights.read(f"{prefix}.router.per_expert_scale", config.num_experts)
            ),
            norm=self._read_norm(f"{prefix}.pre_feedforward_layernorm_2"),
            up=up,
            down=down,
            norm_after=self._read_norm(f"{prefix}.post_feedforward_layernorm_2"),
            norm_after_mlp=self._read_norm(f"{prefix}.post_feedforward_layernorm_1"),
        )

    def _read_layer_input(self, prefix: str) -> _LayerInput:
        width = self._config.hidden_size
        return _LayerInput(
            gate=self._weights.linear({f"{prefix}.per_layer_input_gate": self._input_width}, width),
            out=self._weights.linear({f"{prefix}.per_layer_projection": width}, self._input_width),
            norm_after=self._read_norm(f"{prefix}.post_per_layer_input_norm"),
        )

    def _read_layer_inputs(self, body: str) -> None:
        """Reads what makes the layers' own inputs. Their constant factors go into the norm."""
        config = self._config
        weights = self._weights
        require_options(config, vocab_size_per_layer_input=config.vocab_size)
        width = config.hidden_size
        all_widths = config.num_hidden_layers * self._input_width
        self._input_table = weights.embedding(f"{body}.embed_tokens_per_layer", config.vocab_size, all_widths)
        self._input_projection = weights.linear({f"{body}.per_layer_model_projection": all_widths}, width)
        self._input_norm = weights.norm(
            f"{body}.per_layer_projection_norm",
            self._input_width,
            config.rms_norm_eps * width,
            scale=0.5**0.5,
        )

    def _read_norm(self, module: str, width: int | None = None) -> Norm:
        return self._weights.norm(module, width or self._config.hidden_size, self._config.rms_norm_eps)
