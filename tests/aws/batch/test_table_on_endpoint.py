"""`sagegen generate --endpoint` keeps the answers of an endpoint's versions apart."""

from support.cloud import ROLE
from support.cloud.commands import echo, run

SCRIPT = """
def model_fn(folder):
    return "its own"

def predict_fn(data, model):
    if data["inputs"] == "fails":
        raise RuntimeError("out of memory")
    return [{"generated_text": "v1"}]
"""


def test_resume_refuses_another_version_and_goes_on_after_a_rollback(cloud, tmp_path):
    first = echo(tmp_path, "v1")
    (first / "code/inference.py").write_text(SCRIPT)
    (tmp_path / "in.txt").write_text("fine\nfails\n")
    command = ("generate", "--endpoint", "demo", "--input", tmp_path / "in.txt", "-o", tmp_path / "out.csv")
    run("deploy", first, "--name", "demo", "--role", ROLE)
    assert "1 of 2 records" in run(*command, status=1).err
    run("deploy", echo(tmp_path, "v2"), "--name", "demo", "--role", ROLE)
    assert "the endpoint's version changed" in run(*command, "--resume", status=1).err
    run("rollback", "demo")
    assert "1 of 2 records have an error" in run(*command, "--resume", status=1).err
    assert "warnings" not in (tmp_path / "out.csv").read_text()
