"""Llama, with its RMS norms and its gated MLP, and its near kin: Mistral, and Phi-3 and 4.

`Llama` is the base of most other families, each of which replaces the parts that it has its own of.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sagegen.kernels.interface import Attention, Heads, Matrix, Norm, Rotary
from sagegen.models.config import Config
from sagegen.models.families.decoder import Decoder, Layer, activation_of
from sagegen.models.families.positions import pairs_order, qkv_order, rope_frequencies, rotary_angles
from sagegen.models.families.sublayers import Mixer, Mixture, Mlp, SelfAttention
from sagegen.models.runner import UnsupportedError
from sagegen.models.weights import Weights

FULL = "full_attention"
SLIDING = "sliding_attention"


class Llama(Decoder):
    layer_kinds: tuple[str, ...] = ()  # those that its config's `layer_types` may list
    all_layers_slide = False  # if its config has a `sliding_window`
    rotates_in_part = False  # only some of a head's numbers may turn
    has_rope_by_layer_type = False
    norm_eps_key = "rms_norm_eps"
    gain_offset = 0.0  # what is added to each norm's saved weight
    # What the checkpoint calls these modules.
    mixer_norm_name = "input_layernorm"
    mlp_norm_name = "post_attention_layernorm"
    final_norm_name = "norm"
    attention_out_name = "o_proj"
    head_norm_names: tuple[str, ...] = ()  # of queries and of keys, in a model that has such norms

    def __init__(self, config: Config, weights: Weights, body: str = "model", head: str = "lm_head") -> None:
        """`body` and `head` name those modules, where this is one part of a larger model."""
        self.config = config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.heads = Heads(
            queries=config.num_attention_heads, keys=config.num_key_value_heads, size=head_size
        )
        layer_types = self._layer_types()
        full = self.full_attention()
        sliding = replace(full, window=getattr(config, "sliding_window", None) or 0)
        self._attentions = {FULL: full, SLIDING: sliding}
        self._angles = self._angles_by_layer_type(weights, set(layer_types))

        layers = [
            self.read_layer(weights, f"{body}.layers.{index}", layer_type)
            for index, layer_type in enumerate(layer_types)
        ]
        super().__init__(
            config,
            weights,
            layers,
            final_norm=self.read_norm(weights, f"{body}.{self.final_norm_name}"),
            embedding=f"{body}.embed_tokens",
            head=head,
        )

    def _layer_types(self) -> list[str]:
        """Returns each layer's kind, as transformers' class for the model would take it."""
        config = self.config
        listed: list[str] = getattr(config, "layer_types", None) or []
        if listed and set(listed) <= set(self.layer_kinds):
            return listed
        slides = bool(getattr(config, "sliding_window", None))
        if listed or (slides and not self.all_layers_slide):
            raise UnsupportedError(f"a {config.model_type} config has layer_types or sliding_window")
        return [SLIDING if slides else FULL] * int(config.num_hidden_layers)

    def full_attention(self) -> Attention:
        """Returns how a layer with no sliding window attends."""
        return Attention(self.heads, scale=self.heads.size**-0.5)

    def _angles_by_layer_type(self, weights: Weights, layer_types: set[str]) -> dict[str, Tensor]:
        """Returns the rotary table of each type of layer, and records how many pairs of a head turn."""
        config = self.config
        head_size = self.heads.size

        def make_angles(layer_type: str | None) -> Tensor:
            frequencies, factor = rope_frequencies(config, head_size, layer_type)
            angles = rotary_angles(weights, head_size, frequencies, factor)
            self.rotary_pairs = len(frequencies)
            if 2 * self.rotary_pairs < head_size and not self.rotates_in_part:
                raise UnsupportedError("it rotates only part of each head")
            return angles

        if self.has_rope_by_layer_type:
            return {layer_type: make_angles(layer_type) for layer_type in layer_types}
        return dict.fromkeys(layer_types, make_angles(None))

    def read_layer(self, weights: Weights, prefix: str, layer_type: str) -> Layer:
        """Reads the block whose tensors' names start with `prefix`."""
        mixer, mixer_out = self.read_mixer(weights, prefix, layer_type)
        return Layer(
            mixer_norm=self.read_norm(weights, f"{prefix}.{self.mixer_norm_name}"),
            mixer=mixer,
            mixer_out=mixer_out,
            mlp_norm=self.read_norm(weights, f"{prefix}.{self.mlp_norm_name}"),
            mlp=self.read_mlp(weights, prefix),
        )

    def read_mixer(self, weights: Weights, prefix: str, layer_type: str) -> tuple[Mixer, Matrix]:
        """Reads a block's mixer, and the layer that takes its result to the residual stream."""
        module = f"{prefix}.self_attn"
        mixer = self.read_attention(weights, module, layer_type)
        outputs = {f"{module}.{self.attention_out_name}": self.config.hidden_size}
        return mixer, weights.linear(outputs, self.heads.queries * self.heads.size, bias=self.attention_bias)

    @property
    def attention_bias(self) -> bool:
        """Returns whether all of attention's projections have biases."""
        return bool(self.config.attention_bias)

    @property
    def qkv_bias(self) -> bool:
        """Returns whether the projections to queries, keys and values have biases."""
        return self.attention_bias

    def read_attention(self, weights: Weights, module: str, layer_type: str) -> SelfAttention:
        """Reads an attention module, but for its last projection."""
        rotary = Rotary(self._angles[layer_type], self._read_head_norms(weights, module))
        return SelfAttention(self.read_qkv(weights, module), rotary, self._attentions[layer_type])

    def read_qkv(self, weights: Weights, module: str) -> Matrix:
        """Reads the projections to queries, keys and values as one matrix."""
        width = self.config.hidden_size
        query_size = self.heads.queries * self.heads.size
        kv_size = self.heads.keys * self.heads.size
        outputs = {f"{module}.q_proj": query_size, f"{module}.k_proj": kv_size, f"{module}.v_proj": kv_size}
        return weights.linear(outputs, width, bias=self.qkv_bias)

    def read_mlp(self, weights: Weights, prefix: str) -> Mlp | Mixture:
        """Reads a block's MLP."""
        return read_gated_mlp(self.config, weights, f"{prefix}.mlp", self.config.intermediate_size)

    def _read_head_norms(self, weights: Weights, module: str) -> Norm | None:
        """Reads the norms of queries and keys as one, with a row for each head. Most models have none."""
        if not self.head_norm_names:
            return None
        heads = self.heads
        query_name, key_name = self.head_norm_names
        query_norm = self.read_norm(weights, f"{module}.{query_name}", heads.size)
        key_norm = self.read_norm(weights, f"{module}.{key_name}", heads.size)
        gains = torch.stack([query_norm.weight] * heads.queries + [key_norm.weight] * heads.keys)
        return Norm(gains[:, pairs_order(heads.size, self.rotary_pairs)].contiguous(), key_norm.eps)

    def read_norm(self, weights: Weights, module: str, width: int | None = None) -> Norm:
        """Reads an RMS norm. Its width is the model's, unless one is given."""
        config = self.config
        eps = getattr(config, self.norm_eps_key)
        return weights.norm(module, width or config.hidden_size, eps, offset=self.gain_offset)


