"""What a Studio space or a notebook instance says about itself."""

import json
from pathlib import Path
from typing import Any

METADATA = Path("/opt/ml/metadata/resource-metadata.json")


def metadata() -> dict[str, Any]:
    """Returns SageMaker's metadata about this notebook, or {} elsewhere. Only Studio's has a DomainId."""
    try:
        found: dict[str, Any] = json.loads(METADATA.read_text())
    except (OSError, ValueError):
        return {}
    return found
