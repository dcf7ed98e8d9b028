"""`--engine vllm`, against a stand-in for its container. sagegen's engine gives the expected answers."""

import json

import pytest

import sagegen
from sagegen.errors import GenerationError, RequestError
from sagegen.protocol.shortfalls import warnings_of
from sagegen_deploy import Endpoint
from sagegen_deploy.aws.client import Account
from sagegen_deploy.aws.containers import Vllm
from sagegen_deploy.aws.containers.vllm.request_format import Translation
from sagegen_deploy.aws.runtime.invoke import Route
from support import adapters, checkpoints
from support.cloud import ROLE, vllm
from support.cloud.commands import answer, echo, run
from support.cloud.containers import own_server

ON_VLLM = ("--name", "demo", "--role", ROLE, "--engine", "vllm")
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
SHORT = {"max_new_tokens": 5}
BODIES = [
    {"inputs": "Once upon a time", "parameters": SHORT},
    {"inputs": ["One", "And another"], "max_tokens": "5", "return_full_text": False, "id": 7},
    {"inputs": CHAT, **SHORT},
    {"inputs": [*CHAT, {"role": "assistant", "content": "Because"}], **SHORT},
    {"ask": "Why is the sky so blue?", "truncate": 3, "num_beams": 1, "details": False, **SHORT},
    {"inputs": "Hello", "top_k": 1, "n": 2, "repetition_penalty": 5, **SHORT},
    {"inputs": "Hello", "temperature": 9, "do_sample": False, **SHORT},
    {"inputs": "Hello", "parameters": {"adapter_id": "sql", **SHORT}},
    {"inputs": "Hello", "model": "sql", **SHORT},
]


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    return adapters.save(tmp_path_factory.mktemp("sql"), tiny_llama, r=20)


@pytest.fixture(scope="module")
def engine(tiny_llama, adapter):
    with sagegen.load(tiny_llama, adapters={"sql": str(adapter)}, kernels="torch") as model:
        yield model


@pytest.fixture(autouse=True)
def both_images(running_cloud, monkeypatch):
    def launch(folder, variables):
        return (vllm.container if Vllm().recognises("", variables) else own_server)(folder, variables)

    monkeypatch.setattr(running_cloud.containers, "_launch", launch)


def hollow(folder, extra=None, **config):
    shape = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
    return checkpoints.model(folder, {"config.json": shape | config, **(extra or {})})


def texts(events):
    """Each sequence's streamed text, and the text of its last event."""
    found = {}
    for event in events:
        so_far, _ = found.get(event.get("sequence"), ("", None))
        found[event.get("sequence")] = so_far + event["token"]["text"], event["generated_text"]
    return found


@pytest.mark.integration
def test_an_endpoint_moves_to_vllm_answers_as_before_and_comes_back(
    cloud, deploy, tiny_llama, adapter, engine
):
    deploy("v1", "--server", "toolkit")
    flags = ("--adapter", f"sql={adapter}", "--uncompressed", "--allow-removal")
    command = ("deploy", tiny_llama, "--name", "demo", *flags)
    assert "needs a GPU" in run(*command, "--engine", "vllm", status=1).err
    done = run(*command, "--engine", "vllm", "--instance-type", "ml.g5.12xlarge")
    said = done.err
    exec(done.out.partition("# Or with OpenAI's")[0], {})
    assert "split over 4 GPUs" in said and "A test of the adapter sql was answered" in said
    assert not any(name.startswith("code/") for name in cloud.endpoint("demo").container.files)
    assert "/vllm:0.34.0" in run("status", "demo", "--json").json["image"]

    endpoint = Endpoint("demo")
    for body in BODIES:
        expected = engine.answer(body)
        if "truncate" in body:
            del expected["warnings"]  # the stand-in does not send a prompt's tokens back
        assert endpoint.predict(body) == expected, body
        assert texts(endpoint.events(body)) == texts(engine.answer(body | {"stream": True})), body
    plain, adapted = (engine.generate("Hello", **SHORT, **more) for more in ({}, {"adapter_id": "sql"}))
    assert plain != adapted
    assert run("invoke", "demo", "Hello", "-p", "max_new_tokens=5", "--stream").out == f"{plain}\n"
    assert endpoint.predict("Hello", stop=plain[3:6], **SHORT) == plain[:3]
    theirs = {"prompt": "Hello", "max_tokens": 5, "temperature": 0, "adapter_id": "sql"}
    assert Endpoint("demo").predict(theirs)["choices"][0]["text"] == adapted
    with pytest.raises(RequestError, match=r"^The model `sq` does not exist\.$"):
        endpoint.predict("Hello", adapter_id="sq")

    assert "nothing changed" in run(*command).err
    assert "--engine sagegen" in run(*command, "--workers", 2, status=1).err
    back = run(*command, "--engine", "sagegen", "--dry-run", "--json").planned("CreateModel")
    assert not Vllm().recognises("", back["PrimaryContainer"]["Environment"])

    # A caller who may only invoke learns the engine from its refusal.
    cloud.permits = lambda action: action == "sagemaker:InvokeEndpoint"
    assert (
        Endpoint("demo").predict("Hello", **SHORT)
        == "".join(Endpoint("demo").stream("Hello", **SHORT))
        == plain
    )
    cloud.permits = lambda action: True

    run("rollback", "demo")
    assert answer() == "v1 hi"
    run("delete", "demo")
    assert cloud.everything() == []


