"""A container's host memory in the stock image: sagegen's server against the real Hugging Face toolkit."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sagegen_deploy import bundle
from sagegen_deploy.aws.containers.variables import LAUNCHER
from sagegen_deploy.bundle import archive

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # the tests know how to run a toolkit on loopback
from support.toolkit import running_toolkit

CLIENTS = 16
BODY = {"inputs": "Translate to German: Thank you.", "min_new_tokens": 16, "max_new_tokens": 16}


def measure(model_dir, workers, server):
    """Each process's proportional set size, which counts a page that processes share only once."""
    variables = {"PYTHONPATH": LAUNCHER, "START_SAGEGEN_UNDER": server}
    with running_toolkit("huggingface", model_dir, workers=workers, env=variables, wait=False) as container:
        container.wait_for_ping(seconds=3600)
        assert len(container.workers()) == (workers if server == "toolkit" else 0)
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda body: container.post(body).raise_for_status(), [BODY] * CLIENTS))
        return [process.memory_full_info().pss / 1e6 for process in container.processes()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--workers", type=int, default=8, help="of the toolkit")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp:
        archive.write_folder(bundle.plan(options.model), model_dir := Path(temp, "bundle"))
        sizes = {server: measure(model_dir, options.workers, server) for server in ("toolkit", "sagegen")}
    print(f"{options.model}, after {CLIENTS} requests at once; the toolkit has {options.workers} workers")
    for server, each in sizes.items():
        print(f"{server}: {sum(each):,.0f} MB in all; by process {sorted(map(round, each), reverse=True)}")
    print(f"\nsagegen / toolkit: {sum(sizes['sagegen']) / sum(sizes['toolkit']):.2f}")


if __name__ == "__main__":
    main()
