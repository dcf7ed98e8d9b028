"""`deploy` with no MODEL: the version that serves, changed only in what the flags name.

Counts, tags and plain variables are edits to its descriptions. Any other flag needs the model's files, to
size it or to package it again, so the deployed bundle then stands in for MODEL.
"""

from dataclasses import replace

from sagegen.errors import quote, suggest
from sagegen.settings import choose
from sagegen.settings.parse import PREFIX
from sagegen.settings.task import HF_TASK
from sagegen_deploy.aws import containers
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import Amendment, EndpointChoices
from sagegen_deploy.aws.client import Account, DeployError, Json, naming
from sagegen_deploy.aws.client.quotas import Quotas
from sagegen_deploy.aws.containers.variables import check_count
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    image_of,
    model_data_of,
    read_endpoint,
    require_ours,
    wait_until_idle,
)
from sagegen_deploy.aws.endpoint.endpoint_config import managed_scaling
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model import chosen, creation
from sagegen_deploy.aws.model.contents import dotted
from sagegen_deploy.aws.sizing.instances import accelerator

# The options that change a bundle's files, or where and how they are stored.
_CHANGE_THE_BUNDLE = (
    "settings", "code", "vendor", "network_isolation", "uncompressed", "bucket", "kms_key",
    *containers.OPTIONS,
)  # fmt: skip
# The options that leave the bundle as it is, but change what runs it.
_CHANGE_THE_HOST = ("mode", "instance_type", "memory", "workers", "ami_version", "role", "subnets")
_ONLY_DESCRIBED = ("EndpointConfigName", "EndpointConfigArn", "CreationTime", "ResponseMetadata")


def read_serving_version(
    account: Account, name: str, *, dry_run: bool
) -> tuple[EndpointDescription, Version]:
    """Returns the endpoint and the version that it serves. Raises DeployError if there is none to change."""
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
    serving = Version.read_serving(account, present)
    if serving is None:
        raise DeployError(f"The model of {name} is not there to build on. Give MODEL.")
    return present, serving


def check_unset_variables(options: EndpointOptions, serving: Version) -> None:
    """Raises DeployError if --unset-env names a variable that did not come from --env."""
    user_variables = serving.user_variables(options.name)
    for name in options.unset_env:
        if name == HF_TASK:
            raise DeployError(f"{HF_TASK} holds the setting task. To remove it, give --set task=.")
        if name not in user_variables:
            raise DeployError(
                f"{options.name} has no variable {quote(name)} that came from --env."
                f"{suggest(name, user_variables)}"
            )


def needing_files(options: EndpointOptions, serving: Version) -> Amendment | None:
    """Returns what a new model builds on if the options need the bundle's files, and None if they do not.

    Raises DeployError for a setting that would not come out as the flags say.
    """
    changes_bundle = _changes_bundle(options, serving)
    changes_variables = any(map(containers.depends_on_variable, [*options.env, *options.unset_env]))
    if not (changes_bundle or changes_variables or _gives_any(options, _CHANGE_THE_HOST)):
        return None
    _check_settings(options, serving)
    return Amendment(
        deployed=serving.deployed_model(options.name),
        keeps_bundle=not changes_bundle,
        chosen=chosen.amended(serving.chosen, options),
    )


def repeated_options(options: EndpointOptions, serving: Version, region: str) -> Json:
    """Returns the deployed bundle as MODEL, with the options that only an update with no MODEL keeps."""
    deployed = serving.deployed_model(options.name)
    variables = serving.container.repeated_variables(options, deployed)
    repeated: Json = {"model": deployed.bundle_uri, "env": _with_changes(variables, options)}
    has_the_bases_tokenizer = deployed.contents.settings.get("tokenizer") == "base"
    if has_the_bases_tokenizer and options.settings.keys() & {"model", "base_model"}:
        repeated["settings"] = {"tokenizer": ""} | options.settings
    if options.uncompressed is None and options.mode != "serverless":
        repeated["uncompressed"] = deployed.bundle_uri.endswith("/")
    return repeated | serving.container.repeated_options(options, deployed, region)


