"""SageMaker's adapter routes and header, its OpenAI route, and the metrics, on a server with a script."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import boto3
import httpx
import openai
import pytest
from botocore.session import Session
from prometheus_client.parser import text_string_to_metric_families

from sagegen.server import cloudwatch
from sagegen.service.call import Usage
from sagegen.types import EngineStats
from support import adapters
from support.oracle import Oracle
from support.server import running_server, wait_for

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
CHAT = [{"role": "user", "content": "Hi"}]
UNITS = Session().get_service_model("cloudwatch").shape_for("StandardUnit").enum
SCRIPT = """
from concurrent.futures import ThreadPoolExecutor

def predict_fn(data, model):
    assert model.settings.endpoint_name == "demo" and model.info.device and model.problem() is None
    if "in_a_thread" in data:
        with ThreadPoolExecutor() as pool:
            return pool.submit(model.generate, data["in_a_thread"]).result()
    return model.answer(data)
"""


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: adapters.save(root / name, tiny_llama, seed=seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="module")
def texts(tiny_llama, folders):
    judges = {name: adapters.oracle_for(folder, tiny_llama) for name, folder in folders.items()}
    texts = {
        name: one.text("Hi", max_new_tokens=5) for name, one in {**judges, None: Oracle(tiny_llama)}.items()
    }
    assert len(set(texts.values())) == 3
    return texts


@pytest.fixture(scope="module")
def url(tiny_llama, tmp_path_factory):
    code = tmp_path_factory.mktemp("code")
    (code / "inference.py").write_text(SCRIPT)
    env = {
        "SAGEGEN_PARAMETERS_MAX_NEW_TOKENS": "5",
        "SAGEGEN_API_KEY": "sesame",
        "SAGEGEN_ENDPOINT_NAME": "demo",
        "PUBLISH_SAGEGEN_METRICS": "demo",
    }
    with running_server(tiny_llama, env=env, code=code) as url:
        yield url


@pytest.fixture(scope="module")
def http(url, folders):
    """The adapter `demo-a` is added as SageMaker adds one, to a model that started with none."""
    with httpx.Client(base_url=url, timeout=120, headers={"x-api-key": "sesame"}) as client:
        query = {"name": "demo-a", "src": str(folders["a"]), "preload": "true", "pin": "false"}
        assert client.post("/adapters", params=query).json() == {"status": "Adapter demo-a registered"}
        yield client


def ask(http, adapter, body=None, **options):
    options = options or {"json": body or {"ask": "Hi"}}
    return http.post("/invocations", headers={HEADER: adapter} if adapter else {}, **options)


def served(http):
    names = [model["id"] for model in http.get("/v1/models").json()["data"][1:]]
    assert http.get("/info").json()["adapters"] == names
    return names


def test_the_header_chooses_the_adapter_in_every_shape(http, texts):
    def answer(body):
        return ask(http, "demo-a", body).json()

    text = texts["a"]
    assert answer({"ask": "Hi"}) == {"answer": text}
    assert answer({"inputs": ["Hi", "Hi"]}) == [[{"generated_text": "Hi" + text}]] * 2
    assert answer({"prompt": "Hi", "model": "demo"})["choices"][0]["text"] == text
    assert answer([{"ask": "Hi"}, {"ask": "Hi", "adapter_id": "demo-a"}]) == [{"answer": text}] * 2
    assert answer({"in_a_thread": "Hi"}) == text
    chat = answer({"messages": CHAT})
    assert chat["choices"] == ask(http, None, {"messages": CHAT, "model": "demo-a"}).json()["choices"]
    assert chat["model"] == "demo-a"
    table = http.post("/", content="ask\nHi\n", headers={HEADER: "demo-a", "content-type": "text/csv"})
    assert table.json() == {"answer": text}
    last = ask(http, "demo-a", {"ask": "Hi", "stream": True}).text.strip().rpartition("data: ")[2]
    assert json.loads(last)["generated_text"] == text
    assert ask(http, None).json() == {"answer": texts[None]}


def test_a_header_that_cannot_be_honoured_is_refused(http):
    for body in ({"ask": "Hi"}, [{"ask": "Hi"}], {"in_a_thread": "Hi"}):
        unknown = ask(http, "demo-x", body)
        assert unknown.status_code == 404 and "The adapters are demo-a." in unknown.json()["error"]
    both = ask(http, "demo-a", {"ask": "Hi", "adapter_id": "other"})
    assert both.status_code == 422 and f"{HEADER} names the adapter 'demo-a'" in both.json()["error"]


def test_one_name_is_given_to_two_adapters_in_turn_while_clients_call(http, folders, texts):
    def call(adapter):
        answers = []
        while not done.is_set():
            answers.append(ask(http, adapter).json())
        return answers

    done = Event()
    with ThreadPoolExecutor() as pool:
        clients = [(pool.submit(call, name), texts[key]) for name, key in [(None, None), ("demo-a", "a")] * 2]
        try:
            for key in "abab":
                added = http.post("/adapters", json={"name": "x/y", "src": str(folders[key]), "pin": True})
                assert added.status_code == 200 and served(http) == ["demo-a", "x/y"]
                assert ask(http, "x/y").json() == {"answer": texts[key]}
                removed = http.delete("/adapters/x/y", headers={"X-Amzn-SageMaker-Adapter-Alias": "mine"})
                assert removed.json() == {"status": "Adapter mine unregistered"}
                assert ask(http, "x/y").status_code == 404 and served(http) == ["demo-a"]
        finally:
            done.set()
    for client, text in clients:
        assert client.result() and all(answer == {"answer": text} for answer in client.result())
    assert "x/y" not in http.get("/metrics").text


def test_the_routes_refuse_with_sagemaker_s_statuses_and_obey_the_key(http, url, folders):
    good = {"name": "new", "src": str(folders["b"])}
    for options, status, words in [
        ({"params": {"name": "new"}}, 400, "src: field required"),
        ({"params": good | {"pin": "perhaps"}}, 400, "pin"),
        ({"content": "["}, 400, "Invalid JSON"),
        ({"json": [good]}, 400, "object"),
        ({"json": good | {"lora_scale": 0.5}}, 400, "'lora_scale' would have no effect"),
        ({"content": " " * 70_000}, 413, "65,536"),
        ({"json": good | {"name": "demo-a"}}, 409, "served already"),
        ({"json": good | {"src": "owner/on-the-hub"}}, 424, "Give a folder on the server"),
        ({"json": good | {"src": "x" * 5000 + "\0"}}, 424, "Give a folder on the server"),
        ({"json": good, "headers": {"x-api-key": "wrong"}}, 401, "API key"),
    ]:
        response = http.post("/adapters", **options)
        assert (response.status_code, words in response.json()["error"]) == (status, True), response.text
    assert http.delete("/adapters/demo-a", headers={"x-api-key": "wrong"}).status_code == 401
    assert http.delete("/adapters/new").status_code == 404
    assert served(http) == ["demo-a"] and "owner/on-the-hub has no adapter_config.json" in url.log()


def test_boto3_reaches_an_adapter_by_its_component(http, url, texts):
    runtime = boto3.client("sagemaker-runtime", endpoint_url=url)
    call = {"EndpointName": "demo", "Body": '{"ask": "Hi"}', "CustomAttributes": "api_key=sesame"}
    for component, key in (("demo-a", "a"), ("demo", None)):
        response = runtime.invoke_endpoint(InferenceComponentName=component, **call)
        assert json.load(response["Body"]) == {"answer": texts[key]}
    with pytest.raises(runtime.exceptions.ModelError, match=r"\(404\).*no inference component 'demo-b'"):
        runtime.invoke_endpoint(InferenceComponentName="demo-b", **call)
    # In a container it is the base's component, whatever an adapter is called.
    base = {"X-Amzn-SageMaker-Inference-Component": "demo-a"}
    assert http.post("/invocations", json={"ask": "Hi"}, headers=base).json() == {"answer": texts[None]}


@pytest.mark.parametrize("adapter", [None, "demo-a"])
def test_the_openai_client_works_on_sagemaker_s_route(http, url, adapter):
    component = f"/inference-components/{adapter}" if adapter else ""
    expected = ask(http, adapter, {"messages": CHAT}).json()["choices"][0]["message"]["content"]
    with openai.OpenAI(base_url=f"{url}/endpoints/demo{component}/openai/v1", api_key="sesame") as client:
        chat = client.chat.completions
        assert chat.create(model="", messages=CHAT).choices[0].message.content == expected
        chunks = chat.create(model="", messages=CHAT, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        with pytest.raises(openai.UnprocessableEntityError, match="top_p") as refusal:
            chat.create(model="", messages=CHAT, top_p=7, stream=True)
        assert refusal.value.code == "validation"
        with pytest.raises(openai.NotFoundError) as refusal:  # SageMaker has only the chat route
            client.models.list()
        assert refusal.value.code == "not_found"


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/invocations"])
def test_a_chat_that_sagemaker_passes_on_is_answered_with_its_adapter(http, route):
    """`model` is empty, and the openai client accepts JSON even when it asks for a stream."""
    chat, headers = {"model": "", "messages": CHAT}, {HEADER: "demo-a", "accept": "application/json"}
    expected, base = (
        ask(http, None, {"messages": CHAT, "adapter_id": name}).json() for name in ("demo-a", None)
    )
    assert http.post(route, json=chat, headers=headers).json()["choices"] == expected["choices"]
    assert expected["choices"] != base["choices"]

    chat |= {"stream": True, "stream_options": {"include_usage": True}}
    stream = http.post(route, json=chat, headers=headers)
    assert stream.headers["content-type"].startswith("text/event-stream")
    *events, done = (event.removeprefix("data: ") for event in stream.text.strip().split("\n\n"))
    *chunks, last = map(json.loads, events)
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert text == expected["choices"][0]["message"]["content"]
    assert (last["model"], last["usage"], done) == ("demo-a", expected["usage"], "[DONE]")


def published(log):
    """What CloudWatch takes from the log, as (dimensions, metric, value). Each line must be well formed."""
    found = []
    for line in (json.loads(line) for line in log.splitlines() if line.startswith('{"_aws"')):
        [directive] = line["_aws"]["CloudWatchMetrics"]
        [keys] = directive["Dimensions"]
        assert directive["Namespace"] == "sagegen" and line["_aws"]["Timestamp"] > 10**12
        assert all(line[key].isascii() and line[key].isprintable() for key in keys)
        for metric in directive["Metrics"]:
            values = line[metric["Name"]]
            assert metric["Unit"] in UNITS and 0 < len(values) <= 100
            found += [(tuple(line[key] for key in keys), metric["Name"], value) for value in values]
    return found


def test_the_log_prometheus_and_cloudwatch_name_the_adapter(http, url, folders):
    def values(name, *dimensions):
        return [value for *key, value in published(url.log()) if key == [dimensions, name]]

    http.post("/adapters", json={"name": "seen", "src": str(folders["b"])}).raise_for_status()
    response = ask(
        http, None, [{"ask": "Hi", "adapter_id": name} for name in ("seen", "seen", "a secret", None)]
    )
    assert wait_for(lambda: values("GeneratedTokens", "demo", "seen")) == [10]
    [line] = [line for line in url.request_lines() if line["request_id"] == response.headers["x-request-id"]]
    assert (line["adapters"], line["generated_tokens"]) == ({"seen": 10}, 15)
    assert values("GeneratedTokens", "demo")[-1] == 15
    assert values("TimeToFirstToken", "demo", "seen") == [
        pytest.approx(1000 * line["first_token_seconds"], abs=0.1)
    ]
    wait_for(lambda: ask(http, None) and any(values("TokensPerSecond", "demo")))

    text = http.get("/metrics").text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    own = {sample.name: sample.value for sample in samples if sample.labels == {"adapter": "seen"}}
    names = ("requests_total", "generated_tokens_total", "time_to_first_token_seconds_count")
    assert [own[f"sagegen_adapter_{name}"] for name in names] == [1, 10, 1]
    assert "secret" not in text + url.log()
    http.delete("/adapters/seen").raise_for_status()


def test_cloudwatch_gets_every_value_once_within_its_limits(capsys, monkeypatch):
    clock = SimpleNamespace(now=1_800_000_000)
    monkeypatch.setattr(
        cloudwatch, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now)
    )
    monkeypatch.setattr(cloudwatch, "_SAMPLE_SECONDS", 3600)
    stats = (EngineStats(7, 0, 30, 120, generated_tokens=tokens) for tokens in (50, 350, 350))
    metrics = cloudwatch.EmbeddedMetrics("demo", stats.__next__)
    for number in range(250):
        metrics.record(Usage(generated_tokens=number, first_token_seconds=0.25, adapters={"é\n": 1}))
    metrics.record(Usage())
    for seconds in (2, 60):
        clock.now += seconds
        metrics.sample()
    first_minute = published(capsys.readouterr().out)
    metrics.close()
    gauges = [(("demo",), "QueueLength", 7), (("demo",), "KVCacheUtilization", 25)]
    assert published(capsys.readouterr().out) == [(("demo",), "TokensPerSecond", 0), *gauges]
    expected = [(("demo",), "TokensPerSecond", 150), *gauges]
    for number in range(250):
        for dimensions, tokens in ((("demo",), number), (("demo", r"\xe9\n"), 1)):
            expected += [(dimensions, "TimeToFirstToken", 250), (dimensions, "GeneratedTokens", tokens)]
    assert sorted(first_minute) == sorted(expected)
