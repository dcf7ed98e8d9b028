"""An update with MODEL stops at what it would remove, and one with no MODEL changes only what is named."""

import json
from dataclasses import replace

import pytest

import sagegen_deploy
from sagegen_deploy.aws.containers import packaging
from sagegen_deploy.aws.containers.packaging import plan_bundle
from sagegen_deploy.aws.containers.variables import ENDPOINT_NAME
from sagegen_deploy.bundle.entry import Entry
from support import checkpoints
from support.cloud import ROLE
from support.cloud.commands import answer, echo, run
from support.cloud.containers import fetch

LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
SCRIPT = "def predict_fn(data, model):\n    return 'mine'\n"
HANDLER = "class EndpointHandler:\n    pass\n"
VLLM = ("--engine", "vllm", "--instance-type", "ml.g5.12xlarge")


@pytest.fixture
def model(tmp_path):
    return checkpoints.model(tmp_path / "model", {"config.json": LLAMA})


@pytest.fixture
def sql(tmp_path):
    return f"sql={checkpoints.adapter(tmp_path / 'sql', None)}"


@pytest.fixture
def unstarted(no_containers):
    def deploy(*arguments, status=0):
        return run("deploy", "--name", "demo", *arguments, status=status)

    return deploy


def serving(cloud):
    """The container's definition, and the variant."""
    variant = cloud.sagemaker.config_of(cloud.endpoint("demo"))["ProductionVariants"][0]
    name = variant.get("ModelName") or cloud.component("demo").params["Specification"]["ModelName"]
    return cloud.sagemaker.get("Model", name).params["PrimaryContainer"], variant


def files(cloud):
    return fetch(cloud.client("s3"), serving(cloud)[0])


def named(result):
    """What a refusal lists."""
    listed = result.err.partition("would remove from demo:\n")[2]
    return [line.strip() for line in listed.splitlines() if line.startswith("  ")]


def test_an_update_stops_and_names_all_that_it_would_remove(cloud, unstarted, model, sql, tmp_path):
    code = checkpoints.put(tmp_path / "code", {"inference.py": SCRIPT, "requirements.txt": "emoji"})
    flags = (
        "--adapter", sql, "--preset", "instruct", "--set", "max_queue=9", "--env", "GREETING=hello",
        "--env", "SAGEGEN_DEVICE=cpu", "--code", code, "--image-uri", "registry/mine:1",
    )  # fmt: skip
    unstarted(model, "--role", ROLE, *flags)
    cloud.calls.clear()
    for more in ((), ("--dry-run",)):
        refusal = unstarted(model, "--max-instances", 2, *more, status=1)
        assert named(refusal) == [
            "variable GREETING", "variable SAGEGEN_DEVICE", "adapter sql", "setting max_queue = 9",
            "setting preset = 'instruct'", "your script (--code)", "your requirements.txt (--code)",
            "--image-uri registry/mine:1",
        ]  # fmt: skip
        assert "--allow-removal" in refusal.err and "hello" not in refusal.err
    with pytest.raises(sagegen_deploy.DeployError, match="adapter sql"):
        sagegen_deploy.deploy(model, name="demo", max_instances=2)
    assert cloud.changes(s3=True) == []

    unstarted(model, *flags, "--max-instances", 2)
    assert "adapter sql" in unstarted(model, "--allow-removal").err
    assert not any(name.startswith("adapters/") for name in files(cloud))
    run("rollback", "demo")  # which asks for that version whole, and needs no confirmation
    assert serving(cloud)[0]["Environment"]["GREETING"] == "hello"


@pytest.mark.parametrize(
    ("first", "removed"),
    [
        (("--workers", 2), "the toolkit as its server (--workers, or --server toolkit)"),
        (("--env", "PYTHONPATH=/opt/mine"), "variable PYTHONPATH"),
        (("--mode", "async", "--env", "SAGEGEN_REQUEST_TIMEOUT=5"), "variable SAGEGEN_REQUEST_TIMEOUT"),
        ((*VLLM, "--env", "SM_VLLM_TENSOR_PARALLEL_SIZE=2"), "variable SM_VLLM_TENSOR_PARALLEL_SIZE"),
        ((*VLLM, "--env", "SM_VLLM_MAX_MODEL_LEN=999"), "variable SM_VLLM_MAX_MODEL_LEN"),
        ((*VLLM, "--component", "--env", "SM_VLLM_MAX_LORA_RANK=128"), "variable SM_VLLM_MAX_LORA_RANK"),
    ],
)
def test_a_users_choice_is_told_from_sagegens_own(unstarted, model, first, removed):
    unstarted(model, "--role", ROLE, *first)
    assert named(unstarted(model, status=1)) == [removed]


