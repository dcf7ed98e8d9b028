"""From options to an EndpointSpec, for each kind of deployment. Nothing on AWS changes here.

Each kind reads the endpoint, fills the options' gaps from it, checks the result, and settles on a version.
"""

from dataclasses import replace

from sagegen_deploy.aws import containers
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import EndpointChoices
from sagegen_deploy.aws.client import Account, DeployError, naming
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.client.quotas import Quotas
from sagegen_deploy.aws.decide_model import checked_container, decide_model, print_notices
from sagegen_deploy.aws.endpoint import amend, versions
from sagegen_deploy.aws.endpoint.deployment_plan import check_ownership
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    model_data_of,
    read_endpoint,
    require_ours,
)
from sagegen_deploy.aws.endpoint.endpoint_config import new_version
from sagegen_deploy.aws.endpoint.inherit import Inherited, inherit
from sagegen_deploy.aws.endpoint.removals import check_removals
from sagegen_deploy.aws.endpoint.spec import EndpointSpec, Rollout
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.role_and_bucket import RoleAndBucket, needs_no_lookup
from sagegen_deploy.aws.model_spec import ModelSpec
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.terminal import console


def decide_deployment(account: Account, options: EndpointOptions, *, dry_run: bool) -> EndpointSpec:
    """Decides a deployment with MODEL, which creates the endpoint or updates it."""
    _check_before_asking_aws(account, options)
    offline = dry_run and not options.adopt and needs_no_lookup(options)
    present = None if offline else read_endpoint(account, options.name)
    check_ownership(present, adopts=options.adopt)
    inherited = Inherited()
    if present and present.status != "Deleting":
        inherited = inherit(account, options, present)
    choices = EndpointChoices.of(options, inherited.options, inherited.variables)
    return _with_new_model(account, choices, inherited, present, offline=offline)


def decide_export(account: Account, options: EndpointOptions, *, dry_run: bool) -> EndpointSpec:
    """Decides the endpoint of a CloudFormation stack, which inherits nothing from the one that runs."""
    _check_before_asking_aws(account, options)
    offline = dry_run and needs_no_lookup(options)
    present = None if offline else read_endpoint(account, options.name)
    if present and naming.STACK not in present.tags:
        raise DeployError(
            f"The endpoint {present.name} exists and is not from an export, so a stack cannot create it. "
            "Choose another --name, or delete it first."
        )
    choices = EndpointChoices.of(options, kept={})
    return _with_new_model(account, choices, Inherited(), present, offline=offline, export=True)


def decide_amendment(account: Account, options: EndpointOptions, *, dry_run: bool) -> EndpointSpec:
    """Decides a deployment with no MODEL, which changes the version that serves as the options say."""
    containers.choose(options)  # which refuses an unknown engine
    present, serving = amend.read_serving_version(account, options.name, dry_run=dry_run)
    amend.check_unset_variables(options, serving)
    inherited = inherit(account, options, present)
    amendment = amend.needing_files(options, serving)
    if amendment:
        kept = inherited.options | amend.repeated_options(options, serving, account.region)
        choices = EndpointChoices.of(options, kept, inherited.variables, amendment)
        return _with_new_model(account, choices, inherited, present)

    choices = EndpointChoices.of(options, inherited.options)
    _check_choices(choices, inherited)
    quotas = Quotas(account, options.name)
    version = amend.edited_version(account, present, serving, choices, quotas)
    check_removals(account, present, choices, version, bundle=None)
    if options.min_instances is not None or options.max_instances is not None:
        prices = PriceList.read(account, serving.mode)
        console.print(prices.of_instances(serving.instance_types, *choices.instances))
        warning = quotas.scaling_warning(serving.instance_types, choices.instances.most)
        if warning and choices.instances.fewest < choices.instances.most:
            console.print(warning)
    return _spec(choices, version, quotas, model=None)


