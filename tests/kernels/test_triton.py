"""Each Triton kernel against plain float64 arithmetic, over a grid of shapes.

Every tensor lies between margins of NaN, and so does every slot of the KV cache that holds no token. A stray
read spoils a result, and a stray write spoils a margin.
"""

import itertools

import pytest
import torch
from torch.nn import functional

from sagegen.kernels.interface import Attention, Heads, LowRank, Norm, Quantized, Rotary
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch import forms
from sagegen.kernels.torch.layout import BLOCK_SIZE, RESERVED_BLOCKS, HostLayout, lay_out
from sagegen.kernels.triton.attention import cuts_for
from sagegen.kernels.triton.kernels import triton_forms
from sagegen.kernels.triton.target import Target
from sagegen.models.quantization.rounding import import_bitsandbytes, int4, quantize
from support.quantizers import eight_bits

F32, F16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {F32: 2e-5, F16: 3e-3, BF16: 2e-2}
MARGIN = 4096


class Bench:
    def __init__(self, device):
        self.device, self._frames = torch.device(device), []
        self.kernels = triton_forms(Target.of(self.device), self.device)
        torch.manual_seed(0)

    def place(self, tensor):
        frame = torch.full(
            [tensor.numel() + 2 * MARGIN], _poison(tensor), dtype=tensor.dtype, device=self.device
        )
        self._frames.append(frame)
        return frame[MARGIN:-MARGIN].view(tensor.shape).copy_(tensor)

    def random(self, *shape, dtype=F32):
        return self.place(torch.randn(shape).to(dtype))

    def blank(self, shape, dtype):
        return self.place(torch.full(shape, torch.nan, dtype=dtype))

    def check_margins(self):
        for frame in self._frames:
            margins = torch.cat([frame[:MARGIN], frame[-MARGIN:]])
            torch.testing.assert_close(margins, torch.full_like(margins, _poison(frame)), equal_nan=True)


def _poison(tensor):
    return torch.nan if tensor.is_floating_point() else 101


@pytest.fixture
def bench(device, monkeypatch):
    def new_empty(self, *shape, dtype=None, **options):
        if options:  # the interpreter's own
            return plain(self, *shape, **options)
        return bench.blank(shape[0] if isinstance(shape[0], tuple) else shape, dtype or self.dtype)

    bench, plain = Bench(device), torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    yield bench
    bench.check_margins()


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request, device):
    return runnable(request.param, device)


def runnable(dtype, device):
    return F16 if dtype == BF16 and device == "cuda" and torch.cuda.get_device_capability()[0] < 8 else dtype


def exact(tensor):
    return tensor.to("cpu", torch.float64, copy=True)


def check(found, expected, dtype=None):
    tolerance = TOLERANCES[dtype or found.dtype] * float(expected.nan_to_num().abs().max())
    torch.testing.assert_close(exact(found), expected, atol=tolerance, rtol=0, equal_nan=True)


@pytest.mark.parametrize("width", [48, 1000, 4096])
@pytest.mark.parametrize(("centered", "adds"), [(False, False), (False, True), (True, True)])
def test_add_and_norm(bench, dtype, width, centered, adds):
    residual, addend, weight = (
        bench.random(3, width).add_(2),
        bench.random(3, width, dtype=dtype),
        bench.random(width),
    )
    total = exact(residual) + exact(addend) * adds
    out = bench.kernels.add_norm(residual, addend if adds else None, Norm(weight, 0.1, centered), dtype)
    x = total - total.mean(1, keepdim=True) * centered
    check(residual, total)
    check(out, x / (x.square().mean(1, keepdim=True) + 0.1).sqrt() * exact(weight))


def test_a_layer_norm_with_a_bias_that_replaces_the_residual_stream(bench, dtype):
    residual, addend = bench.random(3, 1000).add_(2), bench.random(3, 1000, dtype=dtype)
    norm = Norm(bench.random(1000), 0.1, True, bench.random(1000), replaces=True)
    total = exact(residual) + exact(addend)
    expected = functional.layer_norm(total, [1000], exact(norm.weight), exact(norm.bias), 0.1)
    check(bench.kernels.add_norm(residual, addend, norm, dtype), expected)
    check(residual, expected)


ACTIVATIONS = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("gated", "width"), [(False, 88), (True, 1100)])
def test_activations(bench, dtype, activation, gated, width):
    x = bench.random(2, width * (1 + gated), dtype=dtype).mul_(2)
    x[0, 0] = torch.nan
    expected = ACTIVATIONS[activation](exact(x)[:, :width]) * (exact(x)[:, width:] if gated else 1)
    check(bench.kernels.activate(x, activation, gated, dtype), expected)


