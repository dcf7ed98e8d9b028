"""A model as an inference component: it scales to zero and wakes, and adapters come and go."""

import json

import pytest

import sagegen
import sagegen_deploy
from support import adapters, checkpoints, oracle
from support.cloud import BUCKET, ROLE
from support.cloud.commands import answer, run

integration = pytest.mark.integration
TO_ZERO = ("--min-instances", 0, "--max-instances", 2)


def test_it_wakes_from_zero_and_is_updated_rolled_back_and_deleted(cloud, deploy, capsys):
    exec(deploy("v1", *TO_ZERO).out, {})
    assert "v1 What is" in capsys.readouterr().out
    assert cloud.bounds() == [(0, 2)] and cloud.scaling_policies().keys() == {"sagegen-load", "sagegen-wake"}
    assert deploy("v1", "--json").json["outcome"] == "unchanged"

    cloud.component("demo").instances = 0
    woken = run("invoke", "demo", "hi")
    assert woken.out == "v1 hi\n" and woken.err.count("has no instance running") == 1
    cloud.component("demo").instances = 0
    cloud.permits = "sagemaker:InvokeEndpoint".__eq__
    assert sagegen_deploy.Endpoint("demo").predict("hi") == "v1 hi"
    cloud.permits = bool

    cloud.component("demo").instances = 0  # the new version must still be started, or any would pass
    cloud.calls.clear()
    status = deploy("v2", "--json").json
    assert answer() == "v2 hi" and "UpdateEndpoint" not in cloud.changes()
    assert (status["component"], status["autoscaling"]) == ("demo", {"min": 0, "max": 2})
    assert [each["serving"] for each in status["versions"]] == [True, False]
    assert status["last_hour"]["calls"] > 3
    assert "Ready at" in run("logs", "demo").out and "InService" in run("list").out

    run("rollback", "demo")
    assert answer() == "v1 hi"
    run("delete", "demo")
    assert cloud.everything() == []


@pytest.mark.parametrize("flags", [(), ("--no-alarms",)])
@pytest.mark.parametrize(("version", "reason"), [("dead", "the weights are cursed"), ("mute", "no comment")])
def test_a_bad_version_is_undone(cloud, deploy, version, reason, flags):
    deploy("v1", *TO_ZERO)
    assert reason in deploy(version, *flags, status=1).err
    assert answer() == "v1 hi" and cloud.component("demo").status == "InService"
    assert cloud.bounds() == [(0, 2)]


def test_a_failed_update_goes_back_to_the_endpoints_config_too(cloud, deploy):
    deploy("v1", *TO_ZERO)
    before = cloud.sagemaker.config_of(cloud.endpoint("demo"))
    deploy("mute", "--max-instances", 6, status=1)
    assert cloud.sagemaker.config_of(cloud.endpoint("demo")) == before and answer() == "v1 hi"


def test_a_new_version_replaces_more_copies_than_it_is_to_have(cloud, deploy):
    deploy("v1", "--component", "--min-instances", 4)
    deploy("v2", "--min-instances", 1, "--max-instances", 1)
    assert (answer(), cloud.component("demo").instances) == ("v2 hi", 1)


def test_a_failed_start_leaves_no_instance(cloud, deploy):
    said = deploy("dead", *TO_ZERO, status=1).err
    assert "the weights are cursed" in said and "the weights are cursed" in run("logs", "demo").out
    assert cloud.endpoint("demo") is None and cloud.component("demo") is None
    run(*said.splitlines()[-1].split()[1:])
    assert cloud.everything() == []


def test_the_counts_change_and_the_kind_of_endpoint_does_not(cloud, deploy):
    deploy("v1", *TO_ZERO, "--instance-type", "ml.m5.large")
    deploy("v1", "--max-instances", 6)
    assert cloud.bounds() == [(0, 6)]
    deploy("v1", "--min-instances", 3, "--max-instances", 3)
    assert cloud.bounds() == [] and cloud.component("demo").instances == 3
    assert not [each for each in cloud.everything() if each.startswith("alarm")]
    assert "instance type" in deploy("v1", "--instance-type", "ml.m5.xlarge", status=1).err
    assert "cannot change that" in deploy("v1", "--no-component", status=1).err
    deploy("v1", name="plain")
    assert "cannot change that" in deploy("v1", *TO_ZERO, name="plain", status=1).err
    assert "runs no inference component" in run("adapter", "add", "plain", "sql", ".", status=1).err


