"""sagegen and its peers on a GPU, with random weights in real models' shapes. Needs no network."""

import argparse
import importlib.util
import multiprocessing
import os
import signal
import sys
import time
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import psutil

from benchmarks import gpu_jobs, gpu_profile, gpu_report, gpu_server
from benchmarks.children import Failed, Late, in_child
from benchmarks.gpu_jobs import CONTENDERS, Setup
from benchmarks.shapes import ALL_SHAPES, tiny
from sagegen import disk

MODELS = {name: (name, "none") for name in ALL_SHAPES} | {
    f"Llama-2-7B-{width}": ("Llama-2-7B", width) for width in ("int8", "nf4")
}
# What can be done with a model. Each takes a `Setup`, and yields its findings as it gets them.
KINDS = {name: partial(gpu_jobs.measure, build) for name, build in CONTENDERS.items()} | {
    "server": gpu_server.measure,
    "kernels": gpu_jobs.time_kernels,
    "profile": gpu_profile.profile,
}
OUR_KINDS = ("sagegen", "torch", "server", "kernels", "profile")  # when one of these fails, the run does
# What the targets need. Then beams, a large vocabulary under top_p, and each kernel beside torch.
FIRST = [
    "Llama-2-7B:sagegen", "flan-t5-base:server", "Llama-2-7B-nf4:sagegen", "Llama-2-7B:generate",
    "opus-mt:server", "Llama-3.2-1B:server", "Llama-2-7B-nf4:kernels", "Llama-3.2-1B:sagegen",
]  # fmt: skip
# sagegen on the other models, the strongest peers, and whatever is left. A rehearsal leaves these out.
LATER = [
    "flan-t5-base:kernels", "Llama-2-7B:torch", "*:sagegen",
    "flan-t5-xl:generate", "Llama-2-7B:vllm", "flan-t5-xl:ctranslate2", "Llama-2-7B:compiled",
    "*:generate", "*:server", "*:kernels", *(f"*:{name}" for name in CONTENDERS),
]  # fmt: skip
PROFILES = [f"{model}:profile" for model in ("flan-t5-base", "Llama-2-7B", "opus-mt", "Llama-2-7B-nf4")]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for a GPU otherwise starts CUDA, which no fork survives
}  # fmt: skip
PRELOADED = ["benchmarks.gpu_jobs", "transformers.modeling_utils", "sagegen.service.local"]


def matching(patterns):
    jobs = [f"{model}:{kind}" for model in MODELS for kind in KINDS]
    return list(dict.fromkeys(job for pattern in patterns for job in jobs if fnmatch(job, pattern)))


