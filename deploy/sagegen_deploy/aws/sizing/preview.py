"""The size of a model on the Hub, read from its headers there, so that a misfit costs no download."""

import logging
from collections import Counter
from pathlib import Path

from sagegen.models.facts import ModelFacts
from sagegen.settings import SETTINGS_FILE, load_settings
from sagegen.sources.files import ADAPTER_CONFIG, CONFIG, read_json
from sagegen.sources.hub import HubFolder
from sagegen.sources.search import open_folder
from sagegen_deploy.aws.arguments import ModelOptions
from sagegen_deploy.aws.sizing.footprint import Footprint

logger = logging.getLogger(__name__)


def preview(options: ModelOptions) -> Footprint | None:
    """Reads a model's footprint from the Hub, without downloading its weights.

    Returns None unless MODEL is a plain Hub model whose weights have not been downloaded.
    """
    settings = load_settings(None, options.settings)
    if settings.model or str(options.model).startswith("s3://") or isinstance(options.model, Path):
        return None
    folder = open_folder(options.model, revision=settings.revision)
    if not isinstance(folder, HubFolder):
        return None
    is_plain_model = folder.has(CONFIG) and not folder.has(SETTINGS_FILE, ADAPTER_CONFIG)
    if not is_plain_model or any(folder.path.glob("*.safetensors")):
        return None
    numbers = _count_numbers_on_hub(folder)
    if numbers is None:
        return None
    config = read_json(folder.take([CONFIG])[0]) | settings.config
    return Footprint(settings, ModelFacts(config, numbers))


def _count_numbers_on_hub(folder: HubFolder) -> Counter[str] | None:
    """Returns how many numbers the weights have of each type, or None if their headers cannot be read."""
    from huggingface_hub import HfApi

    try:
        metadata = HfApi().get_safetensors_metadata(folder.repository, revision=folder.snapshot.name)
    except Exception as error:  # the download that follows says what is wrong, if anything is
        logger.debug("The headers of %s were not read: %s", folder.repository, error)
        return None
    return Counter({str(kind): count for kind, count in metadata.parameter_count.items()})
