"""What the benchmark's models would take of a GPU: registers, shared memory, launches, traffic and memory."""

import gc
import json
import math
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

from benchmarks import trace, weightless
from benchmarks.kernel_times import kernel_times
from benchmarks.resources import CARDS
from benchmarks.shapes import NEWER_LAYERS, SHAPES, save_random, tiny
from sagegen.kernels.step import Span, Step
from sagegen.kernels.triton.target import Target
from sagegen.models import device as devices
from sagegen.models import tuned_runner as tuned
from sagegen.models.memory import sampler_bytes
from sagegen.settings import Settings
from support import ROOT
from support.environments import environment

T4_BYTES = int(14.3 * 2**30)  # what a T4 has free beside CUDA's context


def compiled(python, capability, *options):
    command = [python, "-m", "benchmarks.resources", str(capability), "--json", *options]
    kernels = json.loads(
        subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    )
    assert [one for one in kernels if one["shared bytes"] > CARDS[capability][0] * 1024] == []
    assert [one for one in kernels if one["late"]] == []
    return kernels


IN_CI = ("3.2", 86)  # the stock image on an A10G. Each takes a minute


@pytest.mark.cards
@pytest.mark.parametrize(
    ("version", "capability"),
    [
        pytest.param(version, card, marks=[pytest.mark.integration] * ((version, card) == IN_CI))
        for version in ("3.2", "newest")
        for card in CARDS
        if card < 100 or version != "3.2"
    ],
)
def test_every_kernel_compiles_at_start_within_the_card_s_shared_memory_with_no_spills(version, capability):
    python = environment("stock-image") if version == "3.2" else sys.executable
    kernels = compiled(python, capability)
    names = {"add_norm", "store", "paged_attention", "activate", "product", "dequantize", "shrink", "expand"}
    names |= {"copy_blocks", "survey", "shortlist", "pick"}
    assert {one["kernel"] for one in kernels} == names
    assert [one for one in kernels if one["spilled bytes"]] == []
    uses = {one["tensor cores"] for one in kernels if one["kernel"] == "paged_attention"}
    assert uses == {capability >= 80 or version == "3.2"}
    if capability == 75:  # the least shared memory
        compiled(python, capability, "--others")
    if (version, capability) != IN_CI:
        saved = compiled(python, capability, "--saved")
        assert {one["spilled bytes"] for one in saved if one["model"] == "MXFP4"} == {0}
        assert [one for one in compiled(python, capability, "--newer") if one["spilled bytes"]] == []


@pytest.mark.integration
@pytest.mark.parametrize("rows", [1, 17, 32])
@pytest.mark.parametrize(("name", "layers", "most"), [("Llama-2-7B", 32, 10), ("flan-t5-xl", 24, 16)])
def test_a_decode_step_moves_little_more_than_it_needs_in_few_launches(name, layers, most, rows):
    launches, moved, needed = trace.decode_step(SHAPES[name], rows)
    assert needed <= moved <= 1.15 * needed
    assert launches <= most * layers


@pytest.mark.integration
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("name", NEWER_LAYERS)
def test_a_newer_model_s_decode_step_moves_little_more_than_it_needs(name, rows):
    _, moved, needed = trace.decode_step(NEWER_LAYERS[name], rows)
    assert needed <= moved <= 1.15 * needed


def test_the_trace_sees_the_copies_that_torch_s_attention_makes():
    _, moved, needed = trace.decode_step(SHAPES["Llama-2-7B"] | {"num_hidden_layers": 2}, 17, None)
    assert moved > 1.5 * needed


def test_a_step_copies_70_blocks_at_256_rows_in_one_launch_that_touches_only_them():
    two_layers = SHAPES["flan-t5-xl"] | {"num_layers": 1, "num_decoder_layers": 2, "num_heads": 4}
    launches, moved, needed = trace.block_copies(two_layers, rows=256, copies=70)
    assert launches == 1
    assert needed <= moved < 1.01 * needed


@pytest.mark.parametrize("key_heads", [32, 8])
def test_one_long_context_in_a_batch_is_split_and_an_even_batch_is_not(key_heads):
    shape = SHAPES["Llama-2-7B"] | {"num_key_value_heads": key_heads}
    assert trace.longest_program(shape, [200] * 15 + [4000] + [200] * 16) <= 512
    assert trace.longest_program(shape, [4000] * 128) == 4000


@pytest.mark.parametrize(("name", "quantize"), [("Llama-2-7B", "int8"), ("flan-t5-xl", "none")])
def test_the_benchmark_times_each_kernel_of_a_model_in_both_forms(name, quantize, tmp_path):
    save_random(
        tmp_path, tiny(SHAPES[name]) | {"num_layers" if "t5" in name else "num_hidden_layers": 1}, "cpu"
    )
    times = kernel_times(tmp_path, quantize, "cpu")
    names = {"add_norm", "store", "activate", "decode_attention", "prefill_attention", "copy_blocks"}
    assert {kernel for kernel, *_ in times} == names | ({"quantized_linear"} if quantize == "int8" else set())
    assert all(triton_ms > 0 and torch_ms > 0 for *_, triton_ms, torch_ms in times)


