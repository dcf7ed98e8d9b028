"""An update keeps what the command leaves out, so that no omission shrinks or exposes an endpoint."""

from dataclasses import dataclass, field

from sagegen_deploy import s3
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Json
from sagegen_deploy.aws.client.exceptions import DeployError
from sagegen_deploy.aws.endpoint.autoscaling import Scaling
from sagegen_deploy.aws.endpoint.description import BUSY, State, artifact_of, describe, image_of, mode_of
from sagegen_deploy.aws.model import ecr

_FEATURES = (
    "DataCaptureConfig", "ExplainerConfig", "MetricsConfig", "TracingConfig", "CrossRegionTrafficConfig",
)  # fmt: skip


@dataclass(frozen=True)
class Kept:
    """What the next config takes from the present one, since no flag sets it."""

    variant: str = "AllTraffic"  # the sagemaker SDK's name for it
    features: Json = field(default_factory=dict)
    output: Json | None = None  # an async endpoint's OutputConfig, less the paths that follow --bucket
    provisioned_concurrency: int | None = None
    adopted_from: str | None = None


def inherit(account: Account, options: EndpointOptions, state: State) -> tuple[EndpointOptions, Kept]:
    """`options` with their gaps filled from the endpoint, and the rest of what it keeps."""
    failed = state.status == "Failed"  # it will be made anew, so SageMaker's limits on updates do not apply
    config = describe(account, "EndpointConfig", state.heading_for)
    if config is None and failed:
        return options, Kept()
    if config is None:
        raise DeployError(
            f"The config {state.heading_for} of {state.name} has been deleted, and SageMaker cannot update "
            "an endpoint without it. Create a config of that name again, or delete the endpoint."
        )
    variant, *others = config["ProductionVariants"]
    if others or config.get("ShadowProductionVariants") or "ModelName" not in variant:
        raise DeployError(
            f"{state.name} has several variants, a shadow variant or inference components, and sagegen would "
            "replace them all with one model. Deploy under another --name."
        )
    present: Json = {"mode": mode_of(config), "kms_key": config.get("KmsKeyId")}
    present |= _of_model(account, describe(account, "Model", variant["ModelName"]) or {}, state.name, options)
    if options.mode in (None, present["mode"]):
        present |= _capacity(account, options, state, variant)
    elif not failed and (present["mode"], options.mode) != ("serverless", "realtime"):
        raise DeployError(
            f"{state.name} is a {present['mode']} endpoint, and SageMaker cannot make it {options.mode}. "
            "Delete it first, or deploy under another --name."
        )
    gaps = {key: value for key, value in present.items() if getattr(options, key) in (None, [])}
    return options.model_copy(update=gaps), Kept(
        variant["VariantName"],
        {feature: config[feature] for feature in _FEATURES if config.get(feature)},
        _output(config, options),
        variant.get("ServerlessConfig", {}).get("ProvisionedConcurrency"),
        state.tags.get(naming.ADOPTED) if state.ours else state.config,
    )


def _output(config: Json, options: EndpointOptions) -> Json | None:
    if mode_of(config) != "async":
        return None
    output = config["AsyncInferenceConfig"]["OutputConfig"]
    ours = naming.async_results(s3.split(output.get("S3OutputPath", ""))[0], options.name)
    theirs = {key: value for key, value in output.items() if value != ours.get(key)}
    return theirs | ({"KmsKeyId": options.kms_key} if options.kms_key else {})


def _of_model(account: Account, model: Json, name: str, options: EndpointOptions) -> Json:
    network = model.get("VpcConfig", {})
    bucket, key = s3.split(artifact_of(model))
    return {
        "role": model.get("ExecutionRoleArn"),
        "bucket": bucket if key.startswith(naming.bundles_prefix(name)) else None,
        "subnets": network.get("Subnets", []),
        "security_groups": network.get("SecurityGroupIds", []),
        "network_isolation": model.get("EnableNetworkIsolation"),
        "streaming": ecr.is_ours(image_of(model)) and not options.image_uri,
        "vendor": bool(model) and naming.VENDORED in naming.read_tags(account, model["ModelArn"]),
    }


def _capacity(account: Account, options: EndpointOptions, state: State, variant: Json) -> Json:
    if serverless := variant.get("ServerlessConfig"):
        return {"memory": serverless["MemorySizeInMB"], "max_concurrency": serverless["MaxConcurrency"]}
    scaled = Scaling.read(account, state.name, variant["VariantName"])
    fewest, most = scaled.bounds or state.intended_bounds or _fixed(state, variant)
    if options.min_instances is not None:
        most = max(most, options.min_instances) if fewest < most else max(options.min_instances, 1)
    if options.max_instances is not None:
        fewest = min(fewest, options.max_instances)
    return {"instance_type": variant.get("InstanceType"), "min_instances": fewest, "max_instances": most}


def _fixed(state: State, variant: Json) -> tuple[int, int]:
    count = state.variant.get("DesiredInstanceCount") if state.status not in BUSY else None
    count = count or variant["InitialInstanceCount"]
    return count, count
