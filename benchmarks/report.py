"""Runs contenders in turn, and prints and plots what they did."""

import argparse
import platform
import re
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks.loads import MODELS, Call, tokens_per_second


def medians(contenders, rounds):
    """`contenders` maps a name to (run, calls). Taking turns spreads the machine's noise over all of them.

    One whose server dies gets no figure.
    """
    speeds = {name: [] for name in contenders}
    for run, calls in contenders.values():
        run([Call(calls[0].prompt[:500], calls[0].new_tokens and 4)])
    for number in range(rounds):
        for name, (run, calls) in contenders.items():
            time.sleep(0.2)  # the last contender's threads stop spinning
            try:
                speeds[name].append(tokens_per_second(run, calls))
            except OSError as error:
                print(f"  round {number + 1}, {name} failed: {error}", file=sys.stderr)
                continue
            print(f"  round {number + 1}, {name}: {speeds[name][-1]:.1f} tokens/s", file=sys.stderr)
    return {name: statistics.median(values) for name, values in speeds.items() if values}


def read_bandwidth(device="cpu"):
    """Bytes a second, summing an array far larger than any cache: the median of seven."""
    array, speeds = torch.ones(1 << 28, device=device), []
    repeats = 1 if device == "cpu" else 20  # a GPU sums it so fast that waiting for one sum would count
    for _ in range(7):
        started = time.perf_counter()
        sums = [array.sum() for _ in range(repeats)]
        float(sums[-1])
        speeds.append(repeats * array.nbytes / (time.perf_counter() - started))
    return statistics.median(speeds)


def processor():
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def table(header, rows):
    print("\n" + markdown(header, rows), flush=True)


def by_model(figures):
    """`figures` maps a model to its figures by label."""
    labels = dict.fromkeys(label for own in figures.values() for label in own)
    rows = [[label, *(own.get(label, "") for own in figures.values())] for label in labels]
    table(["", *(Path(name).name for name in figures)], rows)


def for_each_model(measure, description):
    """A command that prints `measure`'s figures."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", action="append", help="may be repeated")
    by_model({name: measure(name) for name in parser.parse_args().model or MODELS})
