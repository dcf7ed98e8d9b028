"""Templates: against cfn-lint and its schemas, and made into resources in the stand-in."""

import contextlib
import graphlib
import json
import re
import socket
from pathlib import Path

import pytest
from botocore import xform_name

from sagegen_deploy import DeployError
from sagegen_deploy.aws import cloudformation
from sagegen_deploy.aws.client import ApiCall, naming
from sagegen_deploy.aws.client.account import BUSY
from sagegen_deploy.aws.cloudformation import template
from sagegen_deploy.aws.endpoint import guardrails
from support import ROOT, checkpoints
from support.cloud import BUCKET, ROLE
from support.cloud.commands import answer, echo, run
from support.cloud.shapes import Refusal, check_call, service_model

SERVICES = {"SageMaker": "sagemaker", "CloudWatch": "cloudwatch"}
VPC = "--subnet subnet-0123abcd --subnet subnet-4567abcd --security-group sg-0123abcd"
SCALED = ("ServiceNamespace", "ResourceId", "ScalableDimension", "PolicyName")
LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4}
GPU = "--instance-type ml.g5.xlarge"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """cfn-lint downloads its schemas if its package lacks them."""
    monkeypatch.chdir(tmp_path)
    refused, resolve = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            refused.append(host)
            raise OSError(f"{host} is not loopback")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    yield
    assert not refused


def lint(made):
    from cfnlint import api  # slow to import

    return [f"{match.rule.id} {match.message}" for match in api.lint(json.dumps(made), regions=["us-east-1"])]


def service_of(operation):
    return SERVICES.get(cloudformation._TYPES[operation].split("::")[1], "application-autoscaling")


def call(operation, **params):
    check_call(service_of(operation), operation, params)
    return ApiCall(service_of(operation), operation, params)


def model(**variables):
    container = {"Image": "image", "ModelDataUrl": "s3://bucket/model.tar.gz", "Environment": variables}
    return call("CreateModel", ModelName="demo-1", ExecutionRoleArn=ROLE, PrimaryContainer=container)


def order(made):
    """What each resource waits for, by DependsOn or by Ref."""
    return {
        name: {*each.get("DependsOn", ()), *re.findall(r'"Ref": "(\w+)"', json.dumps(each))}
        for name, each in made["Resources"].items()
    }


def export(tmp_path, *flags, version="v1", status=0):
    given = (echo(tmp_path, version), "--name", "demo", "--role", ROLE, "--export", "cloudformation")
    return run("deploy", *given, *flags, status=status)


def of_kind(made, kind):
    return [each["Properties"] for each in made["Resources"].values() if each["Type"].endswith(f"::{kind}")]


def preview(tmp_path, *flags, version="v1"):
    return export(tmp_path, "--dry-run", "--bucket", BUCKET, *flags, version=version).json


def test_a_pool_for_vllm_and_a_config_with_metrics(cloud, tmp_path):
    given = (checkpoints.model(tmp_path / "model", {"config.json": LLAMA}), "--name", "demo", "--role", ROLE)
    hardware = ("--engine", "vllm", "--instance-type", "ml.g6.12xlarge,ml.g5.12xlarge", "--min-instances", 0)
    made = run("deploy", *given, *hardware, "--export", "cloudformation", "--dry-run").json
    (config,), (container,) = of_kind(made, "EndpointConfig"), of_kind(made, "Model")
    assert config["ProductionVariants"][0].keys() >= {"InstancePools", "InferenceAmiVersion"}
    assert "/vllm:" in container["PrimaryContainer"]["Image"] and lint(made) == []

    config["MetricsConfig"] = {"EnableDetailedObservability": True}
    assert lint(template([call("CreateEndpointConfig", **config)])) == []


