"""The hooks' names and arguments, and how a toolkit decides whether a hook gets the context."""

import inspect
from collections.abc import Callable
from typing import Any

from sagegen.errors import LoadError

Hook = Callable[..., Any]

NUM_ARGUMENTS = {"model_fn": 1, "input_fn": 2, "predict_fn": 2, "output_fn": 2, "transform_fn": 4}
HOOK_NAMES = tuple(NUM_ARGUMENTS)
STEP_NAMES = ("input_fn", "predict_fn", "output_fn")  # transform_fn takes the place of these


def with_context_keyword(name: str, hook: Hook) -> Hook:
    """Returns a wrapper that always takes `context=`, and passes it on only if `hook` has room for it."""
    takes_context = _takes_context(name, hook)

    def call_hook(*arguments: Any, context: Any) -> Any:
        """Calls the hook with `arguments`, and with the context if it takes one."""
        if takes_context:
            return hook(*arguments, context)
        return hook(*arguments)

    return call_hook


def _takes_context(name: str, hook: Hook) -> bool:
    """Returns whether `hook` has exactly one more parameter than the hook of that name must have.

    Raises LoadError if it cannot serve as that hook.
    """
    if name not in HOOK_NAMES:
        raise LoadError(f"{name} is not the name of a hook. They are {', '.join(HOOK_NAMES)}.")
    if not callable(hook):
        raise LoadError(f"{name} in inference.py must be a function; it is a {type(hook).__name__}.")
    signature = inspect.signature(hook)
    count = NUM_ARGUMENTS[name]
    if len(signature.parameters) == count + 1 and _accepts(signature, count + 1):
        return True
    if _accepts(signature, count):
        return False
    raise LoadError(f"{name}{signature} must take {count} arguments, and may take the context after them.")


def _accepts(signature: inspect.Signature, num_arguments: int) -> bool:
    """Returns whether a function with `signature` can be called with so many positional arguments."""
    try:
        signature.bind(*range(num_arguments))
    except TypeError:
        return False
    return True