def test_a_handler_counts_as_a_script_in_a_plain_bundle_too(unstarted, model, tmp_path):
    code = checkpoints.put(tmp_path / "code", {"handler.py": HANDLER})
    unstarted(model, "--role", ROLE, "--code", code, "--uncompressed")
    assert named(unstarted(model, status=1)) == ["your script (--code)"]
    planned = unstarted("--set", "max_queue=9", "--dry-run", "--json").planned("CreateModel")
    assert "ModelDataSource" in planned["PrimaryContainer"]


def test_what_sagegen_set_or_a_flag_names_goes_with_no_confirmation(cloud, unstarted, model, sql):
    flags = ("--adapter", sql, "--set", "max_queue=9", "--env", "A=b", "--tag", "team=a")
    unstarted(model, "--role", ROLE, "--instance-type", "ml.g5.xlarge", *flags)
    removing = ("--set", "adapters.sql=", "--set", "max_queue=", "--unset-env", "A")
    unstarted(model, "--instance-type", "ml.m5.large", *removing)
    assert not {"A", "SAGEGEN_DEVICE"} & serving(cloud)[0]["Environment"].keys()
    unstarted(model, *VLLM, "--set", "dtype=float16")
    unstarted(model, "--engine", "sagegen", "--set", "dtype=float16")
    for operation in ("CreateModel", "CreateEndpointConfig"):
        assert {"Key": "team", "Value": "a"} in cloud.params(operation)["Tags"]


def test_with_no_model_counts_tags_and_variables_need_no_files(cloud, deploy):
    deploy("v1", "--set", "max_queue=9", "--env", "A=b", "--env", "B=c")
    before = serving(cloud)[0]
    cloud.calls.clear()
    assert "nothing changed" in run("deploy", "--name", "demo").err
    run("deploy", "--name", "demo", "--max-instances", 2, "--tag", "team=a")
    assert set(cloud.changes(s3=True)) == {
        "AddTags",
        "TagResource",
        "RegisterScalableTarget",
        "PutScalingPolicy",
    }

    sagegen_deploy.deploy(name="demo", env={"C": "d"}, unset_env=["A"])
    variables = {key: value for key, value in before["Environment"].items() if key != "A"}
    assert serving(cloud)[0] == before | {"Environment": variables | {"C": "d"}}
    assert cloud.bounds() == [(1, 2)] and answer() == "v1 hi"
    assert not any(call.params.get("Key", "").endswith(".tar.gz") for call in cloud.calls)
    run("rollback", "demo")
    assert serving(cloud)[0] == before

    assert "rolled back" in run("deploy", "--name", "demo", "--env", "SAGEGEN_NONSENSE=1", status=1).err
    assert serving(cloud)[0] == before
    run("delete", "demo")
    assert cloud.everything() == []


def test_with_no_model_settings_and_adapters_change_one_at_a_time(
    cloud, unstarted, model, sql, tmp_path, monkeypatch
):
    def with_training_state(choices, **needs):
        bundle = plan_bundle(choices, **needs)
        entries = sorted((*bundle.entries, Entry.of("optimizer.pt", b"state")), key=lambda entry: entry.name)
        return replace(bundle, entries=tuple(entries))

    code = checkpoints.put(tmp_path / "code", {"inference.py": SCRIPT})
    flags = ("--adapter", sql, "--set", "max_queue=9", "--env", "PYTHONPATH=/opt/mine", "--code", code)
    # An earlier release packed what this one would leave out, and the script may need it.
    with monkeypatch.context() as earlier:
        earlier.setattr(packaging, "plan_bundle", with_training_state)
        unstarted(model, "--role", ROLE, *flags, "--workers", 2, "--max-instances", 3)
    before, variables = files(cloud), serving(cloud)[0]["Environment"]

    unstarted("--set", "parameters.max_new_tokens=5")
    assert {name for name, content in files(cloud).items() if before.pop(name) != content} == {"sagegen.toml"}
    assert before == {}
    unstarted("--adapter", sql.replace("sql=", "poems="))
    unstarted("--set", "adapters.sql=")
    newest = run("status", "demo", "--json").json["versions"][0]
    assert (newest["model"], newest["adapters"]) == (str(model), ["poems"])
    assert newest["settings"] == {"max_queue": 9, "parameters.max_new_tokens": 5}
    assert serving(cloud)[0]["Environment"] == variables and cloud.bounds() == [(1, 3)]


def test_with_no_model_an_earlier_releases_bundle_moves_to_a_gpu_as_it_is(cloud, unstarted, model, sql):
    unstarted(model, "--role", ROLE, "--adapter", sql, "--env", "A=b")
    before = serving(cloud)[0]
    assert before["Environment"].pop(ENDPOINT_NAME) == "demo"  # which older code would refuse
    cloud.calls.clear()
    unstarted("--instance-type", "ml.g5.xlarge")
    container, variant = serving(cloud)
    assert container["ModelDataUrl"] == before["ModelDataUrl"] and "PutObject" not in cloud.changes(s3=True)
    assert variant["InstanceType"] == "ml.g5.xlarge" and "-gpu-" in container["Image"]
    assert container["Environment"].keys() == {*before["Environment"], "SAGEGEN_DEVICE"}


