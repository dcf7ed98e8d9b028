"""Deploys a model to SageMaker, with boto3 alone.

import sagegen_deploy

endpoint = sagegen_deploy.deploy("google/flan-t5-base", name="demo")
print(endpoint.predict("Translate to German: Thank you."))
endpoint.delete()
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sagegen_deploy.aws.api import DeployError, Endpoint, deploy, transform

__all__ = ["DeployError", "Endpoint", "deploy", "transform"]


def __getattr__(name: str) -> object:
    """Imports a public name on first use. boto3 is slow to import, and local commands do not need it."""
    if name in __all__:
        return getattr(importlib.import_module("sagegen_deploy.aws.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
