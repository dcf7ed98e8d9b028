"""What is whose: other people's endpoints, adoption, and the way back."""

import pytest

from support.cloud import BUCKET, ROLE
from support.cloud.commands import answer, echo, run

integration = pytest.mark.integration
INSTANCES = {"InstanceType": "ml.c5.2xlarge", "InitialInstanceCount": 2}
LOG = "log /aws/sagemaker/Endpoints/demo"


def make_foreign(cloud, tmp_path, name="demo", *, config=None, variant=None, env=None, **model):
    """An endpoint that someone made by hand, on an instance that sagegen would not choose."""
    archive = tmp_path / "old.tar.gz"
    run("package", echo(tmp_path, "old"), "-o", archive)
    cloud.client("s3").create_bucket(Bucket="theirs")
    cloud.client("s3").upload_file(str(archive), "theirs", "model.tar.gz")
    sagemaker = cloud.client("sagemaker")
    container = {"Image": "their-image", "ModelDataUrl": "s3://theirs/model.tar.gz", "Environment": env or {}}
    sagemaker.create_model(ModelName="old", PrimaryContainer=container, ExecutionRoleArn=ROLE, **model)
    variant = {"VariantName": "main", "ModelName": "old", **(variant or INSTANCES)}
    sagemaker.create_endpoint_config(EndpointConfigName="old", ProductionVariants=[variant], **config or {})
    sagemaker.create_endpoint(EndpointName=name, EndpointConfigName="old")
    cloud.sagemaker.finish(name)
    return cloud.everything()


def test_someone_elses_endpoint_is_left_alone(cloud, deploy, tmp_path):
    before = make_foreign(cloud, tmp_path)
    assert "--adopt" in deploy(status=1).err
    assert "not sagegen's" in run("delete", "demo", status=1).err
    assert run("list", "--json").json == []
    assert run("status", "demo", "--json").json["managed"] is False
    assert cloud.changes(s3=True) == [] and cloud.everything() == before


def test_only_the_exact_name_and_its_own_tag_make_an_endpoint_ours(cloud, deploy):
    deploy()
    cloud.calls.clear()
    assert "differ only in case" in run("delete", "Demo", status=1).err
    assert "differ only in case" in deploy(name="Demo", status=1).err
    cloud.endpoint("demo").tags["sagegen:name"] = "the-original"
    assert "--adopt" in deploy(status=1).err
    assert "not sagegen's" in run("delete", "demo", status=1).err
    assert cloud.changes(s3=True) == []


@integration
def test_adoption_and_updates_keep_what_no_flag_sets(cloud, deploy, tmp_path):
    output = {
        "S3OutputPath": "s3://theirs/answers", "S3FailurePath": "s3://theirs/errors", "KmsKeyId": "alias/out",
        "NotificationConfig": {"SuccessTopic": "arn:aws:sns:us-east-1:123456789012:done"},
    }  # fmt: skip
    capture = {
        "InitialSamplingPercentage": 5, "DestinationS3Uri": "s3://theirs/captured",
        "CaptureOptions": [{"CaptureMode": "Input"}],
    }  # fmt: skip
    features = {"AsyncInferenceConfig": {"OutputConfig": output}, "DataCaptureConfig": capture}
    make_foreign(cloud, tmp_path, config={**features, "KmsKeyId": "alias/volume"})
    deploy("v1", "--adopt")
    assert deploy("v1", "--dry-run", "--json").json == []
    for flags, changed in (((), {}), (("--kms-key", "alias/new"), {"KmsKeyId": "alias/new"})):
        config = deploy("v2", *flags, "--dry-run", "--json").planned("CreateEndpointConfig")
        assert config["AsyncInferenceConfig"]["OutputConfig"] == output | changed
        assert config["DataCaptureConfig"] == capture


