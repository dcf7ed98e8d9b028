"""Runs the GPU tests, the benchmark or a profile on a bare machine, which may have no network.

    python on_gpu.py wheels    where there is a network: gathers what that machine lacks into .whl/
    python on_gpu.py test      pytest's GPU tests
    python on_gpu.py bench     benchmarks.gpu
    python on_gpu.py profile   torch.profiler's tables, and where the host's time goes

Arguments that a part does not know go on to pytest, or to benchmarks.gpu.
This file imports only the standard library, and leaves the machine's own packages as they are.
"""

import argparse
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

ROOT = Path(__file__).resolve().parent
WHEELS = ROOT / ".whl"
SITE = ROOT / ".site"
# The machine brings these, and no wheel may hide them: numba has to fit the machine's numpy.
MACHINE_PACKAGES = [
    "torch", "triton", "numpy", "numba", "llvmlite", "transformers", "accelerate", "peft", "psutil",
    "pytest", "pytest-timeout", "pytest-xdist",
]  # fmt: skip
GLIBC_MINORS = range(17, 32)  # pip takes only the manylinux tags that it is given; Ubuntu 20.04 has 2.31
DEFAULT_SECONDS = 470
GRACE_SECONDS = 5  # for an interrupted command to sum up, before it is killed
REPORT_SECONDS = 10  # the benchmark stops this long before the deadline
SECONDS_A_TEST = 150
MOST_WORKERS = 8


class Failure(Exception):
    """Ends the run with one line and a status of 1."""


class Runner:
    """Runs commands under one deadline, and copies their output to a log as it comes."""

    def __init__(self, seconds: float, log: BinaryIO, environment: dict[str, str]) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._log = log
        self._environment = environment

    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def run(self, command: list[str], *, quiet: bool = False) -> int:
        """Returns the command's status, and leaves none of its processes. `quiet` writes only to the log."""
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        copier = threading.Thread(target=self._copy, args=(process.stdout, quiet), daemon=True)
        copier.start()
        try:
            return process.wait(self.seconds_left())
        except subprocess.TimeoutExpired:
            raise Failure(f"Stopped at the limit of {self._seconds:g} seconds.") from None
        finally:
            end_session(process)
            copier.join(1)

    def _copy(self, output: BinaryIO, quiet: bool) -> None:
        while chunk := output.read(4096):
            self._log.write(chunk)
            if not quiet:
                with suppress(BrokenPipeError):  # the log goes on when nobody reads along
                    os.write(sys.stdout.fileno(), chunk)


