"""`make bench-gpu`, rehearsed on the CPU with tiny shapes."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks import gpu_jobs, gpu_report
from benchmarks.children import Late, in_child
from benchmarks.shapes import SHAPES, save_random, tiny

pytestmark = pytest.mark.integration
VLLM = """
import os
from types import SimpleNamespace as SamplingParams

class LLM:
    def __init__(self, model, quantization, **options):
        assert os.environ["VLLM_NO_USAGE_STATS"] == os.environ["HF_HUB_OFFLINE"] == "1"
        print("chatter")
        if "t5" in model:
            raise ValueError("no such architecture")
        if quantization:
            os._exit(7)

    def generate(self, prompts, wanted, use_tqdm):
        if len(prompts) > 1:
            raise MemoryError("no room for a batch")
        return [SamplingParams(outputs=[SamplingParams(token_ids=[0] * wanted[0].max_tokens)])]
"""


def bench(peers, flags):
    """`peers` is a folder of modules that stand in for the real ones."""
    path = os.pathsep.join([str(peers), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"}  # compiling would take a minute
    command = [sys.executable, "-m", "benchmarks.gpu", "--cpu", *flags.split()]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_contenders_are_measured_and_one_that_fails_ends_nothing_else(tmp_path):
    (tmp_path / "vllm.py").write_text(VLLM)
    failing = "flan-t5-xl:vllm Llama-2-7B-nf4:vllm Llama-2-7B:vllm"
    out = bench(tmp_path, f"--only {failing} Llama-2-7B:sagegen Llama-2-7B:generate Llama-2-7B:compiled")
    for contender in ("sagegen", "generate", "compiled"):
        cells = re.findall(rf"^\| {contender} \|  \|  \| [\d,.]+( \(\d+%\))? \|$", out, re.M)
        assert list(map(bool, cells)) == [True, False, False], out
    assert re.findall(r"^\| vllm \| - \| - \| (-|\d)", out, re.M)[1] == "-"
    assert "- flan-t5-xl:vllm: ValueError: no such architecture" in out
    assert "- Llama-2-7B-nf4:vllm: its process died with status 7" in out
    assert "- Llama-2-7B:vllm: float32; mixed: MemoryError: no room for a batch\n" in out
    assert re.search(r"- Llama-2-7B:sagegen: .* runner llama", out)
    assert re.search(r"handler, mixed load \| 20.00 \| [\d.]+ \| (met|missed)", out)
    assert "chatter" not in out and "did not fit" not in out


def test_what_overruns_is_named_with_the_flag_that_runs_it(tmp_path):
    (tmp_path / "vllm.py").write_text("import time; time.sleep(3600)")
    out = bench(tmp_path, "--each 2 --only Llama-2-7B:vllm")
    assert "- Llama-2-7B:vllm: stopped at its deadline" in out
    assert out.endswith('--only Llama-2-7B:vllm"\n')
    assert out.count("not measured") == 4


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_late_child_keeps_its_findings_and_leaves_no_process():
    def work():
        yield subprocess.Popen(["sleep", "3600"]).pid
        time.sleep(3600)

    findings = in_child("fork", time.monotonic() + 3, work)
    grandchild = psutil.Process(next(findings))
    with pytest.raises(Late):
        next(findings)
    _, left = psutil.wait_procs([grandchild], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_targets_follow_from_the_figures(capsys):
    findings = {
        "Llama-2-7B:sagegen": {"single": 40.0, "mixed": 600.0, "step bytes": 10e9},
        "Llama-2-7B-nf4:sagegen": {"single": 79.0, "step bytes": 3e9},
        "Llama-2-7B:generate": {"mixed": 25.0},
        "Llama-2-7B:torch": {"mixed": "out of memory"},
    }
    gpu_report.show(findings, {"measured": 480e9, "rated": 600e9})
    verdicts = re.findall(r"\| (\S*) \| (met|missed|not measured) \|", capsys.readouterr().out)
    assert verdicts == [
        ("83.3%", "met"), ("66.7%", "missed"), ("1.98", "missed"), ("24.00", "met"), ("", "not measured")
    ]  # fmt: skip


@pytest.mark.parametrize("name", SHAPES)
def test_a_random_checkpoint_is_whole_and_finite_in_float16(name, tmp_path):
    tokenizer = save_random(tmp_path, tiny(SHAPES[name]), "cpu")
    auto_class = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
    model, loading = auto_class.from_pretrained(tmp_path, dtype=torch.float16, output_loading_info=True)
    assert not any(loading.values())
    assert torch.equal(model.lm_head.weight, model.get_input_embeddings().weight) == (name == "MPT-7B")
    tokens = tokenizer("0 10 201 12", return_tensors="pt").input_ids
    assert tokens.tolist() == [[0, 10, 201, 12]]
    assert model(tokens, labels=tokens).logits.isfinite().all()


def test_a_step_reads_quantized_layers_and_a_plain_head(tmp_path):
    save_random(tmp_path, tiny(SHAPES["Llama-2-7B"]), "cpu")
    widths = gpu_jobs._widths(gpu_jobs.Setup(tmp_path, "int8", "cuda", "float16"))
    layers, head = 3 * (4 * 64 * 64 + 3 * 64 * 128 + 2 * 64), 256 * 64 + 64
    assert gpu_jobs._step_bytes(tmp_path, widths) == layers + 2 * head