def test_a_component_that_outlived_its_endpoint_is_found(cloud, deploy):
    deploy("v1", *TO_ZERO)
    del cloud.sagemaker.resources["Endpoint"]["demo"]
    assert "sagegen delete demo" in deploy("v1", *TO_ZERO, status=1).err
    run("delete", "demo")
    assert cloud.everything() == []


def test_the_toolkit_takes_no_adapters_while_it_runs(deploy):
    deploy("v1", "--component", "--server", "toolkit")
    assert "--server sagegen" in run("adapter", "add", "demo", "sql", ".", status=1).err


def test_an_adapter_that_holds_a_secret_is_not_uploaded(cloud, deploy, tiny_llama, tmp_path):
    deploy("v1", "--component")
    folder = adapters.save(tmp_path / "sql", tiny_llama)
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "https://me:k7Qp2xVb9Lm4@git.corp.test/base"
    (folder / "adapter_config.json").write_text(json.dumps(config))
    stored = cloud.everything()

    refusal = run("adapter", "add", "demo", "sql", folder, status=1).err

    assert "would get these secrets" in refusal and "adapter_config.json:1:" in refusal
    assert "k7Qp2xVb9Lm4" not in refusal
    assert cloud.everything() == stored


@integration
def test_adapters_come_and_go_with_no_redeploy(cloud, tiny_llama, tiny_t5, tmp_path):
    first, second, bundled = (adapters.save(tmp_path / str(seed), tiny_llama, seed=seed) for seed in range(3))
    misfit = adapters.save(tmp_path / "misfit", tiny_t5)

    def ask(adapter=None):
        return endpoint.predict("Once upon a time", max_new_tokens=6, adapter_id=adapter)

    def expected(folder):
        reference = adapters.oracle_for(folder, tiny_llama) if folder else oracle.Oracle(tiny_llama)
        return reference.text("Once upon a time", max_new_tokens=6)

    def archives():
        return [each for each in cloud.everything() if f"{BUCKET}/sagegen/adapters/demo/sql/" in each]

    options = {"name": "demo", "role": ROLE, "min_instances": 0, "adapters": {"poems": str(bundled)}}
    with sagegen_deploy.deploy(tiny_llama, **options) as endpoint:
        cloud.calls.clear()
        assert 'InferenceComponentName="demo-sql"' in run("adapter", "add", "demo", "sql", first).err
        assert cloud.changes() == ["CreateInferenceComponent"]
        assert [ask("sql"), ask("poems"), ask()] == [expected(first), expected(bundled), expected(None)]
        assert [(each["name"], each["component"]) for each in endpoint.adapters()] == [
            ("poems", None), ("sql", "demo-sql"),
        ]  # fmt: skip

        endpoint.add_adapter("sql", second)
        assert ask("sql") == expected(second) != expected(first) and len(archives()) == 1
        assert "earlier version serves again" in run("adapter", "add", "demo", "sql", misfit, status=1).err
        assert ask("sql") == expected(second) and len(archives()) == 1
        run("adapter", "add", "demo", "other", misfit, status=1)
        assert cloud.component("demo-other") is None
        empty = checkpoints.put(tmp_path / "empty", {"notes.txt": "none"})
        assert "adapter_config.json" in run("adapter", "add", "demo", "other", empty, status=1).err
        assert "in the bundle" in run("adapter", "remove", "demo", "poems", status=1).err
        assert "Did you mean" in run("adapter", "remove", "demo", "sqll", status=1).err

        cloud.component("demo").instances = 0
        assert ask("sql") == expected(second)
        update = ("deploy", "--name", "demo", "--set", "max_queue=9")
        assert "the adapter sql was answered" in run(*update).err
        assert ask("sql") == expected(second) and endpoint.status()["added_adapters"] == ["sql"]

        assert "would hide the one" in run(*update, "--adapter", f"sql={first}", status=1).err
        cloud.endpoint("demo").status = "Failed"
        assert "to restore: sagegen adapter add demo sql s3://" in run(*update, status=1).err
        cloud.endpoint("demo").status = "InService"

        endpoint.add_adapter("last", first)
        cloud.client("s3").create_bucket(Bucket="elsewhere")
        run(*update, "--bucket", "elsewhere")
        run("adapter", "remove", "demo", "sql")
        with pytest.raises(sagegen.RequestError, match="sql"):
            ask("sql")
        assert archives() == []
    assert cloud.everything() == []
