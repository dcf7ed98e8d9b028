"""From options to the version that should serve, with every check that precedes an upload."""

import math
from dataclasses import replace

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, DeployError, Json, naming
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.endpoint import versions
from sagegen_deploy.aws.endpoint.deployment_plan import check_ownership
from sagegen_deploy.aws.endpoint.description import read_endpoint, require_ours
from sagegen_deploy.aws.endpoint.inherit import InheritedConfig, inherit
from sagegen_deploy.aws.endpoint.removals import check_removals
from sagegen_deploy.aws.endpoint.versions import LONGEST_START, Version
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.role_and_bucket import RoleAndBucket, needs_no_lookup
from sagegen_deploy.aws.model.sagemaker_model import DeployedModel, SageMakerModel, check_hardware
from sagegen_deploy.aws.sizing.instances import GB, accelerator, has_local_disk, lookup, placement
from sagegen_deploy.aws.sizing.sizer import Sizing

_SERVERLESS_CONCURRENCY = 5
_SHARED_WITH_MODEL = ("ExecutionRoleArn", "VpcConfig", "EnableNetworkIsolation")  # by a component's config
# MB. It is a floor and not a limit, and SageMaker has refused 4,096 on an instance with 16 GB.
_COMPONENT_MEMORY = 1024


def new_version(
    options: EndpointOptions, *, dry_run: bool, export: bool = False, deployed: DeployedModel | None = None
) -> tuple[EndpointOptions, SageMakerModel, Version]:
    """Packages and sizes the model. The options come back with their gaps filled from the endpoint.

    `deployed` is given when no MODEL was, and the endpoint's own bundle stands in for it.
    """
    account, inherited = Account(options.region, options.profile), InheritedConfig()
    if options.mode:
        options.check_mode()
    check_hardware(account, options)
    offline = dry_run and not options.adopt and not deployed and needs_no_lookup(options)
    present = None if offline else read_endpoint(account, options.name)
    if export and present and naming.STACK not in present.tags:
        raise DeployError(
            f"The endpoint {present.name} exists and is not from an export, so a stack cannot create it. "
            "Choose another --name, or delete it first."
        )
    replaced = present  # by this version, or by the stack's update
    if export:
        present = None
    check_ownership(options, present)
    if present and present.status != "Deleting":
        options, inherited = inherit(account, options, present)
        check_hardware(account, options)
    access = RoleAndBucket.find(account, options, offline=offline)
    access = replace(access, offline=offline or export)  # a template holds everything
    options.check_mode()
    check_concurrency(options, inherited)
    if options.is_component and not access.offline and not (present and present.component):
        _check_component_name(account, options.name)
    prices = PriceList.read(account, options.mode or "realtime", offline=offline)
    model = SageMakerModel(account, access, options, prices, inherited.task, deployed)
    version = _version(options, model, inherited)
    if replaced and replaced.status != "Deleting":
        bundle = None if deployed else model.bundle
        check_removals(account, replaced, options, version, bundle, export=export)
    model.announce()
    if model.own_image and not dry_run:
        model.own_image.check()
    return options, model, version


def earlier_version(
    account: Account, name: str, asked: str | None, test_body: object
) -> tuple[EndpointOptions, Version]:
    """For a rollback. It has no alarms, which could only return to the version that is being left."""
    present = require_ours(account, name)
    if present.status in ("Failed", "Deleting"):
        raise DeployError(f"{name} is {present.status}, and SageMaker cannot update it. Deploy it again.")
    wanted = versions.to_go_back_to(present, asked)
    if not (version := Version.read(account, present, wanted)):
        raise DeployError(f"Version {naming.version_id(wanted)} of {name} has been deleted outside sagegen.")
    given = EndpointOptions.parse(
        model=wanted, name=name, mode=version.mode, alarms=False, test_body=test_body
    )
    return inherit(account, given, present)[0], version


