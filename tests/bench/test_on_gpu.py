"""on_gpu.py's own guarantees, in a project whose tests and benchmark are stand-ins."""

import os
import shutil
import subprocess
import sys
import zipfile

import psutil
import pytest

from support import ROOT

pytestmark = pytest.mark.integration
KERNEL_TEST = "import pytest\npytestmark = pytest.mark.kernel\ndef test_kernel():\n    {}\n"
# It ignores Ctrl-C, and has a child in a process group of its own, as the benchmark's jobs are.
HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "3600"], process_group=0).pid)
time.sleep(3600)
"""


@pytest.fixture
def project(tmp_path):
    for folder in ("code", "benchmarks", "tests/support", "stand-ins"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("on_gpu.py", "tests/support/outcomes.py", "tests/support/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "code/requirements.txt").write_text("# a comment\nnumba==0.1  # the machine's stays\n")
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers =\n  kernel\n  gpu\n")
    return tmp_path


def on_gpu(project, *arguments, card=True):
    """A torch that stands in for the real one says whether there is a card."""
    outcome = "None" if card else "exec('raise RuntimeError(\"Found no NVIDIA driver. Please check\")')"
    (project / "stand-ins/torch.py").write_text(f"class cuda:\n    init = lambda: {outcome}\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["PYTHONPATH"] = str(project / "stand-ins")
    env["PATH"] = f"{project / 'stand-ins'}:{env['PATH']}"
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the others are slow to import
    env["PYTEST_PLUGINS"] = "xdist.plugin,pytest_timeout"
    command = [sys.executable, project / "on_gpu.py", *arguments, "--out", project / "out"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def write_wheel(folder, name):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(
            f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        )
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")


@pytest.mark.parametrize(
    ("body", "outcome", "message"),
    [
        ("pass", "PASSED", ""),
        ("assert 1 == 2", "FAILED", "The tests ended with status 1: 0 passed and 1 failed."),
        ("pytest.skip()", "SKIPPED", "No test ran."),
    ],
)
def test_the_status_is_0_only_if_tests_ran_and_passed(project, body, outcome, message):
    (project / "tests/test_a.py").write_text(KERNEL_TEST.format(body))
    done = on_gpu(project, "test", "--cpu", "--numprocesses=0")
    assert done.returncode == bool(message), done.stdout
    assert done.stderr.startswith(message)
    outcomes = (project / "out/test-outcomes.txt").read_text()
    assert outcomes.startswith(f"{outcome} tests/test_a.py::test_kernel\n")
    assert ("assert 1 == 2" in outcomes) == (outcome == "FAILED")


def test_both_rounds_run_under_the_sanitizer_whose_errors_fail_the_run(project):
    marks = "import pytest\npytestmark = pytest.mark.gpu\n"
    tests = "def test_engine(): pass\n@pytest.mark.kernel\ndef test_kernel(): pass\n"
    (project / "tests/test_a.py").write_text(marks + tests)
    sanitizer = project / "stand-ins/compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\necho "tool $2"\nwhile [ "${1#/}" = "$1" ]; do shift; done\n"$@"\nexit 1\n'
    )
    sanitizer.chmod(0o755)
    done = on_gpu(project, "test", "--sanitizer", "racecheck", "--numprocesses=0")
    assert done.stdout.count("tool racecheck") == 2
    assert done.returncode == 1 and "status 1: 2 passed and 0 failed" in done.stderr
    assert (project / "out/test-outcomes.txt").read_text().split("::")[1].startswith("test_kernel")


def test_a_run_that_is_cut_short_fails_whatever_its_status(project):
    tests = KERNEL_TEST.format("pass") + "def test_leaves():\n    import os; os._exit(0)\n"
    (project / "tests/test_a.py").write_text(tests)
    done = on_gpu(project, "test", "--cpu", "--numprocesses=0")
    assert done.returncode == 1 and done.stderr.startswith("pytest did not reach its end: 1 passed")


def test_with_no_card_one_line_says_so(project):
    done = on_gpu(project, "bench", card=False)
    line = "No GPU can be used here (RuntimeError: Found no NVIDIA driver). --cpu rehearses without one.\n"
    assert (done.returncode, done.stdout, done.stderr) == (1, "", line)


def test_what_hangs_is_stopped_with_its_children_and_its_output_is_kept(project):
    (project / "benchmarks/gpu.py").write_text(HANGS)
    script = project / "on_gpu.py"
    script.write_text(script.read_text().replace("GRACE_SECONDS = 5", "GRACE_SECONDS = 0"))
    done = on_gpu(project, "bench", "--cpu", "--seconds", "3")
    assert (done.returncode, done.stderr) == (1, "Stopped at the limit of 3 seconds.\n")
    child = int((project / "out/bench.log").read_text())
    left = [process for process in psutil.process_iter() if process.pid == child]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(left, timeout=1)[1])


def test_wheels_bring_what_the_machine_lacks_and_the_benchmark_s_failure_is_passed_on(project):
    with (project / "code/requirements.txt").open("a") as requirements:
        requirements.write("lacking==1.0  # via nothing\n")
    (project / "benchmarks/gpu.py").write_text("import sys, lacking; print(sys.argv[-2:]); sys.exit(3)")
    assert "lacks lacking. With a network, run `python on_gpu.py wheels" in on_gpu(project, "profile").stderr

    write_wheel(project / "index", "lacking")
    done = on_gpu(project, "wheels", "--no-index", f"--find-links={project / 'index'}")
    assert done.returncode == 0, done.stdout
    assert [wheel.name for wheel in (project / ".whl").iterdir()] == ["lacking-1.0-py3-none-any.whl"]

    done = on_gpu(project, "profile", "--each=9")
    assert done.stdout == "['--profile', '--each=9']\n"
    assert done.returncode == 1 and "status 3" in done.stderr
