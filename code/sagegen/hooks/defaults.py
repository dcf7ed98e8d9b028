"""The hooks that a script gets when it has none of its own. A script's hooks may call them too.

They take `context` so that a script can pass it on; `Hooks` has already acted on it.
"""

from collections.abc import Mapping
from typing import Any

from sagegen import protocol
from sagegen.errors import GenerationError
from sagegen.service.base import Service
from sagegen.service.loading import load


def model_fn(model_dir: str, context: Any = None) -> Service:
    """Starts the engine on a bundle, a model folder or an adapter folder."""
    return load(model_dir)


def input_fn(body: bytes | bytearray | str | None, content_type: str | None, context: Any = None) -> Any:
    """Returns a body as a dict, or as a list of dicts for JSON Lines and tables."""
    return protocol.decode(body, content_type)


def predict_fn(data: Any, model: Any, context: Any = None) -> Any:
    """Returns the model's answer: JSON data, or an iterator of events for a stream."""
    if isinstance(model, Service):
        return model.answer(data)
    if not callable(model):
        raise GenerationError(
            f"model_fn returned a {type(model).__name__}, which cannot be called. Add a predict_fn."
        )
    # A script that only loads a pipeline expects what the Hugging Face toolkit does with it.
    if not isinstance(data, Mapping):
        return model(data)
    return model(data.get("inputs", data), **(data.get("parameters") or {}))


def output_fn(prediction: Any, accept: str | None, context: Any = None) -> str:
    """Returns a result or one event as JSON, or records as JSON Lines."""
    return protocol.encode(prediction, accept)
