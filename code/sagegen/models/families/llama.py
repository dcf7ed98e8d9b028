"""Models with RMS norms and a gated MLP: Llama, SmolLM, Mistral, Qwen 2 and 3, Phi-3 and 4, and Gemma."""

from dataclasses import replace

import torch
from torch import Tensor

from sagegen.kernels.interface import Attention, Heads, Matrix, Norm, Rotary
from sagegen.models.config import Config
from sagegen.models.families.decoder import Decoder, Layer, activation_of
from sagegen.models.families.positions import qkv_order, rope_frequencies, rotary_angles
from sagegen.models.runner import UnsupportedError
from sagegen.models.weights import Weights

_FULL = "full_attention"
_SLIDING = "sliding_attention"


class Llama(Decoder):
    gated = True
    _gain_offset = 0.0  # what is added to each norm's saved weight

    def __init__(self, config: Config, weights: Weights, root: str = "") -> None:
        """`root` comes before every tensor's name, where this is one part of a larger model."""
        self._config = config
        self.activation = activation_of(getattr(config, "hidden_activation", None) or config.hidden_act)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = Heads(queries=config.num_attention_heads, keys=config.num_key_value_heads, size=head_size)
        layer_types = _layer_types(config)
        attentions = _attention_by_layer_type(config, heads)
        angles = self._angles_by_layer_type(weights, set(layer_types), head_size)

        layers = []
        for index, layer_type in enumerate(layer_types):
            prefix = f"{root}model.layers.{index}"
            layers.append(self._read_layer(weights, prefix, attentions[layer_type], angles[layer_type]))
        super().__init__(
            config,
            weights,
            layers,
            final_norm=self._read_norm(weights, f"{root}model.norm"),
            embedding=f"{root}model.embed_tokens",
            head=f"{root}lm_head",
        )

    def _angles_by_layer_type(
        self, weights: Weights, layer_types: set[str], head_size: int
    ) -> dict[str, Tensor]:
        """Returns the rotary table of each type of layer, and records how many pairs of a head turn."""
        config = self._config

        def make_angles(layer_type: str | None) -> Tensor:
            frequencies, factor = rope_frequencies(config, head_size, layer_type)
            angles = rotary_angles(weights, head_size, frequencies, factor)
            self._rotary_pairs = len(frequencies)
            if 2 * self._rotary_pairs < head_size and config.model_type != "phi3":
                raise UnsupportedError("it rotates only part of each head")
            return angles

        if config.model_type == "gemma3_text":  # which alone has a rope for each type
            return {layer_type: make_angles(layer_type) for layer_type in layer_types}
        return dict.fromkeys(layer_types, make_angles(None))

    def _read_layer(self, weights: Weights, prefix: str, attention: Attention, angles: Tensor) -> Layer:
        """Reads the block whose tensors' names start with `prefix`."""
        config = self._config
        heads = attention.heads
        width = config.hidden_size
        attention_bias = config.model_type not in ("mistral", "qwen2", "phi3") and config.attention_bias
        mlp_bias = config.model_type == "llama" and config.mlp_bias
        qkv_bias = attention_bias or config.model_type == "qwen2"

        qkv = self._read_qkv(weights, f"{prefix}.self_attn", heads, qkv_bias)
        gate_and_up = self._read_gate_and_up(weights, f"{prefix}.mlp", mlp_bias)
        qk_norm = self._read_qk_norm(weights, f"{prefix}.self_attn", heads)
        return Layer(
            attention_norm=self._read_norm(weights, f"{prefix}.input_layernorm"),
            qkv=qkv,
            rotary=Rotary(angles, qk_norm),
            attention=attention,
            attention_out=weights.linear(
                {f"{prefix}.self_attn.o_proj": width}, heads.queries * heads.size, bias=attention_bias
            ),
            mlp_norm=self._read_norm(weights, f"{prefix}.post_attention_layernorm"),
            up=gate_and_up,
            down=weights.linear({f"{prefix}.mlp.down_proj": width}, config.intermediate_size, bias=mlp_bias),
        )

    def _read_qkv(self, weights: Weights, prefix: str, heads: Heads, bias: bool) -> Matrix:
        """Reads the projections to queries, keys and values as one matrix."""
        width = self._config.hidden_size
        query_size = heads.queries * heads.size
        kv_size = heads.keys * heads.size
        if self._config.model_type == "phi3":  # saved fused
            module = f"{prefix}.qkv_proj"
            orders = {module: qkv_order(heads, self._rotary_pairs)}
            return weights.linear({module: query_size + 2 * kv_size}, width, orders=orders)
        outputs = {f"{prefix}.q_proj": query_size, f"{prefix}.k_proj": kv_size, f"{prefix}.v_proj": kv_size}
        return weights.linear(outputs, width, bias=bias)

    def _read_gate_and_up(self, weights: Weights, prefix: str, bias: bool) -> Matrix:
        """Reads the MLP's gate and up projections as one matrix."""
        width = self._config.hidden_size
        ffn_size = self._config.intermediate_size
        if self._config.model_type == "phi3":  # saved fused
            return weights.linear({f"{prefix}.gate_up_proj": 2 * ffn_size}, width)
        outputs = {f"{prefix}.gate_proj": ffn_size, f"{prefix}.up_proj": ffn_size}
        return weights.linear(outputs, width, bias=bias)

    def _read_qk_norm(self, weights: Weights, prefix: str, heads: Heads) -> Norm | None:
        """Reads the norms of queries and keys as one, with a row for each head. Most models have none."""
        if self._config.model_type not in ("qwen3", "gemma3_text"):
            return None
        query_norm = self._read_norm(weights, f"{prefix}.q_norm", heads.size)
        key_norm = self._read_norm(weights, f"{prefix}.k_norm", heads.size)
        gains = [query_norm.weight] * heads.queries + [key_norm.weight] * heads.keys
        return Norm(torch.stack(gains), key_norm.eps)

    def _read_norm(self, weights: Weights, module: str, width: int | None = None) -> Norm:
        """Reads an RMS norm. Its width is the model's, unless one is given."""
        width = width or self._config.hidden_size
        return weights.norm(module, width, self._config.rms_norm_eps, offset=self._gain_offset)


