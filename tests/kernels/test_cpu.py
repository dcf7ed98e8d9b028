"""Each CPU kernel against torch's, at sizes that fill no tile evenly."""

import os
import platform
import subprocess
import sys
from functools import cache, partial

import numpy as np
import pytest
import torch

from sagegen.kernels import step
from sagegen.kernels.cpu import tape, tiles
from sagegen.kernels.cpu.kernels import CpuKernels
from sagegen.kernels.cpu.machine import HAS_FLOAT16, PANEL
from sagegen.kernels.cpu.tiles import choice, integers
from sagegen.kernels.interface import Attention, CacheShape, Heads, LowRank, Norm, Quantized, Rotary
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.torch.ops import Residual, TorchOps
from sagegen.models.quantization.rounding import int4, quantize
from support.quantizers import eight_bits

WIDTH, HEADS = 200, Heads(queries=6, keys=2, size=20)
TABLE = torch.randn(150, WIDTH, generator=torch.Generator().manual_seed(0))


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


NORM = Norm(random(WIDTH), 1e-5)


class PlainRows:
    """torch's operations, with the residual stream as a tensor that any of them takes, as on the tape."""

    def __init__(self, ops):
        self.activate, self.store, self.attend, self._ops = ops.activate, ops.store, ops.attend, ops

    def embed(self, table):
        return self._ops.embed(table).sums

    def norm(self, x, norm):
        return self._ops.norm(Residual(x), norm)

    def linear(self, x, matrix, add_to=None):
        return self._ops.linear(x, matrix) + (0 if add_to is None else add_to)

    def outputs(self, x):
        return self._ops.outputs(x)


def on_plain_rows(forward, kernels, table, ops):
    ops = PlainRows(ops) if isinstance(ops, TorchOps) else ops
    return forward(kernels, ops, ops.embed(table))


def results(forward, lengths=(1, 37, 3), quantize="none", threads=3, table=TABLE):
    """What `forward(kernels, ops, x)` gives on the CPU kernels and on torch's: prompts, then a token more."""
    both = []
    for kernels in (CpuKernels(threads, quantize), TorchKernels(torch.device("cpu"), torch.float32)):
        kernels.allocate(CacheShape(1, (HEADS,)), 30)
        run = kernels.compile(partial(on_plain_rows, forward, kernels, table), 150, 150, decodes=True)
        blocks = [list(range(10 * n + 9, 10 * n - 1, -1)) for n in range(len(lengths))]
        steps = [
            [Span(n, list(range(n, n + size)), 0, blocks[n], size, n % 3) for n, size in enumerate(lengths)],
            [Span(n, [99 + n], size, blocks[n], 1, n % 3) for n, size in enumerate(lengths)],
        ]
        both.append(torch.cat([run(Step.of(spans, kernels.block_size)).clone() for spans in steps]))
        kernels.close()
    return both


def check(forward, **options):
    torch.testing.assert_close(
        *results(lambda kernels, ops, x: ops.outputs(forward(kernels, ops, x)), **options),
        atol=2e-4,
        rtol=1e-5,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 8, 9, 29, 41])
def test_linear(dtype, rows):
    weight = random(77, WIDTH).to(dtype)
    check(lambda kernels, ops, x: ops.linear(x, kernels.matrix(weight, random(77))), lengths=[rows])


def test_linear_with_adapters_adds_to_the_residual():
    down, up = random(3, 5, WIDTH) / 9, random(3, 5, 40)
    down[0] = 0

    def forward(kernels, ops, x):
        matrix = kernels.matrix(random(WIDTH, WIDTH), None)
        kernels.set_updates(matrix, [LowRank(13, down, up)])
        return ops.linear(ops.norm(x, NORM), matrix, add_to=x)

    check(forward)


