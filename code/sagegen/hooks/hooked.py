"""Where the `handler.py` of earlier bundles finds these names. A user may have edited theirs, and kept it."""

from sagegen.hooks.pipeline import HookedModel, as_data

__all__ = ["HookedModel", "as_data"]
