"""In an account with small quotas, each command works or is refused before any upload."""

import itertools

import pytest

from sagegen_deploy.aws.client import account
from support.cloud import BUCKET, ROLE, quotas
from support.cloud.commands import answer, echo, run

GPU = ("--instance-type", "ml.g5.xlarge", "--env", "SAGEGEN_DEVICE=cpu")
FLAN = ("deploy", "google/flan-t5-base", "--name", "demo", "--role", ROLE, "--dry-run", "--json")
ASK_FOR_MORE = "aws service-quotas request-service-quota-increase --service-code sagemaker --quota-code"


def refused(cloud, command, *arguments):
    cloud.calls.clear()
    said = command(*arguments, status=1).err
    assert cloud.changes(s3=True) == []
    return said


def variant(cloud):
    return cloud.sagemaker.config_of(cloud.endpoint("demo"))["ProductionVariants"][0]


def test_a_missing_quota_is_named_with_the_command_that_asks_for_more(cloud, deploy):
    cloud.quotas.as_in_a_new_account()
    said = refused(cloud, deploy)
    name = "ml.m5.large for endpoint usage"
    assert name in said and f"{ASK_FOR_MORE} {quotas.code(name)} --desired-value 2 --region us-east-1" in said


def test_a_type_that_is_given_is_refused_before_the_model_is_looked_for(cloud):
    cloud.quotas.as_in_a_new_account()
    said = refused(cloud, run, "deploy", "s3://none/model.tar.gz", "--name", "demo", "--role", ROLE, *GPU)
    assert "ml.g5.xlarge for endpoint usage" in said


def test_a_like_type_with_a_quota_is_taken_and_a_far_larger_one_is_only_named(cloud, deploy, no_containers):
    cloud.quotas.as_in_a_new_account(g5_xlarge=1)
    assert "--instance-type ml.g5.xlarge" in refused(cloud, deploy)
    cloud.quotas.as_in_a_new_account(m5_2xlarge=1, g5_xlarge=1)
    assert "--instance-type ml.m5.2xlarge" in refused(cloud, deploy)
    cloud.quotas.as_in_a_new_account(m5_xlarge=1, m5_2xlarge=1)
    assert "no quota left for ml.m5.large" in deploy().err
    assert variant(cloud)["InstanceType"] == "ml.m5.xlarge"


def test_other_endpoints_count_against_the_quota(cloud, deploy, no_containers):
    cloud.quotas.as_in_a_new_account(g5_xlarge=1)
    deploy("v1", *GPU, name="other")
    said = refused(cloud, deploy, "v1", *GPU)
    assert "other endpoints use 1" in said and "--desired-value 3" in said


def test_a_pool_needs_a_quota_for_any_of_its_types(cloud, deploy, no_containers):
    cloud.quotas.as_in_a_new_account(m5_xlarge=1)
    deploy("v1", "--instance-type", "ml.m5.large,ml.m5.xlarge")


def test_reserved_capacity_is_left_to_sagemaker(cloud, deploy, no_containers):
    deploy("v1", *GPU)
    variant(cloud)["CapacityReservationConfig"] = {
        "CapacityReservationPreference": "capacity-reservations-only"
    }
    cloud.quotas.as_in_a_new_account()
    assert deploy("v2", *GPU, "--dry-run", "--json").planned("UpdateEndpoint")


def test_a_batch_job_has_a_quota_of_its_own(cloud, tmp_path):
    cloud.quotas.as_in_a_new_account()
    cloud.client("s3").create_bucket(Bucket=BUCKET)
    cloud.client("s3").put_object(Bucket=BUCKET, Key="in/a.jsonl", Body='{"inputs": "Hello"}\n')
    places = ("--input", f"s3://{BUCKET}/in/", "--output", f"s3://{BUCKET}/out/", "--role", ROLE)
    assert "for transform job usage" in refused(cloud, run, "transform", echo(tmp_path), *places)


def test_with_one_gpu_an_update_and_a_rollback_are_refused_beforehand(cloud, deploy, no_containers):
    cloud.quotas.as_in_a_new_account(g5_xlarge=1)
    said = deploy("v1", *GPU, "--max-instances", 3).err
    assert "cannot scale beyond 1" in said
    said = refused(cloud, deploy, "v2", *GPU)
    assert "needs 2" in said and ASK_FOR_MORE in said and "sagegen delete demo" in said

    cloud.quotas.instances["ml.g5.xlarge"] = 2
    deploy("v2", *GPU)
    cloud.quotas.instances["ml.g5.xlarge"] = 1
    assert ASK_FOR_MORE in refused(cloud, run, "rollback", "demo")
    run("delete", "demo")
    assert cloud.everything() == []


