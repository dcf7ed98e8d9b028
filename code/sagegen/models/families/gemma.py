"""Gemma 1, 2 and 3. Of a model that also sees images, this is the language model alone."""

from dataclasses import replace

from sagegen.kernels.interface import Attention
from sagegen.models.config import Config
from sagegen.models.families.decoder import Layer
from sagegen.models.families.llama import FULL, SLIDING, Llama
from sagegen.models.families.sublayers import Mlp
from sagegen.models.runner import UnsupportedError
from sagegen.models.weights import Weights


class Gemma(Llama):
    gain_offset = 1.0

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
        super().__init__(text_config, weights, body=f"{root}model", head=f"{root}lm_head")


class Gemma2(Gemma):
    layer_kinds = (FULL, SLIDING)

    def full_attention(self) -> Attention:
        """Returns how a layer with no sliding window attends."""
        config = self.config
        softcap = config.attn_logit_softcapping or 0.0
        return Attention(self.heads, scale=config.query_pre_attn_scalar**-0.5, softcap=softcap)

    def read_layer(self, weights: Weights, prefix: str, layer_type: str) -> Layer:
        """Reads a block, in which attention and the MLP each have a norm before and after them."""
        layer = super().read_layer(weights, prefix, layer_type)
        assert isinstance(layer.mlp, Mlp)
        return replace(
            layer,
            norm_after_mixer=layer.mlp_norm,  # post_attention_layernorm, which in Llama leads the MLP
            mlp_norm=self.read_norm(weights, f"{prefix}.pre_feedforward_layernorm"),
            mlp=replace(
                layer.mlp, norm_after=self.read_norm(weights, f"{prefix}.post_feedforward_layernorm")
            ),
        )


class Gemma3(Gemma2):
    has_rope_by_layer_type = True
    head_norm_names = ("q_norm", "k_norm")

    def full_attention(self) -> Attention:
        """Returns how a layer with no sliding window attends. Its config's soft cap goes unused."""
        return replace(super().full_attention(), softcap=0.0)
