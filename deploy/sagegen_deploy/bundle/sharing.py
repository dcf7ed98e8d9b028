"""Whether a toolkit's workers will share one engine, which decides how many of them fit.

Only running a script's model_fn can tell, and that is left to the container. So a belief that they will not
is announced, and a belief that they will is checked there, by `require_attach` in `sagegen.toolkit`.
"""

import logging

from sagegen.service.loading import EXPECT_SHARED_ENGINE
from sagegen_deploy.bundle.manifest import Bundle

logger = logging.getLogger(__name__)


def holds_a_copy_a_worker(bundle: Bundle) -> bool:
    """Returns whether each worker will load a model of its own. Warns where that is only a guess."""
    if shares_an_engine(bundle):
        return False
    if bundle.source.settings.shared_engine:
        logger.warning(
            "Your script seems to load a model of its own, so there are few workers, each with a copy. "
            "If it gets its model from sagegen.load, add --set shared_engine=true; if not, false."
        )
    return True


def sharing_check(bundle: Bundle) -> dict[str, str]:
    """Returns the variable that has the container check that a script's model_fn shares the engine, or {}."""
    if bundle.scripts.load and shares_an_engine(bundle):
        return {EXPECT_SHARED_ENGINE: "1"}
    return {}


def shares_an_engine(bundle: Bundle) -> bool:
    """Returns whether the workers will share one engine: as `shared_engine` says, or else by the script."""
    if "shared_engine" in bundle.source.settings.model_fields_set:
        return bundle.source.settings.shared_engine
    return not bundle.scripts.own_model
