"""`deploy` with no MODEL: the version that serves, changed only in what the flags name.

Counts, tags and plain variables are edits to its descriptions. Any other flag needs the model's files, to
size it or to package it again, so the deployed bundle then stands in for MODEL.
"""

from dataclasses import replace

from sagegen.errors import quote, suggest
from sagegen.settings import choose
from sagegen.settings.parse import PREFIX
from sagegen.settings.task import HF_TASK
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import Account, DeployError, Json, naming
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.endpoint import endpoint_config
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    image_of,
    model_data_of,
    read_endpoint,
    require_ours,
    wait_until_idle,
)
from sagegen_deploy.aws.endpoint.inherit import inherit
from sagegen_deploy.aws.endpoint.removals import check_removals
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model import chosen, ecr, environment, images, vllm
from sagegen_deploy.aws.model.contents import dotted
from sagegen_deploy.aws.model.model_data import location_of
from sagegen_deploy.aws.model.sagemaker_model import DeployedModel, SageMakerModel
from sagegen_deploy.aws.model.user_variables import affects_other_variables
from sagegen_deploy.aws.sizing.instances import accelerator
from sagegen_deploy.terminal import console

# The options that change a bundle's files, or where and how they are stored.
_CHANGE_THE_BUNDLE = (
    "settings", "code", "vendor", "engine", "server", "streaming", "image_uri", "network_isolation",
    "uncompressed", "bucket", "kms_key",
)  # fmt: skip
# The options that leave the bundle as it is, but change what runs it.
_CHANGE_THE_HOST = ("mode", "instance_type", "memory", "workers", "ami_version", "role", "subnets")
_ONLY_DESCRIBED = ("EndpointConfigName", "EndpointConfigArn", "CreationTime", "ResponseMetadata")


def amended_version(
    account: Account, options: EndpointOptions, *, dry_run: bool
) -> tuple[EndpointOptions, SageMakerModel | None, Version]:
    """The options with their gaps filled, the model if its files were needed, and the version to serve."""
    present, deployed = _deployed(account, options.name, dry_run)
    user_variables = deployed.user_variables(options.name)
    for name in options.unset_env:
        if name == HF_TASK:
            raise DeployError(f"{HF_TASK} holds the setting task. To remove it, give --set task=.")
        if name not in user_variables:
            raise DeployError(
                f"{options.name} has no variable {quote(name)} that came from --env."
                f"{suggest(name, user_variables)}"
            )
    changes_bundle = _changes_bundle(options, deployed)
    changes_host = _gives_any(options, _CHANGE_THE_HOST)
    if (
        changes_bundle
        or changes_host
        or any(map(affects_other_variables, [*options.env, *options.unset_env]))
    ):
        _check_settings(options, deployed)
        kept = DeployedModel(
            bundle=model_data_of(deployed.model),
            image=image_of(deployed.model),
            variables=deployed.variables,
            contents=deployed.contents,
            keeps_bundle=not changes_bundle,
            chosen=chosen.amended(deployed.chosen, options),
        )
        return endpoint_config.new_version(
            _repeating(account, options, deployed), dry_run=dry_run, deployed=kept
        )

    filled, inherited = inherit(account, options, present)
    filled.check_mode()
    endpoint_config.check_concurrency(filled, inherited)
    version = _edited(account, present, deployed, filled)
    check_removals(account, present, filled, version, None)
    if _gives_any(options, ("min_instances", "max_instances")):
        prices = PriceList.read(account, deployed.mode, offline=False)
        if price := prices.of_instances(filled.instance_types, *filled.instances):
            console.print(price)
    return filled, None, version


def _deployed(account: Account, name: str, dry_run: bool) -> tuple[EndpointDescription, Version]:
    present = read_endpoint(account, name)
    if present and present.ours and not dry_run:
        present = wait_until_idle(account, name)  # or the change that is under way would be undone
    if present is None:
        raise DeployError(
            f"There is no endpoint {name} in {account.region} to change. Give MODEL to create it."
        )
    if not present.ours and naming.STACK not in present.tags:
        raise DeployError(f"The endpoint {name} is not sagegen's. To take it over, give MODEL and --adopt.")
    present = require_ours(account, name)
    deployed = Version.read(account, present, present.version) if present.version else None
    if deployed is None:
        raise DeployError(f"The model of {name} is not there to build on. Give MODEL.")
    return present, deployed


def _gives_any(options: EndpointOptions, names: tuple[str, ...]) -> bool:
    return any(getattr(options, name) not in (None, [], {}) for name in names)


def _changes_bundle(options: EndpointOptions, deployed: Version) -> bool:
    if _gives_any(options, _CHANGE_THE_BUNDLE):
        return True
    if options.mode == "serverless" and deployed.mode != "serverless":  # which takes only an archive
        return True
    # sagegen's own images differ in their Python, and so in the wheels that a bundle brings.
    asked = {accelerator(name) for name in options.instance_types}
    running = {accelerator(name) for name in deployed.instance_types}
    return ecr.is_ours(image_of(deployed.model)) and bool(asked - running)


