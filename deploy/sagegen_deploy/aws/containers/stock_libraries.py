"""Which transformers runs a bundle in the stock image: the tested one, or the image's own."""

from packaging.version import InvalidVersion, Version

from sagegen.launcher import start
from sagegen.sources.files import CONFIG, read_json
from sagegen_deploy.aws.choices import Choices
from sagegen_deploy.aws.client import DeployError
from sagegen_deploy.bundle import Bundle
from sagegen_deploy.bundle.requirements import IMAGE_MARKERS, IMAGE_PACKAGES
from sagegen_deploy.bundle.stock_types import STOCK_TYPES

_IMAGES_VERSION = IMAGE_PACKAGES["transformers"]
# Later versions write these types' layers in words that the image's does not know, or reads otherwise.
_SAVED_DIFFERENTLY = ("gemma4_text", "glm_moe_dsa", "granitemoehybrid", "nemotron_h")


def gets_tested_libraries(choices: Choices, bundle: Bundle) -> bool:
    """Whether sagegen's server is to install the versions that it is tested with.

    A script that loads its own model was written for the image's, and keeps them while they can load it.
    """
    if choices.kept_model:
        return start.TESTED in choices.kept_model.variables
    if _why_not_installable(choices, bundle):
        return False
    return not bundle.scripts.own_model or why_image_cannot_load(bundle) is not None


def check_image_can_load(choices: Choices, bundle: Bundle, *, under_toolkit: bool) -> None:
    """Raises DeployError for a model that the image's own transformers would have to serve, and cannot."""
    if choices.options.image_uri or (choices.kept_model and not under_toolkit):
        return
    reason = _why_not_installable(choices, bundle)
    if under_toolkit:
        reason = "the toolkit runs on it, unlike --server sagegen"
    problem = why_image_cannot_load(bundle) if reason else None
    if problem:
        raise DeployError(
            f"The stock image's transformers {_IMAGES_VERSION} {problem}, and would have to serve it, since "
            f"{reason}. Change that, or deploy with --streaming, whose image has "
            f"{start.LIBRARIES['transformers']}."
        )


def why_image_cannot_load(bundle: Bundle) -> str | None:
    """Returns a clause that says why the image's transformers cannot load the model, if that is known."""
    source = bundle.source
    allowed = bundle.pins.versions("transformers", IMAGE_MARKERS)
    if source.problem or (allowed and _IMAGES_VERSION not in allowed):  # pip then installs the user's own
        return None
    config = read_json(source.weights / CONFIG)
    model_type = str(config.get("model_type"))
    if model_type not in STOCK_TYPES:
        from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # slow to import

        # Any other type comes with its own code, or a script registers it.
        if model_type in CONFIG_MAPPING_NAMES and "auto_map" not in config:
            return f"lacks the model type {model_type}"
        return None
    text_type = (config.get("text_config") or config).get("model_type")
    saved_by = str(config.get("transformers_version"))
    if text_type in _SAVED_DIFFERENTLY and _is_later(saved_by):
        return f"cannot load a {model_type} model as transformers {saved_by} saves it"
    return None


def _is_later(version: str) -> bool:
    """Whether a version of transformers is of a later series than the image's."""
    try:
        return Version(version).release[:2] > Version(_IMAGES_VERSION).release[:2]
    except InvalidVersion:
        return False


def _why_not_installable(choices: Choices, bundle: Bundle) -> str | None:
    """Returns why the tested versions cannot be installed, if they cannot."""
    options = choices.options
    if options.image_uri:
        return "--image-uri brings its own"
    if start.CODE_ARTIFACT in options.env and not options.vendor:
        return f"only the toolkit can install from {start.CODE_ARTIFACT}, and --vendor is not given"
    for name, version in start.LIBRARIES.items():
        allowed = bundle.pins.versions(name, IMAGE_MARKERS)
        if allowed is not None and version not in allowed:
            return f"requirements.txt asks for {name}{allowed}"
    return None