@pytest.mark.parametrize("operation", cloudformation._TYPES)
def test_just_the_properties_that_the_schemas_lack_are_refused(operation):
    from cfnlint.schema import PROVIDER_SCHEMA_MANAGER

    root = PROVIDER_SCHEMA_MANAGER.get_resource_schema("us-east-1", cloudformation._TYPES[operation]).schema

    def members(shape, schema, path):
        """Each member's path, and whether the schema has it."""
        while "$ref" in schema:
            schema = root["definitions"][schema["$ref"].rpartition("/")[2]]
        if shape.type_name == "list":
            yield from members(shape.member, schema["items"], path)
        for name, member in getattr(shape, "members", {}).items():
            yield (*path, name), name in schema["properties"]
            if name in schema["properties"]:
                yield from members(member, schema["properties"][name], (*path, name))

    shape = service_model(service_of(operation)).operation_model(operation).input_shape
    for path, known in members(shape, root, ()):
        params = {}
        for name in reversed(path):
            params = {name: params}
        if not known:
            with pytest.raises(DeployError, match=f"no property for {operation}.{'.'.join(path)}. "):
                template([ApiCall("", operation, params)])
        else:
            assert cloudformation._properties(ApiCall("", operation, params)) == params


def test_a_users_text_stays_text_or_is_refused():
    texts = {
        "A": "${AWS::Region} ${Model}",
        "B": "{{ resolve:ssm:x }}",
        "C": '{"Ref": "é"}\n',
    }
    texts["TracingConfig"] = "1"
    made = template([model(**texts)])
    assert lint(made) == [] and "${" not in json.dumps(made)
    written = made["Resources"]["Model"]["Properties"]["PrimaryContainer"]["Environment"]
    joined = {
        key: text if isinstance(text, str) else "".join(text["Fn::Join"][1]) for key, text in written.items()
    }
    assert joined == texts
    with pytest.raises(DeployError, match=r"Environment\.A holds '\{\{resolve:'"):
        template([model(A="x{{resolve:ssm:name}}")])
    with pytest.raises(DeployError, match=r"Environment\.Ref for a function"):
        template([model(Ref="AWS::AccountId", A="1")])


@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        ([ApiCall("sagemaker", "AddTags", {})], "cannot make the call AddTags"),
        ([ApiCall("sagemaker", "UpdateEndpoint", {"EndpointName": "demo"})], "does not create"),
        ([ApiCall("cloudwatch", "PutMetricAlarm", {"AlarmActions": ["x"]})], "follows no step policy"),
        ([ApiCall("cloudwatch", "PutMetricAlarm", {"AlarmName": name}) for name in ("a-1", "a1")], "a1 and"),
    ],
)
def test_what_a_template_cannot_do_is_refused(calls, reason):
    with pytest.raises(DeployError, match=reason):
        template(calls)


@pytest.mark.parametrize(
    ("flags", "retains", "policy"),
    [
        ("--mode serverless", False, None),
        ("--mode async --kms-key alias/models --network-isolation --image-uri own", False, "ALL_AT_ONCE"),
        (f"--min-instances 2 --max-instances 3 --canary 10 --uncompressed {GPU} --tag a=b", True, "CANARY"),
        ("--min-instances 4 --rolling --env PolicyName=sagegen-load", False, "INSTANCE_COUNT"),
        ("--no-alarms --server toolkit", False, None),
        (f"--min-instances 0 --max-instances 2 {GPU} {VPC}", True, None),
        ("--component --min-instances 2 --max-instances 4", True, "COPY_COUNT"),
    ],
)
def test_the_template_has_the_resources_of_a_dry_run(cloud, tmp_path, flags, retains, policy):
    made = preview(tmp_path, *flags.split())
    text = json.dumps(made)
    assert lint(made) == [] and "sagegen:name" not in text
    assert cloud.changes(s3=True) == [] and not Path("demo.template.json").exists()
    assert of_kind(made, "Endpoint")[0].get("RetainAllVariantProperties", False) is retains

    # What runs the model is updated under the alarms, and only once they exist.
    host = "InferenceComponent" if "InferenceComponent" in made["Resources"] else "Endpoint"
    release = of_kind(made, host)[0].get("DeploymentConfig")
    guards = [made["Resources"][each]["Properties"] for each in order(made)[host] if each.startswith("Alarm")]
    assert text.count("DeploymentConfig") == bool(policy) and len(guards) == 2 * bool(policy)
    if policy:
        assert f'"Type": "{policy}"' in json.dumps(release)

    given = (echo(tmp_path), "--name", "demo", "--role", ROLE, "--bucket", BUCKET, *flags.split())
    calls = run("deploy", *given, "--dry-run", "--json").json
    assert len(made["Resources"]) == len(calls) + len(guards)
    theirs = json.loads(unnamed(text))["Resources"].values()
    for planned in json.loads(unnamed(json.dumps(calls))):
        kind, params = cloudformation._TYPES[planned["operation"]], planned["params"]
        wanted = {key: value for key, value in params.items() if key != "AlarmActions"}
        assert any(each["Type"] == kind and wanted.items() <= each["Properties"].items() for each in theirs)