@pytest.mark.integration
def test_a_component_on_vllm_takes_an_adapter_while_it_runs(cloud, tiny_llama, adapter, engine, tmp_path):
    run("deploy", tiny_llama, *ON_VLLM, "--min-instances", 0, "--uncompressed")
    endpoint = Endpoint("demo")
    uneven = adapters.save(tmp_path, tiny_llama, r=65, alpha_pattern={"q_proj": 4})
    assert "alpha_pattern and a rank above 64" in run("adapter", "add", "demo", "x", uneven, status=1).err
    endpoint.add_adapter("sql", adapter)
    for more in ({}, {"adapter_id": "sql"}):
        assert endpoint.predict("Hello", **SHORT, **more) == engine.generate("Hello", **SHORT, **more)
    endpoint.remove_adapter("sql")
    with pytest.raises(RequestError, match="does not exist"):
        endpoint.predict("Hello", adapter_id="sql")
    endpoint.delete()
    assert cloud.everything() == []


@pytest.mark.integration
def test_an_async_endpoint_on_vllm(cloud, tiny_llama, engine):
    run("deploy", tiny_llama, *ON_VLLM, "--mode", "async", "--uncompressed")
    endpoint, expected = Endpoint("demo"), engine.generate(CHAT, **SHORT)
    assert endpoint.predict(CHAT, **SHORT) == "".join(endpoint.stream(CHAT, **SHORT)) == expected
    with pytest.raises(RequestError, match="maximum context length"):
        endpoint.predict("Hello", max_new_tokens=5000)


