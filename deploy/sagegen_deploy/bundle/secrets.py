"""Keeps Hub tokens out of a bundle."""

import logging
import re

from sagegen.errors import LoadError
from sagegen_deploy.bundle.entry import LARGE, Entry

logger = logging.getLogger(__name__)

_TOKEN = re.compile(rb"\bhf_[A-Za-z0-9]{34}\b")
_TOKEN_AS_VALUE = re.compile(rb'(?<=:)(\s*)"hf_[A-Za-z0-9]{34}"')


def without_tokens(entry: Entry) -> Entry:
    """Old transformers saved a token into configs, where it is of no use. Anywhere else it is an error."""
    if entry.size > LARGE or not _TOKEN.search(content := entry.read()):
        return entry
    if entry.name.endswith("config.json") and not entry.name.startswith("code/"):
        content = _TOKEN_AS_VALUE.sub(rb"\1null", content)
    if found := _TOKEN.search(content):
        line = content.count(b"\n", 0, found.start()) + 1
        raise LoadError(
            f"{entry.name}, line {line}, holds a Hugging Face token, which whoever can read the bundle "
            "would get. Remove it: the bundle has the model's files and needs no token."
        )
    logger.warning("%s held a Hugging Face token, which is left out of the bundle.", entry.name)
    return Entry.of(entry.name, content)
