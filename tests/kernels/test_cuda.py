"""The engine on a GPU against transformers on the same one, with random weights and no network."""

import gc

import pytest
import torch
from peft import PeftModel

import sagegen
from benchmarks.shapes import SHAPES, save_random, sixteen_bits
from sagegen.kernels.interface import Attention, Heads
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch.graphs import CudaCapture, Graph
from sagegen.kernels.torch.layout import HostLayout, lay_out
from sagegen.kernels.triton.attention import PagedAttention, cuts_for
from sagegen.kernels.triton.target import Target
from sagegen.models.device import GPU_MARGIN, free_memory
from support import adapters, oracle
from support.oracle import Oracle
from support.pending import check_pending_beams
from support.rig import Rig

DEVICE = torch.device("cuda:0")
ON_GPU = {"device": str(DEVICE), "cache_memory": "1GB"}
NAMES = ("flan-t5-xl", "Llama-2-7B", "MPT-7B")
pytestmark = pytest.mark.gpu


def numbers(length):
    return " ".join(str(3 + (7 * n + length) % 200) for n in range(length))


PROMPTS = [numbers(length) for length in (3, 40, 700)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The real widths, with two layers."""
    assert torch.cuda.is_available(), "torch sees no GPU"
    folders = {name: tmp_path_factory.mktemp(name) for name in NAMES}
    for name in NAMES:
        layers = {"num_layers" if "t5" in name else "num_hidden_layers": 2}
        save_random(folders[name], SHAPES[name] | layers, DEVICE)
    return folders


@pytest.fixture(autouse=True)
def memory_given_back():
    """What a test held stays in torch's cache, where the next would not find it free."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def ballast():
    """Leaves 4 GiB of the GPU free."""
    held = torch.empty(free_memory(DEVICE) - (4 << 30), dtype=torch.uint8, device=DEVICE)
    yield
    del held


@pytest.fixture
def replayed(monkeypatch):
    """The shape of each graph that runs."""
    shapes = []
    run = Graph.run

    def watched(self, *step):
        shapes.append(self.padding.shape)
        return run(self, *step)

    monkeypatch.setattr(Graph, "run", watched)
    return shapes


def check_while_requests_join(folder, judge, tolerance, **settings):
    with Rig(folder, **ON_GPU, **settings) as rig:
        handles = []
        for prompt in PROMPTS:
            handles.append(rig.add(prompt, max_new_tokens=20, temperature=1.0))
            rig.step(3)
        rig.finish()
        assert rig.runner.notes == []
    for prompt, handle in zip(PROMPTS, handles, strict=True):
        expected = judge.logits(prompt, handle.tokens)
        assert (handle.logits - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_transformers(name, folders):
    judge = Oracle(folders[name], oracle.load(folders[name], device_map=DEVICE))
    plain = {"kernels": "triton", "cuda_graphs": False, "overlap": False}
    for settings in ({"kernels": "triton"}, plain, {"kernels": "torch"}, {"kernels": "auto"}):
        check_while_requests_join(folders[name], judge, 0.05, **settings)
    check_while_requests_join(folders[name], judge, 1e-3, kernels="triton", dtype="float32")


@pytest.mark.parametrize("name", ["flan-t5-xl", "Llama-2-7B"])
def test_encoder_and_mixed_steps_replay_graphs_and_equal_transformers(name, folders, replayed):
    judge = Oracle(folders[name], oracle.load(folders[name], device_map=DEVICE))
    with Rig(folders[name], **ON_GPU, kernels="triton", dtype="float32") as rig:
        replayed.clear()  # of their checks
        handles = {}
        for prompt in map(numbers, (12, 3, 130, 700, 45)):
            handles[prompt] = rig.add(prompt, min_new_tokens=12, max_new_tokens=12)
            rig.step(2)
        rig.finish()
        assert rig.runner.notes == []
    assert len(replayed) == len(rig.steps) + (len(handles) if "t5" in name else 0)
    assert len({shape.rows for shape in replayed if shape.prefill_pieces}) >= 4
    for prompt, handle in handles.items():
        expected = judge.logits(prompt, handle.tokens)
        assert (handle.logits - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("graphs", [False, True], ids=["plain", "graphs"])
@pytest.mark.parametrize(
    ("name", "kernels"), [("flan-t5-xl", "triton"), ("Llama-2-7B", "triton"), ("Llama-2-7B", "torch")]
)
def test_pending_beams_equal_those_resolved_on_the_host(name, kernels, graphs, folders):
    with Rig(folders[name], **ON_GPU, kernels=kernels, dtype="float32", cuda_graphs=graphs) as rig:
        for with_prompt in (False, True):
            check_pending_beams(rig.runner, "t5" in name, with_prompt, tolerance=1e-3)
        assert rig.runner.notes == []


@pytest.mark.parametrize("name", ["flan-t5-xl", "Llama-2-7B"])
def test_overlapped_searches_that_join_at_different_steps_equal_transformers(name, folders):
    judge = Oracle(folders[name], oracle.load(folders[name], device_map=DEVICE))
    beams = {"num_beams": 4, "min_new_tokens": 20, "max_new_tokens": 20}  # past the end of a block
    with Rig(folders[name], **ON_GPU, kernels="triton", dtype="float32") as rig:
        handles = {}
        for prompt in map(numbers, (3, 15, 40)):
            handles[prompt] = rig.add(prompt, **beams)
            rig.step(3)
        rig.finish()
    assert any(step.pending and step.pending.parents is not None for step in rig.steps)
    for prompt, handle in handles.items():
        assert handle.all_tokens == judge.generate(prompt, **beams)


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_quantized_weights_under_a_lora_equal_peft_on_bitsandbytes_values(kind, folders, tmp_path):
    base = folders["Llama-2-7B"]
    adapters.save(tmp_path, base, lora_alpha=0.4)
    quantizing = oracle.bitsandbytes(kind) | {"device_map": DEVICE, "dtype": sixteen_bits(DEVICE)}
    judge = Oracle(
        base, PeftModel.from_pretrained(oracle.load_widened(base, **quantizing), tmp_path).to(DEVICE)
    )
    for kernels in ("triton", "torch"):
        check_while_requests_join(tmp_path, judge, 0.05, quantize=kind, kernels=kernels, runner="tuned")


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_graphs_are_captured_again_under_running_requests_as_adapters_come_and_go(kernels, folders, tmp_path):
    base, ran = folders["Llama-2-7B"], []
    settings = {"kernels": kernels, "dtype": "float32", "adapter_memory": "100MB"}
    with Rig(base, **ON_GPU, **settings) as rig:
        stays = rig.add(PROMPTS[1], min_new_tokens=20, max_new_tokens=20)
        for rank in (4, 24):
            rig.step(2)
            folder = adapters.save(tmp_path / str(rank), base, seed=rank, r=rank, lora_alpha=0.4)
            rig.adapters.add("a", folder)
            ran.append((folder, rig.add(PROMPTS[1], max_new_tokens=4, adapter_id="a")))
            rig.step(6)
            rig.adapters.remove("a")
        rig.finish()
        assert rig.runner.notes == []
    for folder, handle in [(None, stays), *ran]:
        model = oracle.load(base, device_map=DEVICE)
        judge = Oracle(base, PeftModel.from_pretrained(model, folder).to(DEVICE) if folder else model)
        expected = judge.logits(PROMPTS[1], handle.tokens)
        assert (handle.logits - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("name", ["flan-t5-xl", "Llama-2-7B"])
def test_penalties_sampling_and_beams_never_wait_for_the_stream(name, folders):
    judge = Oracle(folders[name], oracle.load(folders[name], device_map=DEVICE))
    beams = {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "max_new_tokens": 10}
    sampled = {"top_p": 0.9, "seed": 1, "top_n_tokens": 2, "frequency_penalty": 0.1, "max_new_tokens": 10}
    with sagegen.load(folders[name], **ON_GPU, dtype="float32", kernels="triton") as model:
        torch.cuda.set_sync_debug_mode("error")
        try:
            texts = [model.generate(PROMPTS[1], **case) for case in (beams, sampled, sampled)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert texts[0].strip() == judge.text(PROMPTS[1], **beams)
    assert texts[1] == texts[2]


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("name", ["flan-t5-xl", "Llama-2-7B"])
def test_the_longest_prompt_runs_beside_a_cache_that_takes_all_that_is_left(
    name, kernels, folders, ballast, caplog
):
    with sagegen.load(folders[name], device=str(DEVICE), kernels=kernels, max_batch_size=128) as model:
        prompts = [numbers(4000), *map(numbers, range(1, 32))]
        parameters = {"max_new_tokens": 8, "typical_p": 0.9, "do_sample": True}
        assert len(model.answer({"inputs": prompts, "parameters": parameters})) == 32
        assert torch.cuda.mem_get_info(DEVICE)[0] < 1 << 30
        free = free_memory(DEVICE)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(free - GPU_MARGIN // 2, dtype=torch.uint8, device=DEVICE)
    assert "failed" not in caplog.text


def test_split_keys_merge_to_the_same_bits_every_time():
    """The interpreter runs programs in turn, so only a GPU can show a race between them."""
    heads, attend = Heads(32, 8, 128), PagedAttention(Target.of(DEVICE), DEVICE)
    cache = torch.randn(2, 202, 16, 8, 128, device=DEVICE).half()
    cuts = cuts_for(Target.of(DEVICE), heads, torch.float16)
    step = lay_out(HostLayout(Step.of([Span(0, [0], 3000, list(range(200)))], 16), cuts), DEVICE)
    assert len(step.decode.pieces) > 1
    queries, outs = (
        torch.randn(2, 1, 4096, device=DEVICE).half(),
        torch.empty(2000, 1, 4096, device=DEVICE).half(),
    )
    for number, out in enumerate(outs):  # in turn, so that the last launch's shares would be wrong
        attend(out, queries[number % 2], cache, step.decode, Attention(heads, 0.1))
    assert (outs.unflatten(0, (-1, 2)) == outs[:2]).all() and not outs[0].equal(outs[1])


def test_after_an_invalidated_capture_the_gpu_works_as_before():
    x = torch.ones(4, device=DEVICE)
    with pytest.raises(RuntimeError):
        CudaCapture(DEVICE)(lambda: x.sum().item())
    assert torch.cuda.current_stream(DEVICE) == torch.cuda.default_stream(DEVICE)
    torch.cuda.empty_cache()
    assert torch.rand(4, device=DEVICE).max() < 1
    doubled, replay = CudaCapture(DEVICE)(lambda: 2 * x)
    x += 1
    replay()
    assert doubled.tolist() == [4] * 4