def test_settings_become_flags_that_vllm_takes(cloud, tmp_path):
    model = hollow(tmp_path / "model", max_position_embeddings=8192)
    words = checkpoints.put(tmp_path / "words", {"tokenizer.json": {}})
    sets = (
        f"tokenizer={words}", "dtype=float16", "max_batch_size=64", "max_step_tokens=2048",
        "cache_memory=4GB", "max_input_tokens=1000", "prefix_cache=false", "cuda_graphs=false",
        'config={"rope_theta": 5}',
    )  # fmt: skip
    flags = [word for each in sets for word in ("--set", each)]
    for name, rank in (("a", 4), ("b.2", 48)):
        folder = checkpoints.adapter(
            tmp_path / name, None, {"adapter_config.json": {"peft_type": "LORA", "r": rank}}
        )
        flags += ["--adapter", f"{name}={folder}"]
    flags += ["--env", "SM_VLLM_TENSOR_PARALLEL_SIZE=2", "--dry-run", "--json"]
    done = run("deploy", model, *ON_VLLM, *flags)
    container = done.planned("CreateModel")["PrimaryContainer"]
    assert container["Image"].startswith("763104351884.dkr.ecr.us-east-1.amazonaws.com/vllm:")
    assert vars(vllm.arguments(container["Environment"])) == {
        "model": "/opt/ml/model", "tokenizer": "/opt/ml/model/tokenizer", "served_model_name": ["demo"],
        "tensor_parallel_size": 2, "max_num_seqs": 64, "max_num_batched_tokens": 2048, "max_model_len": 1256,
        "kv_cache_memory_bytes": 2_000_000_000, "dtype": "float16", "hf_overrides": {"rope_theta": 5},
        "trust_remote_code": False, "no_enable_prefix_caching": True, "enforce_eager": True,
        "enable_lora": True, "max_loras": 2, "max_lora_rank": 64,
        "lora_modules": ["a=/opt/ml/model/adapters/1-a", "b.2=/opt/ml/model/adapters/2-b_2"],
    }  # fmt: skip
    variant = done.planned("CreateEndpointConfig")["ProductionVariants"][0]
    assert variant["InstanceType"] == "ml.g5.12xlarge"
    assert variant["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"


def test_what_cannot_carry_over_is_refused_by_name(cloud, tmp_path):
    def refusal(model, *flags):
        return run("deploy", model, *ON_VLLM, *flags, status=1).err

    plain = hollow(tmp_path / "plain")
    assert "the hooks of" in refusal(echo(tmp_path))
    assert "a seq2seq model of the type t5" in refusal(
        hollow(tmp_path / "t5", model_type="t5", is_encoder_decoder=True)
    )
    assert "of the type mpt" in refusal(hollow(tmp_path / "mpt", model_type="mpt"))
    assert "bitsandbytes" in refusal(hollow(tmp_path / "int8", quantization_config={"load_in_8bit": True}))
    said = refusal(plain, "--preset", "instruct", "--set", "quantize=int8", "--set", "request_timeout=9")
    assert all(each in said for each in ("prompt_template", "max_new_tokens", "quantize", "request_timeout"))
    for flags in (("--set", "task=summarization"), ("--env", "HF_TASK=summarization")):
        assert "the task 'summarization' (or HF_TASK)" in refusal(plain, *flags)
    run("deploy", plain, *ON_VLLM, "--env", "HF_TASK=text-generation", "--dry-run")
    assert "an adapter as MODEL" in refusal(checkpoints.adapter(tmp_path / "lora", plain))
    dora = checkpoints.adapter(
        tmp_path / "dora", None, {"adapter_config.json": {"use_dora": True, "bias": "all"}}
    )
    assert "the adapter 'x', which has use_dora and bias all" in refusal(plain, "--adapter", f"x={dora}")
    many = [word for number in range(30) for word in ("--adapter", f"adapter-{number}={tmp_path / 'lora'}")]
    assert "Bundle fewer adapters" in refusal(plain, *many)
    assert cloud.changes(s3=True) == []


def test_defaults_that_vllm_would_pass_over_are_refused(cloud, tmp_path, no_containers):
    base = {"chat_template.jinja": "base", "generation_config.json": {"eos_token_id": [1, 2], "top_k": 5}}
    model = hollow(tmp_path / "model", base)
    own = {"chat_template.jinja": "own", "generation_config.json": {"eos_token_id": 3, "top_k": 5}}
    same = checkpoints.adapter(tmp_path / "same", None, base)
    other = checkpoints.adapter(tmp_path / "other", None, own)
    run("deploy", model, *ON_VLLM, "--component", "--adapter", f"same={same}")
    for command in (
        ("deploy", "--name", "demo", "--adapter", f"x={other}"),
        ("adapter", "add", "demo", "x", other),
    ):
        said = run(*command, status=1).err
        assert "whose chat template is not the model's" in said and "has its own eos_token_id\n" in said
    beams = hollow(tmp_path / "beams", {"generation_config.json": {"num_beams": 4, "min_length": 0}})
    assert "  num_beams in the model's generation_config" in run("deploy", beams, *ON_VLLM, status=1).err


@pytest.mark.parametrize(
    ("body", "reason", "is_cut"),
    [
        ({"inputs": "a"}, "length", True),
        ({"inputs": CHAT}, "length", True),
        ({"prompt": "a"}, "length", True),
        ({"messages": CHAT}, "length", True),
        ({"inputs": "a"}, "stop", False),
        ({"inputs": "a", **SHORT}, "length", False),
        ({"messages": CHAT, "max_completion_tokens": 5}, "length", False),
    ],
)
def test_an_answer_that_a_default_cut_says_so(body, reason, is_cut):
    raw = json.dumps({"choices": [{"index": 0, "text": "so far", "finish_reason": reason}]}).encode()
    whole = Translation(body).answer(raw)
    event = next(Translation(body | {"stream": True}).stream([b"data: " + raw])).removeprefix(b"data:")
    for result in map(json.loads, (whole, event)):
        assert bool(warnings_of(result)) == ('"truncated": true' in json.dumps(result)) == is_cut
    with pytest.raises(GenerationError, match="broke the answer off"):
        Translation(body).answer(raw.replace(reason.encode(), b"abort"))


@pytest.mark.parametrize(("length", "warns"), [(3, True), (2, False)])
def test_a_prompt_that_truncate_may_have_cut_is_marked(length, warns):
    prompt = {"prompt_token_ids": [1] * length}
    choice = {"index": 0, "text": "b", "finish_reason": "stop"}
    for inputs, response in (("a", {"choices": [choice | prompt]}), (CHAT, {"choices": [choice], **prompt})):
        translation = Translation({"inputs": inputs, "truncate": 3})
        assert translation.request["return_token_ids"]
        assert bool(warnings_of(json.loads(translation.answer(json.dumps(response).encode())))) == warns


def test_a_chat_has_no_default_length_and_end_users_share_no_cache():
    assert "max_tokens" not in Translation({"inputs": CHAT}).request
    for body in ({"inputs": "a"}, {"messages": CHAT}):
        users = ({"user": "ann"}, {"user": "bo"}, {"safety_identifier": "cy"}, {"cache_salt": "d"}, {})
        assert len({Translation(body | user).request.get("cache_salt") for user in users}) == len(users)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": "a", "num_beams": 2}, "num_beams: an endpoint on vLLM cannot"),
        ({"inputs": "a", "details": True}, "details: "),
        ({"inputs": "a", "eos_token_id": 0}, "eos_token_id: "),
        ({"inputs": "a", "max_new_token": 2}, "Did you mean 'max_new_tokens'"),
        ({"inputs": [CHAT, CHAT]}, "one chat a request"),
        ({"messages": CHAT, "max_new_tokens": 2}, "vLLM would ignore it.*Write max_tokens"),
        ({"prompt": "a", "parameters": {}}, "parameters: vLLM would ignore it"),
        ({"prompt": "a", "max_token": 2}, "Did you mean 'max_tokens'"),
        ({"messages": CHAT, "adapter": "sql"}, "Did you mean 'adapter_id'"),
        ({"messages": CHAT, "options": {"max_new_tokens": 2}}, "options: vLLM would ignore it"),
        ({"Prompt": "a"}, "in lower case"),
        ([{"inputs": "a"}], "must be an object"),
    ],
)
def test_what_vllm_would_pass_over_is_refused_before_it_is_sent(cloud, body, message):
    with pytest.raises(RequestError, match=message):
        Route(Account(), "demo", container=Vllm()).send(body)
    assert cloud.calls == []