def step_of(extents, encoder_lengths=None):
    """Spans of (tokens before, new tokens) on shuffled blocks, and how many blocks there are."""
    encoder_lengths = encoder_lengths or [0] * len(extents)
    count = sum(-(-length // BLOCK_SIZE) for length in [*map(sum, extents), *encoder_lengths]) + 3
    unused = iter(torch.randperm(count).tolist())

    def table(length):
        return list(itertools.islice(unused, -(-length // BLOCK_SIZE)))

    spans = [
        Span(0, [0] * new, before, table(before + new), 1, 0, table(encoded), encoded)
        for (before, new), encoded in zip(extents, encoder_lengths, strict=True)
    ]
    return spans, RESERVED_BLOCKS + count


def layout_of(bench, spans, heads, dtype):
    cuts = cuts_for(Target.of(bench.device), heads, dtype)
    return lay_out(HostLayout(Step.of(spans, BLOCK_SIZE), cuts), bench.device)


def slots(blocks, positions):
    return [RESERVED_BLOCKS + blocks[at // BLOCK_SIZE] for at in positions], [
        at % BLOCK_SIZE for at in positions
    ]


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (Heads(4, 2, 64), "rotary"), (Heads(7, 1, 80), "rotary norm"), (Heads(20, 20, 96), "clip"),
        (Heads(8, 2, 128), "rotary norm clip"), (Heads(3, 3, 256), ""), (Heads(0, 5, 20), ""),
    ],
    ids=str,
)  # fmt: skip
def test_rotary_and_cache_write(bench, dtype, heads, options):
    spans, blocks = step_of([(0, 1), (14, 3), (33, 1)])
    turning, half = heads.queries + heads.keys, heads.size // 2
    x = bench.random(5, (turning + heads.keys) * heads.size, dtype=dtype)
    cache = bench.blank((2, blocks, BLOCK_SIZE, heads.keys, heads.size), dtype)
    norm = Norm(bench.random(turning, heads.size), 0.1) if "norm" in options else None
    rotary = Rotary(bench.random(34, heads.size), norm) if "rotary" in options else None
    clip = 0.9 if "clip" in options else 0

    expected, expected_cache = exact(x).view(5, -1, heads.size).clamp(-(clip or 99), clip or 99), exact(cache)
    places = [(span, span.start + at) for span in spans for at in range(len(span.tokens))]
    for row, (span, position) in zip(expected, places, strict=True):
        own = row[:turning]
        if norm:
            own *= exact(norm.weight) / (own.square().mean(1, keepdim=True) + 0.1).sqrt()
        if rotary:
            turned = torch.complex(*own.split(half, 1)) * torch.complex(
                *exact(rotary.angles)[position].split(half)
            )
            own[:] = torch.cat([turned.real, turned.imag], 1)
        (block,), (slot,) = slots(span.block_table, [position])
        expected_cache[:, block, slot] = row[heads.queries :].view(2, heads.keys, heads.size)

    bench.kernels.store(
        x, cache, lay_out(HostLayout(Step.of(spans, BLOCK_SIZE)), bench.device).rows, heads, rotary, clip
    )
    check(x, expected.flatten(1))
    check(cache, expected_cache)


@pytest.mark.parametrize("form", ["triton", "torch"])
@pytest.mark.parametrize("heads", [Heads(1, 1, 20), Heads(3, 3, 96)], ids=str)
def test_block_copies_change_only_their_targets(bench, dtype, heads, form, monkeypatch):
    cache = bench.random(3, 2, 7, BLOCK_SIZE, heads.keys, heads.size, dtype=dtype)
    monkeypatch.setattr(forms, "_COPIED_AT_ONCE", 3 * cache[:, :, 0].nbytes)
    expected = cache[:, :, [4, 1, 2, 6, 4, 4, 6]]
    copy_blocks = bench.kernels.copy_blocks if form == "triton" else forms.copy_blocks
    copy_blocks(cache, bench.place(torch.tensor([(4, 0), (4, 4), (6, 3), (4, 5)])))
    assert torch.equal(cache, expected)


# A new token, drafted tokens, a first token, a whole prompt and a later chunk.
MIXED = [(37, 1), (62, 5), (0, 1), (0, 21), (50, 19)]
FEW_AND_LONG = [(300, 2)]  # its keys are split
ATTENTION = {
    **{f"size-{size}": (Heads(2, 1, size), {}, MIXED) for size in (20, 64, 80, 96, 128, 256)},
    "own-keys": (Heads(3, 3, 64), {}, MIXED),
    "seven-share": (Heads(14, 2, 64), {}, MIXED),
    "many-share": (Heads(24, 1, 64), {}, [(17, 2), (3, 9)]),
    "window-9": (Heads(4, 2, 64), {"window": 9}, MIXED),
    "window-70": (Heads(2, 1, 64), {"window": 70}, [(200, 1), (100, 80)]),
    "alibi": (Heads(4, 2, 64), {"slopes": True}, MIXED),
    "softcap": (Heads(4, 2, 64), {"softcap": 0.7}, MIXED),
    "t5-decoder": (Heads(2, 2, 64), {"bias": 12}, MIXED),
    "t5-encoder": (Heads(2, 2, 64), {"bias": 12, "kind": "full"}, [(0, 1), (0, 6), (0, 75)]),
    "cross": (Heads(2, 2, 64), {"kind": "cross"}, MIXED),
    "split": (Heads(4, 2, 80), {}, FEW_AND_LONG),
    "split-alibi": (Heads(2, 2, 128), {"slopes": True}, FEW_AND_LONG),
    "split-window": (Heads(2, 1, 64), {"window": 129}, [(383, 8)]),
    "split-unevenly": (Heads(1, 1, 64), {"bias": 128}, [(2200, 1), (255, 3), (5, 1)]),
    "split-chunk": (Heads(2, 1, 64), {}, [(505, 12)]),
    "split-among-short": (Heads(4, 2, 64), {}, [(20, 1), (700, 2), (9, 1), (400, 1), (0, 10), (140, 1)]),
    "split-many-share": (Heads(24, 1, 64), {}, [(3, 1), (270, 1)]),
    "split-cross": (Heads(1, 1, 64), {"kind": "cross"}, [(0, 1)]),
}


def check_attention(bench, dtype, heads, options, extents):
    options = dict(options)
    if "slopes" in options:
        options["slopes"] = bench.random(heads.queries).abs_().mul_(0.1)
    if "bias" in options:
        options["bias"] = bench.random(heads.queries, 2 * options["bias"] + 1)
    attention, crosses = Attention(heads, heads.size**-0.5, **options), options.get("kind") == "cross"
    spans, blocks = step_of(extents, [270, 1, 16, 33, 5][: len(extents)] if crosses else None)
    rows, width = sum(len(span.tokens) for span in spans), heads.queries * heads.size
    x = bench.random(rows, width + (0 if crosses else 2 * heads.keys * heads.size), dtype=dtype)
    x[:, width:] = torch.nan
    cache = torch.full((2, blocks, BLOCK_SIZE, heads.keys, heads.size), torch.nan, dtype=dtype)

    queries, expected = iter(exact(x)[:, :width].view(rows, heads.queries, heads.size)), []
    for span in spans:
        length = span.encoder_length if crosses else span.start + len(span.tokens)
        pairs = torch.randn(2, length, heads.keys, heads.size).to(dtype)
        cache[:, *slots(span.encoder_table if crosses else span.block_table, range(length))] = pairs
        keys, values = exact(pairs).repeat_interleave(heads.queries // heads.keys, 2)
        for position in range(span.start, span.start + len(span.tokens)):
            scores = torch.einsum("hd,nhd->hn", next(queries), keys) * attention.scale
            if attention.softcap:
                scores = attention.softcap * (scores / attention.softcap).tanh()
            distances = torch.arange(length) - position
            if attention.slopes is not None:
                scores += exact(attention.slopes)[:, None] * distances
            if attention.bias is not None:
                reach = attention.bias.shape[1] // 2
                scores += exact(attention.bias)[:, distances.clamp(-reach, reach) + reach]
            if attention.kind == "causal":
                scores[:, (distances > 0) | (distances <= -(attention.window or length))] = -torch.inf
            expected.append(torch.einsum("hn,nhd->hd", scores.softmax(1), values).flatten())

    step, cache = layout_of(bench, spans, heads, dtype), bench.place(cache)
    for _ in range(
        2 if len(extents) == 1 else 1
    ):  # a split launch must leave its counters ready for the next
        out = bench.blank((rows, width), dtype)
        for group in filter(None, [step.decode, step.prefill]):
            bench.kernels.decode_attention(out, x, cache, group, attention)
        check(out, torch.stack(expected))


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(bench, device, case):
    check_attention(bench, runnable(DTYPES[1 + len(case) % 2], device), *ATTENTION[case])


@pytest.mark.parametrize("case", ["size-80", "window-9", "t5-encoder", "split"])
def test_attention_without_tensor_cores(bench, case):
    check_attention(bench, F32, *ATTENTION[case])


def test_attention_over_a_block_table_that_is_off_by_one_fails(bench, off_by_one):
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        check_attention(bench, F16, *ATTENTION["size-64"])


def quantized(bench, kind, shape, dtype):
    """A weight, and its values by bitsandbytes' own reading."""
    weight, bitsandbytes = torch.randn(shape).to(bench.device, dtype), import_bitsandbytes().functional
    ours = quantize(weight, kind)
    if kind == "int8":
        values = bitsandbytes.int8_vectorwise_dequant(ours.levels, ours.scales[:, 0] * 127)
        assert (values - weight).abs().max() <= ours.scales.max() * 0.57
    else:
        theirs = bitsandbytes.quantize_4bit(weight, blocksize=64, compress_statistics=True, quant_type=kind)
        theirs[1].dtype = F32
        values = bitsandbytes.dequantize_4bit(*theirs)
    parts = (ours.levels, ours.scales, ours.codes)
    return type(ours)(kind, *(None if part is None else bench.place(part) for part in parts)), exact(values)


@pytest.mark.parametrize(
    ("kind", "shape", "heights"),
    [
        ("int8", (37, 88), (1, 17)), ("nf4", (13, 192), (3, 130)), ("nf4", (128, 64), (40,)),
        ("int8", (6, 1100), (16, 129)), ("nf4", (6, 1088), (1, 32, 64)),  # tiles of rows, split
        ("int8", (8, 8200), (1,)), ("nf4", (3, 8256), (1, 1)),  # one row, split, on the same counters again
        ("int8", (5, 90), (1, 17)), ("int8", (5, 88), (1025,)),  # widened for torch
    ],
    ids=str,
)  # fmt: skip
def test_quantized_products(bench, dtype, kind, shape, heights):
    weight, values = quantized(bench, kind, shape, dtype)
    for rows in heights:
        x = bench.random(rows, shape[1], dtype=dtype)
        check(bench.kernels.quantized_linear(x, weight, bench.kernels.dequantize), exact(x) @ values.T)


@pytest.mark.parametrize("group", [32, 96, 192])
@pytest.mark.parametrize("saved", [False, True], ids=["own", "zero points"])
def test_int4_products(bench, dtype, group, saved):
    levels, scales = torch.randint(16, (37, 192), dtype=torch.uint8), torch.rand(37, 192 // group) / 64
    zeros = torch.randint_like(scales, 16) if saved else 8 + 0 * scales
    values = (levels - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    parts = (levels, scales, zeros) if saved else (levels, scales)
    weight = int4(*(part.to(bench.device) for part in parts))
    torch.testing.assert_close(exact(bench.kernels.dequantize(weight, F32)), exact(values))
    for rows in (1, 70):
        x = bench.random(rows, 192, dtype=dtype)
        check(bench.kernels.quantized_linear(x, weight, bench.kernels.dequantize), exact(x) @ exact(values).T)


@pytest.mark.parametrize("kind", ["int8", "zero points", "fp8"])
@pytest.mark.parametrize("group", [32, 192])
def test_saved_eight_bit_weights_keep_their_values(bench, dtype, kind, group):
    parts, values = eight_bits(kind, (37, 192), group)
    weight = Quantized(parts.pop("format"), **{name: bench.place(part) for name, part in parts.items()})
    assert torch.equal(exact(bench.kernels.dequantize(weight, F32)), exact(values))
    for rows in (1, 17):
        x = bench.random(rows, 192, dtype=dtype)
        check(bench.kernels.quantized_linear(x, weight, bench.kernels.dequantize), exact(x) @ exact(values).T)


def test_nf4_widens_to_the_very_values_that_bitsandbytes_gives(bench):
    weight, values = quantized(bench, "nf4", (37, 1088), F16)
    assert torch.equal(exact(bench.kernels.dequantize(weight, F32)), values)
    assert torch.equal(exact(forms.dequantize(weight, F32)), values)


@pytest.mark.parametrize(
    ("inputs", "outputs", "parts", "adapters"),
    [
        (88, 40, [(0, 40, 4)], [1]),
        (1100, 300, [(0, 100, 8), (200, 100, 20)], [2, 0, 1, 1, 2]),
        (64, 176, [(16, 88, 16), (104, 40, 16), (144, 32, 3)], [3] * 18 + [0, 1, 2, 3, 4] + [0] * 10),
    ],
)
def test_lora_reads_only_each_row_s_own_adapter(bench, dtype, inputs, outputs, parts, adapters):
    count = max(adapters) + 2  # the last is nobody's, and like the base's it is poison
    updates = [
        LowRank(column, *(torch.randn(count, rank, size).to(dtype).float() / 4 for size in (inputs, width)))
        for column, width, rank in parts
    ]
    lora = forms.Lora.fuse(updates, outputs, lambda tensor: bench.place(tensor.to(dtype)))
    lora.down[[0, -1]], lora.up[[0, -1]] = torch.nan, torch.nan
    x, out = (bench.random(len(adapters), width, dtype=dtype) for width in (inputs, outputs))
    expected = exact(out)
    for (row, adapter), update in itertools.product(enumerate(adapters), updates):
        change = exact(update.down[adapter]) @ exact(x[row]) @ exact(update.up[adapter])
        expected[row, update.column :][: len(change)] += change * bool(adapter)
    bench.kernels.add_lora(out, x, lora, bench.place(torch.tensor(adapters)))
    check(out, expected)