def edited_version(
    account: Account, present: EndpointDescription, serving: Version, choices: EndpointChoices, quotas: Quotas
) -> Version:
    """Returns `serving` with the choices' variables and capacity. What needs no change is not made again."""
    version = serving
    variant = dict(serving.variant)
    variables = _with_changes(serving.variables, choices.options)
    if variables != serving.variables:
        check_count(variables)
        model = _model_with_variables(account, serving, variables, choices)
        version = replace(version, model=model)
        if serving.component:
            version = replace(version, component=_component_of(model, serving.component, present))
        else:
            variant["ModelName"] = model["ModelName"]

    if serving.mode == "serverless":
        concurrency = {"MaxConcurrency": choices.options.max_concurrency}
        variant["ServerlessConfig"] = variant["ServerlessConfig"] | concurrency
    elif serving.component:
        scaling = variant["ManagedInstanceScaling"]
        room = quotas.room(serving.instance_types)
        variant["ManagedInstanceScaling"] = managed_scaling(choices.instances, scaling, room)
    elif variant != serving.variant or present.status == "Failed":  # new instances will start
        variant["InitialInstanceCount"] = choices.instances.first
    if variant == serving.variant:
        return version
    return replace(version, config=_config_with_variant(account, serving, variant, choices))


def _gives_any(options: EndpointOptions, names: tuple[str, ...]) -> bool:
    """Whether the command gives any of the options `names`."""
    return any(getattr(options, name) not in (None, [], {}) for name in names)


def _changes_bundle(options: EndpointOptions, serving: Version) -> bool:
    """Whether the options need the bundle to be packaged again."""
    if _gives_any(options, _CHANGE_THE_BUNDLE):
        return True
    if options.mode == "serverless" and serving.mode != "serverless":  # which takes only an archive
        return True
    asked = {accelerator(name) for name in options.instance_types}
    running = {accelerator(name) for name in serving.instance_types}
    return serving.container.bundle_suits_one_device and bool(asked - running)


def _check_settings(options: EndpointOptions, serving: Version) -> None:
    """Refuses a setting that no flag names, and a flag that a variable of the endpoint would overrule."""
    named = dotted(options.settings)
    for key, value in dotted(choose(None, {})).items():
        if key != "api_key" and key not in named and serving.contents.settings.get(key) != value:
            raise DeployError(
                f"A variable of this shell would change the setting {key} of {options.name}. Unset it, or "
                f"give --set {key}=VALUE."
            )
    user_variables = serving.user_variables(options.name)
    for key in named:
        variable = PREFIX + key.replace(".", "_").upper()
        if variable in user_variables and variable not in options.unset_env:
            raise DeployError(
                f"The variable {variable} of {options.name} would overrule the setting {key}. Add "
                f"--unset-env {variable}."
            )


def _with_changes(variables: dict[str, str], options: EndpointOptions) -> dict[str, str]:
    """Returns `variables` with those of --env, and without those of --unset-env."""
    kept = {name: value for name, value in variables.items() if name not in options.unset_env}
    return dict(sorted((kept | options.env).items()))


def _model_with_variables(
    account: Account, serving: Version, variables: dict[str, str], choices: EndpointChoices
) -> Json:
    """Returns the parameters of CreateModel for the model that serves, with other variables."""
    model = serving.model
    params = creation.model_params(
        creation.access_of(model), image_of(model), model_data_of(model), variables
    )
    tags = choices.options.tags | _records(account, model["ModelArn"])
    return creation.named_and_tagged("Model", choices.endpoint, params, tags)


def _component_of(model: Json, specification: Json, present: EndpointDescription) -> Json:
    """Returns a component's `specification` for another model, with the start-up limits that it has now."""
    specification = specification | {"ModelName": model["ModelName"]}
    limits = present.component["Specification"].get("StartupParameters")
    if limits:
        specification["StartupParameters"] = limits
    return specification


def _config_with_variant(account: Account, serving: Version, variant: Json, choices: EndpointChoices) -> Json:
    """Returns the parameters of CreateEndpointConfig for the config that serves, with another variant."""
    params = {key: value for key, value in serving.config.items() if value and key not in _ONLY_DESCRIBED}
    params["ProductionVariants"] = [variant]
    tags = choices.options.tags | _records(account, serving.config["EndpointConfigArn"])
    return creation.named_and_tagged("EndpointConfig", choices.endpoint, params, tags)


def _records(account: Account, arn: str) -> dict[str, str]:
    """Returns sagegen's own tags on a model or a config, which its successor takes over."""
    return {key: value for key, value in account.tags(arn).items() if key.startswith("sagegen:")}
