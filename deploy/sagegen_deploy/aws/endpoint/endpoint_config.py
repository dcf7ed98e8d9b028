"""The version that serves a new model: the parameters of CreateEndpointConfig, and those of its component."""

import math
from dataclasses import replace

from sagegen_deploy.aws.choices import Bounds, EndpointChoices
from sagegen_deploy.aws.client import DeployError, Json, naming
from sagegen_deploy.aws.endpoint import versions
from sagegen_deploy.aws.endpoint.inherit import Inherited
from sagegen_deploy.aws.endpoint.versions import LONGEST_START, Version
from sagegen_deploy.aws.model import chosen, creation, images
from sagegen_deploy.aws.model.contents import Contents
from sagegen_deploy.aws.model_spec import ModelSpec
from sagegen_deploy.aws.runtime.openai_route import takes_chats
from sagegen_deploy.aws.sizing.footprint import Footprint
from sagegen_deploy.aws.sizing.instances import (
    GB,
    accelerator,
    has_local_disk,
    known,
    placement,
    sagemaker_shape,
)
from sagegen_deploy.aws.sizing.sizer import Sizing

_SERVERLESS_CONCURRENCY = 5
_ROUTED_BYTES = 4096  # about 1,000 tokens: past most system prompts, and worth not reading again
# MB. It is a floor and not a limit, and SageMaker has refused 4,096 on an instance with 16 GB.
_COMPONENT_MEMORY = 1024


def new_version(model: ModelSpec, choices: EndpointChoices, inherited: Inherited) -> Version:
    """Returns `model` under the endpoint config that the choices ask for."""
    start_seconds = min(LONGEST_START, 600 + 30 * math.ceil(model.bundle.size / GB))
    config = _config(model, choices, inherited, start_seconds)
    component = None
    if choices.is_component:
        component = versions.specification(model.name, _resources(model.sizing), start_seconds)
    chosen_names = _chosen(model, choices)
    records = {naming.CONCURRENCY: str(model.concurrency), **model.container.records(choices.options)}
    if chosen_names:
        records[naming.CHOSEN] = " ".join(sorted(chosen_names))
    return Version(
        config=config,
        model=model.create_params | {"Tags": model.create_params["Tags"] + naming.tag_list(records)},
        contents=_contents(model, choices),
        concurrency=model.concurrency,
        start_seconds=start_seconds,
        component=component,
        chosen=chosen_names,
    )


