"""Puts attention modules that predate transformers' interface for attention on that interface.

They are known by name, since a short check would not show what another one does far into a prompt.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from sagegen.models.runner import UnsupportedError
from sagegen.models.transformers.attention import call_attention
from sagegen.models.transformers.layers import Current


def adapt_older_attention(model: nn.Module, current: Current) -> None:
    """Replaces the `forward` of the model's modules that are named below."""
    for module in model.modules():
        attend = _BY_CLASS.get(type(module).__name__)
        if attend:
            module.forward = partial(_forward, current, module, attend)


def _forward(
    current: Current, module: Any, attend: Any, hidden_states: Tensor, *arguments: Any, **options: Any
) -> Any:
    """Calls `attend` with the input and its mask, or in a plain call the module's own code."""
    if current.is_plain:
        return type(module).forward(module, hidden_states, *arguments, **options)
    if options.get("attn_prompt") is not None:
        raise UnsupportedError("its attention takes learned prompts")
    mask = arguments[0] if arguments else options.get("attention_mask")
    return attend(module, hidden_states, mask), None


def _like_bert(module: Any, x: Tensor, mask: Tensor | None) -> Tensor:
    layers = module.query, module.key, module.value
    return _attend(layers, x, module.attention_head_size, mask)


def _like_bart(module: Any, x: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    layers = module.q_proj, module.k_proj, module.v_proj
    out: Tensor = module.out_proj(_attend(layers, x, module.head_dim, mask, **options))
    return out


def _like_gpt_neo(module: Any, x: Tensor, mask: Tensor | None) -> Tensor:
    """Attends with no scale. The window of a local layer is not in its mask."""
    window = module.config.window_size if module.attention_type == "local" else 0
    return _like_bart(module, x, mask, scaling=1.0, unmasked_window=window)


def _attend(layers: tuple[Any, ...], x: Tensor, size: int, mask: Tensor | None, **options: Any) -> Tensor:
    """Projects `x` to heads of queries, keys and values, and returns their attention in rows."""
    heads = [layer(x).unflatten(2, (-1, size)).transpose(1, 2) for layer in layers]
    return call_attention(None, *heads, mask, **options)[0].flatten(2)


_BY_CLASS = {
    "BigBirdSelfAttention": _like_bert,
    "GitSelfAttention": _like_bert,
    "GPTNeoSelfAttention": _like_gpt_neo,
    "MegatronBertSelfAttention": _like_bert,
    "MvpAttention": _like_bart,
    "RemBertSelfAttention": _like_bert,
    "TrOCRAttention": _like_bart,
    "XGLMAttention": _like_bart,
}
