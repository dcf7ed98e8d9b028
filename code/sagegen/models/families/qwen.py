"""Qwen 2 and 3, and their mixtures of experts and hybrids: Qwen3-MoE, Qwen3.5 and Qwen3.5-MoE."""

from dataclasses import replace

import torch

from sagegen.kernels.interface import DELTA_COLUMNS, MAX_DELTA_KEY_SIZE, DeltaRule, Matrix
from sagegen.models.config import Config
from sagegen.models.families.decoder import activation_of, require_options
from sagegen.models.families.llama import FULL, SLIDING, Llama, read_gated_mlp
from sagegen.models.families.positions import pairs_order
from sagegen.models.families.sublayers import DeltaNet, Mixer, Mixture, Mlp, SelfAttention
from sagegen.models.runner import UnsupportedError
from sagegen.models.tensor_names import layer_number
from sagegen.models.weights import Weights


class Qwen2(Llama):
    layer_kinds = (FULL, SLIDING)
    attention_bias = False
    qkv_bias = True


class Qwen3(Llama):
    layer_kinds = (FULL, SLIDING)
    head_norm_names = ("q_norm", "k_norm")


class Qwen3Moe(Qwen3):
    """Qwen 3, with a mixture of experts in place of some or all of its MLPs."""

    def read_mlp(self, weights: Weights, prefix: str) -> Mlp | Mixture:
        """Reads a block's mixture, or its plain MLP if the config gives it that."""
        config = self.config
        index = layer_number(f"{prefix}.") or 0
        is_sparse = config.num_experts and (index + 1) % config.decoder_sparse_step == 0
        if not is_sparse or index in config.mlp_only_layers:
            return super().read_mlp(weights, prefix)
        return replace(_read_mixture(config, weights, f"{prefix}.mlp"), renormalize=config.norm_topk_prob)


class Qwen3_5(Qwen3):
    """Gated delta-net in most layers, and gated attention in the others.

    Of a model that also sees images, this is the language model alone. For text, its rope is the usual one.
    """

    layer_kinds = (FULL, "linear_attention")
    gain_offset = 1.0
    rotates_in_part = True

    def __init__(self, config: Config, weights: Weights) -> None:
        config = config.get_text_config()
        require_options(config, hidden_act="silu")
        if config.linear_value_head_dim % DELTA_COLUMNS or config.linear_key_head_dim > MAX_DELTA_KEY_SIZE:
            raise UnsupportedError("the kernels lack the sizes of its linear attention's heads")
        super().__init__(config, weights, body=weights.language_model())

    def read_mixer(self, weights: Weights, prefix: str, layer_type: str) -> tuple[Mixer, Matrix]:
        """Reads a block's attention or its delta-net, and the layer after that."""
        if layer_type == FULL:
            return super().read_mixer(weights, prefix, layer_type)
        module = f"{prefix}.linear_attn"
        mixer = _read_delta_net(self.config, weights, module)
        values_width = mixer.rule.value_heads * mixer.rule.value_size
        return mixer, weights.linear({f"{module}.out_proj": self.config.hidden_size}, values_width)

    def read_attention(self, weights: Weights, module: str, layer_type: str) -> SelfAttention:
        """Reads an attention module, whose result is gated."""
        return replace(super().read_attention(weights, module, layer_type), gated=True)

    def read_qkv(self, weights: Weights, module: str) -> Matrix:
        """Reads the projections to gates, queries, keys and values. A gate was saved after its query."""
        heads = self.heads
        within_head = pairs_order(heads.size, self.rotary_pairs)
        queries, gates = torch.arange(2 * heads.queries * heads.size).view(-1, 2, heads.size).unbind(1)
        keys = torch.arange(heads.keys * heads.size).view(-1, heads.size)
        orders = {
            f"{module}.q_proj": torch.cat([gates, queries[:, within_head]]).flatten(),
            f"{module}.k_proj": keys[:, within_head].flatten(),
        }
        outputs = {name: len(order) for name, order in orders.items()} | {f"{module}.v_proj": keys.numel()}
        return weights.linear(outputs, self.config.hidden_size, bias=self.attention_bias, orders=orders)

    def read_mlp(self, weights: Weights, prefix: str) -> Mlp | Mixture:
        """Reads a block's MLP, or in the MoE its mixture with the shared expert."""
        config = self.config
        if config.model_type != "qwen3_5_moe_text":
            return super().read_mlp(weights, prefix)
        module = f"{prefix}.mlp"
        shared = read_gated_mlp(
            config, weights, f"{module}.shared_expert", config.shared_expert_intermediate_size
        )
        gate = weights.router({f"{module}.shared_expert_gate": 1}, config.hidden_size)
        return replace(_read_mixture(config, weights, module), shared=replace(shared, sigmoid_gate=gate))


def _read_delta_net(config: Config, weights: Weights, module: str) -> DeltaNet:
    """Reads a gated delta-net, but for its last projection."""
    width = config.hidden_size
    num_heads = config.linear_num_value_heads
    rule = DeltaRule(
        key_heads=config.linear_num_key_heads,
        value_heads=num_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        rates=weights.kernels.constant(weights.read(f"{module}.A_log", num_heads).float().exp()),
        biases=weights.kernels.constant(weights.read(f"{module}.dt_bias", num_heads)),
    )
    values_width = num_heads * rule.value_size
    qkv_width = 2 * rule.key_heads * rule.key_size + values_width
    taps = config.linear_conv_kernel_dim
    return DeltaNet(
        into=weights.linear({f"{module}.in_proj_qkv": qkv_width, f"{module}.in_proj_z": values_width}, width),
        rule_gates=weights.router(
            {f"{module}.in_proj_b": num_heads, f"{module}.in_proj_a": num_heads}, width
        ),
        convolution=weights.convolution(f"{module}.conv1d", qkv_width, taps, activates=True),
        rule=rule,
        norm=weights.norm(f"{module}.norm", rule.value_size, config.rms_norm_eps),
    )


def _read_mixture(config: Config, weights: Weights, module: str) -> Mixture:
    """Reads a mixture of experts, with its router."""
    up, down = read_experts(config, weights, f"{module}.experts")
    router = weights.router({f"{module}.gate": config.num_experts}, config.hidden_size)
    return Mixture(router, up, down, activation_of(config.hidden_act), config.num_experts_per_tok)


def read_experts(config: Config, weights: Weights, module: str) -> tuple[Matrix, Matrix]:
    """Reads the two layers of gated experts, which were saved together or one by one."""
    count = config.num_experts
    width = config.hidden_size
    ffn_size = config.moe_intermediate_size
    if weights.has(f"{module}.gate_up_proj"):
        up = weights.experts(weights.read(f"{module}.gate_up_proj", count, 2 * ffn_size, width), count)
        return up, weights.experts(weights.read(f"{module}.down_proj", count, width, ffn_size), count)
    ups = [f"{module}.{number}.{name}" for number in range(count) for name in ("gate_proj", "up_proj")]
    downs = [f"{module}.{number}.down_proj" for number in range(count)]
    up = weights.experts((weights.layer_weight(name, (ffn_size, width)) for name in ups), count)
    return up, weights.experts((weights.layer_weight(name, (width, ffn_size)) for name in downs), count)
