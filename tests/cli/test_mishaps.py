"""A full disk or a signal loses nothing and leaves nothing. Both are real, so each run is a process."""

import json
import os
import pty
import shutil
import signal
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.checkpoints import listing, model, put, tensors
from support.mishaps import MAIN, pause_after, pause_at_record, paused, room, run, started, stop

SCRIPT = """
def model_fn(folder):
    return "a model of its own"

def predict_fn(data, model):
    return {"echo": data["inputs"]}
"""
GENERATE = ("generate", "../model", "--code=../code", "--input=../in.jsonl")
PACKAGE = ("package", "../model", "--force")
ANSWERS = [{"echo": f"prompt {n}"} for n in range(200)]
PACKING = pause_after("sagegen_deploy.bundle.archive", "_write_tar_gz") + MAIN
UNPACKING = pause_after("sagegen.sources.unpack", "_untar") + MAIN
ANSWERING = pause_at_record(5) + MAIN


@pytest.fixture(autouse=True)
def here(sagegen, tmp_path, monkeypatch):
    """An empty working folder, beside a model, its script and its input."""
    model(tmp_path / "model", {"model.safetensors": tensors(50_000)})
    records = "".join(json.dumps({"inputs": answer["echo"]}) + "\n" for answer in ANSWERS)
    put(tmp_path, {"code/inference.py": SCRIPT, "in.jsonl": records})
    for name in ("here", "temp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "here"


@pytest.fixture
def archive(tmp_path):
    return shutil.make_archive(tmp_path / "trained", "gztar", tmp_path / "model")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def partial(folder, number):
    [path] = folder.glob(f"out.jsonl.partial-*-{number}")
    return path


def lines(text):
    assert text.endswith("\n")
    return [json.loads(line) for line in text.splitlines()]


def saved(path):
    return [line["answer"] for line in lines(path.read_text())[1:]]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stopped_generate_keeps_the_earlier_file_and_says_where_its_answers_are(here, sent):
    put(here, {"out.jsonl": "earlier"})
    with paused(ANSWERING, *GENERATE, "-o", "out.jsonl", "--force") as process:
        said = stop(process, sent)
    assert process.returncode == 130 and f"Stopping on {sent.name}." in said
    assert f"The answers up to record 5 are in {partial(here, 1)}. To go on" in said
    assert saved(partial(here, 1)) == ANSWERS[:5]
    assert (here / "out.jsonl").read_text() == "earlier"


def test_a_finished_generate_removes_a_killed_runs_answers_and_not_a_live_ones(sagegen, here):
    put(here, {"out.jsonl.partial-notes": "mine"})
    arguments = (*GENERATE, "-o", "out.jsonl", "--force")
    with paused(ANSWERING, *arguments) as killed:
        stop(killed, signal.SIGKILL)
    with paused(ANSWERING, *arguments) as live:
        assert saved(partial(here, 1)) == ANSWERS[:5]
        assert sagegen(*arguments).status == 0
        assert names(here) == ["out.jsonl", partial(here, 2).name, "out.jsonl.partial-notes"]
        live.communicate()
    assert live.returncode == 0 and lines((here / "out.jsonl").read_text()) == ANSWERS
    assert names(here) == ["out.jsonl", "out.jsonl.partial-notes"]


def test_generate_on_a_disk_that_fills_keeps_whole_lines(here):
    put(here, {"out.jsonl": "earlier"})
    done = run(room(8001) + MAIN, *GENERATE, "-o", "out.jsonl", "--force")
    kept = saved(partial(here, 1))
    assert len(kept) > 40 and kept == ANSWERS[: len(kept)]
    assert done.stderr.splitlines()[-2:] == [
        f"The answers up to record {len(kept)} are in {partial(here, 1)}. "
        "To go on, run the same command with --resume.",
        "Error: out.jsonl was not written: File too large. Make room there, or choose another place.",
    ]
    assert (done.returncode, (here / "out.jsonl").read_text()) == (1, "earlier")


def test_a_run_that_answers_no_record_keeps_the_earlier_file(sagegen, here):
    put(here, {"out.jsonl": "earlier", "../in.jsonl": "{broken\n"})
    done = sagegen(*GENERATE, "-o", "out.jsonl", "--force")
    assert done.status == 1 and "No record was answered" in done.err and "record 1: Invalid JSON" in done.err
    assert (here / "out.jsonl").read_text() == "earlier"


def test_an_input_that_turns_unreadable_keeps_the_earlier_file(sagegen, here, monkeypatch):
    monkeypatch.setattr("sagegen.protocol.records.max_body_bytes", lambda: 1000)
    put(here, {"out.jsonl": "earlier", "../in.jsonl": Path("../in.jsonl").read_text() + "x" * 2000})
    done = sagegen(*GENERATE, "-o", "out.jsonl", "--force")
    assert done.status == 1 and "Line 201 is longer" in done.err
    assert names(here) == ["out.jsonl"]
    assert (here / "out.jsonl").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        (GENERATE, "stdout"),
        ((*GENERATE, "-o", "/dev/stdout"), "/dev/stdout"),
        ((*GENERATE[:3], "Hello"), "stdout"),
        (PACKAGE, "stdout"),
    ],
)
def test_a_full_stdout_is_one_line(arguments, place, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as full:
        done = run(MAIN, *arguments, stdout=full)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(
        f"Error: {place} was not written: No space left on device."
    )


def test_a_reader_that_has_left_is_no_error_to_report():
    reader, writer = os.pipe()
    os.close(reader)
    done = run(MAIN, *GENERATE, "-o", "/dev/stdout", stdout=writer)
    os.close(writer)
    assert done.returncode == 1 and "Error" not in done.stderr


def test_dev_stdout_adds_to_the_file_that_the_shell_opened(here):
    with (put(here, {"log": '"earlier"\n'}) / "log").open("a") as log:
        assert run(MAIN, *GENERATE, "-o", "/dev/stdout", stdout=log).returncode == 0
    assert lines((here / "log").read_text()) == ["earlier", *ANSWERS]


@pytest.mark.parametrize("arguments", [GENERATE, PACKAGE])
def test_a_pipe_stays_a_pipe_a_link_a_link_and_a_private_file_private(sagegen, here, arguments):
    (private := put(here, {"far/private": "earlier"}) / "far/private").chmod(0o600)
    (here / "link.tgz").symlink_to(private)
    os.mkfifo(here / "pipe.tgz")
    assert sagegen(*arguments, "-o", "link.tgz", *["--force"] * (arguments is GENERATE)).status == 0
    with ThreadPoolExecutor() as pool:
        piped = pool.submit((here / "pipe.tgz").read_bytes)
        assert sagegen(*arguments, "-o", "pipe.tgz").status == 0
    assert piped.result() == private.read_bytes() != b"earlier"
    assert (here / "link.tgz").is_symlink() and (here / "pipe.tgz").is_fifo()
    assert stat.S_IMODE(private.stat().st_mode) == 0o600 and names(private.parent) == ["private"]


def test_a_terminal_that_closes_during_package_leaves_nothing(here):
    put(here, {"model.tar.gz": "earlier"})
    window, terminal = pty.openpty()
    adopt = "import fcntl, termios; fcntl.ioctl(2, termios.TIOCSCTTY, 0)\n"
    with paused(adopt + PACKING, *PACKAGE, stderr=terminal, start_new_session=True) as process:
        assert len(names(here)) == 2
        os.close(terminal)
        os.close(window)  # the kernel sends SIGHUP, and every write to stderr fails
        assert process.wait(60) > 0
    assert names(here) == ["model.tar.gz"] and (here / "model.tar.gz").read_text() == "earlier"


def test_a_signal_that_comes_twice_does_not_stop_the_cleaning(here):
    again = """
import shutil
def rmtree(*arguments, real=shutil.rmtree, **options):
    signal.raise_signal(signal.SIGTERM)
    real(*arguments, **options)
shutil.rmtree = rmtree
import time; time.monotonic = lambda: 1.0
"""
    with paused(again + PACKING, *PACKAGE) as process:
        assert stop(process, signal.SIGTERM).count("Stopping on SIGTERM") == 1
    assert names(here) == []


def test_under_nohup_a_hang_up_is_ignored(here):
    with paused("signal.signal(signal.SIGHUP, signal.SIG_IGN)" + PACKING, *PACKAGE) as process:
        process.send_signal(signal.SIGHUP)
        process.communicate()
    assert (process.returncode, names(here)) == (0, ["model.tar.gz"])


def test_serve_stops_on_a_hang_up():
    with started(MAIN, "serve", "../model", "--code=../code", "--port=0") as process:
        next(line for line in process.stderr if line.startswith("Ready at"))
        said = stop(process, signal.SIGHUP)
    assert "Stopping on SIGHUP" in said and "Traceback" not in said


@pytest.mark.parametrize("place", ["here", "cache", "temp"])
def test_the_next_run_removes_a_killed_runs_folder_and_not_a_live_ones(
    sagegen, tmp_path, archive, monkeypatch, place
):
    def folders():
        return set((tmp_path / place).rglob(".sagegen-*"))

    if place == "temp":
        monkeypatch.setenv("XDG_CACHE_HOME", archive)  # so there can be no cache
    code = PACKING if place == "here" else UNPACKING
    with paused(code, "package", archive) as live:
        lives = folders()
        with paused(code, "package", archive) as killed:
            stop(killed, signal.SIGKILL)
        assert lives and folders() > lives
        assert run(MAIN, "package", archive).returncode == 0
        assert folders() == lives
        live.communicate()
    assert (live.returncode, folders()) == (0, set())


def test_a_folder_that_only_looks_like_ours_is_left_alone(sagegen, here, tmp_path):
    put(here, {".sagegen-notes/work/mine": "mine"})
    assert sagegen(*PACKAGE).status == 0
    assert listing(here) == [".sagegen-notes/work/mine", "model.tar.gz"]


@pytest.mark.parametrize("output", ["model.tar.gz", "folder"])
def test_package_on_a_disk_that_fills_keeps_the_earlier_archive(here, output):
    put(here, {"model.tar.gz": "earlier"})
    done = run(room(100_000) + MAIN, *PACKAGE, "-o", output)
    assert done.stderr.splitlines()[-1].startswith(f"Error: {output} was not written: File too large.")
    assert names(here) == ["model.tar.gz"] and (here / "model.tar.gz").read_text() == "earlier"


def test_unpacking_on_a_disk_that_fills_names_the_cache(tmp_path, archive):
    done = run(room(100_000) + MAIN, "package", archive)
    assert f"not unpacked into {tmp_path}/cache/sagegen/archives: [Errno 27]" in done.stderr.splitlines()[-1]
    assert [Path(name).name for name in listing(tmp_path / "cache")] == ["origin"]


def test_a_digest_needs_no_room(tmp_path):
    weights = put(tmp_path, {"weights": bytes(5 << 20)}) / "weights"
    code = "from sagegen_deploy.bundle.entry import *; print(Entry.of('a', Path(sys.argv[1])).digest())"
    assert run(room(10) + code, weights).stdout == run(code, weights).stdout != ""
