"""The products of a mixture of experts, in one launch whose size does not depend on the routes.

The choices are sorted by expert and cut into tiles, of which each has one expert. A program finds its own
tile from the experts' counts, and one that finds none ends. So the host need not wait, and an expert with no
rows is never read.
"""

import triton
import triton.language as tl
from torch import Tensor

from sagegen.kernels.interface import QUANTIZED_RUN, Quantized
from sagegen.kernels.torch import forms
from sagegen.kernels.torch.forms import ExpertGroups, Experts
from sagegen.kernels.triton.quantized import has_whole_words, load_weights, pinned, unpack
from sagegen.kernels.triton.target import Target, dot

_RUN = tl.constexpr(QUANTIZED_RUN)
_FEW_TOKENS = 256  # up to here, most experts have too few rows for a tall tile


def _tile_sizes(has_tensor_cores: bool, num_tokens: int) -> tuple[int, int, int]:
    """Returns a tile's rows, outputs and inputs."""
    if not has_tensor_cores:
        return 16, 16, 32
    if num_tokens <= _FEW_TOKENS:
        return 16, 64, 128
    return 64, 64, 64


def expert_linear(target: Target, x: Tensor, experts: Experts, choices: ExpertGroups) -> Tensor:
    """Returns each choice's input times its expert. `x` has a row for each token, or for each choice."""
    weight = experts.weight
    num_choices = len(choices.order)
    if not num_choices:
        return x.new_empty(0, experts.outputs)
    tensors: tuple[Tensor | None, ...]
    layout: dict[str, str | int]
    if isinstance(weight, Quantized):
        if not has_whole_words(weight):
            return forms.expert_linear(x, experts, choices)
        tensors = weight.levels, weight.scales, weight.codes, weight.zeros
        layout = {"FORMAT": weight.format, "GROUP": weight.group}
    else:
        tensors = weight, None, None, None
        layout = {"FORMAT": "plain", "GROUP": 0}
    tensor_cores = target.has_tensor_cores(x.dtype)
    rows, outputs, inputs = _tile_sizes(tensor_cores, choices.num_tokens)
    most_tiles = min(experts.count + num_choices // rows, num_choices)
    out = x.new_empty(num_choices, experts.outputs)
    _expert_product[most_tiles, triton.cdiv(experts.outputs, outputs)](
        out, x, choices.order, choices.ends, *tensors, experts.bias, SHARING=num_choices // len(x),
        EXPERTS=experts.count, PADDED=triton.next_power_of_2(experts.count), OUTPUTS=experts.outputs,
        INPUTS=weight.shape[1], M=rows, N=outputs, K=inputs, TENSOR_CORES=tensor_cores, **layout,
        num_stages=3 if tensor_cores and target.capability >= 80 else 1, maxnreg=255,
        num_warps=8 if rows > 16 else 4,
    )  # fmt: skip
    return out


@triton.jit
def _expert_product(
    Out: tl.tensor, X: tl.tensor, Order: tl.tensor, Ends: tl.tensor, Weights: tl.tensor, Scales: tl.tensor,
    Codes: tl.tensor, Zeros: tl.tensor, Bias: tl.tensor, SHARING: tl.constexpr, EXPERTS: tl.constexpr,
    PADDED: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TENSOR_CORES: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies up to M choices of one expert by N of its outputs. SHARING choices have one row of X."""
    experts = tl.arange(0, PADDED)
    ends = tl.load(Ends + experts, experts < EXPERTS, 0).to(tl.int32)
    starts = tl.load(Ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0).to(tl.int32)
    num_tiles = (ends - starts + (M - 1)) // M
    tile = tl.program_id(0) - (tl.cumsum(num_tiles, 0) - num_tiles)  # counted from each expert's first
    is_owner = (tile >= 0) & (tile < num_tiles)
    end = tl.sum(tl.where(is_owner, ends, 0), 0)
    if end == 0:
        return
    m = tl.sum(tl.where(is_owner, starts + tile * M, 0), 0) + tl.arange(0, M)
    choices = tl.load(Order + m, m < end, 0).to(tl.int32)
    x_rows = (choices // SHARING).to(tl.int64) * INPUTS
    n = tl.program_id(1) * N + tl.arange(0, N)
    first_output = tl.sum(tl.where(is_owner, experts, 0), 0).to(tl.int64) * OUTPUTS
    top = first_output + tl.program_id(1) * N
    exists = n < OUTPUTS

    sums = tl.zeros([N, M], tl.float32)
    for step in range(tl.cdiv(INPUTS, K)):
        k = step * K + tl.arange(0, K)
        is_input = (k < INPUTS)[None, :]
        x = tl.load(X + x_rows[:, None] + k[None, :], (m < end)[:, None] & is_input, 0.0)
        if FORMAT == "plain":
            places = (tl.arange(0, N) * INPUTS)[:, None] + k[None, :]
            weights = tl.load(Weights + top * INPUTS + places, exists[:, None] & is_input, 0.0)
        else:
            words, scales, zeros = load_weights(
                Weights, Scales, Zeros, top, exists, step, step + 1, INPUTS, FORMAT, GROUP, K, _RUN
            )
            codes = unpack(words, zeros, Codes, Zeros, FORMAT, _RUN)
            weights = tl.reshape((codes * scales[:, :, None]).to(x.dtype), [N, K])
            if TENSOR_CORES:
                weights = pinned(weights)
        sums += dot(weights, tl.trans(x), TENSOR_CORES)
    if (FORMAT == "int8" or FORMAT == "fp8") and GROUP == INPUTS:
        sums *= tl.load(Scales + first_output + n, exists, 0.0)[:, None]
    if Bias is not None:
        sums += tl.load(Bias + first_output + n, exists, 0.0).to(tl.float32)[:, None]
    tl.store(
        Out + choices.to(tl.int64)[None, :] * OUTPUTS + n[:, None], sums, (m < end)[None, :] & exists[:, None]
    )
