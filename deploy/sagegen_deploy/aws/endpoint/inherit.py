"""An update keeps what the command leaves out, so that no omission shrinks or exposes an endpoint."""

from dataclasses import dataclass, field

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, DeployError, Json, naming, s3
from sagegen_deploy.aws.client.account import BUSY
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import EndpointDescription, image_of, mode_of, model_data_of
from sagegen_deploy.aws.model import ecr

_FEATURES = (
    "DataCaptureConfig", "ExplainerConfig", "MetricsConfig", "TracingConfig", "CrossRegionTrafficConfig",
)  # fmt: skip


@dataclass(frozen=True)
class InheritedConfig:
    """What the next config takes from the present one, since no flag sets it."""

    variant: str = "AllTraffic"  # the sagemaker SDK's name for it
    features: Json = field(default_factory=dict)
    output: Json | None = None  # an async endpoint's OutputConfig, less the paths that follow --bucket
    provisioned_concurrency: int | None = None
    adopted_from: str | None = None


def inherit(
    account: Account, options: EndpointOptions, now: EndpointDescription
) -> tuple[EndpointOptions, InheritedConfig]:
    """`options` with their gaps filled from the endpoint, and the rest of what it keeps."""
    failed = now.status == "Failed"  # it will be made anew, so SageMaker's limits on updates do not apply
    config = account.describe("EndpointConfig", now.heading_for)
    if not config and failed:
        return options, InheritedConfig()
    if not config:
        raise DeployError(
            f"The config {now.heading_for} of {now.name} has been deleted, and SageMaker cannot update "
            "an endpoint without it. Create a config of that name again, or delete the endpoint."
        )
    variant, *others = config["ProductionVariants"]
    if others or config.get("ShadowProductionVariants") or "ModelName" not in variant:
        raise DeployError(
            f"{now.name} has several variants, a shadow variant or inference components, and sagegen would "
            "replace them all with one model. Deploy under another --name."
        )
    present: Json = {"mode": mode_of(config), "kms_key": config.get("KmsKeyId")}
    present |= _of_model(account, account.describe("Model", variant["ModelName"]), options)
    if options.mode in (None, present["mode"]):
        present |= _capacity(account, options, now, variant)
    elif not failed and (present["mode"], options.mode) != ("serverless", "realtime"):
        raise DeployError(
            f"{now.name} is a {present['mode']} endpoint, and SageMaker cannot make it {options.mode}. "
            "Delete it first, or deploy under another --name."
        )
    gaps = {key: value for key, value in present.items() if getattr(options, key) in (None, [])}
    return options.model_copy(update=gaps), InheritedConfig(
        variant["VariantName"],
        {feature: config[feature] for feature in _FEATURES if config.get(feature)},
        _output(config, options),
        variant.get("ServerlessConfig", {}).get("ProvisionedConcurrency"),
        now.tags.get(naming.ADOPTED) if now.ours else now.config,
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
    return {
        "role": model.get("ExecutionRoleArn"),
        "bucket": bucket if key.startswith(naming.bundles_prefix(options.name)) else None,
        "subnets": network.get("Subnets", []),
        "security_groups": network.get("SecurityGroupIds", []),
        "network_isolation": model.get("EnableNetworkIsolation"),
        "streaming": ecr.is_ours(image_of(model)) and not options.image_uri,
        "vendor": bool(model) and naming.VENDORED in account.tags(model["ModelArn"]),
    }


def _capacity(account: Account, options: EndpointOptions, now: EndpointDescription, variant: Json) -> Json:
    if serverless := variant.get("ServerlessConfig"):
        return {"memory": serverless["MemorySizeInMB"], "max_concurrency": serverless["MaxConcurrency"]}
    count = now.variant.get("DesiredInstanceCount") if now.status not in BUSY else None
    count = count or variant["InitialInstanceCount"]
    scaled = Autoscaling.read(account, now.name, variant["VariantName"])
    fewest, most = scaled.bounds or now.intended_bounds or (count, count)
    if options.min_instances is not None:
        most = max(most, options.min_instances) if fewest < most else max(options.min_instances, 1)
    if options.max_instances is not None:
        fewest = min(fewest, options.max_instances)
    return {"instance_type": variant.get("InstanceType"), "min_instances": fewest, "max_instances": most}