def test_parameters_get_vllms_names_and_sagegens_defaults():
    assert Translation({"inputs": "a"}).request == {"prompt": ["a"], "max_tokens": 256, "temperature": 0}
    grammar = {"type": "json", "value": {"type": "array"}}
    assert Translation({"ask": "a", "sample": True, "min_new_tokens": 2, "grammar": grammar}).request == {
        "prompt": ["a"], "max_tokens": 256, "min_tokens": 2,
        "structured_outputs": {"json": '{"type": "array"}'},
    }  # fmt: skip
    theirs = {"messages": CHAT, "tools": [{"type": "function"}], "top_k": 5, "n": 2, "response_format": {}}
    assert Translation(theirs).request == theirs


@pytest.mark.parametrize(
    "raw", [b"<html>", b"[]", b'{"choices": []}', b'{"choices": [{"index": 1, "text": "a"}]}']
)
def test_an_answer_of_another_form_is_an_error(raw):
    with pytest.raises(GenerationError, match="not the completion"):
        Translation({"inputs": "a"}).answer(raw)


@pytest.mark.parametrize(
    ("last", "kind", "message"),
    [
        ("[DONE]", GenerationError, "ended before its text"),
        (
            '{"error": {"message": "dead", "type": "InternalServerError", "code": 500}}',
            GenerationError,
            "^dead$",
        ),
        ('{"error": {"message": "long", "type": "BadRequestError", "code": 400}}', RequestError, "^long$"),
    ],
)
def test_a_stream_that_breaks_off_gives_its_text_and_then_the_error(last, kind, message):
    parts = [b'data: {"choices": [{"index": 0, "text": "so far"}]}\n\n', f"data: {last}\n\n".encode()]
    stream = Translation({"inputs": "a", "stream": True}).stream(parts)
    assert json.loads(next(stream).removeprefix(b"data:"))["token"]["text"] == "so far"
    with pytest.raises(kind, match=message):
        next(stream)
