"""sagegen and its peers on a GPU, with random weights in real models' shapes. Needs no network."""

import argparse
import importlib.util
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import psutil

from benchmarks import gpu_jobs, gpu_report
from benchmarks.children import Failed, Late, in_child
from benchmarks.gpu_jobs import CONTENDERS, Setup
from benchmarks.shapes import SHAPES, tiny

MODELS = {name: (name, "none") for name in SHAPES} | {
    f"Llama-2-7B-{width}": ("Llama-2-7B", width) for width in ("int8", "nf4")
}
# What the targets need, then sagegen on the rest, then the strongest peers.
FIRST = [
    *("Llama-2-7B:sagegen", "Llama-2-7B:generate", "Llama-2-7B:torch", "Llama-2-7B-nf4:sagegen"),
    *("*:sagegen", "flan-t5-xl:generate", "Llama-2-7B:vllm", "flan-t5-xl:ctranslate2", "Llama-2-7B:compiled"),
    *("*:generate", "*:torch", "*"),
]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking for a GPU otherwise starts CUDA, which no fork survives
}  # fmt: skip
PRELOADED = ["benchmarks.gpu_jobs", "transformers.modeling_utils", "sagegen.service.local"]


def matching(patterns):
    jobs = [f"{model}:{contender}" for model in MODELS for contender in CONTENDERS]
    return list(dict.fromkeys(job for pattern in patterns for job in jobs if fnmatch(job, pattern)))


def find_machine(device, deadline):
    """Forked children skip seconds of imports each. If an import has started CUDA, they must be spawned."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    for method in ("forkserver", "spawn"):
        try:
            [machine] = in_child(method, deadline, gpu_jobs.inspect, device)
            return method, *machine
        except Failed as failure:
            problem = failure
    raise SystemExit(f"Cannot use {device} ({problem}). With no GPU, --cpu rehearses the run.")


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"Models: {', '.join(MODELS)}. Contenders: {', '.join(CONTENDERS)}."
    )
    add = parser.add_argument
    add("--only", nargs="+", default=FIRST, metavar="MODEL:CONTENDER", help="in this order; * is a wildcard")
    add("--seconds", type=float, default=465, help="for the whole run (default: %(default)s)")
    add("--each", type=float, default=180, help="seconds for one contender (default: %(default)s)")
    add("--profile", action="store_true", help="add torch.profiler's tables of prefill and decode")
    add("--cpu", action="store_true", help="rehearse on the CPU, with tiny shapes")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.only if not matching([pattern])]:
        parser.error(f"--only {unknown[0]} matches no MODEL:CONTENDER. {parser.epilog}")
    return options


def main():
    options = parse()
    end = time.monotonic() + options.seconds - (time.time() - psutil.Process().create_time())  # imports count
    os.environ.update(ENVIRONMENT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a child must not be left holding the GPU
    device = "cpu" if options.cpu else "cuda"
    method, name, dtype, bandwidth = find_machine(device, end)

    findings = {job: {} for job in matching(options.only)}
    for job, found in findings.items():
        if (peer := job.split(":")[1]) in ("vllm", "ctranslate2") and not importlib.util.find_spec(peer):
            found["ended"] = "not installed"
    unfinished = [job for job, found in findings.items() if not found]
    with tempfile.TemporaryDirectory() as temp, suppress(KeyboardInterrupt):
        for job in unfinished[:]:
            if (now := time.monotonic()) >= end:
                break
            print(f"  {job}, with {end - now:.0f} s left", file=sys.stderr)
            (model, contender), deadline = job.split(":"), min(end, now + options.each)
            shape, quantize = MODELS[model]
            setup = Setup(Path(temp, shape), quantize, device, dtype)
            try:
                if not setup.folder.exists():
                    sizes = tiny(SHAPES[shape]) if options.cpu else SHAPES[shape]
                    list(in_child(method, deadline, gpu_jobs.save, setup.folder, sizes, device))
                work = gpu_jobs.measure, CONTENDERS[contender], setup, options.profile
                for found in in_child(method, deadline, *work):
                    findings[job] |= found
            except Failed as failure:
                findings[job]["ended"] = str(failure)
                if isinstance(failure, Late):
                    continue
            unfinished.remove(job)

    print(f"{name}; tiny shapes, so the figures mean nothing" if options.cpu else name)
    gpu_report.show(findings, bandwidth)
    if unfinished:
        flags = f"{'--cpu ' * options.cpu}--seconds 86400 --each 3600 --only {' '.join(unfinished)}"
        print(f'\nThese did not fit in the time:\nmake bench-gpu ARGS="{flags}"')


if __name__ == "__main__":
    main()
