"""What an update would take from an endpoint because the command does not repeat it."""

from collections.abc import Iterator

from sagegen.settings.task import HF_TASK
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.choices import EndpointChoices
from sagegen_deploy.aws.client import Account, DeployError, naming, s3
from sagegen_deploy.aws.endpoint.adapters import archives_of
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    container_of,
    model_data_of,
)
from sagegen_deploy.aws.endpoint.inherit import VARIANT_FEATURES
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model import chosen, stored_code
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.terminal import console, harmless

# These settings only say where a bundle keeps the parts of its model. The task has a check of its own.
_NOT_CHOICES = ("model", "base_model", "tokenizer", "task")
# With these, an endpoint that is being adopted finds its model. The bundle takes their place.
_MODEL_FINDERS = (
    "HF_MODEL_ID", "HF_MODEL_REVISION", "HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN",
    "SAGEMAKER_PROGRAM", "SAGEMAKER_SUBMIT_DIRECTORY", "SAGEMAKER_REGION", "SAGEMAKER_CONTAINER_LOG_LEVEL",
)  # fmt: skip


def check_removals(
    account: Account,
    present: EndpointDescription,
    choices: EndpointChoices,
    new: Version,
    bundle: Bundle | None,
    *,
    export: bool = False,
) -> None:
    """Raises DeployError, naming what would be lost, unless the options allow that.

    `bundle` is what MODEL was packaged to. It is None with no MODEL, when the deployed one is built on.
    """
    options = choices.options
    old = Version.read_serving(account, present)
    removed = list(_lost_adapters(account, present))
    if old:
        removed += _lost_from_container(present, options, old, new)
    if old and bundle:
        removed += _lost_from_bundle(account, options, old, new, bundle)
    if old and export:
        removed += _lost_from_stack(present, choices, old, new)
    if not removed:
        return
    listed = harmless("".join(f"\n  {what}" for what in removed))
    if options.allow_removal:
        console.print(f"This removes from {present.name}:{listed}", style="yellow")
        return
    remedy = "Give them again, or confirm with --allow-removal (in Python, allow_removal=True)."
    if bundle and present.ours:
        remedy += " With no MODEL, `sagegen deploy` changes only what its flags name."
    raise DeployError(f"Nothing was changed, since this would remove from {present.name}:{listed}\n{remedy}")


def _lost_adapters(account: Account, present: EndpointDescription) -> Iterator[str]:
    """Yields the added adapters of a failed endpoint, which can only be deleted and created again."""
    if not present.has_component or present.status != "Failed":
        return
    for name, archive in archives_of(account, present.name).items():
        yield f"adapter {name} (to restore: sagegen adapter add {present.name} {name} {archive})"


def _lost_from_container(
    present: EndpointDescription, options: EndpointOptions, old: Version, new: Version
) -> Iterator[str]:
    """Yields the variables, variant features and further containers that `old` has and `new` lacks.

    No variable's value is shown, since someone else's model may have a secret in one.
    """
    kept = new.variables | new.user_variables(present.name)
    for name, value in old.user_variables(present.name).items():
        named = name in options.env or name in options.unset_env
        replaced = not present.ours and name in _MODEL_FINDERS
        if not named and not replaced and kept.get(name) != value:
            yield f"variable {name}"
    for feature in VARIANT_FEATURES:
        if old.variant.get(feature) and feature not in new.variant:
            yield f"the variant's {feature}"
    if container_of(old.model).get("AdditionalModelDataSources"):
        yield "the model's AdditionalModelDataSources"
    if len(old.model.get("Containers", [])) > 1:
        yield "the model's other containers"


def _lost_from_bundle(
    account: Account, options: EndpointOptions, old: Version, new: Version, bundle: Bundle
) -> Iterator[str]:
    """Yields the adapters, settings and code that `old` has and `new` lacks.

    Also the image and the server, which are chosen to suit the bundle unless a flag names them.
    """
    named_adapters = options.settings.get("adapters", {})  # `--set adapters.NAME=` removes one
    for name in old.contents.adapters:
        if name not in new.contents.adapters and name not in named_adapters:
            yield f"adapter {name}"
    for key, value in old.contents.settings.items():
        if key in _NOT_CHOICES or _has_setting(new, key):
            continue
        if value != "" or new.contents.settings.get("preset"):  # "" only takes a preset's value away
            yield f"setting {key} = {value!r}"

    yield from _lost_places(options, old, new, bundle)
    if old.contents.parts.get("scripts") != new.contents.parts["scripts"]:
        yield from _lost_code(account, old, bundle)

    if not s3.split(model_data_of(old.model))[1].startswith(naming.BUNDLES):
        return  # adopting an endpoint means changing its image and its server
    old_model = old.deployed_model(options.name)
    new_model = new.deployed_model(options.name)
    yield from old.container.lost_choices(options, old_model, new_model, account.region)


def _lost_places(options: EndpointOptions, old: Version, new: Version, bundle: Bundle) -> Iterator[str]:
    """Yields the settings that chose a part of the old model, which MODEL's own part would replace."""
    if old.contents.parts.get("weights") == new.contents.parts["weights"]:
        return
    keys = set(old.chosen)
    if not bundle.source.local and "@" in str(options.model):
        keys.discard("revision")
    for key in chosen.PLACES:
        if key in keys and key not in bundle.source.chosen and key not in options.settings:
            yield f"setting {key}"


def _has_setting(version: Version, key: str) -> bool:
    """Whether a version has the setting `key`, or a whole table that holds it, as a grammar is given."""
    settings = version.contents.settings
    return key in settings or any(key.startswith(f"{outer}.") for outer in settings)


def _lost_code(account: Account, old: Version, bundle: Bundle) -> Iterator[str]:
    """Yields the user's script and requirements, if `old` has them and `bundle` does not."""
    after = stored_code.of_bundle(bundle)
    if after.script and after.requirements:
        return
    before = stored_code.read(account, model_data_of(old.model))
    had_script = before.script or bool(old.variables.get("SAGEMAKER_PROGRAM"))
    if had_script and not after.script:
        yield "your script (--code)"
    if before.requirements and not after.requirements:
        yield "your requirements.txt (--code)"


def _lost_from_stack(
    present: EndpointDescription, choices: EndpointChoices, old: Version, new: Version
) -> Iterator[str]:
    """Yields what `deploy` would keep by itself, and an export loses since it inherits nothing."""
    options = choices.options
    task_named = "task" in options.settings or HF_TASK in options.env
    if HF_TASK in old.variables and HF_TASK not in new.variables and not task_named:
        yield f"setting task = {old.variables[HF_TASK]!r}"
    if old.model.get("VpcConfig") and not options.subnets:
        yield "its VPC (--subnet and --security-group)"
    if old.model.get("EnableNetworkIsolation") and options.network_isolation is None:
        yield "--network-isolation"
    if old.config.get("KmsKeyId") and not options.kms_key:
        yield "--kms-key"
    counts = present.tags.get(naming.INSTANCES)
    counts_named = options.min_instances is not None or options.max_instances is not None
    if counts not in (None, str(choices.instances)) and not counts_named:
        yield f"its {counts} instances (--min-instances and --max-instances)"
    for key in present.user_tags:
        if key not in options.tags:
            yield f"tag {key}"
