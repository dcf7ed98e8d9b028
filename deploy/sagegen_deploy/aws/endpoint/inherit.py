"""An update keeps what the command leaves out, so that no omission shrinks or exposes an endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import EndpointChoices
from sagegen_deploy.aws.client import Account, DeployError, Json, naming, s3
from sagegen_deploy.aws.client.account import BUSY
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import EndpointDescription, mode_of, model_data_of, variant_of
from sagegen_deploy.aws.endpoint.versions import recognise_container, variables_of
from sagegen_deploy.aws.sizing.instances import placed_on

_FEATURES = (
    "DataCaptureConfig", "ExplainerConfig", "MetricsConfig", "TracingConfig", "CrossRegionTrafficConfig",
)  # fmt: skip
_RESERVATION = "CapacityReservationConfig"  # which is for one instance type
VARIANT_FEATURES = ("CoreDumpConfig", "EnableSSMAccess", _RESERVATION)


@dataclass(frozen=True, kw_only=True)
class Inherited:
    """What an update takes from the endpoint that runs. The defaults are those of a first deployment."""

    options: Json = field(default_factory=dict)  # for those that the command leaves out, and all the tags
    variables: dict[str, str] = field(default_factory=dict)  # the model's, which name its task and its server

    # What no flag sets in the next config:
    variant_name: str = "AllTraffic"  # the sagemaker SDK's name for it
    features: Json = field(default_factory=dict)
    variant_features: Json = field(default_factory=dict)
    output: Json | None = None  # an async endpoint's OutputConfig, less the paths that follow --bucket
    provisioned_concurrency: int | None = None
    adopted_from: str | None = None
    ami: str | None = None  # kept only while it suits the hardware and the image
    provision_seconds: int | None = None  # how long SageMaker looks for capacity
    # Only of a component's endpoint, which needs twice its instances to change either:
    managed_scaling: Json = field(default_factory=dict)
    routing: Json | None = None

    # What the next config is checked against:
    instance_type: str | None = None  # as --instance-type spells it
    has_component: bool | None = None  # None when the endpoint is made anew, and so may change that

    def variant_features_on(self, instance_types: Sequence[str]) -> Json:
        """Returns the variant's features that carry over to `instance_types`."""
        if ",".join(instance_types) == self.instance_type:
            return self.variant_features
        return {key: value for key, value in self.variant_features.items() if key != _RESERVATION}

    def check_update(self, choices: EndpointChoices) -> None:
        """Raises DeployError for a change that SageMaker cannot make to the endpoint that runs."""
        name = choices.endpoint
        options = choices.options
        leaves_component = self.has_component and (not choices.is_component or options.component is False)
        if leaves_component:
            raise _component_change(f"{name} runs", "--no-component")
        if self.has_component is False and choices.is_component:
            raise _component_change(f"{name} does not run", "--component or --min-instances 0")
        if self.has_component and ",".join(options.instance_types) != self.instance_type:
            raise DeployError(
                f"SageMaker cannot change the instance type under an inference component, and {name} is on "
                f"{self.instance_type}. Delete it first, or deploy under another --name."
            )
        warm = self.provisioned_concurrency
        if options.max_concurrency and warm and options.max_concurrency < warm:
            raise DeployError(
                f"--max-concurrency {options.max_concurrency} is below the provisioned concurrency of "
                f"{name}, {warm}. Give {warm} or more, or lower that first."
            )


def inherit(account: Account, options: EndpointOptions, present: EndpointDescription) -> Inherited:
    """Reads what an update with `options` keeps. Raises DeployError if the endpoint cannot be updated."""
    failed = present.status == "Failed"  # it will be made anew, so SageMaker's limits on updates do not apply
    tags = {"tags": present.user_tags | options.tags}
    config = account.describe("EndpointConfig", present.heading_for)
    if not config and failed:
        return Inherited(options=tags)
    _check_updatable(present, config)
    variant = variant_of(config)
    model_name = variant.get("ModelName") or present.version
    model = account.describe("Model", model_name) if model_name else {}

    mode = mode_of(config)
    running: Json = {"mode": mode, "kms_key": config.get("KmsKeyId")}
    running |= _model_options(account, options, model or config)  # a component's config has role and network
    if options.mode in (None, mode):
        running |= _capacity_options(account, options, present, config)
    elif not failed and (mode, options.mode) != ("serverless", "realtime"):
        raise DeployError(
            f"{present.name} is a {mode} endpoint, and SageMaker cannot make it {options.mode}. "
            "Delete it first, or deploy under another --name."
        )
    gaps = {key: value for key, value in running.items() if getattr(options, key) in (None, [])}
    return Inherited(
        options=gaps | tags,
        variables=variables_of(model),
        variant_name=variant["VariantName"],
        features={key: config[key] for key in _FEATURES if config.get(key)},
        variant_features={key: variant[key] for key in VARIANT_FEATURES if variant.get(key)},
        output=_async_output(config, options),
        provisioned_concurrency=variant.get("ServerlessConfig", {}).get("ProvisionedConcurrency"),
        adopted_from=present.tags.get(naming.ADOPTED) if present.ours else present.config,
        ami=variant.get("InferenceAmiVersion"),
        provision_seconds=variant.get("VariantInstanceProvisionTimeoutInSeconds"),
        managed_scaling={} if failed else variant.get("ManagedInstanceScaling", {}),
        routing=variant.get("RoutingConfig") if present.has_component and not failed else None,
        instance_type=placed_on(variant),
        has_component=None if failed else present.has_component,
    )