def test_with_no_model_vllm_keeps_its_flags(cloud, unstarted, model):
    unstarted(model, "--role", ROLE, *VLLM, "--env", "SM_VLLM_TENSOR_PARALLEL_SIZE=2")
    before = serving(cloud)[0]["Environment"]
    before["SM_VLLM_SERVED_MODEL_NAME"] = json.dumps(["demo", "owner/model"])
    unstarted("--set", "dtype=float16")
    assert serving(cloud)[0]["Environment"] == before | {"SM_VLLM_DTYPE": "float16"}
    assert named(unstarted("--engine", "sagegen", status=1)) == [
        "variable SM_VLLM_SERVED_MODEL_NAME",
        "variable SM_VLLM_TENSOR_PARALLEL_SIZE",
    ]


def test_with_no_model_a_component_and_a_serverless_endpoint_change_too(cloud, unstarted, model):
    unstarted(model, "--role", ROLE, "--min-instances", 0, "--max-instances", 2)
    unstarted("--max-instances", 6, "--env", "A=b")
    container, variant = serving(cloud)
    assert container["Environment"]["A"] == "b" and variant["ManagedInstanceScaling"]["MaxInstanceCount"] == 9
    assert cloud.bounds() == [(0, 6)]
    run("delete", "demo")

    unstarted(model, "--role", ROLE, "--mode", "serverless", "--memory", 4096)
    unstarted("--max-concurrency", 7)
    unstarted("--memory", 6144)
    assert serving(cloud)[1]["ServerlessConfig"] == {"MemorySizeInMB": 6144, "MaxConcurrency": 7}


def test_with_no_model_what_cannot_be_done_is_refused(cloud, unstarted, model, monkeypatch):
    assert "Give MODEL to create it" in unstarted("--max-instances", 2, status=1).err
    unstarted(model, "--role", ROLE, "--env", "SAGEGEN_MAX_QUEUE=9")
    cloud.calls.clear()
    assert "no variable 'B'" in unstarted("--unset-env", "B", status=1).err
    assert "--unset-env SAGEGEN_MAX_QUEUE" in unstarted("--set", "max_queue=3", status=1).err
    assert "'large' is not an instance type" in unstarted("--instance-type", "large", status=1).err
    assert "--export needs MODEL" in unstarted("--export", "cloudformation", status=1).err
    monkeypatch.setenv("SAGEGEN_DTYPE", "float16")
    assert "variable of this shell" in unstarted("--set", "threads=1", status=1).err
    cloud.endpoint("demo").tags.clear()
    assert "give MODEL and --adopt" in unstarted("--max-instances", 2, status=1).err
    assert cloud.changes(s3=True) == []


def test_a_secret_that_an_earlier_release_let_through_is_kept_and_not_printed(cloud, unstarted, model):
    unstarted(model, "--role", ROLE)
    serving(cloud)[0]["Environment"]["DB_PASS"] = "hunter2"
    for arguments in (("--env", "A=b"), (model, "--allow-removal")):
        result = unstarted(*arguments, "--dry-run")
        assert "DB_PASS" in result.out + result.err and "hunter2" not in result.out + result.err
    unstarted("--env", "A=b")
    assert serving(cloud)[0]["Environment"]["DB_PASS"] == "hunter2"


def test_a_failed_endpoint_comes_back_with_its_tags(cloud, deploy, tmp_path):
    deploy("v1", "--tag", "team=a", "--env", "A=b")
    cloud.endpoint("demo").status = "Failed"
    assert named(run("deploy", echo(tmp_path), "--name", "demo", status=1)) == ["variable A"]
    run("deploy", "--name", "demo")
    assert answer() == "v1 hi" and cloud.endpoint("demo").tags["team"] == "a"


def test_an_export_stops_at_what_it_would_take_from_its_stack(cloud, unstarted, model, sql):
    network = ("--subnet", "subnet-1", "--subnet", "subnet-2", "--security-group", "sg-1")
    flags = ("--adapter", sql, "--max-instances", 3, "--tag", "team=a", "--kms-key", "alias/k", *network)
    unstarted(model, "--role", ROLE, *flags)
    tags = cloud.endpoint("demo").tags
    tags["sagegen:stack"] = tags.pop("sagegen:name")
    export = (model, "--role", ROLE, "--export", "cloudformation", "--dry-run")
    assert named(unstarted(*export, status=1)) == [
        "adapter sql", "its VPC (--subnet and --security-group)", "--kms-key",
        "its 1-3 instances (--min-instances and --max-instances)", "tag team",
    ]  # fmt: skip
    unstarted(*export, *flags)
