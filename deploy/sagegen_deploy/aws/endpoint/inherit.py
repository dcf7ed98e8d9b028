"""An update keeps what the command leaves out, so that no omission shrinks or exposes an endpoint."""

from dataclasses import dataclass, field

from sagegen.settings.task import HF_TASK
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, DeployError, Json, naming, s3
from sagegen_deploy.aws.client.account import BUSY
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    container_of,
    image_of,
    mode_of,
    model_data_of,
    variant_of,
)
from sagegen_deploy.aws.model import ecr, vllm
from sagegen_deploy.aws.sizing.instances import placed_on

_FEATURES = (
    "DataCaptureConfig", "ExplainerConfig", "MetricsConfig", "TracingConfig", "CrossRegionTrafficConfig",
)  # fmt: skip
_RESERVATION = "CapacityReservationConfig"  # which is for one instance type
VARIANT_FEATURES = ("CoreDumpConfig", "EnableSSMAccess", _RESERVATION)


@dataclass(frozen=True)
class InheritedConfig:
    """What the next config takes from the present one, since no flag sets it."""

    variant: str = "AllTraffic"  # the sagemaker SDK's name for it
    features: Json = field(default_factory=dict)
    output: Json | None = None  # an async endpoint's OutputConfig, less the paths that follow --bucket
    provisioned_concurrency: int | None = None
    adopted_from: str | None = None
    ami: str | None = None  # kept only while it suits the hardware and the image
    provision_seconds: int | None = None  # how long SageMaker looks for capacity
    instance_limit: int = 0  # of a component's endpoint
    task: str | None = None  # callers depend on it, as it shapes the answers
    variant_features: Json = field(default_factory=dict)


def inherit(
    account: Account, options: EndpointOptions, now: EndpointDescription
) -> tuple[EndpointOptions, InheritedConfig]:
    """`options` with their gaps filled from the endpoint, and the rest of what it keeps."""
    failed = now.status == "Failed"  # it will be made anew, so SageMaker's limits on updates do not apply
    config = account.describe("EndpointConfig", now.heading_for)
    options = options.model_copy(update={"tags": now.user_tags | options.tags})
    if not config and failed:
        return options, InheritedConfig()
    if not config:
        raise DeployError(
            f"The config {now.heading_for} of {now.name} has been deleted, and SageMaker cannot update "
            "an endpoint without it. Create a config of that name again, or delete the endpoint."
        )
    variant, *others = config["ProductionVariants"]
    others += [pool for pool in variant.get("InstancePools", []) if "ModelNameOverride" in pool]
    if others or config.get("ShadowProductionVariants") or not ("ModelName" in variant or now.has_component):
        raise DeployError(
            f"{now.name} has several variants, a shadow variant, inference components or a model for each "
            "instance type, and sagegen would replace them all with one model. Deploy under another --name."
        )
    present: Json = {"mode": mode_of(config), "kms_key": config.get("KmsKeyId")}
    model_name = variant.get("ModelName") or now.version
    model = account.describe("Model", model_name) if model_name else {}
    present |= _of_model(
        account, model or config, options
    )  # a component's config has the role and the network
    if options.mode in (None, present["mode"]):
        present |= _capacity(account, options, now, config)
    elif not failed and (present["mode"], options.mode) != ("serverless", "realtime"):
        raise DeployError(
            f"{now.name} is a {present['mode']} endpoint, and SageMaker cannot make it {options.mode}. "
            "Delete it first, or deploy under another --name."
        )
    gaps = {key: value for key, value in present.items() if getattr(options, key) in (None, [])}
    filled = options.model_copy(update=gaps)
    if not failed:
        _check_component(filled, now, variant)
    return filled, InheritedConfig(
        variant["VariantName"],
        {feature: config[feature] for feature in _FEATURES if config.get(feature)},
        _output(config, options),
        variant.get("ServerlessConfig", {}).get("ProvisionedConcurrency"),
        now.tags.get(naming.ADOPTED) if now.ours else now.config,
        variant.get("InferenceAmiVersion"),
        variant.get("VariantInstanceProvisionTimeoutInSeconds"),
        0 if failed else variant.get("ManagedInstanceScaling", {}).get("MaxInstanceCount", 0),
        container_of(model).get("Environment", {}).get(HF_TASK),
        _variant_features(variant, filled),
    )


