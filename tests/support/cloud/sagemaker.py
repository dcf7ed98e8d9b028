"""SageMaker's control plane, with the rules that moto lacks. Each public method is an operation.

A change takes `polls` DescribeEndpoint calls to finish, so tests see every state without sleeping.
"""

import time
from dataclasses import dataclass, field

import httpx
from botocore.exceptions import ClientError

from support.cloud import transform
from support.cloud.components import Components, batch_of
from support.cloud.containers import Container, StartFailure, fetch, split
from support.cloud.metrics import Metrics
from support.cloud.shapes import Refusal

ACCOUNT = "123456789012"
PAGE = 2  # small, so that a client which forgets to paginate is caught
_ARN_KINDS = {
    "Model": "model",
    "EndpointConfig": "endpoint-config",
    "Endpoint": "endpoint",
    "TransformJob": "transform-job",
    "InferenceComponent": "inference-component",
}


@dataclass
class Resource:
    kind: str
    params: dict
    tags: dict
    created: float = field(default_factory=time.time)
    status: str = ""
    pending: str | dict | None = None  # the config that an endpoint is moving to, or a component's spec
    guardrails: dict | None = None  # the DeploymentConfig of that move
    last_guardrails: dict | None = None  # of the last update
    polls: int = 0
    failure: str | None = None
    instances: int = 0
    retains: bool = False  # its instance count, through an update
    resize_to: int | None = None
    container: Container | None = None
    refusals: int = 0  # by a component that is waking
    loaded_at: str | None = None  # the container that has an adapter

    @property
    def name(self):
        return self.params[f"{self.kind}Name"]

    @property
    def arn(self):
        return f"arn:aws:sagemaker:us-east-1:{ACCOUNT}:{_ARN_KINDS[self.kind]}/{self.name.lower()}"

    def described(self):
        return {**self.params, f"{self.kind}Arn": self.arn, "CreationTime": self.created}