def _check_settings(options: EndpointOptions, deployed: Version) -> None:
    """Refuses a setting that no flag names, and a flag that a variable of the endpoint would overrule."""
    named = dotted(options.settings)
    for key, value in dotted(choose(None, {})).items():
        if key != "api_key" and key not in named and deployed.contents.settings.get(key) != value:
            raise DeployError(
                f"A variable of this shell would change the setting {key} of {options.name}. Unset it, or "
                f"give --set {key}=VALUE."
            )
    user_variables = deployed.user_variables(options.name)
    for key in named:
        variable = PREFIX + key.replace(".", "_").upper()
        if variable in user_variables and variable not in options.unset_env:
            raise DeployError(
                f"The variable {variable} of {options.name} would overrule the setting {key}. Add "
                f"--unset-env {variable}."
            )


def _repeating(account: Account, options: EndpointOptions, deployed: Version) -> EndpointOptions:
    """`options` with the deployed bundle as MODEL, and with the flags that an update does not inherit."""
    bundle = model_data_of(deployed.model)
    ran_vllm = vllm.runs(deployed.variables)
    runs_vllm = ran_vllm if options.engine is None else options.engine == "vllm"
    variables = deployed.user_variables(options.name)
    if not runs_vllm:
        variables = {name: value for name, value in variables.items() if not name.startswith(vllm.PREFIX)}
    elif ran_vllm:  # one of the names is the Hub id, which the bundle does not know
        variables[vllm.SERVED_NAMES] = deployed.variables[vllm.SERVED_NAMES]
    repeated: Json = {"model": bundle, "env": _with_changes(variables, options)}

    has_the_bases_tokenizer = deployed.contents.settings.get("tokenizer") == "base"
    if has_the_bases_tokenizer and options.settings.keys() & {"model", "base_model"}:
        repeated["settings"] = {"tokenizer": ""} | options.settings
    if options.uncompressed is None and options.mode != "serverless":
        repeated["uncompressed"] = bundle.endswith("/")
    image = image_of(deployed.model)
    chosen_by_user = not ecr.is_ours(image) and image not in images.default_images(account.region)
    if chosen_by_user and not options.image_uri and not options.streaming:
        repeated["image_uri"] = image

    if ran_vllm or runs_vllm or options.workers or options.streaming or ecr.is_ours(image):
        return options.model_copy(update=repeated)
    earlier_server = environment.server_in(deployed.variables)
    repeated["server"] = options.server or earlier_server
    same_hardware = not options.instance_type and not options.mode
    keeps_count = same_hardware or chosen.WORKERS in deployed.chosen
    is_serverless = "serverless" in (options.mode, deployed.mode)
    if repeated["server"] == earlier_server == "toolkit" and keeps_count and not is_serverless:
        repeated["workers"] = int(deployed.variables[environment.WORKERS])
    return options.model_copy(update=repeated)


def _with_changes(variables: dict[str, str], options: EndpointOptions) -> dict[str, str]:
    kept = {name: value for name, value in variables.items() if name not in options.unset_env}
    return dict(sorted((kept | options.env).items()))


def _edited(
    account: Account, present: EndpointDescription, deployed: Version, options: EndpointOptions
) -> Version:
    """`deployed` with the options' variables and capacity. What needs no change is not made again."""
    version = deployed
    variant = dict(deployed.variant)
    variables = _with_changes(deployed.variables, options)
    if variables != deployed.variables:
        environment.check_count(variables)
        version = replace(version, model=_model_with(account, deployed, variables, options))
        if deployed.component:
            running = present.component["Specification"].get("StartupParameters")
            startup = {"StartupParameters": running} if running else {}
            component = deployed.component | startup | {"ModelName": version.model["ModelName"]}
            version = replace(version, component=component)
        else:
            variant["ModelName"] = version.model["ModelName"]

    if deployed.mode == "serverless":
        variant["ServerlessConfig"] = variant["ServerlessConfig"] | {
            "MaxConcurrency": options.max_concurrency
        }
    elif deployed.component:
        scaling = variant["ManagedInstanceScaling"]
        limit = endpoint_config.instance_limit(options, scaling["MaxInstanceCount"])
        variant["ManagedInstanceScaling"] = scaling | {"MaxInstanceCount": limit}
    elif variant != deployed.variant or present.status == "Failed":  # new instances will start
        variant["InitialInstanceCount"] = max(1, options.instances[0])
    if variant == deployed.variant:
        return version

    params = {key: value for key, value in deployed.config.items() if value and key not in _ONLY_DESCRIBED}
    params["ProductionVariants"] = [variant]
    tags = account.tags(deployed.config["EndpointConfigArn"])
    return replace(version, config=_creation("EndpointConfig", params, tags, options))


def _model_with(
    account: Account, deployed: Version, variables: dict[str, str], options: EndpointOptions
) -> Json:
    """CreateModel's parameters for the deployed model with other variables."""
    model = deployed.model
    kept = ("ExecutionRoleArn", "VpcConfig", "EnableNetworkIsolation")
    params = {key: model[key] for key in kept if model.get(key)}
    location = location_of(model_data_of(model))
    params["PrimaryContainer"] = {"Image": image_of(model), **location, "Environment": variables}
    return _creation("Model", params, account.tags(model["ModelArn"]), options)


def _creation(kind: str, params: Json, earlier_tags: dict[str, str], options: EndpointOptions) -> Json:
    """Names a Model or an EndpointConfig for its content, and gives it the earlier one's records."""
    records = {key: value for key, value in earlier_tags.items() if key.startswith("sagegen:")}
    name = naming.versioned(options.name, params)
    return {f"{kind}Name": name, **params, "Tags": naming.tag_list(options.tags | records)}