def find_machine(device, deadline):
    """Forked children skip seconds of imports each. If an import has started CUDA, they must be spawned."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    for method in ("forkserver", "spawn"):
        try:
            [machine] = in_child(method, deadline, gpu_jobs.inspect, device)
            return method, machine
        except Failed as failure:
            problem = failure
    raise SystemExit(f"Cannot use {device} ({problem}). With no GPU, --cpu rehearses the run.")


def run_job(method, machine, temp, job, deadline):
    """Yields a job's findings. Its model's checkpoint is made first, unless an earlier job has made it."""
    model, kind = job.split(":")
    shape, quantize = MODELS[model]
    setup = Setup(temp / shape, quantize, machine.device, machine.dtype)
    if not setup.folder.exists():
        sizes = tiny(ALL_SHAPES[shape]) if machine.device == "cpu" else ALL_SHAPES[shape]
        list(in_child(method, deadline, gpu_jobs.save, setup.folder, sizes, machine.device))
    yield from in_child(method, deadline, KINDS[kind], setup)


class Benchmark:
    """Runs jobs in turn while there is time, and keeps what they find."""

    def __init__(self, jobs, machine, report_path=None):
        self._machine = machine
        self._report_path = report_path
        self._findings = {}
        self._missing_peers = set()
        for job in jobs:
            kind = job.split(":")[1]
            if kind in ("vllm", "ctranslate2") and not importlib.util.find_spec(kind):
                self._missing_peers.add(kind)
            else:
                self._findings[job] = {}
        self._unfinished = list(self._findings)
        self._failed = []

    def run(self, run_job, end, seconds_each):
        """`run_job(job, deadline)` yields findings. `end` is on the monotonic clock."""
        for job in self._unfinished[:]:
            now = time.monotonic()
            if now >= end:
                break
            print(f"  {job}, with {end - now:.0f} s left", file=sys.stderr)
            deadline = min(end, now + seconds_each)
            try:
                for found in run_job(job, deadline):
                    self._note(job, found)
            except Late as late:
                self._note(job, {"ended": str(late)})
                if deadline < end:  # it had all its time, so it may have hung
                    self._failed.append(job)
                continue
            except Failed as failure:
                self._note(job, {"ended": str(failure)})
                self._failed.append(job)
            self._unfinished.remove(job)
            self._write()

    def problem(self):
        """Why the run has failed, or None. A peer may fail, and jobs may be left for lack of time."""
        ours = [job for job in self._findings if job.split(":")[1] in OUR_KINDS]
        failed = [job for job in ours if job in self._failed or gpu_report.errors(self._findings[job])]
        if failed:
            return f"These jobs of sagegen's failed: {' '.join(failed)}"
        if ours and set(ours) <= set(self._unfinished):
            return "No job of sagegen's was finished."
        return None

    def report(self):
        text = gpu_report.render(self._findings, self._machine)
        if self._missing_peers:
            text += f"\n\nNot installed: {', '.join(sorted(self._missing_peers))}"
        if self._unfinished:
            flags = "--cpu " if self._machine.device == "cpu" else ""
            flags += f"--seconds 86400 --each 3600 --only {' '.join(self._unfinished)}"
            text += f"\n\nThese are not finished, and this runs them:\npython on_gpu.py bench {flags}"
        return text + "\n"

    def _note(self, job, found):
        self._findings[job] |= found
        self._write()

    def _write(self):
        if self._report_path:
            with disk.replacing(self._report_path) as partial_path:
                partial_path.write_text(self.report())


def default_jobs(options):
    if options.profile:
        return PROFILES
    if options.cpu:
        return FIRST
    return FIRST + LATER


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"Models: {', '.join(MODELS)}. Kinds: {', '.join(KINDS)}."
    )
    add = parser.add_argument
    add("--only", nargs="+", metavar="MODEL:KIND", help="these jobs, in this order; * is a wildcard")
    add("--seconds", type=float, default=460, help="for the whole run (default: %(default)s)")
    add("--each", type=float, default=180, help="seconds for one job (default: %(default)s)")
    add("--profile", action="store_true", help=f"the same as --only {' '.join(PROFILES)}")
    add("--report", type=Path, help="a file for the report, which is written anew after each finding")
    add("--cpu", action="store_true", help="rehearse on the CPU, with tiny shapes")
    options = parser.parse_args()
    options.only = options.only or default_jobs(options)
    if unknown := [pattern for pattern in options.only if not matching([pattern])]:
        parser.error(f"--only {unknown[0]} matches no MODEL:KIND. {parser.epilog}")
    return options


def main():
    options = parse()
    end = time.monotonic() + options.seconds - (time.time() - psutil.Process().create_time())  # imports count
    os.environ.update(ENVIRONMENT, TRITON_INTERPRET=str(int(options.cpu)))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a child must not be left holding the GPU
    method, machine = find_machine("cpu" if options.cpu else "cuda", end)

    benchmark = Benchmark(matching(options.only), machine, options.report)
    try:
        with disk.scratch() as temp:
            benchmark.run(partial(run_job, method, machine, temp), end, options.each)
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    finally:
        print(benchmark.report(), end="")
    sys.exit(benchmark.problem())


if __name__ == "__main__":
    main()
