"""The real command in its own process, with the real engine behind the endpoint."""

import subprocess
import sys

import pytest

import sagegen
import sagegen_deploy
from support import ROOT
from support.cloud import ROLE
from support.cloud.commands import echo, run, spawn
from support.server import running_server

SCRIPT = [sys.executable, str(ROOT / "deploy/deploy.py")]
PROMPT = "Translate to German: Good morning."


def test_from_a_model_to_an_endpoint_and_back_to_nothing(cloud, tiny_t5):
    with sagegen.load(tiny_t5) as model:
        expected = model.generate(PROMPT, max_new_tokens=12)
    arguments = (tiny_t5, "--name", "demo", "--role", ROLE)

    created = spawn(*arguments, command=SCRIPT)
    assert "ml.m5.large is the smallest CPU instance that fits" in created.err
    assert "Served by: device cpu, precision float32, runner t5 on torch kernels" in created.err
    assert cloud.changes() == ["CreateModel", "CreateEndpointConfig", "CreateEndpoint", "AddTags"]
    printed = subprocess.run([sys.executable, "-c", created.out], capture_output=True, text=True, check=True)
    assert "generated_text" in printed.stdout

    assert spawn("invoke", "demo", "-p", "max_new_tokens=12", stdin=PROMPT).out == f"{expected}\n"
    assert run("invoke", "demo", PROMPT, "-p", "max_new_tokens=12", "--stream").out == f"{expected}\n"
    assert run("invoke", "demo", PROMPT, "-p", "max_new_tokens=12", "--json").json == [
        {"generated_text": expected}
    ]
    assert "max_new_tokens" in run("invoke", "demo", PROMPT, "-p", "max_new_token=1", status=1).err
    assert "Ready at" in run("logs", "demo").out

    cloud.calls.clear()
    assert "nothing changed" in run("deploy", *arguments).err
    assert cloud.changes(s3=True) == []

    assert "Deleted endpoint demo" in spawn("delete", "demo").out
    assert cloud.everything() == []


def test_the_python_handle(cloud, tiny_t5):
    with sagegen_deploy.deploy(tiny_t5, name="demo", role=ROLE, unknown_models="refuse") as endpoint:
        text = endpoint.predict(PROMPT, max_new_tokens=12)
        pieces = list(endpoint.stream(PROMPT, max_new_tokens=12))
        assert len(pieces) > 1 and "".join(pieces) == text
        assert endpoint.predict([PROMPT, "Hello"], max_new_tokens=12)[0] == text
        assert len(endpoint.predict(PROMPT, max_new_tokens=3, num_return_sequences=2, do_sample=True)) == 2
        assert endpoint.predict({"ask": PROMPT}, max_new_tokens=12) == {"answer": text}
        chat = [{"role": "user", "content": PROMPT}]
        assert endpoint.predict(chat, max_new_tokens=5) == "".join(endpoint.stream(chat, max_new_tokens=5))
        assert endpoint.predict({"inputs": PROMPT, "model": "demo", "max_new_tokens": 12}) == [
            {"generated_text": text}
        ]
        assert endpoint.status()["status"] == "InService"
        with pytest.raises(sagegen.RequestError, match="temperature"):
            endpoint.predict(PROMPT, temperature=-1)
        with pytest.raises(sagegen.RequestError, match="temperature"):
            list(endpoint.stream(PROMPT, temperature=-1))
    assert cloud.everything() == []
    with pytest.raises(sagegen_deploy.DeployError, match="no endpoint demo in us-east-1"):
        sagegen_deploy.Endpoint("demo").predict(PROMPT)


def test_invoke_reaches_a_local_server_without_asking_aws(cloud, tmp_path, monkeypatch):
    with running_server(echo(tmp_path)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", url)
        assert run("invoke", "any", "--body", '{"inputs": "hi"}').json == [{"generated_text": "v1 hi"}]
    assert cloud.calls == []


def test_a_cut_answer_warns_in_python_and_on_stderr(cloud, tiny_llama, monkeypatch):
    never_ends = ("invoke", "any", "Hello", "-p", "ignore_eos=true")
    with running_server(tiny_llama, env={"SAGEGEN_KERNELS": "torch"}) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", url)
        for flags in ((), ("--stream",), ("--json",), ("--json", "--stream"), ("-p", "details=true")):
            assert run(*never_ends, *flags).err.count("Warning: The answer was cut") == 1
        assert run(*never_ends, "-p", "max_new_tokens=3").err == ""
        with pytest.warns(sagegen.AnswerWarning, match="was cut"):
            assert isinstance(sagegen_deploy.Endpoint("any").predict("Hello", ignore_eos=True), str)


def test_deploying_imports_neither_torch_nor_an_sdk(cloud, tiny_t5):
    check = (
        "import sys, sagegen_deploy\n"
        "assert 'boto3' not in sys.modules\n"
        f"sagegen_deploy.deploy({str(tiny_t5)!r}, name='demo', role={ROLE!r}).delete()\n"
        "assert not {'torch', 'transformers', 'sagemaker'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