class SageMaker(Components):
    def __init__(self, cloud):
        self.cloud = cloud
        self.resources = {kind: {} for kind in _ARN_KINDS}
        self.polls = 2
        self.no_capacity = set()  # the instance types that AWS has none of
        self.allows_no_instances = True  # some regions refuse a MinInstanceCount of 0
        self.rollbacks_fail = False  # those of a rolling update
        self.is_rescaling = lambda component: False  # whether the autoscaler has just begun a change
        self.notebooks = {}  # name: role
        self.role_reads_alarms = True
        self.traffic = []  # the bodies that callers send while an update is watched

    def get(self, kind, name):
        names = list(self.resources[kind])  # a copy, since invocations come here without the lock
        name = next((each for each in names if each.lower() == name.lower()), name)
        if name not in self.resources[kind]:
            words = _ARN_KINDS[kind].replace("-config", " configuration")
            raise Refusal(f'Could not find {words} "{name}".')
        return self.resources[kind][name]

    def config_of(self, endpoint):
        return self.get("EndpointConfig", endpoint.params["EndpointConfigName"]).params

    def CreateModel(self, **params):
        definition = params["PrimaryContainer"]
        uri = definition.get("ModelDataUrl") or definition["ModelDataSource"]["S3DataSource"]["S3Uri"]
        if "ModelDataSource" in definition and not uri.endswith("/"):
            raise Refusal("An S3Prefix must end with a slash.")
        bucket, prefix = split(uri)
        if not self.cloud.client("s3").list_objects_v2(Bucket=bucket, Prefix=prefix)["KeyCount"]:
            raise Refusal(f"Could not find model data at {uri}.")
        return {"ModelArn": self._add("Model", params).arn}

    def CreateEndpointConfig(self, **params):
        for variant in params["ProductionVariants"]:
            if ("ModelName" in variant) == ("ExecutionRoleArn" in params):
                raise Refusal("A config has either models or, for inference components, an ExecutionRoleArn.")
            if (
                "ModelName" in variant
                and variant.get("ManagedInstanceScaling", {}).get("MinInstanceCount") == 0
            ):
                raise Refusal("Only an endpoint for inference components can have no instances.")
            floor = variant.get("ManagedInstanceScaling", {}).get("MinInstanceCount")
            if floor == 0 and not self.allows_no_instances:
                raise Refusal("MinInstanceCount must be at least 1.")
            routing = variant.get("RoutingConfig", {})
            if (routing.get("RoutingStrategy") == "PREFIX_AWARE") != ("PrefixAwareRoutingConfig" in routing):
                raise Refusal("PREFIX_AWARE and PrefixAwareRoutingConfig go together.")
            model = self.get("Model", variant["ModelName"]).params if "ModelName" in variant else {}
            if "ServerlessConfig" in variant:
                excluded = {
                    "VpcConfig",
                    "EnableNetworkIsolation",
                    "ModelDataSource",
                    "InstanceType",
                    "RoutingConfig",
                }
                if used := excluded & {*model, *model["PrimaryContainer"], *variant}:
                    raise Refusal(f"{used} cannot be used with a serverless endpoint.")
            elif "VolumeSizeInGB" in variant and variant["InstanceType"].startswith(
                ("ml.g", "ml.p4", "ml.p5")
            ):
                raise Refusal("VolumeSize parameter is not allowed for the selected instance type.")
        return {"EndpointConfigArn": self._add("EndpointConfig", params).arn}

    def CreateEndpoint(self, **params):
        variant = self.get("EndpointConfig", params["EndpointConfigName"]).params["ProductionVariants"][0]
        ceiling = variant.get("ManagedInstanceScaling", {}).get("MaxInstanceCount")
        self.check_quota(variant, ceiling or variant.get("InitialInstanceCount"))
        endpoint = self._add("Endpoint", params)
        self._begin(endpoint, "Creating", params["EndpointConfigName"])
        return {"EndpointArn": endpoint.arn}

    def UpdateEndpoint(
        self, EndpointName, EndpointConfigName, RetainAllVariantProperties=False, DeploymentConfig=None
    ):
        endpoint = self._idle(EndpointName)
        old, new = self.config_of(endpoint), self.get("EndpointConfig", EndpointConfigName).params
        before, after = old["ProductionVariants"][0], new["ProductionVariants"][0]
        is_mixed = endpoint.status == "UpdateRollbackFailed"
        if is_mixed and "RollingUpdatePolicy" not in (DeploymentConfig or {}):
            raise Refusal("Only a rolling update can mend this endpoint.")
        if endpoint.status == "Failed" or (old is new and not is_mixed):
            raise Refusal("Cannot update a failed endpoint, or with the configuration in use.")
        if ("AsyncInferenceConfig" in old) != ("AsyncInferenceConfig" in new):
            raise Refusal("The AsyncInferenceConfig parameter cannot be added or removed.")
        if "ServerlessConfig" in after and "ServerlessConfig" not in before:
            raise Refusal("An instance-based endpoint cannot become serverless.")
        if "ExecutionRoleArn" in {**old, **new} and (
            old.keys() & {"ExecutionRoleArn"} != new.keys() & {"ExecutionRoleArn"}
            or before.get("InstanceType") != after.get("InstanceType")
        ):
            raise Refusal("Cannot update endpoint with a different instance type, or way of hosting.")
        count = (
            self.instances_of(endpoint) if RetainAllVariantProperties else after.get("InitialInstanceCount")
        )
        self.check_guardrails(DeploymentConfig, count)
        if before.get("InstanceType") != after.get("InstanceType") and self.cloud.scalable_targets(
            EndpointName
        ):
            raise Refusal(
                "The variant must be deregistered as a scalable target before its instance type changes."
            )
        stays = before.get("InstanceType") == after.get("InstanceType")
        self.check_quota(after, batch_of(DeploymentConfig) if stays and batch_of(DeploymentConfig) else count)
        self._begin(endpoint, "Updating", EndpointConfigName)
        endpoint.retains, endpoint.guardrails = RetainAllVariantProperties, DeploymentConfig
        endpoint.last_guardrails = DeploymentConfig
        return {"EndpointArn": endpoint.arn}

    def check_guardrails(self, guardrails, count):
        """`count` is of the new instances or copies."""
        if not guardrails:
            return
        names = _alarm_names(guardrails)
        if names and not self.role_reads_alarms:
            raise Refusal("The execution role cannot perform cloudwatch:DescribeAlarms.")
        if len(self._alarms(guardrails)) != len(names):
            raise Refusal("One or more of the alarms do not exist.")
        routing = guardrails.get("BlueGreenUpdatePolicy", {}).get("TrafficRoutingConfiguration", {})
        size = routing.get("CanarySize") or guardrails.get("RollingUpdatePolicy", {}).get("MaximumBatchSize")
        if size and size["Type"] == "CAPACITY_PERCENT":
            too_large = size["Value"] > 50 or count < 2
        else:
            too_large = size and size["Value"] > max(count // 2, size["Type"] == "COPY_COUNT")
        if too_large:
            raise Refusal("A step must be at most 50% of the capacity.")

    def _alarms(self, guardrails):
        names = _alarm_names(guardrails)
        return names and self.cloud.client("cloudwatch").describe_alarms(AlarmNames=names)["MetricAlarms"]

    def launch(self, resource, model_name, log_group, dimensions):
        """Starts a model and, if the change has alarms, watches it under `traffic`. Raises StartFailure."""
        try:
            container = self.start(model_name)
        except StartFailure as failure:
            self.cloud.log(log_group, "AllTraffic/i-1", failure.log)
            raise
        # The process may have served an earlier test, whose requests are no part of this start.
        start, ready, rest = container.url.log().partition("Ready at")
        self.cloud.log(log_group, "AllTraffic/i-1", start + ready + rest.partition("\n")[0])
        if not resource.guardrails:
            return container
        metrics = Metrics()
        is_async = resource.kind == "Endpoint" and "AsyncInferenceConfig" in self.config_of(resource)
        for body in self.traffic:
            answer = httpx.post(f"{container.url}/invocations", json=body, timeout=None)
            metrics.add_answer(dimensions, answer, is_async=is_async)
        for alarm in self._alarms(resource.guardrails):
            has_time = alarm["Period"] * alarm["EvaluationPeriods"] <= _baking_seconds(resource.guardrails)
            if alarm["StateValue"] == "ALARM" or (has_time and metrics.trips(alarm)):
                state = {"AlarmName": alarm["AlarmName"], "StateValue": "ALARM", "StateReason": "Errors."}
                self.cloud.client("cloudwatch").set_alarm_state(**state)
                raise StartFailure(f"The alarm {alarm['AlarmName']} went off during the deployment.")
        return container

    def UpdateEndpointWeightsAndCapacities(self, EndpointName, DesiredWeightsAndCapacities):
        endpoint, (wanted,) = self._idle(EndpointName), DesiredWeightsAndCapacities
        if wanted["VariantName"] != self.config_of(endpoint)["ProductionVariants"][0]["VariantName"]:
            raise Refusal(f"The variant {wanted['VariantName']} does not exist.")
        variant = self.config_of(endpoint)["ProductionVariants"][0]
        self.check_quota(variant, wanted["DesiredInstanceCount"] - endpoint.instances)
        self._begin(endpoint, "Updating", None)
        endpoint.resize_to = wanted["DesiredInstanceCount"]
        return {"EndpointArn": endpoint.arn}

    def DescribeNotebookInstance(self, NotebookInstanceName):
        if NotebookInstanceName not in self.notebooks:
            raise Refusal("RecordNotFound")
        return {"RoleArn": self.notebooks[NotebookInstanceName]}

    def DeleteEndpoint(self, EndpointName):
        self._begin(self._idle(EndpointName), "Deleting", None)

    def DescribeEndpoint(self, EndpointName):
        endpoint = self.get("Endpoint", EndpointName)
        endpoint.polls -= 1
        if endpoint.polls == 0:
            self.finish(EndpointName)
            endpoint = self.get("Endpoint", EndpointName)
        answer = endpoint.described() | {
            "EndpointStatus": endpoint.status,
            "LastModifiedTime": endpoint.created,
        }
        config = self.resources["EndpointConfig"].get(endpoint.params["EndpointConfigName"])
        if config and "AsyncInferenceConfig" in config.params:
            answer["AsyncInferenceConfig"] = config.params["AsyncInferenceConfig"]
        if config and endpoint.status != "Creating" and (endpoint.container or endpoint.instances):
            variant = config.params["ProductionVariants"][0]
            counts = dict.fromkeys(
                ("CurrentInstanceCount", "DesiredInstanceCount"), self.instances_of(endpoint)
            )
            if "ServerlessConfig" in variant:
                counts = {"CurrentServerlessConfig": variant["ServerlessConfig"]}
            answer["ProductionVariants"] = [{"VariantName": variant["VariantName"], **counts}]
        if endpoint.status == "Updating" and endpoint.pending:
            answer["PendingDeploymentSummary"] = {"EndpointConfigName": endpoint.pending}
        if endpoint.last_guardrails:
            answer["LastDeploymentConfig"] = endpoint.last_guardrails
        return answer | ({"FailureReason": endpoint.failure} if endpoint.failure else {})

    def finish(self, name):
        """Ends the change that is under way: starts the new container, or fails, or rolls back."""
        endpoint = self.get("Endpoint", name)
        endpoint.polls = 0
        if endpoint.status == "Deleting":
            del self.resources["Endpoint"][endpoint.name]
            return
        if endpoint.pending is None:
            endpoint.status, endpoint.instances = "InService", endpoint.resize_to
            return
        variant = self.get("EndpointConfig", endpoint.pending).params["ProductionVariants"][0]
        watched = {
            "EndpointName": name,
            "VariantName": variant["VariantName"],
            "EndpointConfigName": endpoint.pending,
        }
        try:
            if variant.get("InstanceType") in self.no_capacity:
                raise StartFailure(
                    "Unable to provision ML compute capacity due to InsufficientInstanceCapacity error."
                )
            model, group = variant.get("ModelName"), f"/aws/sagemaker/Endpoints/{name}"
            container = model and self.launch(endpoint, model, group, watched)
        except StartFailure as failure:
            endpoint.failure = str(failure)
            endpoint.status = "Failed" if endpoint.status == "Creating" else "InService"
            if self.rollbacks_fail and batch_of(endpoint.guardrails):
                endpoint.status = "UpdateRollbackFailed"
            return
        endpoint.params["EndpointConfigName"] = endpoint.pending
        endpoint.status, endpoint.container = "InService", container
        if not endpoint.retains:
            endpoint.instances = variant.get("InitialInstanceCount", 0)

    def start(self, model_name, **variables):
        definition = self.get("Model", model_name).params["PrimaryContainer"]
        if definition["Image"].startswith(ACCOUNT):
            repository, _, tag = definition["Image"].partition("/")[2].partition(":")
            try:
                self.cloud.client("ecr").describe_images(
                    repositoryName=repository, imageIds=[{"imageTag": tag}]
                )
            except ClientError:
                raise StartFailure(f"The image '{definition['Image']}' does not exist.") from None
        files = fetch(self.cloud.client("s3"), definition)
        container = Container(self.cloud.containers, files, definition.get("Environment", {}) | variables)
        self.cloud.containers.url(container)
        return container

    def DeleteEndpointConfig(self, EndpointConfigName):
        self.get("EndpointConfig", EndpointConfigName)
        for endpoint in self.resources["Endpoint"].values():
            moving_to = endpoint.pending if endpoint.status == "Updating" else None
            in_use = EndpointConfigName in (endpoint.params["EndpointConfigName"], moving_to)
            assert not in_use, "SageMaker allows this, and the endpoint can then never be updated"
        del self.resources["EndpointConfig"][EndpointConfigName]

    def DeleteModel(self, ModelName):
        components = self.resources["InferenceComponent"].values()
        in_use = [each.params["Specification"].get("ModelName") for each in components]
        assert ModelName not in in_use, "its component could then start no copy"
        del self.resources["Model"][self.get("Model", ModelName).name]

    def DescribeModel(self, ModelName):
        return self.get("Model", ModelName).described()

    def DescribeEndpointConfig(self, EndpointConfigName):
        return self.get("EndpointConfig", EndpointConfigName).described()

    def CreateTransformJob(self, **params):
        if "ModelDataSource" in self.get("Model", params["ModelName"]).params["PrimaryContainer"]:
            raise Refusal("ModelDataSource cannot be used with batch transform.")
        if params.get("MaxConcurrentTransforms", 1) * params.get("MaxPayloadInMB", 6) > 100:
            raise Refusal("MaxConcurrentTransforms x MaxPayloadInMB must be at most 100.")
        resources = params["TransformResources"]
        self.cloud.quotas.check(resources["InstanceType"], 0, resources["InstanceCount"], "transform job")
        job = self._add("TransformJob", params)
        self._begin(job, "InProgress", None)
        return {"TransformJobArn": job.arn}

    def StopTransformJob(self, TransformJobName):
        self._begin(self.get("TransformJob", TransformJobName), "Stopping", None)

    def DescribeTransformJob(self, TransformJobName):
        job = self.get("TransformJob", TransformJobName)
        job.polls -= 1
        if job.polls == 0 and job.status == "Stopping":
            job.status = "Stopped"
        elif job.polls == 0:
            job.failure = transform.run(self, job.params)
            job.status = "Failed" if job.failure else "Completed"
        failure = {"FailureReason": job.failure} if job.failure else {}
        return job.described() | {"TransformJobStatus": job.status} | failure

    def AddTags(self, ResourceArn, Tags):
        self._by_arn(ResourceArn).tags.update({tag["Key"]: tag["Value"] for tag in Tags})

    def DeleteTags(self, ResourceArn, TagKeys):
        for key in TagKeys:
            self._by_arn(ResourceArn).tags.pop(key, None)

    def ListTags(self, ResourceArn, NextToken="0"):
        tags = [{"Key": key, "Value": value} for key, value in self._by_arn(ResourceArn).tags.items()]
        return self.page("Tags", tags, NextToken)

    def ListModels(self, **query):
        return self._list("Model", "Models", **query)

    def ListEndpointConfigs(self, **query):
        return self._list("EndpointConfig", "EndpointConfigs", **query)

    def ListEndpoints(self, **query):
        return self._list("Endpoint", "Endpoints", **query)

    def ListTransformJobs(self, **query):
        return self._list("TransformJob", "TransformJobSummaries", **query)

    def _list(self, kind, key, NameContains="", StatusEquals=None, NextToken="0"):
        items = []
        for name, each in self.resources[kind].items():
            if NameContains in name and StatusEquals in (None, each.status):
                item = {f"{kind}Name": name, f"{kind}Arn": each.arn, "CreationTime": each.created}
                items.append(
                    item
                    | (
                        {f"{kind}Status": each.status, "LastModifiedTime": each.created}
                        if each.status
                        else {}
                    )
                )
        return self.page(key, items, NextToken)

    def _add(self, kind, params):
        tags = {tag["Key"]: tag["Value"] for tag in params.pop("Tags", [])}
        resource = Resource(kind, params, tags)
        if resource.name in self.resources[kind]:
            raise Refusal(f'Cannot create already existing {_ARN_KINDS[kind]} "{resource.arn}".')
        self.resources[kind][resource.name] = resource
        return resource

    def _by_arn(self, arn):
        for resource in (each for kind in self.resources.values() for each in kind.values()):
            if resource.arn == arn:
                return resource
        raise Refusal(f'Could not find "{arn}".')

    def _idle(self, name):
        endpoint = self.get("Endpoint", name)
        if endpoint.status not in ("InService", "Failed", "UpdateRollbackFailed"):
            raise Refusal(f'Cannot update in-progress endpoint "{endpoint.arn}".')
        return endpoint

    def _begin(self, resource, status, pending):
        resource.status, resource.pending, resource.polls = status, pending, self.polls
        resource.failure = resource.guardrails = None

    def instances_of(self, endpoint):
        """An endpoint for components has one for each copy."""
        component = self.resources["InferenceComponent"].get(endpoint.name)
        return component.instances if component and component.status != "Creating" else endpoint.instances

    def check_quota(self, variant, more):
        """Refuses `more` instances of the variant's type, beside all that run."""
        if "ServerlessConfig" in variant:
            self.cloud.quotas.check_serverless(variant["ServerlessConfig"]["MemorySizeInMB"])
        if "InstanceType" not in variant:
            return
        in_use = 0
        for endpoint in self.resources["Endpoint"].values():
            config = self.resources["EndpointConfig"].get(endpoint.params["EndpointConfigName"])
            if (
                config
                and config.params["ProductionVariants"][0].get("InstanceType") == variant["InstanceType"]
            ):
                in_use += self.instances_of(endpoint)
        self.cloud.quotas.check(variant["InstanceType"], in_use, more)

    def page(self, key, items, token):
        end = int(token) + PAGE
        return {key: items[int(token) : end]} | ({"NextToken": str(end)} if end < len(items) else {})


def _alarm_names(guardrails):
    return [each["AlarmName"] for each in guardrails.get("AutoRollbackConfiguration", {}).get("Alarms", [])]


def _baking_seconds(guardrails):
    """How long the alarms are watched. TerminationWaitInSeconds comes after that."""
    policy = guardrails.get("RollingUpdatePolicy")
    policy = policy or guardrails["BlueGreenUpdatePolicy"]["TrafficRoutingConfiguration"]
    return policy["WaitIntervalInSeconds"]