def _component_change(subject: str, flag: str) -> DeployError:
    """Returns the error for an update that would turn a component into a plain endpoint, or the reverse."""
    return DeployError(
        f"{subject} its model as an inference component, and an update cannot change that. For {flag}, "
        "delete it first, or deploy under another --name."
    )


def _check_updatable(present: EndpointDescription, config: Json) -> None:
    """Raises DeployError if the endpoint's config is gone, or serves more than one model."""
    if not config:
        raise DeployError(
            f"The config {present.heading_for} of {present.name} has been deleted, and SageMaker cannot "
            "update an endpoint without it. Create a config of that name again, or delete the endpoint."
        )
    variant, *other_variants = config["ProductionVariants"]
    has_model_for_a_type = any("ModelNameOverride" in pool for pool in variant.get("InstancePools", []))
    has_foreign_components = "ModelName" not in variant and not present.has_component
    has_shadow = bool(config.get("ShadowProductionVariants"))
    if other_variants or has_shadow or has_foreign_components or has_model_for_a_type:
        raise DeployError(
            f"{present.name} has several variants, a shadow variant, inference components or a model for "
            "each instance type, and sagegen would replace them all with one model. Deploy under another "
            "--name."
        )


def _async_output(config: Json, options: EndpointOptions) -> Json | None:
    """Returns what an async endpoint's OutputConfig has beyond sagegen's own paths. None in other modes."""
    if mode_of(config) != "async":
        return None
    output = config["AsyncInferenceConfig"]["OutputConfig"]
    bucket, _ = s3.split(output.get("S3OutputPath", ""))
    default_paths = naming.async_results(bucket, options.name)
    kept = {key: value for key, value in output.items() if value != default_paths.get(key)}
    if options.kms_key:
        kept["KmsKeyId"] = options.kms_key
    return kept


def _model_options(account: Account, options: EndpointOptions, model: Json) -> Json:
    """Returns the options that a described model was made with: role, bucket, network and container."""
    network = model.get("VpcConfig", {})
    bucket, key = s3.split(model_data_of(model))
    tags = account.tags(model["ModelArn"]) if "ModelArn" in model else {}
    return {
        "role": model.get("ExecutionRoleArn"),
        "bucket": bucket if key.startswith(naming.bundles_prefix(options.name)) else None,
        "subnets": network.get("Subnets", []),
        "security_groups": network.get("SecurityGroupIds", []),
        "network_isolation": model.get("EnableNetworkIsolation"),
        **recognise_container(model).kept_options(options, tags),
    }


def _capacity_options(
    account: Account, options: EndpointOptions, present: EndpointDescription, config: Json
) -> Json:
    """Returns the options for the endpoint's hardware and counts. A bound gives way to the other's flag."""
    variant = variant_of(config)
    serverless = variant.get("ServerlessConfig")
    if serverless:
        return {"memory": serverless["MemorySizeInMB"], "max_concurrency": serverless["MaxConcurrency"]}
    count = variant["InitialInstanceCount"]
    if present.count and (present.has_component or present.status not in BUSY):
        count = present.count
    scaling = Autoscaling.of(present.name, config).read(account)
    fewest, most = scaling.bounds or present.intended_bounds or (count, count)
    if options.min_instances is not None:
        least_most = most if fewest < most else 1  # a fixed count follows --min-instances
        most = max(least_most, options.min_instances)
    if options.max_instances is not None:
        fewest = min(fewest, options.max_instances)
    return {
        "min_instances": fewest,
        "max_instances": most,
        "instance_type": placed_on(variant),
        "component": present.has_component or None,
    }