@pytest.mark.parametrize(("kind", "error"), [("int16", 1.2e-4), ("int8", 0.012), ("int4", 0.088)])
@pytest.mark.parametrize("rows", [1, 5, 8, 29])
def test_integers_are_near_float32_and_an_outlier_spoils_only_its_own_group(rows, kind, error):
    table, weight = TABLE.clone(), random(77, WIDTH)
    table[:, 0], weight[:, :64] = 1e4, 0
    ours, exact = results(
        lambda k, ops, x: ops.outputs(ops.linear(x, k.matrix(weight, None))), [rows], kind, table=table
    )
    assert 0 < (ours - exact).norm() < error * exact.norm()


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.013), ("int4", 0.1)])
def test_large_inputs_with_small_weights_cost_no_precision(kind, error):
    table, weight = TABLE.clone(), random(77, WIDTH)
    table[:, ::9] *= 8
    weight[:, ::9] /= 8
    ours, exact = results(
        lambda k, ops, x: ops.outputs(ops.linear(x, k.matrix(weight, None))), quantize=kind, table=table
    )
    assert (ours - exact).norm() < error * exact.norm()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_integer_sums_hold_when_every_level_is_at_its_end(sign, kind):
    # The transform turns a group's first channel into 64 equal levels.
    table, weight = torch.zeros_like(TABLE), torch.zeros(77, WIDTH)
    table[:, ::64], weight[:, ::64] = sign, 1
    ours, exact = results(
        lambda k, ops, x: ops.outputs(ops.linear(x, k.matrix(weight, None))), quantize=kind, table=table
    )
    torch.testing.assert_close(ours, exact, atol=0, rtol=0.015)


@pytest.mark.parametrize("size", [0, 1e-25, 1e-10, -1, 1e15])
@pytest.mark.parametrize("spread", [1, 64])
def test_16_bit_sums_hold_when_a_row_is_parallel_to_its_weights(size, spread):
    table, weight = torch.zeros_like(TABLE), torch.zeros(77, WIDTH)
    table[:, ::spread], weight[:, ::spread] = size, 1
    ours, exact = results(
        lambda k, ops, x: ops.outputs(ops.linear(x, k.matrix(weight, None))), quantize="int16", table=table
    )
    torch.testing.assert_close(ours, exact, atol=1e-20, rtol=2e-4)