class Mistral(Llama):
    all_layers_slide = True
    attention_bias = False  # whatever its config says


class Phi3(Mistral):
    """Its projections were saved fused."""

    rotates_in_part = True

    def read_qkv(self, weights: Weights, module: str) -> Matrix:
        """Reads the projection to queries, keys and values."""
        fused = f"{module}.qkv_proj"
        order = qkv_order(self.heads, self.rotary_pairs)
        return weights.linear({fused: len(order)}, self.config.hidden_size, orders={fused: order})

    def read_mlp(self, weights: Weights, prefix: str) -> Mlp:
        """Reads a block's gated MLP."""
        width = self.config.hidden_size
        ffn_size = self.config.intermediate_size
        up = weights.linear({f"{prefix}.mlp.gate_up_proj": 2 * ffn_size}, width)
        down = weights.linear({f"{prefix}.mlp.down_proj": width}, ffn_size)
        return Mlp(up, down, activation_of(self.config.hidden_act), gated=True)


def read_gated_mlp(config: Config, weights: Weights, module: str, ffn_size: int) -> Mlp:
    """Reads an MLP with Llama's names, whose gate and up projections become one matrix."""
    activation = activation_of(getattr(config, "hidden_activation", None) or config.hidden_act)
    width = config.hidden_size
    bias = config.model_type == "llama" and config.mlp_bias
    outputs = {f"{module}.gate_proj": ffn_size, f"{module}.up_proj": ffn_size}
    up = weights.linear(outputs, width, bias=bias)
    return Mlp(
        up, weights.linear({f"{module}.down_proj": width}, ffn_size, bias=bias), activation, gated=True
    )
