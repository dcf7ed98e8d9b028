"""CUDA graphs, with a stand-in for their capture."""

import pytest
import torch

from sagegen.kernels.torch import graphs, layout
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.triton.kernels import TritonKernels
from support.graphs import Captures
from support.oracle import PROMPTS, Oracle, check_alone_and_in_a_crowd
from support.rig import Rig

CPU = torch.device("cpu")


def rig_with(monkeypatch, folder, captures, kind=TorchKernels, batch=8):
    kernels = kind(CPU, torch.float32, batch, captures)
    kernels.asynchronous = True
    monkeypatch.setattr("sagegen.models.loader.make_kernels", lambda *_: kernels)
    return Rig(folder, max_batch_size=batch)


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_t5"])
def test_graphs_are_all_captured_at_start_and_their_steps_equal_transformers(model, request, monkeypatch):
    folder, captures = request.getfixturevalue(model), Captures()
    with rig_with(monkeypatch, folder, captures) as rig:
        at_start = captures.captured, captures.replayed
        check_alone_and_in_a_crowd(rig, Oracle(folder))
        assert rig.runner.notes == []
    assert at_start == (16, 16) and captures.captured == 16
    assert captures.replayed - 16 > len(rig.steps) / 2


def test_triton_needs_one_graph_for_each_number_of_rows_whatever_the_lengths(tiny_llama, monkeypatch):
    captures, judge = Captures(), Oracle(tiny_llama)
    with rig_with(monkeypatch, tiny_llama, captures, TritonKernels, batch=12) as rig:
        handles = {prompt: rig.add(prompt, max_new_tokens=4) for prompt in PROMPTS[:2] + PROMPTS[4:]}
        rig.finish()
        assert rig.runner.notes == []
    assert (captures.captured, captures.replayed) == (5, 5 + 3)  # of 1, 2, 4, 8 and 12 rows
    for prompt, handle in handles.items():
        judge.check_greedy(prompt, handle)


def test_a_table_wider_than_torch_s_graphs_runs_plainly(tiny_llama, monkeypatch):
    captures, prompt = Captures(), " a b" * 520
    with rig_with(monkeypatch, tiny_llama, captures) as rig:
        Oracle(tiny_llama).check_greedy(prompt, rig.run(prompt, max_new_tokens=3))
    assert captures.replayed == captures.captured


def refuse(result, replay):
    raise RuntimeError("operation failed due to a previous error during capture")


def stale_inputs(monkeypatch):
    """The graph reads a copy of its inputs that no later step writes to."""
    monkeypatch.setattr(graphs, "lay_out", lambda spans, device, padding: layout.lay_out(
        spans, device, padding if spans else layout.Padding.on(device, padding.rows, padding.blocks)
    ))  # fmt: skip


def stale_masks(monkeypatch):
    monkeypatch.setattr(layout.Layout, "afresh", lambda self: self)


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        ({"change": refuse}, "previous error"),
        ({"change": lambda result, replay: lambda: None}, "differs"),
        ({"change": lambda result, replay: lambda: (replay(), result.add_(1))}, "differs"),
        (stale_inputs, "differs"),
        (stale_masks, "differs"),
    ],
    ids=["invalidated", "empty", "wrong", "stale-inputs", "stale-masks"],
)
def test_a_faulty_capture_falls_back_to_plain_steps(fault, note, tiny_llama, monkeypatch, caplog):
    captures = Captures(**(fault if isinstance(fault, dict) else fault(monkeypatch) or {}))
    with rig_with(monkeypatch, tiny_llama, captures) as rig:
        Oracle(tiny_llama).check_greedy("Hello", rig.run("Hello", max_new_tokens=5))
        assert len(rig.runner.notes) == 1 and note in rig.runner.notes[0]
    assert captures.captured == 1 and "CUDA graphs are off" in caplog.text


@pytest.mark.parametrize("when", [0, 1, 2], ids=["warming-up", "capturing", "checking"])
def test_a_shape_with_no_memory_runs_plainly_and_others_keep_their_graphs(when, tiny_llama, monkeypatch):
    def compute(self, forward, cache, forms, step):
        if len(step.rows) == 8 and not started:
            calls.append(step)
            if len(calls) % (when + 1) == 0:
                raise torch.OutOfMemoryError
        return plain(self, forward, cache, forms, step)

    plain, calls, started, captures = TorchKernels._compute, [], False, Captures()
    monkeypatch.setattr(TorchKernels, "_compute", compute)
    monkeypatch.setattr("sagegen.kernels.torch.attention._BYTES_AT_ONCE", 1)  # a query at a time
    with rig_with(monkeypatch, tiny_llama, captures) as rig:
        started, before = True, captures.replayed
        check_alone_and_in_a_crowd(rig, Oracle(tiny_llama))
        assert rig.runner.notes == ["some CUDA graphs, of up to 8 rows, found no memory"]
    assert captures.replayed > before + 10