def _variant_features(variant: Json, options: EndpointOptions) -> Json:
    features = {feature: variant[feature] for feature in VARIANT_FEATURES if variant.get(feature)}
    if ",".join(options.instance_types) != placed_on(variant):
        features.pop(_RESERVATION, None)
    return features


def _check_component(options: EndpointOptions, now: EndpointDescription, variant: Json) -> None:
    if options.is_component != now.has_component or (now.has_component and options.component is False):
        has, flag = (
            ("runs", "--no-component")
            if now.has_component
            else ("does not run", "--component or --min-instances 0")
        )
        raise DeployError(
            f"{now.name} {has} its model as an inference component, and an update cannot change that. For "
            f"{flag}, delete it first, or deploy under another --name."
        )
    if now.has_component and ",".join(options.instance_types) != placed_on(variant):
        raise DeployError(
            f"SageMaker cannot change the instance type under an inference component, and {now.name} is on "
            f"{placed_on(variant)}. Delete it first, or deploy under another --name."
        )


def _output(config: Json, options: EndpointOptions) -> Json | None:
    if mode_of(config) != "async":
        return None
    output = config["AsyncInferenceConfig"]["OutputConfig"]
    ours = naming.async_results(s3.split(output.get("S3OutputPath", ""))[0], options.name)
    theirs = {key: value for key, value in output.items() if value != ours.get(key)}
    return theirs | ({"KmsKeyId": options.kms_key} if options.kms_key else {})


def _of_model(account: Account, model: Json, options: EndpointOptions) -> Json:
    network = model.get("VpcConfig", {})
    bucket, key = s3.split(model_data_of(model))
    tags = account.tags(model["ModelArn"]) if "ModelArn" in model else {}
    kept = {
        "role": model.get("ExecutionRoleArn"),
        "bucket": bucket if key.startswith(naming.bundles_prefix(options.name)) else None,
        "subnets": network.get("Subnets", []),
        "security_groups": network.get("SecurityGroupIds", []),
        "network_isolation": model.get("EnableNetworkIsolation"),
        "engine": "vllm" if vllm.runs(container_of(model).get("Environment", {})) else "sagegen",
    }
    if (options.engine or kept["engine"]) == "vllm":
        return kept
    # A model of format 1 has no tag for its server, so it moves to the default.
    return kept | {
        "streaming": ecr.is_ours(image_of(model)) and not options.image_uri and options.server != "toolkit",
        "vendor": naming.VENDORED in tags,
        "server": None if options.streaming else tags.get(naming.SERVER),
    }


def _capacity(account: Account, options: EndpointOptions, now: EndpointDescription, config: Json) -> Json:
    variant = variant_of(config)
    if serverless := variant.get("ServerlessConfig"):
        return {"memory": serverless["MemorySizeInMB"], "max_concurrency": serverless["MaxConcurrency"]}
    count = now.count if now.has_component or now.status not in BUSY else None
    count = count or variant["InitialInstanceCount"]
    scaled = Autoscaling.of(now.name, config).read(account)
    fewest, most = scaled.bounds or now.intended_bounds or (count, count)
    if options.min_instances is not None:
        most = max(most, options.min_instances) if fewest < most else max(options.min_instances, 1)
    if options.max_instances is not None:
        fewest = min(fewest, options.max_instances)
    counts = {"min_instances": fewest, "max_instances": most}
    return counts | {"instance_type": placed_on(variant), "component": now.has_component or None}
