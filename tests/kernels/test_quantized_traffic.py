"""The bytes that a quantized product moves on a GPU, and the kernels that it launches, on the meta device."""

import pytest
import torch

from benchmarks import weightless
from benchmarks.trace import A10G, Trace
from sagegen.kernels.interface import Quantized
from sagegen.kernels.triton import quantized
from sagegen.kernels.triton.target import Target

H100 = Target(90, 132)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=weightless.META)


def matrix(kind, outputs=4096, inputs=4096):
    if kind == "int8":
        return Quantized(kind, empty(outputs, inputs, dtype=torch.int8), empty(outputs, 1))
    levels = empty(outputs, inputs // 2, dtype=torch.uint8)
    return Quantized(kind, levels, empty(outputs, inputs // 64), empty(16))


def bytes_moved(product, x, weight):
    """Counts every load and store of a Triton launch, but the rows only once, as torch's operations do.

    All tiles of outputs do the same, so the first stands for them.
    """

    def launch(kernel, grid, arguments, keywords):
        multiplies = any(argument is x for argument in arguments)
        axis = 1 if multiplies else 0
        once = x.nbytes if multiplies else 0
        first_tile = Trace()
        first_tile.launch(kernel, (*grid[:axis], 1, *grid[axis + 1 :]), arguments, keywords)
        trace.moved += once + grid[axis] * (first_tile.moved - once)

    with Trace() as trace, weightless.launching(launch):
        product(x, weight, quantized.dequantize)
    return trace.moved


@pytest.mark.parametrize(
    ("kind", "rows", "most"), [("nf4", 128, 0.6), ("nf4", 256, 1.2), ("int8", 128, 1.01), ("int8", 256, 2.02)]
)
def test_a_large_decode_batch_loads_each_weight_once_for_128_rows(kind, rows, most):
    """`most` is in bytes for a weight. bfloat16 takes 2, and widening for cuBLAS 4.5 or more."""
    outputs, inputs = 4096, 512
    x = empty(rows, inputs, dtype=torch.bfloat16)
    weight = matrix(kind, outputs, inputs)
    moved = bytes_moved(quantized.QuantizedLinear(A10G, weightless.META), x, weight)
    for_weights = moved - 2 * rows * (inputs + outputs)
    assert weight.levels.nbytes < for_weights <= most * outputs * inputs


def launches(target, heights, weight):
    """Each product's kernel, its grid and the options that it is compiled for."""
    found = []
    product = quantized.QuantizedLinear(target, weightless.META)
    with weightless.launching(lambda kernel, grid, _, options: found.append((kernel, grid, options))):
        for rows in heights:
            product(empty(rows, weight.shape[1], dtype=torch.float16), weight, quantized.dequantize)
    return found


@pytest.mark.parametrize("target", [Target(75, 40), A10G, H100], ids=["T4", "A10G", "H100"])
def test_the_trial_rows_launch_every_kernel_that_other_rows_do(target):
    def variants(heights):
        return {(kernel, repr(options)) for kernel, _, options in launches(target, heights, matrix("nf4"))}

    assert variants(quantized.TRIAL_ROWS) == variants([*range(1, 300), 512, 1024, 1025, 4096])


@pytest.mark.parametrize("target", [A10G, H100], ids=["A10G", "H100"])
def test_a_matrix_with_few_outputs_is_split_until_it_fills_most_of_the_card(target):
    for _, (row_tiles, output_tiles, splits), _ in launches(target, [2, 32, 64, 128], matrix("nf4", 2048)):
        assert row_tiles * output_tiles < target.processors / 2
        assert row_tiles * output_tiles * splits >= 0.75 * target.processors
