"""How a step reaches the device: its pieces of attention, and what is still pending."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import weightless
from benchmarks.trace import Trace
from sagegen.kernels.step import Pending, Span, Step
from sagegen.kernels.torch import attention
from sagegen.kernels.torch.layout import RESERVED_BLOCKS, HostLayout, lay_out
from sagegen.kernels.torch.ops import TorchOps
from sagegen.kernels.torch.pieces import MAX_PARTS, PARTS, Cut
from sagegen.kernels.triton import trials
from support import tiny
from support.graphs import Captures, use_kernels
from support.pending import check_pending_beams
from support.rig import Rig


@pytest.mark.parametrize("graphs", [False, True], ids=["plain", "graphs"])
@pytest.mark.parametrize(("form", "family"), [("torch", "llama"), ("torch", "t5"), ("triton", "llama")])
def test_pending_beams_equal_those_resolved_on_the_host(form, family, graphs, tmp_path, monkeypatch):
    captures = Captures()
    kernels = use_kernels(monkeypatch, form, captures if graphs else None, batch=16)
    least = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    sizes = least if form == "triton" else {}
    with Rig(tiny.save(tmp_path, family, **sizes)) as rig:
        for with_prompt in (False, True):
            kernels._cache[:, :, RESERVED_BLOCKS : RESERVED_BLOCKS + 20] = torch.nan  # from earlier owners
            check_pending_beams(rig.runner, family == "t5", with_prompt)
    assert not graphs or captures.replayed >= captures.captured + 6


def test_a_step_with_pending_beams_is_one_upload_and_reads_nothing_back():
    """A tensor on the meta device has no values, so reading one raises."""
    spans = [Span(row, [0], 20, [2 * row, 2 * row + 1], pending=row) for row in range(256)]
    on_device = torch.empty(256, dtype=torch.int64, device=weightless.META)
    step = Step.of(spans, 16, Pending(on_device, 0, on_device))
    with Trace() as trace:
        layout = lay_out(HostLayout(step), weightless.META)
    assert len(trace._uploads) == 1 and trace.launches <= 12 and len(layout.copies) == 256


@given(st.lists(st.integers(1, 300) | st.integers(1, 100_000), min_size=1, max_size=40), st.integers(0, 90))
def test_pieces_cover_each_run_and_stay_within_the_bounds_that_memory_is_sized_by(keys, spare):
    cut = Cut(rows=1, least_keys=128, spare=spare)
    runs = np.array([(row, 1) for row in range(len(keys))])
    pieces = cut.pieces(runs, np.array(keys))
    assert len(pieces) <= cut.most_pieces(len(runs))
    assert (pieces[2 * spare :, PARTS] == 1).all() and pieces[:, PARTS].max() <= MAX_PARTS
    firsts = [piece for piece in pieces.tolist() if piece[2] == 0]
    assert sorted(row for row, *_ in firsts) == list(range(len(keys)))
    assert pieces.tolist() == [[row, 1, part, parts] for row, _, _, parts in firsts for part in range(parts)]


def test_torch_s_attention_keeps_off_cudnn_and_leaves_it_to_other_code(tiny_llama, monkeypatch):
    allowed = []
    plain = attention.scaled_dot_product_attention

    def watched(*arguments, **keywords):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return plain(*arguments, **keywords)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    with Rig(tiny_llama, kernels="torch") as rig:
        rig.run("Why?", max_new_tokens=1)
    assert set(allowed) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_gpu_s_trials_stay_within_the_positions_of_a_seq2seq_model_and_prefill_its_decoder(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(trials, "INTERPRETED", False)
    prefilled = set()
    kernels = use_kernels(monkeypatch, "triton")
    kernels.forms = type(kernels.forms)()  # all torch's, which raise beyond a table

    def watched(self, x, layer, own):
        if self._layout.prefill:
            prefilled.add(own.kind)
        return attend(self, x, layer, own)

    attend = TorchOps.attend
    monkeypatch.setattr(TorchOps, "attend", watched)
    with Rig(tiny.save(tmp_path, "marian", max_position_embeddings=512)):
        assert prefilled == {"full", "causal", "cross"}
