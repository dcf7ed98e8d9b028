import json
import re
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import pytest

from support import FLAN, ROOT, SMOL
from support.checkpoints import adapter, listing, model, put

BIN = Path(sys.executable).parent


def test_package_prints_the_path_and_shows_progress_on_stderr(sagegen, tmp_path):
    done = sagegen("package", model(tmp_path / "model"))
    assert (done.status, done.out) == (0, "model.tar.gz\n")
    assert "Packing" in done.err
    assert tarfile.is_tarfile(tmp_path / "model.tar.gz")


def test_package_takes_every_model_flag_and_lists_the_files_as_json(sagegen, tmp_path):
    model(tmp_path / "model")
    adapter(tmp_path / "lora", None)
    put(tmp_path / "mine", {"helper.py": "1", "inference.py": "import helper"})
    flags = ("--preset=nf4", "--set=threads=2", "--adapter=sql=lora", "--code=mine", "--json")
    result = json.loads(sagegen("package", "model", "-o", "out", *flags).out)
    assert sorted(result["files"]) == listing(Path(result["path"]))
    assert result["files"]["code/helper.py"] == 1
    assert (tmp_path / "out/sagegen.toml").read_text() == (
        'format = 1\npreset = "nf4"\nthreads = 2\n\n[adapters]\nsql = "adapters/1-sql"\n'
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "model.zip"], "SageMaker takes a .tar.gz"),
        (["-o", "model.tar.gz", "--target=hf-endpoint"], "writes a folder"),
        (["-o", "model/config.json/model.tar.gz"], "was not written"),
    ],
)
def test_a_wrong_output_is_refused(sagegen, tmp_path, arguments, message):
    done = sagegen("package", model(tmp_path / "model"), *arguments)
    assert done.status == 1
    assert message in done.err


def test_package_never_overwrites_its_input(sagegen, tmp_path):
    with tarfile.open(archive := tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(model(tmp_path / "model", {"optimizer.pt": "state"}), ".")
    trained = archive.read_bytes()
    done = sagegen("package", archive, "--force")
    assert done.status == 1 and "which it is made from" in done.err
    assert archive.read_bytes() == trained


def test_package_refuses_a_foreign_output_before_it_looks_for_the_model(sagegen, tmp_path):
    put(tmp_path, {"model.tar.gz": "trained", "endpoint/notes.txt": "mine"})
    for flags in ([], ["--target=hf-endpoint"]):
        done = sagegen("package", "./no-such-model", *flags)
        assert done.status == 1 and "--force" in done.err
        assert sagegen("package", model(tmp_path / "model"), "--force", *flags).status == 0
        assert sagegen("package", "model", *flags).status == 0  # now it is sagegen's own
    assert tarfile.is_tarfile(tmp_path / "model.tar.gz")
    assert "notes.txt" not in listing(tmp_path / "endpoint")


def test_package_says_what_it_packed_and_what_it_left_out(sagegen, tmp_path):
    model(tmp_path / "model", {"optimizer.pt": ""})
    put(tmp_path, {"inference.py": "", "data/train.csv": "", "prod.env": "", ".git/HEAD": ""})
    done = sagegen("package", "model", "--code=.", "--json")
    assert "Packed with the model: code/inference.py." in done.err
    assert "  training data: data/\n  training state: model/optimizer.pt\n" in done.err
    assert json.loads(done.out)["left_out"] == {
        str(tmp_path / ".git"): "hidden",
        str(tmp_path / "data"): "training data",
        str(tmp_path / "prod.env"): "files that keep secrets",
        str(tmp_path / "model/optimizer.pt"): "training state",
    }


def test_package_does_not_turn_a_guarded_server_into_an_open_one(sagegen, tmp_path, monkeypatch):
    model(tmp_path / "model", {"sagegen.toml": 'api_key = "sesame"'})
    done = sagegen("package", "model")
    assert done.status == 1 and "would answer anybody" in done.err and "sesame" not in done.err
    assert sagegen("package", "model", "--set=api_key=").status == 0
    monkeypatch.setenv("SAGEGEN_API_KEY", "sesame")
    assert sagegen("package", "model", "-o", "out").status == 0
    assert (tmp_path / "out/sagegen.toml").read_text() == "format = 1\n"


def test_an_error_cannot_drive_the_terminal(sagegen, tmp_path):
    (folder := tmp_path / "[red]\x1b[2J").mkdir()
    assert "[red]\\x1b[2J has no config.json" in sagegen("package", folder).err


def test_packaging_does_not_import_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", BIN / "sagegen", "package", model(tmp_path / "model")]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert re.search(r"\| +typer\n", imports)
    assert not re.search(r"\| +(torch|transformers|numba)\n", imports)


def test_serve_takes_flags_and_stops_cleanly(tmp_path):
    script = "def model_fn(folder): return 1\ndef predict_fn(data, model): return {'mine': data}"
    code = put(tmp_path / "code", {"inference.py": script})
    command = [BIN / "sagegen", "serve", model(tmp_path / "m"), "--port=0", "--code", code, "--set=api_key=k"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Ready at"))
            assert url.startswith("http://127.0.0.1:")
            assert httpx.post(f"{url}/invocations", json={"a": 1}).status_code == 401
            answer = httpx.post(f"{url}/invocations", json={"a": 1}, headers={"Authorization": "Bearer k"})
            assert answer.json() == {"mine": {"a": 1}}
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def test_the_commands_page_is_current(tmp_path):
    command = [BIN / "typer", "sagegen_deploy.cli", "utils", "docs", "--name=sagegen", "--title=Commands"]
    subprocess.run([*command, "--output", tmp_path / "page.md"], check=True, capture_output=True)
    assert (ROOT / "docs/commands.md").read_text() == (tmp_path / "page.md").read_text(), "run `make docs`"


@pytest.mark.integration
@pytest.mark.parametrize(("name", "word"), [(FLAN, "Wetter"), (SMOL, "sky")])
def test_the_example_packages_serves_and_calls(tmp_path, name, word):
    out = subprocess.check_output([sys.executable, ROOT / "examples/run.py", name], cwd=tmp_path, text=True)
    answers = "\n".join(line for line in out.splitlines() if not line.startswith("> "))
    assert word in answers
    assert len(re.findall(r"[1-9]\d* tokens/s", out)) == 2
    assert listing(tmp_path) == ["model.tar.gz"]
