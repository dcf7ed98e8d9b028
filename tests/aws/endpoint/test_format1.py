"""An endpoint of the first release, under that release's IAM policy.

format1.json has the calls that commit 2a5402b made to deploy tests/bundle/format1.tgz with --max-instances 3,
and the actions of the policy in its manual. It is never made again.
"""

import json
from pathlib import Path

import pytest
from botocore import xform_name

from support import ROOT
from support.cloud import BUCKET
from support.cloud.commands import answer, echo, run
from support.cloud.containers import split

RELEASE = json.loads(Path(__file__).with_name("format1.json").read_text())


@pytest.mark.integration
@pytest.mark.parametrize("scaled", [False, True], ids=["the first three statements", "the whole policy"])
def test_it_is_updated_rolled_back_and_deleted(cloud, tmp_path, scaled):
    bundle = RELEASE["calls"][0]["params"]["PrimaryContainer"]["ModelDataUrl"]
    cloud.client("s3").create_bucket(Bucket=BUCKET)
    cloud.client("s3").upload_file(ROOT / "tests/bundle/format1.tgz", *split(bundle))
    for call in RELEASE["calls"]:
        if scaled or call["service"] == "sagemaker":
            getattr(cloud.client(call["service"]), xform_name(call["operation"]))(**call["params"])
    cloud.sagemaker.finish("demo")
    if not scaled:
        cloud.endpoint("demo").tags["sagegen:instances"] = "1-1"
    statements = list(RELEASE["policy"].values())[: None if scaled else 3]
    cloud.permits = " ".join(statements).split().__contains__
    before = answer(prompt="one")

    status = run("status", "demo", "--json")
    assert "last_hour is left out" in status.err and "cloudwatch:GetMetricData" in status.err
    (version,) = status.json["versions"]
    assert version["adapters"] == ["tuned"] and version["settings"]["parameters.max_new_tokens"] == 6

    for flags in (("--env", "A=b"), ("--instance-type", "ml.m5.xlarge")):
        run("deploy", "--name", "demo", *flags)
        container = cloud.params("CreateModel")["PrimaryContainer"]
        assert container["ModelDataUrl"] == bundle and container["Environment"]["A"] == "b"
        assert "SAGEGEN_ENDPOINT_NAME" not in container["Environment"] and answer(prompt="one") == before
    run("rollback", "demo", "--to", version["id"])
    repackaged = run("deploy", "--name", "demo", "--set", "max_queue=9", "--dry-run").err
    assert "setting max_queue: 9" in repackaged and "REMOVED" not in repackaged.partition("version ")[0]

    update = ("deploy", echo(tmp_path, "v2"), "--name", "demo")
    assert "adapter tuned\n" in run(*update, status=1).err
    said = run(*update, "--allow-removal").err
    assert "adapter tuned: REMOVED" in said and "pricing:GetProducts" in said and answer() == "v2 hi"
    assert ("This update has no alarms" in said and "cloudwatch:" in said) != scaled

    said = run("rollback", "demo").err
    assert (
        "adapter tuned: added" in said and "weights: REMOVED" not in said and answer(prompt="one") == before
    )
    assert cloud.bounds() == [(1, 3)] * scaled
    assert not scaled or cloud.params("PutScalingPolicy") == RELEASE["calls"][-1]["params"]
    run("logs", "demo")
    run("list")
    # That policy may not ask how old a log group is, so it cannot tell sagegen's from a user's.
    assert "logs:DescribeLogGroups" in run("delete", "demo").err
    assert cloud.everything() == ["log /aws/sagemaker/Endpoints/demo"]
