"""What goes up, and that nothing goes up twice."""

import pytest

from sagegen_deploy import download
from sagegen_deploy.aws.client import s3
from sagegen_deploy.aws.model import model_data
from support import checkpoints
from support.cloud import BUCKET, ROLE
from support.cloud.commands import echo, run

WEIGHTS = 5_000_000  # 20 MB, which is two parts


def sent(cloud):
    """The bytes of bundles, without the record beside each."""
    puts = [call.params for call in cloud.calls if call.operation in ("PutObject", "UploadPart")]
    return sum(each["bytes"] for each in puts if not each["Key"].endswith("/contents.json"))


def deploy_large(cloud, tmp_path, version, name="demo", *flags):
    cloud.calls.clear()
    return run("deploy", echo(tmp_path, version, weights=WEIGHTS), "--name", name, "--role", ROLE, *flags)


@pytest.mark.integration
def test_a_large_model_is_a_prefix_and_a_change_of_code_moves_only_the_code(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(model_data, "UNCOMPRESSED_ABOVE", WEIGHTS)
    deploy_large(cloud, tmp_path, "v1")
    assert sent(cloud) > 4 * WEIGHTS and cloud.changes(s3=True).count("UploadPart") == 2
    first = cloud.params("CreateModel")["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]
    assert (first["S3DataType"], first["CompressionType"]) == ("S3Prefix", "None")

    assert "copied 20.0 MB that the bucket already had" in deploy_large(cloud, tmp_path, "v2").err
    assert sent(cloud) < 2_000_000
    assert run("invoke", "demo", "hi").out == "v2 hi\n"
    for version in ("v3", "v4"):
        deploy_large(cloud, tmp_path, version)
    assert not any(each.startswith(first["S3Uri"]) for each in cloud.everything())

    deploy_large(cloud, tmp_path, "v1")  # a copy can be copied again
    assert sent(cloud) < 2_000_000
    weights = (tmp_path / "v1/model.safetensors").read_bytes()
    assert cloud.endpoint("demo").container.files["model.safetensors"] == weights


@pytest.mark.integration
def test_other_weights_of_the_same_size_are_not_taken_for_a_copy(cloud, tmp_path):
    deploy_large(cloud, tmp_path, "v1", "demo", "--uncompressed")
    path = tmp_path / "v1/model.safetensors"
    path.write_bytes(changed := path.read_bytes()[:-1] + b"\x00")
    run("deploy", path.parent, "--name", "demo", "--uncompressed")
    assert cloud.endpoint("demo").container.files["model.safetensors"] == changed


def test_a_second_name_copies_the_archive_and_outlives_the_first(cloud, deploy):
    deploy(name="one")
    cloud.calls.clear()
    deploy(name="two")
    assert sent(cloud) == 0
    run("delete", "one")
    assert f"s3://{BUCKET}/sagegen/bundles/two/" in run("status", "two", "--json").json["bundle"]
    assert run("status", "two", "--json").json["bundle"] in cloud.everything()


def test_a_kms_key_covers_the_bundle_the_volume_and_the_results(cloud, deploy):
    deploy("v1", "--kms-key", "alias/models", "--mode", "async")
    bucket, key = s3.split(cloud.params("CreateModel")["PrimaryContainer"]["ModelDataUrl"])
    assert cloud.client("s3").head_object(Bucket=bucket, Key=key)["SSEKMSKeyId"] == "alias/models"
    config = cloud.params("CreateEndpointConfig")
    assert config["KmsKeyId"] == config["AsyncInferenceConfig"]["OutputConfig"]["KmsKeyId"] == "alias/models"


@pytest.mark.integration
def test_the_model_may_be_an_archive_in_s3(cloud, tmp_path):
    uri = "s3://training/job/output/model.tar.gz"
    cloud.client("s3").create_bucket(Bucket="training")
    assert "does not exist" in run("deploy", uri, "--name", "demo", "--role", ROLE, status=1).err
    for version in ("v1", "v2"):
        run("package", echo(tmp_path, version), "-o", tmp_path / "model.tar.gz")
        cloud.client("s3").upload_file(str(tmp_path / "model.tar.gz"), *s3.split(uri))
        run("deploy", uri, "--name", "demo", "--role", ROLE)
        assert run("invoke", "demo", "hi").out == f"{version} hi\n"

    cloud.calls.clear()
    assert list(download.fetch(uri).parent.iterdir()) == [download.fetch(uri)]
    assert "GetObject" not in [call.operation for call in cloud.calls]
    run("delete", "demo")
    assert cloud.everything() == [uri]


@pytest.mark.integration
def test_a_promoted_bundle_is_copied_inside_the_bucket(cloud, tmp_path):
    adapter = checkpoints.adapter(tmp_path / "legal", "base")
    flags = ("--uncompressed", "--set", "max_queue=7", "--adapter", f"legal={adapter}")
    deploy_large(cloud, tmp_path, "v1", "staging", *flags)
    bundle = run("status", "staging", "--json").json["bundle"]
    cloud.calls.clear()
    assert "copied 20.0 MB" in run("deploy", bundle, "--name", "live", "--role", ROLE).err
    assert sent(cloud) < 2_000_000
    files = cloud.endpoint("live").container.files
    assert files == cloud.endpoint("staging").container.files
    assert b"max_queue = 7" in files["sagegen.toml"] and "adapters/1-legal/adapter_config.json" in files
    run("delete", "staging")
    assert run("status", "live", "--json").json["bundle"] + "model.safetensors" in cloud.everything()
