"""Refuses a version that could not serve the adapters which were added to its endpoint."""

import json
from pathlib import PurePosixPath

from sagegen.models.sizes import read_sizes
from sagegen.sources.files import CONFIG, read_json
from sagegen_deploy.aws.client import Account, DeployError
from sagegen_deploy.aws.endpoint.adapters import adapters_of
from sagegen_deploy.aws.endpoint.description import EndpointDescription, model_data_of
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model.contents import read_files
from sagegen_deploy.bundle import Bundle


def check_added_adapters(account: Account, present: EndpointDescription, spec: EndpointSpec) -> None:
    """Raises DeployError if the spec's version would hide an added adapter, or could not load it."""
    if not present.has_component or present.status == "Failed":
        return
    added = list(adapters_of(account, present.name))
    for name in added:
        if name in spec.version.contents.adapters:
            raise DeployError(
                f"The adapter {name} was added to {present.name}, and would hide the one in this version's "
                f"bundle. Run `sagegen adapter remove {present.name} {name}` first."
            )
    old = Version.read_serving(account, present) if added else None
    obstacle = _obstacle(account, old, spec) if old else None
    if obstacle:
        commands = "".join(
            f"\n  sagegen adapter remove {present.name} {name} {account.flags}" for name in added
        )
        raise DeployError(
            f"Nothing was changed. That version {obstacle}, so it cannot take the adapters that were added "
            f"to {present.name}. Remove them first:{commands}"
        )


def _obstacle(account: Account, old: Version, spec: EndpointSpec) -> str | None:
    """Returns what keeps the spec's version from taking the adapters of `old`, if anything is known to."""
    new = spec.version
    if spec.container.has_only_invocations:
        return f"runs {spec.container.name}"
    if old.contents.parts and old.contents.parts["weights"] == new.contents.parts.get("weights"):
        return None
    if spec.container.may_merge_adapter(new.deployed_model(spec.name)):
        return "may merge an adapter of its own into its weights"
    shapes = {_shape(account, old), _shape(account, new, spec.model.bundle if spec.model else None)}
    if None not in shapes and len(shapes) > 1:
        return "has another architecture"
    return None


def _shape(account: Account, version: Version, bundle: Bundle | None = None) -> tuple[str, int, int] | None:
    """Returns the type, depth and width of a version's model, from its `bundle` or else from S3."""
    if bundle and not bundle.source.problem:
        config = read_json(bundle.source.weights / CONFIG)
    else:
        settings = version.contents.settings
        name = str(PurePosixPath(settings.get("base_model") or settings.get("model", "."), CONFIG))
        files = read_files(account, model_data_of(version.model), [name])
        if name not in files:
            return None
        config = json.loads(files[name])
    sizes = read_sizes(config)
    return str(config.get("model_type")), sizes.num_layers, sizes.hidden_size