def unnamed(text):
    """Without the names and the tag in which a stack differs."""
    text = re.sub(r'"demo-[s0-9a-f]{12}"', '"version"', text).replace('"stack-sagegen-', '"sagegen-')
    return text.replace('"sagegen:stack"', '"sagegen:name"')


def test_what_is_new_in_an_update_has_a_new_name(cloud, tmp_path):
    """CloudFormation cannot replace a named resource, and SageMaker refuses an update to the same config."""

    def names(*flags, version="v1"):
        made = preview(tmp_path, "--min-instances", 2, *flags, version=version)
        kinds = ("Model", "EndpointConfig", "Alarm")
        return [each[f"{kind}Name"] for kind in kinds for each in of_kind(made, kind)]

    first = names()
    assert names() == first and not set(first) & set(names(version="v2"))
    for flags in (("--canary", 10), ("--max-instances", 3)):
        assert set(first) & set(names(*flags)) == {first[0]}
    assert not any(naming.is_version_of("demo", name) or name in guardrails.names("demo") for name in first)


def test_refusals_come_before_the_upload(cloud, tmp_path):
    for flags, reason in (
        (("--env", "A={{resolve:ssm:name}}"), "Environment.A holds"),
        (("--adopt",), "--adopt does not apply"),
        (("--test-body", "{}"), "--test-body does not apply"),
        (("--canary", 10), "Give --min-instances 2"),
        (("-o", tmp_path), "is a folder"),
    ):
        assert reason in export(tmp_path, *flags, status=1).err
    assert "of --export" in run("deploy", "model", "--name", "demo", "-o", "x", status=1).err
    assert cloud.changes(s3=True) == []

    Path("demo.template.json").write_text("earlier")
    cloud.refuse("PutObject", "AccessDenied", 403)
    assert "sagegen delete demo" in export(tmp_path, "--force", status=1).err
    assert Path("demo.template.json").read_text() == "earlier"