def _version(options: EndpointOptions, model: SageMakerModel, inherited: InheritedConfig) -> Version:
    concurrency = model.concurrency
    start_seconds = min(LONGEST_START, 600 + 30 * math.ceil(model.bundle.size / GB))
    created = model.create_call.params
    variant = {"VariantName": inherited.variant, **_capacity(options, model, inherited)}
    variant |= inherited.variant_features
    encrypted = {"KmsKeyId": options.kms_key} if options.kms_key else {}
    params: Json = {"ProductionVariants": [variant], **inherited.features, **encrypted}
    component = None
    if options.is_component:
        limit = instance_limit(options, inherited.instance_limit)
        scaling = {"Status": "ENABLED", "MinInstanceCount": 0, "MaxInstanceCount": limit}
        variant |= {"InitialInstanceCount": 1, "ManagedInstanceScaling": scaling}
        params |= {key: created[key] for key in _SHARED_WITH_MODEL if key in created}
        component = versions.specification(model.name, _resources(model.sizing), start_seconds)
    else:
        variant["ModelName"] = model.name
        variant |= versions.start_limits(start_seconds) if options.mode != "serverless" else {}
    if options.mode == "async":
        output = naming.async_results(model.access.bucket, options.name)
        params["AsyncInferenceConfig"] = {
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": concurrency},
            "OutputConfig": output | (encrypted if inherited.output is None else inherited.output),
        }
    tags = {naming.ADOPTED: inherited.adopted_from} if inherited.adopted_from else {}
    config = model.creation("EndpointConfig", params, tags).params
    recorded = {naming.CONCURRENCY: str(concurrency)}
    if options.server == "toolkit":
        recorded[naming.SERVER] = "toolkit"
    if model.chosen:
        recorded[naming.CHOSEN] = " ".join(sorted(model.chosen))
    created = created | {"Tags": created["Tags"] + naming.tag_list(recorded)}
    return Version(config, created, model.contents, concurrency, start_seconds, component, model.chosen)


def instance_limit(options: EndpointOptions, present_limit: int) -> int:
    """The most instances that the endpoint of an inference component may have.

    Each copy takes an instance. An update starts new copies before it ends old ones, so it needs more.
    The limit never falls, since the copies that run now must be replaced before they can be cut.
    """
    most = options.instances[1]
    return max(most + max(1, most // 2), present_limit)


def _capacity(options: EndpointOptions, model: SageMakerModel, inherited: InheritedConfig) -> Json:
    sizing, gigabytes = model.sizing, model.bundle.size / GB
    if sizing.instance_type is None:
        concurrency = options.max_concurrency or _SERVERLESS_CONCURRENCY
        serverless = {"MemorySizeInMB": sizing.memory, "MaxConcurrency": concurrency}
        if inherited.provisioned_concurrency:
            serverless["ProvisionedConcurrency"] = inherited.provisioned_concurrency
        return {"ServerlessConfig": serverless}
    names = sizing.instance_types
    capacity = placement(names) | {"InitialInstanceCount": max(1, options.instances[0])}
    if inherited.provision_seconds:
        capacity["VariantInstanceProvisionTimeoutInSeconds"] = inherited.provision_seconds
    if options.mode != "async":  # generations differ so much in length that random routing queues
        capacity["RoutingConfig"] = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
    if ami := images.ami_for(
        model.image, names[0], options.ami_version, inherited.ami, ours=not options.image_uri
    ):
        capacity["InferenceAmiVersion"] = ami
    if gigabytes > 1 and not any(map(has_local_disk, names)):  # room for an archive and its files
        capacity["VolumeSizeInGB"] = min(512, 8 + math.ceil(2 * gigabytes))
    return capacity


def _resources(sizing: Sizing) -> Json:
    """Enough that a copy has an instance to itself. A container sees only the GPUs that it asks for."""
    known = list(filter(None, map(lookup, sizing.instance_types)))
    resources: Json = {"MinMemoryRequiredInMb": _COMPONENT_MEMORY}
    if len({each.gpus for each in known}) > 1:
        raise DeployError(
            "An inference component asks for one number of GPUs, and the types of this pool differ: "
            f"{', '.join(f'{each.name} has {each.gpus}' for each in known)}."
        )
    if accelerator(sizing.instance_types[0]):
        count = known[0].gpus if known else sizing.tensor_parallel or 1
        return resources | {"NumberOfAcceleratorDevicesRequired": count}
    # SageMaker keeps some of the cores, so two such copies cannot share an instance.
    return resources | {"NumberOfCpuCoresRequired": min((each.vcpus for each in known), default=2) // 2}


def _check_component_name(account: Account, name: str) -> None:
    """A component's name is unique in its region, and it outlives an endpoint that was deleted by hand."""
    if found := account.describe("InferenceComponent", name):
        raise DeployError(
            f"An inference component named {name} exists already, for the endpoint {found['EndpointName']}. "
            f"Choose another --name or, if sagegen made it, run `sagegen delete {found['EndpointName']}`."
        )


def check_concurrency(options: EndpointOptions, inherited: InheritedConfig) -> None:
    most, warm = options.max_concurrency, inherited.provisioned_concurrency
    if most and warm and most < warm:
        raise DeployError(
            f"--max-concurrency {most} is below the provisioned concurrency of {options.name}, {warm}. "
            f"Give {warm} or more, or lower that first."
        )
