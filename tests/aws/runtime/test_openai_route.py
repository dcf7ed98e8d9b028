"""The real `openai` client, and the lines that `deploy` prints, through SageMaker's route."""

import ast
import base64
import datetime
import subprocess
import time
from urllib.parse import parse_qs

import botocore.auth
import openai
import pytest

import sagegen
from sagegen_deploy import DeployError, Endpoint
from sagegen_deploy.aws.client import Account
from sagegen_deploy.aws.endpoint.create_or_update import Deployment
from sagegen_deploy.aws.runtime import openai_route
from sagegen_deploy.aws.runtime.invoke import Route
from sagegen_deploy.aws.runtime.snippet import snippet
from sagegen_deploy.bundle import plan
from support import checkpoints
from support.cloud import BUCKET, REGION, ROLE
from support.cloud import openai_route as stand_in
from support.cloud.commands import echo, run
from support.cloud.shapes import Refusal
from support.environments import environment

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
SDK_TOKEN = """
import datetime, sys, botocore.auth
botocore.auth.get_current_datetime = lambda: datetime.datetime(2026, 1, 2, 3, 4, 5)
from sagemaker.core.token_generator import generate_token
print(generate_token("eu-west-1", expiry=datetime.timedelta(seconds=900)))
"""


def set_clock(monkeypatch, moment):
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: moment)


@pytest.mark.integration
def test_the_token_is_the_one_that_the_sdk_makes(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a/b+c=")
    set_clock(monkeypatch, datetime.datetime(2026, 1, 2, 3, 4, 5))
    theirs = subprocess.run([environment("sdk-v3"), "-c", SDK_TOKEN], capture_output=True, text=True)
    assert theirs.stdout.splitlines()[-1:] == [openai_route.token(Account("eu-west-1"))], theirs.stderr


@pytest.mark.integration
@pytest.mark.parametrize("fewest", [1, 0])  # 0 makes a component, of the same container
def test_the_printed_lines_chat_and_outlive_a_token(cloud, tiny_llama, monkeypatch, capsys, fewest):
    with sagegen.load(tiny_llama, kernels="torch") as model:
        expected = model.generate(CHAT, max_new_tokens=32)
    flags = ("--name", "demo", "--role", ROLE, "--set", "unknown_models=refuse", "--min-instances", fewest)
    exec(run("deploy", tiny_llama, *flags).out, made := {})
    assert made["answer"].choices[0].message.content == expected
    assert capsys.readouterr().out.endswith(f"{expected}\n")

    client, token = made["client"], made["endpoint"].token()
    assert client.base_url == f"{made['endpoint'].openai_url}/"
    assert ("/inference-components/demo/" in client.base_url.path) is not bool(fewest)
    later = time.time() + 13 * 3600
    monkeypatch.setattr(stand_in, "now", lambda: later)
    set_clock(monkeypatch, datetime.datetime.fromtimestamp(later, datetime.UTC))
    request = {"model": "", "messages": CHAT, "max_tokens": 32}
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    with pytest.raises(openai.PermissionDeniedError) as expired:
        openai.OpenAI(base_url=client.base_url, api_key=token).chat.completions.create(**request)
    cloud.permits = lambda action: action != "sagemaker:CallWithBearerToken"
    with pytest.raises(openai.PermissionDeniedError) as denied:
        client.chat.completions.create(**request)
    assert "expired" in expired.value.response.text and "CallWithBearerToken" in denied.value.response.text


def test_a_token_holds_for_one_key_and_one_region(monkeypatch):
    token = f"Bearer {Endpoint('demo').token(seconds=43200)}"
    stand_in.verify(token, REGION)
    assert parse_qs(base64.b64decode(token.rpartition("-")[2]).decode())["X-Amz-Expires"] == ["43200"]
    with pytest.raises(Refusal, match="another region"):
        stand_in.verify(token, "eu-west-1")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Refusal, match="signature"):
        stand_in.verify(f"Bearer {Endpoint('demo').token()}", REGION)

    for seconds in (0, 43201, 1.5, "60"):
        with pytest.raises(DeployError, match="from 1 to 43,200"):
            Endpoint("demo").token(seconds)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setattr("botocore.credentials.CredentialResolver.load_credentials", lambda _: None)
    with pytest.raises(DeployError, match="No AWS credentials"):
        Endpoint("demo").token()


