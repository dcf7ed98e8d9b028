"""Text generation with a continuous-batching engine, behind SageMaker's four hooks.

Importing this package is cheap: torch comes in only when `load` starts an engine.
"""

from sagegen.errors import AnswerWarning, RequestError, SagegenError
from sagegen.service.base import Service
from sagegen.service.loading import load

__all__ = ["AnswerWarning", "RequestError", "SagegenError", "Service", "load"]
