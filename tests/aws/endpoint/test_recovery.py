"""The way back works when it is needed: from a failed component, a failed rollback and a busy autoscaler."""

import pytest

from support import adapters, checkpoints
from support.cloud import ROLE
from support.cloud.commands import answer, run

integration = pytest.mark.integration
TO_ZERO = ("--min-instances", 0, "--max-instances", 2)
DEMO = ("--name", "demo", "--role", ROLE)
# Answers the test request, and refuses every other caller.
REFUSING = """
from sagegen import RequestError

def model_fn(model_dir):
    return None

def predict_fn(data, model):
    if data["inputs"] != "Hello":
        raise RequestError("no")
    return [{"generated_text": "hello"}]
"""


def test_a_component_of_many_copies_goes_back_in_steps(cloud, deploy):
    deploy("v1", "--component", "--min-instances", 4)
    deploy("v2")
    deploy("mute", status=1)
    assert answer() == "v2 hi"
    run("rollback", "demo")
    assert answer() == "v1 hi"
    assert cloud.params("UpdateInferenceComponent")["DeploymentConfig"].keys() == {"RollingUpdatePolicy"}


def test_a_component_keeps_its_steps_when_it_cannot_have_alarms(cloud, deploy):
    deploy("v1", "--component", "--min-instances", 4)
    cloud.sagemaker.role_reads_alarms = False
    assert "has no alarms" in deploy("v2").err
    assert answer() == "v2 hi"


def test_a_failed_component_is_created_again_with_its_scaling(cloud, deploy):
    deploy("v1", *TO_ZERO)
    cloud.component("demo").status = "Failed"
    deploy("v1")
    assert answer() == "v1 hi" and cloud.bounds() == [(0, 2)]
    assert cloud.scaling_policies().keys() == {"sagegen-load", "sagegen-wake"}


def test_a_run_that_ended_between_deleting_and_creating_a_component_is_carried_on(cloud, deploy):
    deploy("v1", *TO_ZERO)
    deploy("v2")
    del cloud.sagemaker.resources["InferenceComponent"]["demo"]
    run(*run("rollback", "demo", status=1).err.splitlines()[-1].split()[1:])
    assert answer() == "v2 hi" and cloud.bounds() == [(0, 2)]


@integration
def test_added_adapters_outlive_a_failed_component_and_block_a_version_that_cannot_take_them(
    cloud, tiny_llama, tiny_t5, tmp_path
):
    def ask():
        return run("invoke", "demo", "Once upon", "-p", "adapter_id=sql", "-p", "max_new_tokens=4").out

    own, sql = (adapters.save(tmp_path / str(seed), tiny_llama, seed=seed) for seed in range(2))
    run("deploy", tiny_t5, *DEMO, "--component")
    run("deploy", own, *DEMO)  # an adapter as MODEL, which a plain endpoint would merge into its base
    run("adapter", "add", "demo", "sql", sql)
    expected = ask()
    assert (
        expected.strip() == adapters.oracle_for(sql, tiny_llama).text("Once upon", max_new_tokens=4).strip()
    )

    cloud.calls.clear()
    assert "sagegen adapter remove demo sql" in run("rollback", "demo", status=1).err
    assert "the toolkit" in run("deploy", *DEMO, "--server", "toolkit", status=1).err
    assert cloud.changes(s3=True) == []

    dead = checkpoints.put(tmp_path / "dead", {"inference.py": "raise RuntimeError('cursed')"})
    said = run("deploy", *DEMO, "--code", dead, "--no-alarms", status=1).err
    assert "sagegen adapter add demo sql s3://" in said
    assert "cursed" in said and "CreateInferenceComponent" in cloud.changes()
    assert ask() == expected

    merging = run(
        "deploy",
        adapters.save(tmp_path / "next", tiny_llama, seed=3),
        *DEMO,
        "--allow-removal",
        "--set",
        "merge_adapter=true",
        status=1,
    )
    assert "may merge an adapter" in merging.err

    cloud.component("demo-sql").status = "Failed"
    run("adapter", "add", "demo", "sql", sql)
    assert ask() == expected


def test_a_rollback_of_sagemaker_s_that_fails_is_mended(cloud, deploy):
    deploy("v1", "--min-instances", 4)
    deploy("v2")
    cloud.sagemaker.rollbacks_fail = True
    assert "InService on its earlier config" in deploy("dead", "--rolling", status=1).err

    cloud.endpoint("demo").status = "UpdateRollbackFailed"  # as an interrupted run would leave it
    run("rollback", "demo")
    assert cloud.endpoint("demo").status == "InService" and answer() == "v2 hi"
    cloud.endpoint("demo").status = "UpdateRollbackFailed"
    deploy("v2")
    assert cloud.endpoint("demo").status == "InService"


def test_an_async_update_is_watched_by_a_metric_that_it_has(cloud, deploy, tmp_path):
    deploy("v1", "--mode", "async")
    cloud.sagemaker.traffic = [{"inputs": "Goodbye"}] * 5
    code = checkpoints.put(tmp_path / "refusing", {"inference.py": REFUSING})
    assert "sagegen-errors-demo went off" in run("deploy", *DEMO, "--code", code, status=1).err
    assert answer() == "v1 hi"


def test_delete_stops_the_autoscaler_first_and_waits_for_its_last_change(cloud, deploy, no_containers):
    deploy("v1", *TO_ZERO)
    last_change = [True]

    def is_rescaling(component):
        assert not cloud.scalable_targets(), "the alarm that wakes it would go on rescaling it"
        return bool(last_change) and last_change.pop()

    cloud.sagemaker.is_rescaling = is_rescaling
    run("delete", "demo")
    assert cloud.everything() == [] and not last_change