def end_session(leader: subprocess.Popen[bytes]) -> None:
    """Interrupts a command that still runs, and then kills every process of the session that it leads."""
    if leader.poll() is None:
        os.killpg(leader.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            leader.wait(GRACE_SECONDS)
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(int(entry.name)) == leader.pid:
                os.kill(int(entry.name), signal.SIGKILL)


def carried_versions() -> dict[str, str]:
    """The packages of code/requirements.txt that travel as wheels, with their versions."""
    versions = {}
    for line in (ROOT / "code/requirements.txt").read_text().splitlines():
        name, _, version = line.partition("#")[0].strip().partition("==")
        if name and name not in MACHINE_PACKAGES:
            versions[name] = version
    return versions


def gather_wheels(runner: Runner, options: argparse.Namespace, extra: list[str]) -> None:
    """Replaces the wheels with those for the GPU machine's Python."""
    fresh = ROOT / "build/wheels"  # with no network, the earlier wheels must stay
    shutil.rmtree(fresh, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--dest={fresh}", f"--python-version={options.python_version}", "--implementation=cp"]
    command += [f"--platform=manylinux_2_{minor}_{options.processor}" for minor in GLIBC_MINORS]
    command += [f"--platform=manylinux2014_{options.processor}", *extra]
    command += [f"{name}=={version}" for name, version in carried_versions().items()]
    if runner.run(command):
        raise Failure("pip could not download the wheels, for the reason above. This part needs a network.")
    shutil.rmtree(WHEELS, ignore_errors=True)
    shutil.move(fresh, WHEELS)
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{len(sizes)} wheels for Python {options.python_version}, {sum(sizes) / 1e6:.1f} MB, in {WHEELS}")


def install_wheels(runner: Runner) -> None:
    """Makes the site folder hold exactly the wheels, if there are any."""
    wheels = sorted(WHEELS.glob("*.whl"))
    contents = "\n".join([sys.version, *(wheel.name for wheel in wheels)])
    stamp = SITE / "contents.txt"
    if stamp.exists() and stamp.read_text() == contents:
        return
    shutil.rmtree(SITE, ignore_errors=True)
    if not wheels:
        return
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    command += ["--no-cache-dir", "--disable-pip-version-check", "--root-user-action=ignore"]
    command += [f"--target={SITE}", *map(str, wheels)]
    if runner.run(command):
        raise Failure(f"pip could not install the wheels. {how_to_gather()}")
    stamp.write_text(contents)


def check_packages() -> None:
    """Names the packages that neither the machine nor the wheels have."""
    path = [str(SITE), *sys.path]

    def missing(names: list[str]) -> str:
        return ", ".join(
            name for name in names if not any(importlib.metadata.distributions(name=name, path=path))
        )

    if names := missing(MACHINE_PACKAGES):
        raise Failure(f"{sys.executable} lacks {names}, which the machine has to bring.")
    if names := missing(list(carried_versions())):
        raise Failure(f"{sys.executable} lacks {names}. {how_to_gather()}")


def how_to_gather() -> str:
    command = f"python on_gpu.py wheels --python-version {sys.version_info.major}.{sys.version_info.minor}"
    return f"With a network, run `{command}`, and bring {WHEELS.name}/ along."


def check_card(runner: Runner, log_path: Path) -> None:
    """Asks torch for a GPU in a process of its own, since a broken driver can hang."""
    if runner.run([sys.executable, "-c", "import torch; torch.cuda.init()"], quiet=True):
        lines = log_path.read_text(errors="replace").strip().splitlines() or ["torch crashed"]
        reason = lines[-1].split(". ")[0]
        raise Failure(f"No GPU can be used here ({reason}). --cpu rehearses without one.")


def run_tests(runner: Runner, options: argparse.Namespace, extra: list[str]) -> None:
    """Runs the kernels' tests side by side, and then one at a time those that may need the whole card."""
    outcomes = options.out / "test-outcomes.txt"
    outcomes.write_text("")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "support.outcomes"]
    # Only the thread method ends a test that waits inside CUDA. It ends the worker, which xdist replaces.
    command += [f"--outcomes={outcomes}", f"--timeout={SECONDS_A_TEST}", "--timeout-method=thread"]
    if options.sanitizer:
        if not shutil.which("compute-sanitizer"):
            raise Failure("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
        sanitizer = ["compute-sanitizer", "--tool", options.sanitizer, "--target-processes", "all"]
        # Imports take long, and a round in which `-k` finds no test never starts CUDA.
        sanitizer += ["--launch-timeout", "0", "--require-cuda-init", "no"]
        # One test makes a capture fail on purpose, which is an error of CUDA's API.
        command = [*sanitizer, "--error-exitcode", "1", "--report-api-errors", "no", *command]

    workers = f"--numprocesses={min(len(os.sched_getaffinity(0)), MOST_WORKERS)}"
    if options.cpu:
        rounds = [["-m", "kernel and not gpu and not slow", workers], ["-m", "gpu", "--collect-only", "-q"]]
    else:
        rounds = [["-m", "gpu and kernel", workers], ["-m", "gpu and not kernel", "--numprocesses=1"]]
    statuses = [runner.run([*command, *selection, *extra]) for selection in rounds]

    lines = outcomes.read_text().splitlines()
    passed = sum(line.startswith("PASSED ") for line in lines)
    failed = sum(line.startswith("FAILED ") for line in lines)
    summary = f"{passed} passed and {failed} failed. The outcomes are in {outcomes}"
    # pytest's own statuses count too, since compute-sanitizer can return 0 for a program that crashed.
    endings = [int(line.split()[1]) for line in lines if line.startswith("STATUS ")]
    for status in statuses + endings:
        if status not in (0, 5):  # 5 is for no tests, and `-k` may well leave one round empty
            raise Failure(f"The tests ended with status {status}: {summary}")
    if len(endings) < len(rounds):
        raise Failure(f"pytest did not reach its end: {summary}")
    if not passed:
        raise Failure("No test ran.")
    print(summary)


def run_benchmark(runner: Runner, options: argparse.Namespace, extra: list[str]) -> None:
    """Runs `benchmarks.gpu`, for its figures or for its profiles."""
    report = options.out / f"{options.part}.md"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarks.gpu", f"--report={report}"]
    command.append(f"--seconds={runner.seconds_left() - REPORT_SECONDS:.0f}")
    if options.part == "profile":
        command.append("--profile")
    if options.cpu:
        command.append("--cpu")
    if status := runner.run([*command, *extra]):
        raise Failure(f"The benchmark ended with status {status}. What it found is in {options.out}")


def offline_environment(on_cpu: bool) -> dict[str, str]:
    folders = [SITE, ROOT / "code", ROOT / "tests", ROOT]
    path = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TRITON_INTERPRET": str(int(on_cpu)),
    }


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    for name in ("wheels", "test", "bench", "profile"):
        add = parts.add_parser(name, allow_abbrev=False).add_argument
        add("--out", type=Path, default=ROOT / "build/gpu", help="the results' folder (default: build/gpu)")
        add("--seconds", type=float, default=DEFAULT_SECONDS, help="the limit (default: %(default)s)")
        if name == "wheels":
            add("--python-version", default="3.12", help="the GPU machine's (default: %(default)s)")
            add("--processor", default="x86_64", help="the GPU machine's (default: %(default)s)")
        else:
            add("--cpu", action="store_true", help="rehearse with no GPU: tiny shapes, Triton's interpreter")
        if name == "test":
            tools = ["memcheck", "racecheck", "initcheck", "synccheck"]
            add("--sanitizer", choices=tools, help="run under this tool of compute-sanitizer")
    return parser.parse_known_args()


def run_part(options: argparse.Namespace, extra: list[str]) -> None:
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    log_path = options.out / f"{options.part}.log"
    log = log_path.open("wb", buffering=0)  # never closed, as a process that cannot be killed may still write
    if options.part == "wheels":
        gather_wheels(Runner(options.seconds, log, dict(os.environ)), options, extra)
        return
    runner = Runner(options.seconds, log, offline_environment(options.cpu))
    if not options.cpu:
        check_card(runner, log_path)
    install_wheels(runner)
    check_packages()
    if options.part == "test":
        run_tests(runner, options, extra)
    else:
        run_benchmark(runner, options, extra)


def main() -> None:
    # Both become a KeyboardInterrupt, so that no command is left holding the GPU.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        run_part(*parse())
    except (Failure, OSError) as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


if __name__ == "__main__":
    main()