class Gemma(Llama):
    """Gemma 1, 2 and 3. Of a Gemma 3 that also sees images, this is the language model alone."""

    _gain_offset = 1.0

    def __init__(self, config: Config, weights: Weights) -> None:
        text_config = config.get_text_config()
        if getattr(text_config, "use_bidirectional_attention", False):
            raise UnsupportedError("its attention is bidirectional")
        self.embedding_scale = text_config.hidden_size**0.5
        if text_config is config:
            root = ""
            self.softcap = getattr(config, "final_logit_softcapping", None) or 0.0
        else:
            root = "model.language_model."
        super().__init__(text_config, weights, root)

    def _read_layer(self, weights: Weights, prefix: str, attention: Attention, angles: Tensor) -> Layer:
        """Reads a block. From Gemma 2 on, attention and the MLP each have a norm before and after them."""
        layer = super()._read_layer(weights, prefix, attention, angles)
        if self._config.model_type == "gemma":
            return layer
        return replace(
            layer,
            after_attention=layer.mlp_norm,  # post_attention_layernorm, which in Llama leads the MLP
            mlp_norm=self._read_norm(weights, f"{prefix}.pre_feedforward_layernorm"),
            after_mlp=self._read_norm(weights, f"{prefix}.post_feedforward_layernorm"),
        )


def _layer_types(config: Config) -> list[str]:
    """Returns whether each layer has full or sliding attention, as transformers' class for it would."""
    model_type = config.model_type
    listed: list[str] = getattr(config, "layer_types", None) or []
    follows_list = model_type.startswith(("qwen", "gemma2", "gemma3"))
    if listed and follows_list and set(listed) <= {_FULL, _SLIDING}:
        return listed
    slides = bool(getattr(config, "sliding_window", None))
    if listed or (slides and model_type not in ("mistral", "phi3")):
        raise UnsupportedError(f"a {model_type} config has layer_types or sliding_window")
    layer_type = _SLIDING if slides else _FULL
    return [layer_type] * int(config.num_hidden_layers)


def _attention_by_layer_type(config: Config, heads: Heads) -> dict[str, Attention]:
    """Returns the attention of a full layer and of a sliding one."""
    scale = heads.size**-0.5
    if config.model_type in ("gemma2", "gemma3_text"):
        scale = config.query_pre_attn_scalar**-0.5
    softcap = 0.0
    if config.model_type == "gemma2":
        softcap = config.attn_logit_softcapping or 0.0
    full = Attention(heads, scale, softcap=softcap)
    sliding = replace(full, window=getattr(config, "sliding_window", None) or 0)
    return {_FULL: full, _SLIDING: sliding}