@pytest.mark.parametrize("kind", ["int16", "int8", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_integers_do_not_hide_an_activation_that_is_not_finite(kind, value):
    table = TABLE.clone()
    table[:, 70] = value
    ours, _ = results(
        lambda k, ops, x: ops.outputs(ops.linear(x, k.matrix(TABLE, None))), quantize=kind, table=table
    )
    assert not ours.isfinite().any()


@pytest.mark.parametrize("kind", ["nf4", "int4", "zero points", "act-order"])
@pytest.mark.parametrize("rows", [1, 4, 29, 41])
def test_four_bit_weights_keep_their_values(kind, rows):
    if kind in ("nf4", "int4"):
        weight = quantize(random(77, 192), kind)
    else:
        levels, zeros = ((random(77, width) * 1000 % 16).to(torch.uint8) for width in (192, 2))
        order = random(192).argsort() if kind == "act-order" else None
        weight = int4(levels, random(77, 2) / 8, zeros.float(), order)
    ours, theirs = results(
        lambda k, ops, x: ops.outputs(ops.linear(x, k.matrix(weight, random(77)))),
        [rows],
        table=TABLE[:, :192],
    )
    assert (ours - theirs).norm() < 4e-5 * theirs.norm()


@pytest.mark.parametrize("kind", ["int8", "zero points", "fp8"])
@pytest.mark.parametrize(("inputs", "group"), [(192, 64), (1088, 1088), (90, 90)])
def test_eight_bit_weights_keep_their_values_and_a_row_its_bits_in_any_batch(kind, inputs, group):
    parts, values = eight_bits(kind, (1200, inputs), group)  # enough outputs for a lone row's streams
    table = random(150, inputs)
    first_rows = []
    for rows in (1, 5, 41):
        both = results(
            lambda k, ops, x: ops.outputs(ops.linear(x, k.matrix(Quantized(**parts), None))),
            [rows],
            table=table,
        )
        expected = table[[*range(rows), 99]] @ values.T
        assert all((found - expected).norm() < 1e-6 * expected.norm() for found in both)
        first_rows.append(both[0][0])
    assert all(torch.equal(row, first_rows[0]) for row in first_rows)


@pytest.mark.parametrize("kind", ["int8", "fp8"][: 1 + HAS_FLOAT16])
def test_eight_bit_weights_take_the_memory_that_the_plan_counts(kind):
    weight = Quantized(**eight_bits(kind, (64, 256), 256)[0])
    packed = CpuKernels(1).matrix(weight, None)
    assert sum(part.nbytes for part in packed.parts.values()) <= 1.07 * weight.levels.numel()


def test_a_tile_that_differs_from_the_plain_one_is_replaced_by_it(monkeypatch):
    def forward(kernels, ops, x):
        product = ops.linear(x, kernels.matrix(random(77, WIDTH), None))
        notes.extend(kernels.notes)
        return ops.outputs(product)

    notes, right = [], integers._dot4
    monkeypatch.setattr(choice, "HAS_AMX", False)  # its notes are in test_amx.py
    sound, _ = results(forward, quantize="int8")
    assert not notes
    monkeypatch.setattr(tiles, "_compile", cache(tiles._compile.__wrapped__))
    monkeypatch.setattr(
        integers, "_dot4", lambda tile, sums, *rest: right(tile, sums, *rest) if tile.plain else sums
    )
    assert torch.equal(results(forward, quantize="int8")[0], sound)
    assert notes == ["the int8 tile failed its check, so a plain one runs"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16][: 1 + HAS_FLOAT16])
def test_float32_weights_that_hold_16_bit_values_take_half_the_memory(dtype):
    kernels, weight = CpuKernels(1), random(64, WIDTH)
    narrow, wide = (
        kernels.matrix(one, None).parts[range(WIDTH)].nbytes for one in (weight.to(dtype).float(), weight)
    )
    assert narrow * 2 == wide


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations(activation, gated):
    check(lambda _, ops, x: ops.activate(x, activation, gated), table=TABLE * torch.logspace(-2, 2, WIDTH))


@pytest.mark.parametrize("centered", [False, True])
def test_norms(centered):
    check(
        lambda _, ops, x: ops.norm(
            x, Norm(random(WIDTH), 1e-5, centered, random(WIDTH) if centered else None)
        ),
        table=TABLE + 3,
    )


@pytest.mark.parametrize("clip", [0, 0.8])
@pytest.mark.parametrize("norm", [None, Norm(random(8, 20), 1e-6)])
def test_rotation_and_clipping(norm, clip):
    check(lambda _, ops, x: ops.store(x, 0, Rotary(random(150, 20), norm), clip) or x)


def test_log_softmax_works_in_place_and_spreads_what_is_not_finite():
    logits = (random(5, 1003) * 9)[:, :1000]
    logits[1, 7], logits[2, 8], logits[3, 999] = -torch.inf, torch.inf, torch.nan
    expected = logits.log_softmax(1)
    CpuKernels(1).log_softmax(logits)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("width", "count"), [(32_117, 1), (32_117, 58), (32_117, 264), (7, 7)])
