"""Runs a model once on a few tokens, to find what its layers do. Its products are skipped, and give zeros."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from sagegen.kernels.interface import Attention, Heads
from sagegen.models.hf_runner.peft_adapters import Model
from sagegen.models.runner import UnsupportedError
from sagegen.models.transformers.attention import SURVEYED, AttentionCall, attending_with, use_attention
from sagegen.models.transformers.layers import width_of
from sagegen.models.transformers.masks import window_of
from sagegen.models.transformers.recognize import takes_one_tensor
from sagegen.models.transformers.recurrent import state_size_in

NUM_TOKENS = 23  # no model has a size like it, so a tensor of this length has an entry for each token
_SINGLE_EXPERT = re.compile(r"\.experts\.")  # its rows are not the step's
# Attention's arguments that change nothing in it, or that its mask says again.
_HARMLESS_OPTIONS = {
    "cache_position", "logits_to_keep", "output_attentions", "output_hidden_states", "output_router_logits",
    "position_ids", "return_dict", "sliding_window", "use_cache",
}  # fmt: skip


@dataclass(frozen=True)
class LinearCall:
    """One call of a linear layer."""

    name: str
    x: Tensor
    version: int  # of `x`, which counts its changes in place


class Survey(TorchFunctionMode):
    """What a model's forward pass does. Making one raises UnsupportedError if that cannot be paged."""

    def __init__(self, model: Model, max_positions: int) -> None:
        super().__init__()
        self.linear_calls: list[LinearCall] = []
        self.attention_calls: list[AttentionCall] = []
        self.norm_shapes: dict[str, set[torch.Size]] = defaultdict(set)  # the inputs of likely RMS norms
        self.experts: set[str] = set()  # the names of the modules that hold a mixture's experts
        self.recurrent: dict[str, Any] = {}  # by a module's name, a transformers cache that holds its state
        self._config = model.config
        self._max_positions = max_positions
        self._masks: list[tuple[Tensor, int]] = []  # each with its window
        self._stored: list[tuple[Tensor, Tensor]] = []  # the keys and values of each layer of the KV cache
        self._has_begun = False  # the embeddings are behind. A fault in those shows in any short check
        self._is_in_recurrent = False

        replaced = []
        for name, module in model.named_modules():
            forward = self._stand_in(name, module)
            if forward:
                module.forward = forward
                replaced.append(module)
        use_attention(model, SURVEYED)
        positions = torch.arange(NUM_TOKENS)[None]
        with self, attending_with(self._attend, self._make_mask):
            output = model(input_ids=positions + 3, position_ids=positions, use_cache=False, return_dict=True)
        for module in replaced:
            del module.forward
        self.vocabulary: int = output.logits.shape[-1]
        if not self.attention_calls and not self.recurrent:
            raise UnsupportedError("its layers do not use transformers' interface for attention")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Refuses a layer that numbers the tokens for itself. That may matter only far into a prompt."""
        result = function(*args, **kwargs or {})
        is_watched = self._has_begun and not self._is_in_recurrent
        if function is torch.arange and len(result) == NUM_TOKENS and is_watched:
            raise UnsupportedError("its layers number the tokens for themselves")
        return result

    def _stand_in(self, name: str, module: nn.Module) -> Callable[..., Tensor] | None:
        """Returns the `forward` that records a module's calls, or None if that module stays as it is."""
        if type(module) in (nn.Linear, Conv1D) and not _SINGLE_EXPERT.search(name):
            return partial(self._linear, name, module)
        if hasattr(module, "has_gate") and not getattr(module, "has_post_expert_norm", False):
            return partial(self._experts, name)
        if _is_recurrent(module):
            return partial(self._recurrent, name, module)
        if type(module).__name__.endswith("RMSNorm") and takes_one_tensor(module):
            return partial(self._norm, name, module)
        return None

    def _linear(self, name: str, module: Any, x: Tensor) -> Tensor:
        self._has_begun = True
        self.linear_calls.append(LinearCall(name, x, x._version))
        return x.new_zeros(*x.shape[:-1], width_of(module))

    def _norm(self, name: str, module: Any, *arguments: Tensor, **named: Tensor) -> Tensor:
        (x,) = (*arguments, *named.values())
        self.norm_shapes[name].add(x.shape)
        normed: Tensor = type(module).forward(module, x)
        return normed

    def _experts(self, name: str, *arguments: Tensor, **named: Tensor) -> Tensor:
        self.experts.add(name)
        x, *_ = (*arguments, *named.values())
        return torch.zeros_like(x)

    def _recurrent(self, name: str, module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """Runs a recurrent layer with an empty cache, in which it leaves a state."""
        cache = DynamicCache(config=self._config)
        self._is_in_recurrent = True
        type(module).forward(module, hidden_states, cache=cache)
        self._is_in_recurrent = False
        if name in self.recurrent or not state_size_in(cache, module.layer_idx):
            raise UnsupportedError("its recurrent layers keep their state in a way of their own")
        self.recurrent[name] = cache
        return torch.zeros_like(hidden_states)

    def _make_mask(self, mask_function: Any, dtype: Any, local_size: int | None = None, **_: Any) -> Tensor:
        """Returns a mask that hides nothing, and notes the window that it stands for."""
        mask = torch.zeros(1, 1, NUM_TOKENS, NUM_TOKENS, dtype=dtype)
        window = window_of(mask_function, local_size, self._max_positions)
        if window is not None:  # any other is refused only if a layer takes it
            self._masks.append((mask, window))
        return mask

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
    ) -> Tensor:
        """Notes a call of attention. Raises UnsupportedError for any argument that the kernels lack."""
        _, num_heads, _, size = query.shape
        if (len(query), query.shape[2], key.shape[2]) != (1, NUM_TOKENS, NUM_TOKENS):
            raise UnsupportedError("its attention does not have one query and one key for each token")
        if size % 2 or value.shape[3] > size or value.shape[1] != key.shape[1]:
            raise UnsupportedError("the kernels lack the sizes of its heads")
        windows = [window for mask, window in self._masks if _is_unchanged(mask, attention_mask)]
        if not windows:
            raise UnsupportedError("its attention's mask is neither causal nor a sliding window")
        attention = Attention(
            heads=Heads(num_heads, key.shape[1], size),
            scale=float(options.pop("scaling", None) or size**-0.5),
            window=options.pop("unmasked_window", 0) or windows[0],
            softcap=options.pop("softcap", None) or 0.0,
            sinks=options.pop("s_aux", None),
        )
        options.pop("is_causal", None)  # with a mask, the plain call does not read it
        for name, option in options.items():
            is_set = isinstance(option, Tensor) or option
            if is_set and name not in _HARMLESS_OPTIONS:
                raise UnsupportedError(f"its attention takes {name}")

        earlier = [keys is key and values is value for keys, values in self._stored]
        if any(earlier):
            self.attention_calls.append(AttentionCall(attention, earlier.index(True), stores=False))
        else:
            self.attention_calls.append(AttentionCall(attention, len(self._stored), stores=True))
            self._stored.append((key, value))
        return query.new_zeros(1, NUM_TOKENS, num_heads, value.shape[3])


def _is_unchanged(made: Tensor, given: object) -> bool:
    """Returns whether attention was given the mask that was made, or a view of all of it."""
    return isinstance(given, Tensor) and given.is_set_to(made) and not made._version


def _is_recurrent(module: nn.Module) -> bool:
    """Returns whether a module is built as delta-net and Mamba are: around a short convolution."""
    has_convolution = any(isinstance(child, nn.Conv1d) and child.groups > 1 for child in module.children())
    if not has_convolution or not hasattr(module, "layer_idx"):
        return False
    return "cache" in inspect.signature(module.forward).parameters