@pytest.mark.parametrize(("user_s_share", "last"), [(1.0, 14), (0.75, 12)])
def test_torch_s_limit_leaves_the_margin_as_other_users_of_the_gpu_come_and_go(
    user_s_share, last, monkeypatch
):
    gib, card, shares = 1 << 30, torch.device("cuda:0"), [user_s_share]
    monkeypatch.setattr(devices, "_first_shares", {})
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free + devices.GPU_MARGIN, 16 * gib))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 9 * gib)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: shares[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: shares.append(share))
    free = gib
    devices.free_memory(card)
    assert shares == [user_s_share]
    devices.keep_margin(card)
    assert shares[-1] == 10 / 16
    free = 5 * gib  # another process has left, and a second model loads
    devices.keep_margin(card)
    assert shares[-1] == last / 16


@pytest.fixture
def gpu(monkeypatch):
    """A card of `gpu.size` bytes, made of the meta device."""

    def free_at_peak(device, work):
        card.peak = card.held
        work()
        return fail_if_full()

    def fail_if_full():
        if card.peak > card.size:
            raise torch.OutOfMemoryError
        return card.size - card.peak

    monkeypatch.setattr(tuned, "free_memory", lambda _: card.size - card.held)
    monkeypatch.setattr(tuned, "free_at_peak", free_at_peak)
    with trace.Trace() as card, weightless.launching(lambda *_: None), weightless.fused_attention():
        card.size = T4_BYTES
        yield card


def runner_on(shape, target, **settings):
    config, weights = weightless.weights_of(shape, torch.float16, target)
    return tuned.TunedRunner(
        config, weights, Settings(**settings), weightless.plan_for(config, torch.float16), 1
    )


def span(before, length, encoded=0):
    own, encoder = (list(range(-(-tokens // 16))) for tokens in (before + length, encoded))
    return Span(0, [0] * length, before, own, 1, 0, encoder, encoded)


def step(*spans):
    return Step.of(spans, 16)


def shallow(gpu, name, *keys):
    """Two layers, on a card that lacks what the others would take."""
    shape = SHAPES[name] | dict.fromkeys(keys, 2)
    sizes = []
    for one in (SHAPES[name], shape):
        tensors = weightless.NoCheckpoint(AutoConfig.for_model(**one)).shapes.items()
        sizes.append(sum((4 if ".wo." in key else 2) * math.prod(size) for key, size in tensors))
    gpu.size -= sizes[0] - sizes[1]
    return shape


@pytest.mark.parametrize("target", [Target(75, 40), None], ids=["triton", "torch"])
@pytest.mark.parametrize("name", ["Llama-2-7B", "flan-t5-xl"])
def test_on_a_t4_the_cache_takes_what_the_largest_steps_leave(gpu, name, target):
    seq2seq = "t5" in name
    keys = ("num_layers", "num_decoder_layers") if seq2seq else ("num_hidden_layers",)
    runner = runner_on(shallow(gpu, name, *keys), target, max_batch_size=128)
    gpu.peak = gpu.held
    if seq2seq:
        runner.encode(step(span(0, 4096)))
        runner.forward(step(*[span(4000, 1, 4096)] * 32))
        runner.forward(step(*[span(4000, 1, 4096)] * 31, span(3500, 512, 4096)))  # after a preemption
    else:
        runner.forward(step(*[span(1000, 1)] * 31, span(0, 512)))
        runner.forward(step(*[span(4000, 1)] * 31, span(3500, 512)))
    spare = gpu.size - gpu.peak - sampler_bytes(128, runner.vocabulary)
    assert 0 < spare < 0.4e9 and runner.notes == []


def test_mpt_s_largest_step_grows_by_no_more_than_its_block_tables_with_the_window(gpu):
    gpu.size, peaks = 80 * 2**30, []
    for window in (2000, 32000):
        runner = runner_on(SHAPES["MPT-7B"] | {"n_layers": 1, "max_seq_len": window}, Target(86, 80))
        gpu.peak = gpu.held
        runner.forward(step(span(window - 512, 512)))
        peaks.append(gpu.peak - gpu.held)
    assert 0 < peaks[1] - peaks[0] <= 8 * 32000 // 16


def test_a_card_with_no_room_for_the_largest_step_is_refused_and_a_set_cache_that_leaves_none_is_named(gpu):
    shape = shallow(gpu, "Llama-2-7B", "num_hidden_layers")
    with pytest.raises(torch.OutOfMemoryError):  # which the loader explains
        runner_on(shape, Target(75, 40), max_step_tokens=40_000)
    gc.collect()
    assert "cache_memory leaves too little" in runner_on(shape, Target(75, 40), cache_memory="1.7GB").notes[0]