def test_top_scores_equal_topk(width, count):
    scores = random(5, width + 3)[:, :width]
    scores[0, -1], scores[1], scores[2, 3:], scores[3] = 99, scores[1].sort().values, -torch.inf, torch.nan
    best, tokens = CpuKernels(2).top_scores(scores, count)
    torch.testing.assert_close(best, scores.topk(count).values, atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(best, scores.gather(1, tokens), atol=0, rtol=0, equal_nan=True)
    assert all(len(set(row)) == count for row in tokens.tolist())


def test_blocks_are_copied_bit_for_bit_before_the_next_pass():
    kernels = CpuKernels(2, "int8")
    kernels.allocate(CacheShape(3, (HEADS,)), 5)
    run = kernels.compile(lambda ops: ops.outputs(ops.embed(TABLE)), 1, 1, decodes=True)
    cache = kernels._cache.blocks.view(torch.uint8).random_(256)
    expected = cache[:, [0, 0, 4, 0, 4]]
    run(Step.of([Span(0, [0], 0, [0], 1)], PANEL, copies=np.array([(4, 2), (0, 1), (0, 3)])))
    assert torch.equal(cache, expected)


def test_the_number_of_threads_changes_no_bit():
    def forward(kernels, ops, x):
        return ops.outputs(ops.linear(ops.norm(x, NORM), kernels.matrix(random(333, WIDTH), None)))

    assert torch.equal(results(forward, threads=1)[0], results(forward, threads=7)[0])


ERRORS = {
    "float32": 1e-6,
    "float16": 1e-6,
    "bfloat16": 1e-6,
    "int16": 2e-4,
    "int8": 0.012,
    "int4": 0.1,
    "nf4": 0.1,
}


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1152, 192), (1170, 192), (1190, 192), (77, 4160)])
def test_a_row_gets_the_same_bits_in_streams_wide_tiles_and_bands(kind, outputs, inputs, monkeypatch):
    monkeypatch.setattr("sagegen.kernels.cpu.recorder._BAND_BYTES", 0)  # so that every format has two bands
    table, weight = random(150, inputs), random(outputs, inputs)
    weight = weight.to(getattr(torch, kind)) if "float" in kind else weight
    kernels = CpuKernels(2, kind)
    matrix = kernels.matrix(quantize(weight, kind) if kind == "nf4" else weight, random(outputs))

    def forward(ops):
        x = ops.embed(table)
        return ops.outputs(ops.linear(x, matrix, add_to=ops.linear(x, matrix)))

    kernels.allocate(CacheShape(1, (HEADS,)), 30)
    run = kernels.compile(forward, 150, 150, decodes=True)
    whole = run(Step.of([Span(0, list(range(150)), 0, list(range(30)), 150)], PANEL)).clone()
    exact = 2 * (table @ weight.float().T + random(outputs))
    assert (whole - exact).norm() < ERRORS[kind] * exact.norm()
    for rows in (1, 2, 8, 9, 13, 39, 40, 65):
        span = Span(0, list(range(150 - rows, 150)), 0, list(range(30)), rows)
        assert torch.equal(run(Step.of([span], PANEL)), whole[-rows:])
    kernels.close()


def test_the_tape_s_rows_have_the_columns_of_a_step():
    assert [getattr(step, name.upper()) for name in tape.ROW.names] == list(range(step.COLUMNS))


def test_a_step_past_the_compiled_sizes_is_stopped_before_the_kernels():
    with pytest.raises(IndexError, match="exceeds the sizes"):
        results(lambda _, ops, x: ops.outputs(x), lengths=(80, 80))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, ops, x: (ops.outputs(x), ops.embed(TABLE)), "embeddings only before"),
        (lambda _, ops, x: ops._record(99, x, x), "cannot replay operation 99"),
        (lambda _, ops, x: ops.attend(x, 0, Attention(Heads(2, 2, 20), 1.0)), "not made for these heads"),
    ],
)
def test_the_recorder_refuses_what_the_tape_would_get_wrong(forward, message):
    with pytest.raises(NotImplementedError, match=message):
        results(forward, threads=1)


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 processors")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", ""], ids=["avx2", "sse2"])
def test_the_kernels_for_older_processors(features):
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    files = __file__, __file__.replace("cpu.py", "cpu_attention.py")
    subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=environment, check=True)
