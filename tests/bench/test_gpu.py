"""`make bench-gpu`, rehearsed on the CPU with tiny shapes."""

import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from benchmarks import gpu_busy, gpu_jobs, gpu_report
from benchmarks.children import Failed, Late, in_child
from benchmarks.gpu import Benchmark
from benchmarks.gpu_report import Machine, Served
from benchmarks.shapes import ALL_SHAPES, SHAPES, save_random, tiny

pytestmark = pytest.mark.integration
MACHINE = Machine("a card", "cuda", "bfloat16", {"measured": 460e9, "rated": 600e9})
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
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--cpu", *flags.split()]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_jobs_are_measured_and_a_peer_that_fails_ends_nothing_else(tmp_path):
    (tmp_path / "vllm.py").write_text(VLLM)
    failing = "flan-t5-base:vllm Llama-2-7B-nf4:vllm Llama-2-7B:vllm"
    working = "Llama-2-7B:sagegen Llama-2-7B:generate flan-t5-base:server opus-mt:profile"
    out = bench(tmp_path, f"--report {tmp_path}/report.md --only {failing} {working}")
    assert out == (tmp_path / "report.md").read_text()
    for contender in ("sagegen", "generate"):
        cells = re.findall(rf"^\| {contender} \| [\d,.]+( \(\d+%\))? \|$", out, re.M)
        assert list(map(bool, cells)) == [True, False, False], out
    assert re.findall(r"^\| vllm \| (\w)", out, re.M)[1] == "f"
    assert "- flan-t5-base:vllm: ValueError: no such architecture" in out
    assert "- Llama-2-7B-nf4:vllm: its process died with status 7" in out
    assert "- Llama-2-7B:vllm: float32; mixed: MemoryError: no room for a batch\n" in out
    assert re.search(r"- Llama-2-7B:sagegen: .* runner llama", out)
    assert re.search(r"handler \| 30.00 \| [\d.]+ \| (met|missed)", out)
    assert re.findall(r"^\| flan-t5-base \| (\w+) \| 8 \| [1-9]", out, re.M) == ["streamed", "whole", "top_p"]
    assert re.findall(r"^## opus-mt:profile, 32 steps of (\d) rows", out, re.M) == ["4", "8"]
    assert "| sagegen-engine, " in out and "beam_search.py" in out
    assert "chatter" not in out and "not finished" not in out


def run_jobs(outcomes, seconds=3600, seconds_each=180):
    """`outcomes` maps each job to the finding that it yields, or to the exception that it raises."""

    def run_job(job, deadline):
        if isinstance(outcomes[job], Exception):
            raise outcomes[job]
        yield outcomes[job]

    benchmark = Benchmark(outcomes, MACHINE)
    benchmark.run(run_job, time.monotonic() + seconds, seconds_each)
    return benchmark


@pytest.mark.parametrize("outcome", [Failed("died"), Late("stopped"), {"mixed": "out of memory"}], ids=repr)
def test_the_run_fails_with_a_job_of_sagegen_s_but_not_with_a_peer_s(outcome):
    good = {"Llama-2-7B:sagegen": {"mixed": 1.0}}
    assert run_jobs({"MPT-7B:generate": outcome} | good).problem() is None
    problem = run_jobs({"MPT-7B:sagegen": outcome} | good).problem()
    assert problem == "These jobs of sagegen's failed: MPT-7B:sagegen"


def test_what_the_run_has_no_time_for_is_named_with_the_command_that_runs_it():
    outcomes = {"Llama-2-7B:sagegen": {"mixed": 1.0}, "opus-mt:server": Late("stopped")}
    benchmark = run_jobs(outcomes, seconds=100)
    assert benchmark.problem() is None
    assert benchmark.report().endswith("on_gpu.py bench --seconds 86400 --each 3600 --only opus-mt:server\n")
    assert run_jobs(outcomes, seconds=0).problem() == "No job of sagegen's was finished."


def test_each_finding_is_on_disk_before_its_job_goes_on(tmp_path):
    reports = []

    def run_job(job, deadline):
        yield {"mixed": 123.0}
        reports.append((tmp_path / "report.md").read_text())

    Benchmark(["MPT-7B:sagegen"], MACHINE, tmp_path / "report.md").run(run_job, time.monotonic() + 100, 100)
    assert "| sagegen | 123.0 |" in reports[0]


def test_the_busy_share_is_the_mean_of_the_readings(monkeypatch):
    monkeypatch.setattr(gpu_busy, "SETTLING_SECONDS", 0)
    readings = []
    enough = threading.Event()

    def read():
        readings.append(1 / (1 + len(readings)))
        if len(readings) == 2:
            enough.set()
        return readings[-1]

    with gpu_busy.BusyMeter(read) as meter:
        enough.wait()
    assert meter.share() == pytest.approx(sum(readings) / len(readings))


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


def test_targets_follow_from_the_figures():
    findings = {
        "Llama-2-7B:sagegen": {"single": 40.0, "mixed": 600.0, "step bytes": 10e9},
        "Llama-2-7B-nf4:sagegen": {"single": 79.0, "step bytes": 3e9},
        "Llama-2-7B:generate": {"mixed": "out of memory"},
        "flan-t5-base:server": {
            "streamed": Served(256, 9000.0, 0.86, 1e-4, 0.1),
            "whole": Served(256, 9000.0, 0.5, 1e-4, 0.1),
        },
    }
    verdicts = re.findall(r"\| (\S*) \| (met|missed|not measured) \|", gpu_report.render(findings, MACHINE))
    assert verdicts == [
        ("87.0%", "met"), ("66.7%", "missed"), ("1.98", "missed"), ("86.0%", "met"), ("", "not measured")
    ]  # fmt: skip


@pytest.mark.parametrize("name", ALL_SHAPES)
def test_a_random_checkpoint_is_whole_and_finite_in_float16(name, tmp_path):
    tokenizer = save_random(tmp_path, tiny(ALL_SHAPES[name]), "cpu")
    auto_class = AutoModelForCausalLM if name.endswith("B") else AutoModelForSeq2SeqLM
    model, loading = auto_class.from_pretrained(tmp_path, dtype=torch.float16, output_loading_info=True)
    assert not any(loading.values())
    is_tied = torch.equal(model.lm_head.weight, model.get_input_embeddings().weight)
    assert is_tied == (name in ("MPT-7B", "opus-mt", "Llama-3.2-1B"))
    tokens = tokenizer("0 10 201 12", return_tensors="pt").input_ids
    assert tokens.tolist() == [[0, 10, 201, 12]]
    assert model(tokens, labels=tokens).logits.isfinite().all()


def test_a_step_reads_quantized_layers_and_a_plain_head(tmp_path):
    save_random(tmp_path, tiny(SHAPES["Llama-2-7B"]), "cpu")
    widths = gpu_jobs._widths(gpu_jobs.Setup(tmp_path, "int8", "cuda", "float16"))
    layers, head = 3 * (4 * 64 * 64 + 3 * 64 * 128 + 2 * 64), 256 * 64 + 64
    assert gpu_jobs._step_bytes(tmp_path, widths) == layers + 2 * head
