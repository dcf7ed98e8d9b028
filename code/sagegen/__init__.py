"""Text generation with a continuous-batching engine, behind SageMaker's four hooks.

Importing this package is cheap: torch comes in only when `load` starts an engine.
"""

from sagegen.errors import AnswerWarning, GenerationError, OverloadedError, RequestError, SagegenError
from sagegen.service.base import Service
from sagegen.service.loading import load
from sagegen.version import __version__

__all__ = [
    "AnswerWarning",
    "GenerationError",
    "OverloadedError",
    "RequestError",
    "SagegenError",
    "Service",
    "__version__",
    "load",
]
