"""The choices that a bundle and its variables do not show to be the user's. A model's tag lists them."""

from sagegen.settings import choose
from sagegen.sources import Source
from sagegen_deploy.aws.arguments import ModelOptions
from sagegen_deploy.bundle.walk import is_bundle

# The settings that say where a part comes from. A bundle has the part, and only says where it is now.
PLACES = ("model", "revision", "base_model", "tokenizer", "fallback_tokenizer")
WORKERS = "workers"


def of(options: ModelOptions, source: Source) -> frozenset[str]:
    """Returns the names of the choices that a deployment with MODEL makes."""
    settings = source.chosen
    if is_bundle(source.root):  # whose own places sagegen wrote
        settings = choose(None, options.settings)
    names = {key for key in PLACES if settings.get(key)}
    if options.workers:
        names.add(WORKERS)
    return frozenset(names)


def amended(earlier: frozenset[str], options: ModelOptions) -> frozenset[str]:
    """Returns the names in `earlier`, with the changes that a deployment with no MODEL makes to them."""
    names = set(earlier - options.settings.keys())
    names.update(key for key in PLACES if options.settings.get(key))
    if options.workers:
        names.add(WORKERS)
    return frozenset(names)
