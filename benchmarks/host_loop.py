"""The CPU time that the server spends on a token, with a model that costs next to nothing.

That time is what limits a GPU. An earlier commit's server takes turns with this one, on the same requests,
and its responses must be the same bytes.
"""

import argparse
import io
import json
import random
import statistics
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.clients import run_clients, serving
from benchmarks.shapes import save_random

ROOT = Path(__file__).parents[1]
VOCABULARY = 512
SHAPES = {
    "llama": {
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64,
        "num_attention_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 2048,
    },
    "t5": {
        "model_type": "t5", "vocab_size": VOCABULARY, "d_model": 32, "d_ff": 64, "d_kv": 32, "num_heads": 1,
        "num_layers": 1, "decoder_start_token_id": 0, "tie_word_embeddings": False,
    },
}  # fmt: skip
# One thread, since the kernels' other threads spin, which would count as work.
SETTINGS = {"max_batch_size": 256, "max_step_tokens": 2048, "threads": 1, "speculation": False}
LOADS = {
    "streamed": {"stream": True},
    "unstreamed": {},
    "beams": {"num_beams": 4},
    "sampled": {"do_sample": True, "top_p": 0.9, "seed": 1},
}


def requests_for(load, count, mean_tokens, seed):
    """Bodies of 16 to 48 prompt tokens, and how many tokens they get in all. Lengths vary by half."""
    chance = random.Random(seed)
    bodies = []
    for _ in range(count):
        prompt = " ".join(str(chance.randrange(3, VOCABULARY)) for _ in range(chance.randint(16, 48)))
        length = chance.randint(mean_tokens // 2, 3 * mean_tokens // 2)
        bodies.append({"inputs": prompt, "min_new_tokens": length, "max_new_tokens": length, **LOADS[load]})
    return bodies, sum(body["max_new_tokens"] for body in bodies)


def cpu_seconds(server):
    times = psutil.Process(server.pid).cpu_times()
    return times.user + times.system


def measure(servers, load, options):
    """Each server's median microseconds for a returned token. The first round only warms up."""
    costs = {name: [] for name in servers}
    for number in range(1 + options.rounds):
        count = 3 * options.clients if number else options.clients
        bodies, tokens = requests_for(load, count, options.tokens, f"{load} {number}")
        responses = []
        for name, server in servers.items():
            before = cpu_seconds(server)
            responses.append(run_clients(server.port, bodies, options.clients))
            costs[name].append(1e6 * (cpu_seconds(server) - before) / tokens)
        if responses[0] != responses[-1]:
            body = next(
                body for body, *answers in zip(bodies, *responses, strict=True) if len(set(answers)) > 1
            )
            raise SystemExit(f"The two servers answer differently to {json.dumps(body)}")
    return [statistics.median(own[1:]) for own in costs.values()]


def check_out(commit, folder):
    """Returns the commit's `code` folder, where the server finds only the libraries of its bundles."""
    archive = subprocess.check_output(["git", "archive", commit, "code"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    code = folder / "code"
    for library in ("httptools", "uvloop"):  # uvicorn takes these if it can import them
        if library not in (code / "requirements.txt").read_text():
            (code / f"{library}.py").write_text("raise ImportError")
    return code


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="392387d", metavar="COMMIT", help="default: %(default)s")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128, help="in an answer, on average")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main():
    options = parse()
    lines = []
    with tempfile.TemporaryDirectory() as temporary:
        versions = {options.against: check_out(options.against, Path(temporary)), "now": ROOT / "code"}
        for model in options.models:
            folder = Path(temporary, model)
            save_random(folder, SHAPES[model], "cpu")
            with ExitStack() as running:
                servers = {
                    name: running.enter_context(serving(folder, SETTINGS, {"PYTHONPATH": str(code)}))
                    for name, code in versions.items()
                }
                for load in options.loads:
                    before, now = measure(servers, load, options)
                    lines.append([model, load, f"{before:.1f}", f"{now:.1f}", f"{before / now:.1f}"])
    report.table(["model", "load", f"µs a token, {options.against}", "µs a token, now", "times less"], lines)


if __name__ == "__main__":
    main()