def test_adoption_and_updates_keep_the_task_until_another_is_named(
    cloud, deploy, tmp_path, tiny_t5, tiny_llama
):
    def planned(model, *flags, status=0):
        result = run(
            "deploy", model, "--name", "demo", "--adopt", "--dry-run", "--json", *flags, status=status
        )
        return result.err if status else result.planned("CreateModel")["PrimaryContainer"]["Environment"]

    make_foreign(cloud, tmp_path, env={"HF_TASK": "summarization", "HF_MODEL_ID": "google-t5/t5-small"})
    adopted = planned(tiny_t5)
    assert adopted["HF_TASK"] == "summarization" and "HF_MODEL_ID" not in adopted
    assert "needs a seq2seq model" in planned(tiny_llama, status=1)
    assert "Did you mean 'summarization'" in planned(tiny_t5, "--env", "HF_TASK=summary", status=1)
    assert "until --set task=" in planned(
        tiny_llama, "--engine", "vllm", "--instance-type", "ml.g5.xlarge", status=1
    )

    deploy("v1", "--adopt", "--set", "task=fill-mask")  # a script's own model may have any task
    script = echo(tmp_path, "v2")
    assert planned(script)["HF_TASK"] == "fill-mask"
    assert "serves only" in planned(tiny_t5, status=1)
    assert planned(script, "--env", "HF_TASK=translation")["HF_TASK"] == "translation"
    assert "HF_TASK" not in planned(script, "--set", "task=")
    (script / "sagegen.toml").write_text('task = "translation"')
    assert planned(script)["HF_TASK"] == "translation"


def test_adoption_names_the_variables_and_the_script_that_it_would_drop(cloud, tmp_path, tiny_t5):
    variables = {"HF_MODEL_ID": "gpt2", "SAGEMAKER_PROGRAM": "inference.py", "DB_PASS": "hunter2"}
    make_foreign(cloud, tmp_path, env=variables, variant=INSTANCES | {"EnableSSMAccess": True})
    adoption = ("deploy", tiny_t5, "--name", "demo", "--adopt", "--dry-run", "--json")
    said = run(*adoption, status=1).err
    assert ":\n  variable DB_PASS\n  your script (--code)\nGive" in said and "hunter2" not in said
    config = run(*adoption, "--allow-removal").planned("CreateEndpointConfig")
    assert config["ProductionVariants"][0]["EnableSSMAccess"] is True


def test_adoption_keeps_provisioned_concurrency_and_refuses_a_shadow_variant(cloud, deploy, tmp_path):
    serverless = {"MemorySizeInMB": 4096, "MaxConcurrency": 5, "ProvisionedConcurrency": 3}
    make_foreign(cloud, tmp_path, variant={"ServerlessConfig": serverless})
    config = deploy("v1", "--adopt", "--dry-run", "--json").planned("CreateEndpointConfig")
    assert config["ProductionVariants"][0]["ServerlessConfig"] == serverless
    assert "below the provisioned" in deploy("v1", "--adopt", "--max-concurrency", 2, status=1).err
    shadow = {"VariantName": "shadow", "ModelName": "old", **INSTANCES}
    cloud.sagemaker.get("EndpointConfig", "old").params["ShadowProductionVariants"] = [shadow]
    assert "a shadow variant" in deploy("v1", "--adopt", status=1).err


@integration
def test_the_way_back_from_another_instance_type_starts_with_the_autoscaling(cloud, deploy, tmp_path):
    make_foreign(cloud, tmp_path)
    said = deploy("v1", "--adopt", "--instance-type", "ml.m5.large", "--max-instances", 3).err
    first, second = (line.split() for line in said.splitlines() if line.startswith("  aws "))
    assert first[2:9] == [
        "deregister-scalable-target", "--service-namespace", "sagemaker", "--resource-id",
        "endpoint/demo/variant/main", "--scalable-dimension", "sagemaker:variant:DesiredInstanceCount",
    ]  # fmt: skip
    assert second[2] == "update-endpoint"


@integration
@pytest.mark.parametrize("adopted", [False, True])
def test_carrying_on_with_a_deletion_keeps_the_log_that_it_would_have(cloud, deploy, tmp_path, adopted):
    if adopted:
        make_foreign(cloud, tmp_path)
    deploy("v1", "--adopt")
    cloud.refuse("DeleteObjects", "AccessDenied", 403)
    said = run("delete", "demo", *([] if adopted else ["--keep-logs"]), status=1).err
    cloud.before = lambda call: None
    run(*said.splitlines()[-1].split()[1:])
    assert LOG in cloud.everything()