def managed_scaling(copies: Bounds, present: Json, room: int | None) -> Json:
    """Returns the fewest and the most instances that the endpoint of an inference component may have.

    Each copy takes an instance. An update starts new copies before it ends old ones, so it needs more, as far
    as the quota has `room`. The `present` range never narrows, since the copies that run now must be replaced
    before they can be cut.
    """
    floor = min(copies.fewest, 1)  # some regions refuse 0
    ceiling = copies.most + max(1, copies.most // 2)
    if room is not None:  # SageMaker holds the ceiling against the quota
        ceiling = min(ceiling, max(room, 1))
    return present | {
        "Status": "ENABLED",
        "MinInstanceCount": min(floor, present.get("MinInstanceCount", floor)),
        "MaxInstanceCount": max(ceiling, present.get("MaxInstanceCount", ceiling)),
    }


def _config(model: ModelSpec, choices: EndpointChoices, inherited: Inherited, start_seconds: int) -> Json:
    """Returns the parameters of CreateEndpointConfig."""
    encryption = {"KmsKeyId": model.kms_key} if model.kms_key else {}
    variant = _variant(model, choices, inherited, start_seconds)
    params: Json = {"ProductionVariants": [variant], **inherited.features, **encryption}
    if choices.is_component:
        params |= model.access
    if choices.mode == "async":
        output = naming.async_results(model.upload.role_and_bucket.bucket, choices.endpoint)
        output |= encryption if inherited.output is None else inherited.output
        params["AsyncInferenceConfig"] = {
            "ClientConfig": {"MaxConcurrentInvocationsPerInstance": model.concurrency},
            "OutputConfig": output,
        }
    tags = dict(model.tags)
    if inherited.adopted_from:
        tags[naming.ADOPTED] = inherited.adopted_from
    return creation.named_and_tagged("EndpointConfig", model.owner, params, tags)


def _variant(model: ModelSpec, choices: EndpointChoices, inherited: Inherited, start_seconds: int) -> Json:
    """Returns the config's one production variant."""
    variant: Json = {"VariantName": inherited.variant_name}
    if choices.mode == "serverless":
        variant |= _serverless_capacity(model, choices, inherited)
    else:
        variant |= _instance_capacity(model, choices, inherited)
    variant |= inherited.variant_features_on(choices.options.instance_types)
    if choices.is_component:
        room = model.quotas.room(model.sizing.instance_types)
        scaling = managed_scaling(choices.instances, inherited.managed_scaling, room)
        return variant | {"InitialInstanceCount": 1, "ManagedInstanceScaling": scaling}
    variant["ModelName"] = model.name
    if choices.mode != "serverless":
        variant |= versions.start_limits(start_seconds)
    return variant


def _serverless_capacity(model: ModelSpec, choices: EndpointChoices, inherited: Inherited) -> Json:
    """Returns the part of a serverless variant that gives its memory and its concurrency."""
    concurrency = choices.options.max_concurrency or _SERVERLESS_CONCURRENCY
    serverless = {"MemorySizeInMB": model.sizing.memory, "MaxConcurrency": concurrency}
    if inherited.provisioned_concurrency:
        serverless["ProvisionedConcurrency"] = inherited.provisioned_concurrency
    return {"ServerlessConfig": serverless}


def _instance_capacity(model: ModelSpec, choices: EndpointChoices, inherited: Inherited) -> Json:
    """Returns the part of a variant that gives its instances, their routing, their AMI and their volume."""
    names = model.sizing.instance_types
    capacity = placement(names) | {"InitialInstanceCount": choices.instances.first}
    if inherited.provision_seconds:
        capacity["VariantInstanceProvisionTimeoutInSeconds"] = inherited.provision_seconds
    if choices.mode != "async":
        capacity["RoutingConfig"] = inherited.routing or _routing(model, choices)
    image = model.image
    ami = images.ami_for(
        image.uri, names[0], choices.options.ami_version, inherited.ami, ours=not image.is_users
    )
    if ami:
        capacity["InferenceAmiVersion"] = ami
    gigabytes = model.bundle.size / GB
    if gigabytes > 1 and not any(map(has_local_disk, names)):  # room for an archive and its files
        capacity["VolumeSizeInGB"] = min(512, 8 + math.ceil(2 * gigabytes))
    return capacity


def _routing(model: ModelSpec, choices: EndpointChoices) -> Json:
    """Returns how requests are shared out: a chat goes to its cached history, up to half a batch."""
    source = model.bundle.source
    caches_chats = source.settings.prefix_cache and takes_chats(model.bundle)
    is_offered = "PrefixAwareRoutingConfig" in sagemaker_shape("ProductionVariantRoutingConfig").members
    if choices.instances.most > 1 and caches_chats and is_offered and not Footprint.of(source).model.seq2seq:
        limits = {"PrefixLength": _ROUTED_BYTES, "ConcurrencyThreshold": max(1, model.concurrency // 2)}
        return {"RoutingStrategy": "PREFIX_AWARE", "PrefixAwareRoutingConfig": limits}
    # Generations differ so much in length that random routing queues.
    return {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}


def _resources(sizing: Sizing) -> Json:
    """Returns what each copy of a component asks for: enough to have an instance to itself."""
    pool = known(sizing.instance_types)
    if len({instance.gpus for instance in pool}) > 1:
        counts = ", ".join(f"{instance.name} has {instance.gpus}" for instance in pool)
        raise DeployError(
            f"An inference component asks for one number of GPUs, and the types of this pool differ: "
            f"{counts}."
        )
    resources: Json = {"MinMemoryRequiredInMb": _COMPONENT_MEMORY}
    if accelerator(sizing.instance_types[0]):  # a container sees only the GPUs that it asks for
        gpus = pool[0].gpus if pool else max(1, sizing.gpus)
        return resources | {"NumberOfAcceleratorDevicesRequired": gpus}
    # SageMaker keeps some of the cores, so two such copies cannot share an instance.
    vcpus = min((instance.vcpus for instance in pool), default=2)
    return resources | {"NumberOfCpuCoresRequired": vcpus // 2}


def _contents(model: ModelSpec, choices: EndpointChoices) -> Contents:
    """Returns what the version's bundle holds. One that is packaged again keeps its MODEL's name."""
    if choices.kept_model:
        return choices.kept_model.contents
    contents = Contents.of(model.bundle)
    if choices.amendment:
        return replace(contents, model=choices.amendment.deployed.contents.model)
    return contents


def _chosen(model: ModelSpec, choices: EndpointChoices) -> frozenset[str]:
    """Returns the names of the user's choices that leave no trace in the bundle or the variables."""
    if not choices.amendment:
        return chosen.of(choices.options, model.bundle.source)
    if model.container.has_workers:
        return choices.amendment.chosen
    return choices.amendment.chosen - {chosen.WORKERS}
