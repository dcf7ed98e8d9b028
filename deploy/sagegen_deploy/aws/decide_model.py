"""From choices to a ModelSpec: the steps that endpoints and batch jobs share, each of them taken once."""

from collections.abc import Sequence

from sagegen_deploy.aws import containers
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import Account, DeployError, naming
from sagegen_deploy.aws.client.pricing import PriceList
from sagegen_deploy.aws.client.quotas import Quotas
from sagegen_deploy.aws.containers import Container, Image, Workload
from sagegen_deploy.aws.containers.variables import check_count
from sagegen_deploy.aws.model import creation
from sagegen_deploy.aws.model.model_data import ModelData, is_stored_plain
from sagegen_deploy.aws.model.network import check_way_out
from sagegen_deploy.aws.model.role_and_bucket import RoleAndBucket
from sagegen_deploy.aws.model.upload import Upload
from sagegen_deploy.aws.model_spec import ModelSpec
from sagegen_deploy.aws.sizing import instances
from sagegen_deploy.aws.sizing.disk import check_disk
from sagegen_deploy.aws.sizing.memory_model import MemoryModel
from sagegen_deploy.aws.sizing.preview import preview
from sagegen_deploy.aws.sizing.sizer import Sizer, Sizing, unsized
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.terminal import console


def checked_container(choices: Choices, region: str) -> Container:
    """Returns the container that the choices ask for. Refuses what it can without the model's files."""
    container = containers.choose(choices.options)
    container.check_options(choices)
    container.check_hardware(choices)
    container.check_region(choices.options, region)
    return container


def decide_model(
    account: Account, choices: Choices, asked: Container, role_and_bucket: RoleAndBucket
) -> ModelSpec:
    """Packages and sizes the model for the container `asked`, and settles all that CreateModel needs."""
    options = choices.options
    quotas = Quotas(account, choices.endpoint, role_and_bucket.offline)
    _check_quota(choices, quotas, options.instance_types)
    prices = PriceList.read(account, choices.mode, offline=role_and_bucket.offline)
    candidates = instances.candidates(account.region, prices.prices, batch=choices.mode == "batch")
    _check_fit_before_download(choices, asked, candidates, quotas)

    bundle = asked.plan_bundle(choices)
    if bundle.source.problem:  # only its script can load it
        sizing = _unsized(choices, bundle)
    else:
        sizing = _size(choices, asked.memory_model(choices, bundle), candidates, quotas)
    bundle = asked.finish_bundle(choices, bundle, sizing)
    disk_warning = check_disk(choices.mode, sizing.instance_types, bundle.size)

    workload = Workload(choices, bundle, sizing, account, role_and_bucket.account_id)
    container = asked.settle(workload)
    image = container.image(workload)
    variables = container.environment(workload)
    check_count(variables)
    if options.subnets and container.needs_package_index(workload) and not role_and_bucket.offline:
        check_way_out(account, options.subnets)
    notices = (
        *sizing.describe(container.describe_load),
        *sizing.warnings,
        disk_warning,
        _quota_warning(choices, quotas, sizing),
        *container.notices(workload),
        _price(prices, choices, sizing),
    )
    owner = choices.owner(bundle)
    return ModelSpec(
        owner=owner,
        container=container,
        image=image,
        variables=dict(sorted(variables.items())),
        bundle=bundle,
        upload=_plan_upload(workload, owner, role_and_bucket, image),
        sizing=sizing,
        quotas=quotas,
        concurrency=container.concurrency(workload),
        reports_concurrency=container.reports_concurrency(workload),
        access=creation.access_params(role_and_bucket.role, options),
        kms_key=options.kms_key,
        tags=options.tags | {naming.OWNER: owner},
        records={naming.VENDORED: "true"} if options.vendor else {},
        notices=tuple(notice for notice in notices if notice),
        offline=role_and_bucket.offline,
    )


def print_notices(model: ModelSpec) -> None:
    """Tells the user the hardware, the price and any warnings."""
    for notice in model.notices:
        console.print(notice)


def _check_fit_before_download(
    choices: Choices, container: Container, candidates: Sequence[str], quotas: Quotas
) -> None:
    """Refuses a model on the Hub whose headers show that it will not fit, which spares its download."""
    footprint = preview(choices.options)
    if footprint is None:
        return
    sizing = _size(choices, container.preview_memory_model(choices, footprint), candidates, quotas)
    check_disk(choices.mode, sizing.instance_types, footprint.stored_bytes)


def _size(choices: Choices, memory_model: MemoryModel, candidates: Sequence[str], quotas: Quotas) -> Sizing:
    """Checks the hardware that was asked for, or chooses among the instance types `candidates`."""
    sizer = Sizer(memory_model, candidates, lambda name: quotas.allows([name], choices.instances.first))
    if choices.mode == "serverless":
        sizing = sizer.place_serverless(choices.memory, quotas.serverless_memory)
        quotas.check_serverless(sizing.memory or 0)
        return sizing
    sizing = sizer.place(choices.options.instance_types, choices.options.workers)
    if not quotas.allows(sizing.instance_types, choices.instances.first):
        _check_quota(choices, quotas, sizing.instance_types, sizer.best_with_quota())
    return sizing


def _check_quota(choices: Choices, quotas: Quotas, names: Sequence[str], other: str | None = None) -> None:
    """Raises DeployError if the account cannot start the instance types `names`, as it could `other`."""
    count = choices.instances.first
    if quotas.allows(names, count):
        return
    message = f"This needs {count} x {names[0]}"
    if choices.endpoint:
        message += ", and as many again for an update"
        count *= 2
    message += f". {quotas.shortage(names, count)}"
    if other:
        message += f"\nOr give --instance-type {other}, which fits and has a quota."
    raise DeployError(message)


def _quota_warning(choices: Choices, quotas: Quotas, sizing: Sizing) -> str | None:
    """Returns a warning if the hardware may be beyond a quota, or autoscaling will be."""
    if sizing.memory:
        return quotas.check_serverless(sizing.memory)
    return quotas.scaling_warning(sizing.instance_types, choices.instances.most)


def _unsized(choices: Choices, bundle: Bundle) -> Sizing:
    """Takes the hardware that was asked for on trust, for a model whose size sagegen cannot read."""
    options = choices.options
    flag = "--memory" if choices.mode == "serverless" else "--instance-type"
    return unsized(options.instance_types, choices.memory, options.workers, bundle.size, flag)


def _price(prices: PriceList, choices: Choices, sizing: Sizing) -> str:
    """Returns the line that gives the hardware's price."""
    if sizing.memory:
        return prices.of_serverless(sizing.memory)
    return prices.of_instances(sizing.instance_types, *choices.instances)


def _plan_upload(workload: Workload, owner: str, role_and_bucket: RoleAndBucket, image: Image) -> Upload:
    """Returns what must be stored before the model can be created."""
    account = workload.account
    choices = workload.choices
    bundle = workload.bundle
    if choices.kept_model:
        return Upload(
            account, owner, role_and_bucket, choices.kept_model.bundle_uri, data=None, image=image.build
        )
    uncompressed = choices.uncompressed
    if uncompressed is None:
        is_plain = is_stored_plain(str(choices.options.model), role_and_bucket.bucket, bundle.size)
        uncompressed = is_plain and choices.mode != "serverless"
    data = ModelData(
        account, role_and_bucket.bucket, owner, bundle, choices.options.kms_key, uncompressed=uncompressed
    )
    return Upload(account, owner, role_and_bucket, data.uri, data=data, image=image.build)