class Stack:
    """As CloudFormation does it: makes what has changed, each after what it needs, then deletes the rest."""

    def __init__(self, cloud):
        self.cloud, self.resources, self.arns = cloud, {}, {}

    def deploy(self, made):
        """Returns why SageMaker undid the update, if it did."""
        before, now = self.resources, {}
        for name in graphlib.TopologicalSorter(order(made)).static_order():
            resource = now[name] = made["Resources"][name]
            if resource != before.get(name) and (failure := self._put(name, resource, before.get(name))):
                self._remove(now, but=before)
                return failure
        self._remove(before, but=now)
        self.resources = now
        return None

    def _put(self, name, resource, earlier):
        kind, params = resource["Type"].split("::")[2], dict(resource["Properties"])
        operation = next(key for key, each in cloudformation._TYPES.items() if each == resource["Type"])
        if "AlarmActions" in params:
            params["AlarmActions"] = [self.arns[each["Ref"]] for each in params["AlarmActions"]]
        if waits := kind in ("Endpoint", "InferenceComponent"):
            operation = f"Update{kind}" if earlier else operation
            takes = service_model("sagemaker").operation_model(operation).input_shape.members
            params = {key: value for key, value in params.items() if key in takes}
            if not earlier:  # which has no traffic to shift
                params.pop("DeploymentConfig", None)
        answer = getattr(self.cloud.client(service_of(operation)), xform_name(operation))(**params)
        self.arns[name] = answer.get("PolicyARN")
        return self._settled(kind).get("FailureReason") if waits else None

    def _remove(self, resources, but):
        for name, resource in reversed(resources.items()):
            kind, params = resource["Type"].split("::")[2], resource["Properties"]
            own = params.get(f"{kind}Name")
            if name in but and but[name]["Properties"].get(f"{kind}Name") == own:
                continue
            if kind == "Alarm":
                self.cloud.client("cloudwatch").delete_alarms(AlarmNames=[own])
            elif kind in ("ScalingPolicy", "ScalableTarget"):
                client = self.cloud.client("application-autoscaling")
                remove = (
                    client.delete_scaling_policy
                    if "PolicyName" in params
                    else client.deregister_scalable_target
                )
                remove(**{key: params[key] for key in SCALED if key in params})
            else:
                getattr(self.cloud.sagemaker, f"Delete{kind}")(**{f"{kind}Name": own})
                with contextlib.suppress(Refusal):
                    self._settled(kind, own)

    def _settled(self, kind, name="demo"):
        while (found := getattr(self.cloud.sagemaker, f"Describe{kind}")(name))[f"{kind}Status"] in BUSY:
            pass
        return found


def exported(tmp_path, *flags, version="v1"):
    return json.loads(Path(export(tmp_path, *flags, "--json", version=version).json["path"]).read_text())


@pytest.mark.integration
@pytest.mark.parametrize("fewest", [1, 0])
def test_a_stack_from_its_export_to_its_deletion(cloud, deploy, tmp_path, fewest):
    flags, stack = ("--min-instances", fewest, "--max-instances", 2, "--alarms"), Stack(cloud)
    first = exported(tmp_path, *flags)
    assert cloud.changes() == [] and stack.deploy(first) is None
    assert answer() == "v1 hi" and run("status", "demo", "--json").json["managed"] is False
    assert run("list", "--json").json == [] and "Ready at" in run("logs", "demo").out
    if not fewest:  # the stand-in wakes it only if the alarm, its action and the policy are right
        cloud.component("demo").instances = 0
        assert "has no instance running" in run("invoke", "demo", "hi").err

    cloud.sagemaker.traffic = [{"inputs": "hi"}]
    assert "went off" in stack.deploy(exported(tmp_path, *flags, version="mute"))
    assert answer() == "v1 hi"
    assert stack.deploy(exported(tmp_path, *flags, version="v2")) is None and answer() == "v2 hi"

    everything = cloud.everything()
    refusals = [run(command, "demo", status=1) for command in ("rollback", "delete")]
    for refused in (*refusals, deploy(status=1), deploy("v1", "--adopt", status=1)):
        assert "belongs to a CloudFormation stack" in refused.err
    assert cloud.everything() == everything
    assert stack.deploy(first) is None and answer() == "v1 hi"

    stack.deploy({"Resources": {}})
    assert "Deleted bundles" in run("delete", "demo").out
    assert [each for each in cloud.everything() if not each.startswith("log ")] == []


@pytest.mark.integration
def test_a_name_that_sagegen_manages_is_not_exported(deploy, tmp_path):
    deploy()
    assert "so a stack cannot create it" in export(tmp_path, status=1).err


def test_the_manuals_terraform_reads_the_file_and_the_output_that_an_export_has(cloud, tmp_path):
    done = export(tmp_path)
    manual, path = (ROOT / "docs/cloudformation.md").read_text(), done.out.strip()
    command = f"aws cloudformation deploy --stack-name sagegen-demo --template-file {path}"
    assert command in done.err and command in manual
    assert re.findall(r'file\("\$\{path\.module\}/(.+)"\)', manual) == [path]
    assert re.findall(r'outputs\["(\w+)"\]', manual) == list(json.loads(Path(path).read_text())["Outputs"])
