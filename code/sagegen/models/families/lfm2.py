"""LFM2: gated short convolutions in most layers, and attention in the others."""

from sagegen.kernels.interface import Matrix
from sagegen.models.config import Config
from sagegen.models.families.llama import FULL, Llama
from sagegen.models.families.sublayers import GatedConvolution, Mixer, Mlp
from sagegen.models.weights import Weights


class Lfm2(Llama):
    layer_kinds = (FULL, "conv")
    attention_bias = False
    norm_eps_key = "norm_eps"
    mixer_norm_name = "operator_norm"
    mlp_norm_name = "ffn_norm"
    final_norm_name = "embedding_norm"
    attention_out_name = "out_proj"
    head_norm_names = ("q_layernorm", "k_layernorm")

    def read_mixer(self, weights: Weights, prefix: str, layer_type: str) -> tuple[Mixer, Matrix]:
        """Reads a block's attention or its convolution, and the layer after that."""
        if layer_type == FULL:
            return super().read_mixer(weights, prefix, layer_type)
        module = f"{prefix}.conv"
        width = self.config.hidden_size
        bias = self.config.conv_bias
        mixer = GatedConvolution(
            into=weights.linear({f"{module}.in_proj": 3 * width}, width, bias=bias),
            convolution=weights.convolution(f"{module}.conv", width, self.config.conv_L_cache, bias=bias),
        )
        return mixer, weights.linear({f"{module}.out_proj": width}, width, bias=bias)

    def read_mlp(self, weights: Weights, prefix: str) -> Mlp:
        """Reads a block's gated MLP."""
        module = f"{prefix}.feed_forward"
        width = self.config.hidden_size
        ffn_size = _ffn_size(self.config)
        up = weights.linear({f"{module}.w1": ffn_size, f"{module}.w3": ffn_size}, width)
        return Mlp(up, weights.linear({f"{module}.w2": width}, ffn_size), "silu", gated=True)


def _ffn_size(config: Config) -> int:
    """Returns the MLP's width. As in the first Llama, the config may give that of an MLP with no gate."""
    size: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return size
    size = 2 * size // 3
    if config.block_ffn_dim_multiplier is None:
        return size
    size = int(size * config.block_ffn_dim_multiplier)
    return size + -size % int(config.block_multiple_of)
