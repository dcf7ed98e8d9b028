"""The four hooks that SageMaker calls. Edit their bodies freely: every host and every route runs them.

    model = model_fn(model_dir)                                                        # once
    response = output_fn(predict_fn(input_fn(body, content_type), model), accept)      # for each request

`@endpoint.hook` wraps a function so that an exception skips the later hooks and becomes the response's
status. To refuse a request, raise `sagegen.RequestError`. Requests and results are plain JSON data.
"""

from typing import Any

import sagegen
from sagegen import hooks

endpoint = hooks.Hooks()


@endpoint.hook
def model_fn(model_dir: str, context: Any = None) -> sagegen.Service:
    """Starts the engine. To give settings here, return `sagegen.load(model_dir, quantize="int8")`."""
    return hooks.model_fn(model_dir)


@endpoint.hook
def input_fn(body: bytes | str, content_type: str | None, context: Any = None) -> Any:
    """Gives a dict such as `{"inputs": "Hello"}`, or a list of them for JSON Lines and tables."""
    return hooks.input_fn(body, content_type)


@endpoint.hook
def predict_fn(data: Any, model: sagegen.Service, context: Any = None) -> Any:
    """`model.answer(data)`: the result, or an iterator of events for a stream. Calls share a batch."""
    return hooks.predict_fn(data, model)


@endpoint.hook
def output_fn(prediction: Any, accept: str | None, context: Any = None) -> str:
    """Gives the text of a result. In a stream it is called once for each event."""
    return hooks.output_fn(prediction, accept)