def test_with_one_gpu_an_endpoint_scales_to_zero_and_changes_while_it_is_there(cloud, deploy):
    cloud.quotas.as_in_a_new_account(g5_xlarge=1)
    deploy("v1", *GPU, "--min-instances", 0)
    assert variant(cloud)["ManagedInstanceScaling"]["MaxInstanceCount"] == 1
    assert "scaled to zero" in refused(cloud, deploy, "v2", *GPU)

    cloud.component("demo").instances = 0
    deploy("v2", *GPU)
    cloud.component("demo").instances = 0
    deploy("mute", *GPU, status=1)  # and is undone, though there is no instance to spare
    assert answer() == "v2 hi" and cloud.bounds() == [(0, 1)]
    cloud.component("demo").instances = 0
    run("rollback", "demo")
    assert answer() == "v1 hi"

    cloud.quotas.instances["ml.g5.xlarge"] = 2
    assert "--max-instances" in refused(cloud, run, "rollback", "demo", "--to", newest_version())
    deploy("v2", *GPU)
    assert variant(cloud)["ManagedInstanceScaling"]["MaxInstanceCount"] == 2 and answer() == "v2 hi"


def newest_version():
    return run("status", "demo", "--json").json["versions"][0]["id"]


def test_without_room_for_a_second_fleet_updates_and_rollbacks_go_in_steps(cloud, deploy):
    cloud.quotas.instances["ml.m5.large"] = 5
    deploy("v1", "--min-instances", 4)
    assert "in steps" in deploy("v2").err
    policy = cloud.params("UpdateEndpoint")["DeploymentConfig"]["RollingUpdatePolicy"]
    assert policy["RollbackMaximumBatchSize"] == policy["MaximumBatchSize"]
    deploy("mute", status=1)
    assert answer() == "v2 hi"
    run("rollback", "demo")
    assert answer() == "v1 hi"
    assert "needs 8" in refused(cloud, deploy, "v2", "--canary", 10)


def test_where_quotas_cannot_be_read_a_rolling_update_is_rolled_back_in_steps_too(cloud, deploy):
    cloud.permits = lambda action: not action.startswith("servicequotas:")
    cloud.quotas.instances["ml.m5.large"] = 5
    assert "lack servicequotas:ListServiceQuotas" in deploy("v1", "--min-instances", 4).err
    said = deploy("v2", status=1).err
    assert "'ml.m5.large for endpoint usage' is 5" in said and "Service Quotas" in said
    deploy("v2", "--rolling")
    deploy("mute", "--rolling", status=1)
    assert answer() == "v2 hi"
    run("rollback", "demo")
    assert answer() == "v1 hi"


@pytest.mark.integration
def test_flan_t5_base_fits_a_new_account_s_serverless_memory(cloud):
    cloud.quotas.as_in_a_new_account()
    planned = run(*FLAN, "--mode", "serverless").planned("CreateEndpointConfig")
    assert planned["ProductionVariants"][0]["ServerlessConfig"]["MemorySizeInMB"] == 3072


def test_more_serverless_memory_than_the_account_has(cloud, deploy):
    large = ("v1", "--mode", "serverless", "--memory", 4096)
    cloud.quotas.as_in_a_new_account()
    assert "new account" in deploy(*large, "--dry-run").err
    cloud.quotas.lists_serverless_memory = True
    assert quotas.SERVERLESS in refused(cloud, deploy, *large)


def test_only_scaling_to_zero_asks_for_no_instances(cloud, deploy, no_containers):
    cloud.sagemaker.allows_no_instances = False
    assert "--mode async" in deploy("v1", "--min-instances", 0, status=1).err
    assert "PutObject" not in cloud.changes(s3=True)
    deploy("v1", "--component", "--min-instances", 2)

    cloud.sagemaker.allows_no_instances = True
    run("deploy", "--name", "demo", "--min-instances", 0, "--max-instances", 2)
    assert variant(cloud)["ManagedInstanceScaling"]["MinInstanceCount"] == 0


def test_a_shortage_of_instances_is_told_from_a_hang(cloud, deploy, monkeypatch):
    monkeypatch.setattr(account, "polling", lambda: itertools.count(0, 300))
    cloud.sagemaker.polls = 8
    cloud.sagemaker.no_capacity.add("ml.g5.xlarge")
    said = deploy("v1", *GPU, status=1).err
    assert said.count("may be short of") == 1 and "--instance-type A,B" in said
