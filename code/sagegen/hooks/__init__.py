"""SageMaker's four hooks: ours, a user's, and a way to run them outside a toolkit."""

from sagegen.hooks.defaults import input_fn, model_fn, output_fn, predict_fn
from sagegen.hooks.pipeline import HookedModel
from sagegen.hooks.registry import Hooks, complete
from sagegen.hooks.script import load_handler

__all__ = [
    "HookedModel",
    "Hooks",
    "complete",
    "input_fn",
    "load_handler",
    "model_fn",
    "output_fn",
    "predict_fn",
]
