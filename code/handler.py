"""The entry point of Hugging Face Inference Endpoints. It runs the hooks of inference.py."""

import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE))  # a host imports this file by its path, which leaves its neighbours unknown

from sagegen.hooks import HookedModel  # noqa: E402


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        model = Path(path)
        self.model = HookedModel(model, code=None if (model / "code" / "inference.py").is_file() else HERE)

    def __call__(self, data: dict[str, Any]) -> Any:
        """The result as JSON data; a stream's events come as one text. A bad request raises RequestError."""
        return self.model.invoke(data)