def decide_rollback(account: Account, name: str, asked: str | None, test_body: object) -> EndpointSpec:
    """Decides a return to the version whose id starts with `asked`, or else to the one before."""
    present = require_ours(account, name)
    if present.status in ("Failed", "Deleting"):
        raise DeployError(f"{name} is {present.status}, and SageMaker cannot update it. Deploy it again.")
    wanted = versions.to_go_back_to(present, asked)
    version = Version.read(account, present, wanted)
    if version is None:
        raise DeployError(f"Version {naming.version_id(wanted)} of {name} has been deleted outside sagegen.")
    if present.has_component and not present.component:  # only that knew what a copy needs
        raise DeployError(
            f"{name} has lost its inference component. To create it with that version:\n"
            f"  sagegen deploy {model_data_of(version.model)} --name {name} {account.flags}"
        )
    options = EndpointOptions.parse(model=wanted, name=name, mode=version.mode, test_body=test_body)
    choices = EndpointChoices.of(options, inherit(account, options, present).options)
    spec = _spec(choices, version, Quotas(account, name), model=None)
    return replace(spec, rollout=Rollout.back_from(present), is_rollback=True)


def _check_before_asking_aws(account: Account, options: EndpointOptions) -> None:
    """Refuses a mistake that no running endpoint could make right, before a failed call can hide it."""
    containers.choose(options).check_region(options, account.region)
    instances.check_instance_types(options.instance_types, batch=False, any_image=True)
    if options.mode:
        EndpointChoices.of(options, kept={}).check_mode()


def _with_new_model(
    account: Account,
    choices: EndpointChoices,
    inherited: Inherited,
    present: EndpointDescription | None,
    *,
    offline: bool = False,
    export: bool = False,
) -> EndpointSpec:
    """Checks the choices, packages and sizes their model, and refuses a version that would lose something."""
    _check_choices(choices, inherited)
    container = checked_container(choices, account.region)
    role_and_bucket = RoleAndBucket.find(account, choices.options, offline=offline)
    has_component = present is not None and bool(present.component)
    if choices.is_component and not (has_component or offline or export):
        _check_component_name(account, choices.endpoint)

    model = decide_model(account, choices, container, role_and_bucket)
    version = new_version(model, choices, inherited)
    if present and present.status != "Deleting":
        bundle = None if choices.amendment else model.bundle
        check_removals(account, present, choices, version, bundle, export=export)
    print_notices(model)
    return _spec(choices, version, model.quotas, model)


def _spec(
    choices: EndpointChoices, version: Version, quotas: Quotas, model: ModelSpec | None
) -> EndpointSpec:
    """Returns the spec that takes the endpoint of `choices` to `version`."""
    options = choices.options
    return EndpointSpec(
        name=choices.endpoint,
        version=version,
        container=model.container if model else version.container,
        model=model,
        instances=choices.instances,
        quotas=quotas,
        rollout=Rollout.of(options),
        tags=options.tags,
        adopts=options.adopt,
        test_body=options.test_body,
        wants_trial=options.trial is not False and _can_run_here(options),
        may_run_users_code=model is None or options.code is not None,
    )


def _can_run_here(options: EndpointOptions) -> bool:
    """Whether this machine can stand in for the container: not for the user's own image or network."""
    return not (options.image_uri or options.subnets or options.network_isolation)


def _check_choices(choices: EndpointChoices, inherited: Inherited) -> None:
    """Raises DeployError for what no update can change, or what the endpoint's mode has no use for."""
    inherited.check_update(choices)
    choices.check_mode()
    if choices.options.ami_version:
        images.check_ami(choices.options.ami_version)


def _check_component_name(account: Account, name: str) -> None:
    """Raises DeployError if an inference component has that name already.

    A component's name is unique in its region, and it outlives an endpoint that was deleted by hand.
    """
    found = account.describe("InferenceComponent", name)
    if found:
        raise DeployError(
            f"An inference component named {name} exists already, for the endpoint {found['EndpointName']}. "
            f"Choose another --name or, if sagegen made it, run `sagegen delete {found['EndpointName']}`."
        )
