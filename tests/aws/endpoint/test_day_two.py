"""Options in sagegen.toml, prices and failed scaling, tags, a VPC's way out, and routing."""

import time

import pytest

import sagegen_deploy
from support import checkpoints
from support.cloud import ROLE
from support.cloud.commands import echo, run

SAVED = f"""
max_queue = 9

[deploy]
name = "demo"
role = "{ROLE}"
Max-Instances = 3
tags = {{ team = "search", stage = "test" }}
"""


def with_options(tmp_path, text):
    return checkpoints.put(echo(tmp_path), {"sagegen.toml": text})


def test_a_deployment_s_options_can_live_in_the_model_s_folder(cloud, tmp_path, no_containers):
    model = with_options(tmp_path, SAVED)
    run("deploy", model, "--tag", "stage=live")
    assert cloud.bounds() == [(1, 3)]
    assert {"team": "search", "stage": "live"}.items() <= cloud.endpoint("demo").tags.items()
    assert run("status", "demo", "--json").json["versions"][0]["settings"] == {"max_queue": 9}

    sagegen_deploy.deploy(model, max_instances=2)
    assert cloud.bounds() == [(1, 2)]
    run("deploy", model, "--name", "other")
    assert cloud.endpoint("other")


def test_a_saved_flag_and_a_saved_folder_apply_from_any_working_folder(cloud, tmp_path, no_containers):
    checkpoints.put(tmp_path / "hooks", {"inference.py": "def model_fn(model_dir): ..."})
    run("deploy", with_options(tmp_path, f"{SAVED}env.A = 'b'\ncode = '../hooks'"))
    assert "variable A" in run("deploy", with_options(tmp_path, SAVED), status=1).err
    run("deploy", with_options(tmp_path, f"{SAVED}allow_removal = true"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{SAVED}instance_typ = 'ml.m5.large'", "Did you mean 'instance_type'"),
        (f"{SAVED}min_instances = 'many'", "min_instances"),
        (f"{SAVED}max_instances = 4", "twice"),
        (f"{SAVED}quantize = 'int8'", "above [deploy]"),
        ("deploy = true", "must be a table"),
    ],
)
def test_a_wrong_saved_option_is_named_with_its_file(cloud, tmp_path, text, cause):
    said = run("deploy", with_options(tmp_path, text), status=1).err
    assert cause in said and "sagegen.toml" in said


def test_a_name_must_come_from_somewhere(cloud, tmp_path):
    assert "--name" in run("deploy", echo(tmp_path), status=1).err


def activity(status, hours_ago):
    return {
        "ResourceId": "endpoint/demo/variant/AllTraffic",
        "Description": "Setting desired instance count to 3.",
        "StartTime": time.time() - 3600 * hours_ago,
        "StatusCode": status,
        "StatusMessage": "No quota.",
    }


def test_list_and_status_show_the_price_and_failed_scaling(cloud, deploy, no_containers):
    deploy("v1", "--min-instances", 2, "--max-instances", 4)
    cloud.scaling_activities = [activity("Failed", 1), activity("Successful", 2), activity("Failed", 30)]
    (row,) = run("list", "--json").json
    assert (row["hourly_price"], row["failed_scalings"]) == ({"USD": 0.25}, 1)
    shown = run("status", "demo").out
    assert "USD 0.25" in shown and "Setting desired instance count to 3. No quota." in shown

    cloud.permits = lambda action: not action.endswith(("GetProducts", "DescribeScalingActivities"))
    for command in (("list",), ("status", "demo")):
        said = run(*command).err
        assert "pricing:GetProducts" in said and "DescribeScalingActivities" in said


def test_tags_reach_what_is_made_and_what_was_made_before(cloud, deploy):
    deploy("v1", "--min-instances", 0, "--tag", "team=search")
    assert sorted(arn.split(":")[2] for arn in cloud.tags) == [
        "application-autoscaling",
        "cloudwatch",
        "logs",
    ]
    run("deploy", "--name", "demo", "--tag", "stage=live")
    tagged = [each.tags for kind in cloud.sagemaker.resources.values() for each in kind.values()]
    assert all({"team": "search", "stage": "live"}.items() <= tags.items() for tags in tagged)
    assert list(cloud.tags.values()) == [{"team": "search", "stage": "live"}] * 3

    deploy("v2")
    assert any(arn.endswith("sagegen-5xx-demo") for arn in cloud.tags)
    cloud.permits = lambda action: not action.endswith("TagResource")
    said = deploy("v1").err
    assert "logs:TagResource" in said and "has no alarms" not in said


@pytest.mark.integration
def test_subnets_need_a_way_to_install_packages(cloud, deploy, no_containers):
    ec2 = cloud.client("ec2")
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    first, second = (
        ec2.create_subnet(VpcId=vpc, CidrBlock=f"10.0.{n}.0/24")["Subnet"]["SubnetId"] for n in "12"
    )
    flags = ("v1", "--subnet", first, "--subnet", second, "--security-group", "sg-1", "--dry-run")
    main = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"][0]
    gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    ec2.create_route(RouteTableId=main["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway)
    said = deploy(*flags, status=1).err
    assert first in said and "--vendor" in said
    deploy(*flags, "--env", "PIP_INDEX_URL=http://mirror.test/simple")

    nat = ec2.create_nat_gateway(SubnetId=first, ConnectivityType="private")["NatGateway"]["NatGatewayId"]
    table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
    ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", NatGatewayId=nat)
    ec2.associate_route_table(RouteTableId=table, SubnetId=first)
    said = deploy(*flags, status=1).err
    assert first not in said and second in said
    cloud.permits = lambda action: not action.startswith("ec2:")
    assert "ec2:DescribeSubnets" in deploy(*flags).err
    cloud.permits = bool
    ec2.associate_route_table(RouteTableId=table, SubnetId=second)
    deploy(*flags)


def test_chats_on_several_instances_are_routed_by_their_prefix(cloud, tiny_llama, tiny_t5):
    def strategy(model, *flags):
        planned = run("deploy", model, "--name", "demo", "--role", ROLE, "--dry-run", "--json", *flags)
        return planned.planned("CreateEndpointConfig")["ProductionVariants"][0]["RoutingConfig"]

    several = ("--max-instances", 2)
    assert strategy(tiny_llama, *several) == {
        "RoutingStrategy": "PREFIX_AWARE",
        "PrefixAwareRoutingConfig": {"PrefixLength": 4096, "ConcurrencyThreshold": 16},
    }
    for others in ((tiny_llama,), (tiny_t5, *several), (tiny_llama, *several, "--set", "prefix_cache=false")):
        assert strategy(*others) == {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