@integration
def test_a_foreign_model_with_no_artifact_keeps_no_bundle(cloud, deploy, tmp_path):
    before = make_foreign(cloud, tmp_path)
    deploy("dead", "--adopt", status=1)
    del cloud.sagemaker.get("Model", "old").params["PrimaryContainer"]["ModelDataUrl"]
    run("delete", "demo")
    assert cloud.everything() == before


@integration
def test_adoption_keeps_the_way_back(cloud, deploy, tmp_path):
    network = {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    before = make_foreign(cloud, tmp_path, VpcConfig=network)
    assert "--endpoint-name demo --endpoint-config-name old" in deploy("v1", "--adopt").err
    variant = cloud.params("CreateEndpointConfig")["ProductionVariants"][0]
    assert [variant[key] for key in ("VariantName", "InstanceType", "InitialInstanceCount")] == [
        "main",
        "ml.c5.2xlarge",
        2,
    ]
    assert cloud.params("CreateModel")["VpcConfig"] == network
    deploy("v2")
    assert answer() == "v2 hi"

    cloud.client("sagemaker").update_endpoint(EndpointName="demo", EndpointConfigName="old")
    cloud.sagemaker.finish("demo")
    assert answer() == "old hi"
    assert "Kept the endpoint demo" in run("delete", "demo").err
    assert cloud.everything() == before and cloud.endpoint("demo").tags == {}


@integration
def test_deleting_an_adopted_endpoint_keeps_what_came_before(cloud, deploy, tmp_path):
    before = make_foreign(cloud, tmp_path)
    deploy("v1", "--adopt")
    run("delete", "demo")
    assert cloud.everything() == [each for each in before if each != "Endpoint demo"]


@integration
@pytest.mark.parametrize("version", ["dead", "mute"])
def test_a_failed_adoption_gives_the_endpoint_back(cloud, deploy, tmp_path, version):
    before = make_foreign(cloud, tmp_path)
    deploy(version, "--adopt", status=1)
    assert answer() == "old hi" and cloud.endpoint("demo").tags == {}
    run("delete", "demo")
    assert cloud.everything() == before


@integration
def test_scaling_policies_that_are_not_ours_stay(cloud, deploy, tmp_path):
    make_foreign(cloud, tmp_path)
    target = {
        "ServiceNamespace": "sagemaker", "ResourceId": "endpoint/demo/variant/main",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }  # fmt: skip
    scaling = cloud.client("application-autoscaling")
    scaling.register_scalable_target(**target, MinCapacity=2, MaxCapacity=8)
    tracking = {
        "PolicyType": "TargetTrackingScaling",
        "TargetTrackingScalingPolicyConfiguration": {"TargetValue": 5},
    }
    scaling.put_scaling_policy(**target, PolicyName="theirs", **tracking)
    assert "theirs" in deploy("v1", "--adopt", "--instance-type", "ml.m5.large", status=1).err
    assert cloud.changes(s3=True) == []
    deploy("v1", "--adopt")
    assert cloud.bounds() == [(2, 8)] and list(cloud.scaling_policies()) == ["theirs"]


@integration
def test_names_that_share_a_beginning_do_not_touch_each_other(cloud, deploy):
    names = ["n" * 50, "n" * 62 + "a", "n" * 62 + "b"]
    for name in names:
        deploy(name=name)
    cloud.client("s3").put_object(
        Bucket=BUCKET, Key=(note := f"sagegen/bundles/{names[0]}/notes.txt"), Body=b"mine"
    )
    assert [row["name"] for row in run("list", "--json").json] == names
    run("delete", names[0])
    run("delete", names[1])
    cloud.calls.clear()
    deploy(name=names[2])
    assert cloud.changes(s3=True) == [] and answer(names[2]) == "v1 hi"
    run("delete", names[2])
    assert cloud.everything() == [f"s3://{BUCKET}/{note}"]