def test_the_address(monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # nothing is called
    assert openai_route.base_url(Route(Account("us-west-2"), "demo")) == (
        "https://runtime.sagemaker.us-west-2.amazonaws.com/endpoints/demo/openai/v1"
    )
    assert openai_route.base_url(Route(Account("cn-north-1"), "demo", component=True)) == (
        "https://runtime.sagemaker.cn-north-1.amazonaws.com.cn/endpoints/demo/inference-components/demo/openai/v1"
    )


def test_the_address_of_a_local_server_or_of_no_endpoint(cloud, monkeypatch):
    with pytest.raises(DeployError, match="There is no endpoint demo"):
        _ = Endpoint("demo").openai_url
    cloud.permits = lambda action: False
    with pytest.raises(DeployError, match="sagemaker:DescribeEndpoint"):
        _ = Endpoint("demo").openai_url
    monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", "http://127.0.0.1:8080")  # nothing is called
    assert Endpoint("demo").openai_url == "http://127.0.0.1:8080/v1"


@pytest.mark.parametrize(
    ("files", "settings", "chats"),
    [
        ({}, {}, False),
        ({"tokenizer_config.json": {"chat_template": None}}, {}, False),
        ({"tokenizer_config.json": {"chat_template": "{{ messages }}"}}, {}, True),
        ({"chat_template.jinja": "{{ messages }}"}, {}, True),
        ({}, {"preset": "instruct"}, True),
    ],
)
def test_which_models_take_chats(tmp_path, files, settings, chats):
    engines, scripts = checkpoints.model(tmp_path / "model", files), checkpoints.put(echo(tmp_path), files)
    assert openai_route.takes_chats(plan(engines, overrides=settings)) is chats
    assert not openai_route.takes_chats(plan(scripts, overrides=settings))


@pytest.mark.parametrize(
    ("given", "printed"),
    [
        ({}, True),
        ({"streaming": True}, True),
        ({"engine": "vllm"}, True),
        ({"server": "toolkit"}, False),
        ({"image_uri": "own"}, False),
        ({"test_body": {"ask": "x"}}, False),
        ({"mode": "serverless"}, False),
        ({"mode": "async"}, False),
    ],
    ids=str,
)
def test_openais_lines_are_printed_only_where_the_route_works(cloud, tmp_path, given, printed):
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
    model = checkpoints.model(tmp_path / "model", {"config.json": config, "chat_template.jinja": "x"})
    usual = {"model": model, "name": "demo", "role": ROLE, "bucket": BUCKET}
    planned = Deployment.new(usual | given, dry_run=True)
    assert ("OpenAI(" in planned.snippet()) is printed
    planned.fell_back = True
    assert "OpenAI(" not in planned.snippet()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("flags", "reason"),
    [(("--server", "toolkit"), "--server sagegen"), (("--mode", "serverless"), "only for real-time")],
)
def test_the_handle_says_why_the_route_would_fail(deploy, flags, reason):
    deploy("v1", *flags)
    with pytest.raises(DeployError, match=reason):
        _ = Endpoint("demo").openai_url


@pytest.mark.parametrize("mode", ["realtime", "async"])
def test_the_lines_hold_a_users_text_as_text(tmp_path, monkeypatch, mode):
    profile, text = 'a"b\\n', "'\"\n\x1b[2J"
    (tmp_path / "credentials").write_text(f"[{profile}]\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    queue = {"OutputConfig": {}} if mode == "async" else None
    route = Route(Account(profile=profile), "demo", queue, component=not queue)
    lines = snippet(route, {"ask": text}, chat=False)
    assert {profile, text} <= {getattr(node, "value", None) for node in ast.walk(ast.parse(lines))}
    assert "\x1b" not in lines and ('InferenceComponentName="demo"' in lines) is (mode == "realtime")
