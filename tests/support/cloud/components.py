"""The inference component operations of the SageMaker stand-in. A copy takes a whole instance."""

import tempfile
from pathlib import Path

import httpx

from support.cloud.containers import StartFailure, fetch
from support.cloud.shapes import Refusal

KIND = "InferenceComponent"
_REFUSALS_WHILE_WAKING = 2


def batch_of(guardrails):
    """The instances or copies of one step of a rolling update, or None for a blue/green one."""
    return (guardrails or {}).get("RollingUpdatePolicy", {}).get("MaximumBatchSize", {}).get("Value")


class Components:
    def CreateInferenceComponent(self, **params):
        endpoint, spec = self._idle(params["EndpointName"]), params["Specification"]
        config = self.config_of(endpoint)
        if "ExecutionRoleArn" not in config:
            raise Refusal("The endpoint's config has no ExecutionRoleArn, so it cannot host components.")
        if base := spec.get("BaseInferenceComponentName"):
            if self._idle_component(base).status != "InService" or params.keys() & {"RuntimeConfig"}:
                raise Refusal("An adapter needs a base that is InService, and takes no RuntimeConfig.")
        elif params["VariantName"] != config["ProductionVariants"][0]["VariantName"]:
            raise Refusal(f"The variant {params['VariantName']} does not exist.")
        elif self.get("Model", spec["ModelName"]).params.get("VpcConfig") != config.get("VpcConfig"):
            raise Refusal("The model and the endpoint must have the same VpcConfig.")
        component = self._add(KIND, params)
        self._begin(component, "Creating", spec)
        component.resize_to = params.pop("RuntimeConfig", {}).get("CopyCount")
        return {f"{KIND}Arn": component.arn}

    def UpdateInferenceComponent(
        self, InferenceComponentName, Specification, RuntimeConfig=None, DeploymentConfig=None
    ):
        component = self._idle_component(InferenceComponentName)
        if component.status == "Failed":
            raise Refusal("Cannot update a failed inference component.")
        self.check_guardrails(DeploymentConfig, component.instances)
        base = {
            key: value for key, value in component.params["Specification"].items() if key.startswith("Base")
        }
        self._begin(component, "Updating", base | Specification)
        component.resize_to, component.guardrails = (RuntimeConfig or {}).get("CopyCount"), DeploymentConfig
        return {f"{KIND}Arn": component.arn}

    def UpdateInferenceComponentRuntimeConfig(self, InferenceComponentName, DesiredRuntimeConfig):
        component = self._idle_component(InferenceComponentName)
        self._begin(component, "Updating", None)
        component.resize_to = DesiredRuntimeConfig["CopyCount"]
        return {f"{KIND}Arn": component.arn}

    def DeleteInferenceComponent(self, InferenceComponentName):
        component = self._idle_component(InferenceComponentName)
        if self.is_rescaling(component):
            raise Refusal(f"Cannot delete {component.name} while it is in state UPDATE_RC_IN_PROGRESS.")
        if any(self._base_of(each) is component for each in self.resources[KIND].values()):
            raise Refusal("Delete the adapter inference components of this one first.")
        self._begin(component, "Deleting", None)

    def DescribeInferenceComponent(self, InferenceComponentName):
        component = self.get(KIND, InferenceComponentName)
        component.polls -= 1
        if component.polls == 0:
            self._finish_component(component)
            component = self.get(KIND, InferenceComponentName)
        copies = {"DesiredCopyCount": component.instances, "CurrentCopyCount": component.instances}
        failure = {"FailureReason": component.failure} if component.failure else {}
        return (
            component.described() | self._component_summary(component) | {"RuntimeConfig": copies} | failure
        )

    def ListInferenceComponents(self, EndpointNameEquals, NextToken="0"):
        found = (
            each
            for each in self.resources[KIND].values()
            if each.params["EndpointName"] == EndpointNameEquals
        )
        return self.page(f"{KIND}s", list(map(self._component_summary, found)), NextToken)

    def route(self, endpoint, name):
        """The container for a call to the component `name`, and the headers that it gets."""
        component = self.resources[KIND].get(name)
        if component is None or component.params["EndpointName"] != endpoint.name:
            raise Refusal(f"Inference component {name} not found.", "ValidationError")
        base = self._base_of(component) or component
        if not base.instances:
            self.cloud.metrics.add({f"{KIND}Name": name}, NoCapacityInvocationFailures=1)
            self._wake(base)
            raise Refusal("Inference Component has no capacity to process this request.", "ValidationError")
        if base is component:
            return base.container, {}
        if component.loaded_at != base.container.url:  # a new copy is given its adapters
            self._load(component, component.params["Specification"])
        return base.container, {"X-Amzn-SageMaker-Adapter-Identifier": name}

    def _wake(self, component):
        """Only an alarm whose action is a step policy of this component's own target can add a copy."""
        steps = [
            each["PolicyARN"]
            for each in self.cloud.scaling_policies().values()
            if (each["PolicyType"], each["ResourceId"])
            == ("StepScaling", f"inference-component/{component.name}")
        ]
        alarms = self.cloud.client("cloudwatch").describe_alarms()["MetricAlarms"]
        if any(set(each["AlarmActions"]) & set(steps) and self.cloud.metrics.trips(each) for each in alarms):
            component.refusals += 1
        if component.refusals > _REFUSALS_WHILE_WAKING:
            component.instances, component.refusals = 1, 0

    def _finish_component(self, component):
        spec, creating = component.pending, component.status == "Creating"
        if component.status == "Deleting":
            self._unload(component)
            del self.resources[KIND][component.name]
            return
        copies = component.instances if component.resize_to is None else component.resize_to
        try:
            if spec and self._base_of(component):
                self._load(component, spec)
            elif spec:
                component.container = self._start_copies(component, spec, copies)
        except StartFailure as failure:
            component.failure = str(failure)
            # Only an update with a DeploymentConfig rolls back by itself.
            component.status = "InService" if component.guardrails and not creating else "Failed"
            if component.status == "Failed":
                component.params["Specification"] = spec
            return
        component.params["Specification"] = spec or component.params["Specification"]
        component.status, component.instances = "InService", copies

    def _start_copies(self, component, spec, copies):
        variant = self.config_of(self.get("Endpoint", component.params["EndpointName"]))[
            "ProductionVariants"
        ][0]
        # With no policy an update is blue/green, and starts all its copies beside the old ones.
        needed = max(copies, component.instances + (batch_of(component.guardrails) or copies))
        quota = self.cloud.quotas.of(variant.get("InstanceType"))
        if needed > min(variant["ManagedInstanceScaling"]["MaxInstanceCount"], quota):
            raise StartFailure("There is not enough hardware resources on the instances for this endpoint.")
        group = f"/aws/sagemaker/InferenceComponents/{component.name}"
        return self.launch(component, spec["ModelName"], group, {f"{KIND}Name": component.name})

    def _load(self, adapter, spec):
        self._unload(adapter)
        url, adapter.folder = self._base_of(adapter).container.url, tempfile.TemporaryDirectory()
        files = fetch(self.cloud.client("s3"), {"ModelDataUrl": spec["Container"]["ArtifactUrl"]})
        for name, data in files.items():
            Path(adapter.folder.name, name).write_bytes(data)
        answer = httpx.post(
            f"{url}/adapters", json={"name": adapter.name, "src": adapter.folder.name}, timeout=None
        )
        if answer.status_code != 200:
            raise StartFailure(f"The container answered {answer.status_code}: {answer.text}")
        adapter.loaded_at = url

    def _unload(self, adapter):
        if adapter.loaded_at:
            httpx.delete(f"{adapter.loaded_at}/adapters/{adapter.name}", timeout=None).raise_for_status()
            adapter.loaded_at = None

    def _base_of(self, component):
        return self.resources[KIND].get(component.params["Specification"].get("BaseInferenceComponentName"))

    def _idle_component(self, name):
        component = self.get(KIND, name)
        if component.status not in ("InService", "Failed"):
            raise Refusal(
                f"Cannot change inference component {name} while it is in state {component.status}."
            )
        return component

    def _component_summary(self, component):
        endpoint = component.params["EndpointName"]
        return {
            f"{KIND}Name": component.name,
            f"{KIND}Arn": component.arn,
            f"{KIND}Status": component.status,
            "EndpointName": endpoint,
            "EndpointArn": f"{component.arn.rpartition(':')[0]}:endpoint/{endpoint}",
            "VariantName": component.params.get("VariantName", "AllTraffic"),
            "CreationTime": component.created,
            "LastModifiedTime": component.created,
        }
