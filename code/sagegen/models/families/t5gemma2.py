"""T5Gemma 2: an encoder and a decoder of Gemma 3's layers. Of a model that sees images, this is the text.

The decoder has no cross attention of its own: one softmax takes its own keys and the encoder's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from sagegen.kernels.interface import Attention, Norm, Ops, Rows, SpecialToken
from sagegen.models.config import Config
from sagegen.models.families.decoder import require_options
from sagegen.models.families.llama import SLIDING
from sagegen.models.families.positions import rotary_angles
from sagegen.models.families.t5gemma import HEAD, Stack, T5Gemma
from sagegen.models.weights import Weights

_HIDDEN = -30000.0  # a bias that leaves a key no weight, and that float16 holds


class _Stack(Stack):
    def _angles_by_layer_type(self) -> dict[str, Tensor]:
        """Returns the rotary table of each type of layer."""
        return {layer_type: self._make_angles(layer_type) for layer_type in set(self._config.layer_types)}

    def _read_head_norms(self, module: str) -> Norm:
        """Reads the norms of queries and keys as one, with a row for each head."""
        heads = self.heads
        eps = self._config.rms_norm_eps
        query, key = (
            self._weights.norm(f"{module}.{name}_norm", heads.size, eps, offset=1.0) for name in "qk"
        )
        return Norm(torch.stack([query.weight] * heads.queries + [key.weight] * heads.keys), eps)

    def _read_cross_attention(self, prefix: str) -> None:
        return None

    def _self_attention(self, layer_type: str) -> Attention:
        """Returns how a layer attends. An encoder's even window reaches one key less back than on."""
        attention = Attention(self.heads, self.cross.scale, kind="full" if self._encodes else "merged")
        if layer_type != SLIDING:
            return attention
        window = self._config.sliding_window
        if not self._encodes:
            return replace(attention, window=window)
        reach = window // 2
        bias = torch.zeros(self.heads.queries, 2 * reach + 1)
        if window % 2 == 0:
            bias[:, 0] = _HIDDEN
        return replace(attention, window=reach + 1, bias=self._weights.kernels.constant(bias))


class T5Gemma2(T5Gemma):
    def __init__(self, config: Config, weights: Weights) -> None:
        require_options(config, tie_word_embeddings=True)
        encoder = "model.encoder.text_model"
        if not weights.has(f"{encoder}.norm.weight"):  # as it is saved on the Hub
            weights.rename(encoder, "model.encoder")
        tables = (f"{encoder}.embed_tokens", "model.decoder.embed_tokens")
        embedding = weights.first_saved(*tables, HEAD)
        self._encoder = _Stack(config.encoder.text_config, weights, encoder, embedding)
        self._decoder = _Stack(config.decoder, weights, "model.decoder", embedding)
        self._read_head(config, weights, embedding)

        end_of_image = weights.read(f"{embedding}.eoi_embedding", config.decoder.hidden_size)
        special = SpecialToken(config.eoi_token_index, weights.kernels.constant(end_of_image))
        self._encoder.special = special
        self._decoder.special = special
        self._no_rotation = rotary_angles(weights, self._decoder.heads.size, torch.zeros(0), encodes=True)

    def encode(self, ops: Ops[Rows]) -> None:
        """Runs the encoder, and stores the keys and values that each decoder layer makes of its output."""
        x = ops.norm(self._encoder.run(ops), self._encoder.final_norm)
        for index, layer in enumerate(self._decoder.layers):
            attention = layer.self_attention
            assert attention.rotary
            ops.store(
                ops.linear(x, attention.qkv), index, replace(attention.rotary, angles=self._no_rotation)
            )
