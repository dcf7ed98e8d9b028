"""Wraps a script's hooks for every host: errors become statuses, and events become a stream."""

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from http import HTTPStatus
from itertools import takewhile
from pathlib import Path
from typing import Any

from sagegen.errors import GenerationError, LoadError, RequestError, SagegenError, UnreadableBodyError
from sagegen.hooks import defaults
from sagegen.hooks.api_key import check_key
from sagegen.hooks.context import Context, call_of, headers_of, host_of, model_for, take_question
from sagegen.hooks.diagnosis import check_tokenizers, explaining
from sagegen.hooks.request_log import log_request, show_logs
from sagegen.launcher.gate import PROBE, report_loaded
from sagegen.protocol import attributes, media
from sagegen.protocol.encode import encode_error, encode_stream, end_of_stream, error_headers, server_sent
from sagegen.protocol.json_text import dumps
from sagegen.protocol.limits import MEGABYTE
from sagegen.protocol.records import Records
from sagegen.service.base import Service
from sagegen.service.call import current_call
from sagegen.service.failures import log_failure
from sagegen.service.ordered import answer_record
from sagegen.service.stream import Stream
from sagegen.settings import Settings, load_settings

FOOTER = """

# Added by sagegen: fills in the hooks that this file lacks, and turns errors into statuses.
from sagegen.hooks import complete as _complete_hooks  # noqa: E402

_complete_hooks(globals())
"""

_ARGUMENTS = {"model_fn": 1, "input_fn": 2, "predict_fn": 2, "output_fn": 2, "transform_fn": 4}
_STEPS = ("input_fn", "predict_fn", "output_fn")
_UNTOLD_WARNINGS = "sagegen-warning=An answer was cut, or a prompt lost text."

Hook = Callable[..., Any]


def complete(namespace: dict[str, Any]) -> None:
    """Fills in the hooks that a module lacks and wraps those that it has. Call it last, with `globals()`."""
    hooks = hooks_of(namespace)
    for name in ("model_fn", "transform_fn") if "transform_fn" in hooks.own else ("model_fn", *_STEPS):
        namespace[name] = getattr(hooks, name)


def hooks_of(namespace: dict[str, Any]) -> "Hooks":
    """A module's hooks. Those that are wrapped already are not wrapped again."""
    earlier, own = Hooks(), {}
    for name in _ARGUMENTS:
        hook = namespace.get(name)
        if isinstance(owner := getattr(hook, "__self__", None), Hooks):
            earlier, hook = owner, owner.own.get(name)
        if hook is not None:
            own[name] = hook
    if own == earlier.own:
        return earlier
    for name in _STEPS if "transform_fn" in own else ():
        namespace.pop(name, None)  # a toolkit refuses these beside transform_fn, even when they are ours
    return Hooks(**own)


class Hooks:
    """A script's hooks over the defaults. Its methods of the same names are what a host calls.

    With a context, an error skips the remaining hooks as a value and ends as a status and a JSON body.
    Without one it is raised.
    """

    def __init__(self, **own: Hook) -> None:
        self.own: dict[str, Hook] = {}
        self.model_lock = threading.RLock()  # a model of the script's own is called by one thread at a time
        self._hooks = {name: _with_context(name, getattr(defaults, name)) for name in ("model_fn", *_STEPS)}
        self._service: Service | None = None
        self._on_main_thread: Callable[..., Any] | None = None
        for name, function in own.items():
            self.hook(function, name)

    @cached_property
    def _settings(self) -> Settings:
        """The model's, once `model_fn` has run. Until then, those of the environment."""
        return load_settings(None, {})

    def hook(self, function: Hook, name: str | None = None) -> Hook:
        """A decorator: takes `function` as the hook of its name, and gives it back wrapped."""
        name = name or function.__name__
        self._hooks[name], self.own[name] = _with_context(name, function), function
        if "transform_fn" in self.own and (beside := [step for step in _STEPS if step in self.own]):
            raise LoadError(f"inference.py has both transform_fn and {beside[0]}; a toolkit takes only one.")
        wrapped: Hook = getattr(self, name)
        return wrapped

    def model_fn(self, model_dir: str, context: Any = None) -> Any:
        if context is None:
            return self._hooks["model_fn"](model_dir, context=None)
        show_logs()
        host = host_of(context)
        with explaining():
            model = host.run(lambda: self._hooks["model_fn"](model_dir, context=context))
        if isinstance(model, Service):
            self._service = model
            self._settings = model.settings
        else:
            self._service = None
            self._settings = host.settings(Path(model_dir))
            check_tokenizers(model, getattr(self.own.get("model_fn"), "__globals__", {}))
            self._on_main_thread = host.on_main_thread
        if host.toolkit:
            report_loaded()
        return model

    def input_fn(self, body: Any, content_type: str | None, context: Any = None) -> Any:
        def read() -> Any:
            received = self._receive(body, content_type, context)
            return self._call("input_fn", context, received, content_type)

        return self._guarded("input_fn", context, read, begin=True)

    def predict_fn(self, data: Any, model: Any, context: Any = None) -> Any:
        if isinstance(data, SagegenError):
            return data
        return self._guarded("predict_fn", context, lambda: self._predict(data, model, context))

    def output_fn(self, prediction: Any, accept: str | None, context: Any = None) -> Any:
        if isinstance(prediction, SagegenError):
            return _finish(prediction, context)
        output = self._guarded("output_fn", context, lambda: self._output(prediction, accept, context))
        return _finish(output, context)

    def transform_fn(
        self, model: Any, body: Any, content_type: str | None, accept: str | None, context: Any = None
    ) -> Any:
        def transform() -> Any:
            received = self._receive(body, content_type, context)
            chosen = model_for(context, model)
            with self._turn(model):
                return self._call("transform_fn", context, chosen, received, content_type, accept)

        return _finish(self._guarded("transform_fn", context, transform, begin=True), context)

    def _guarded(self, hook: str, context: Any, run: Callable[[], Any], *, begin: bool = False) -> Any:
        """Returns what `run` gives, or with a context its error. `begin` marks a request's first hook."""
        if context is None:
            return run()
        try:
            with call_of(context, begin=begin).current(), blaming(hook, self._settings):
                return run()
        except SagegenError as error:
            return error

    def _turn(self, model: Any) -> AbstractContextManager[Any]:
        # One thread needs no lock, and a hook that called another there would wait for its own request's.
        return nullcontext() if isinstance(model, Service) or self._on_main_thread else self.model_lock

    def _call(self, name: str, context: Any, *arguments: Any) -> Any:
        hook = partial(self._hooks[name], *arguments, context=context)
        return self._on_main_thread(hook) if self._on_main_thread else hook()

    def _receive(self, body: Any, content_type: str | None, context: Any) -> Any:
        """Acts on a request's headers, and returns its body as a script gets it."""
        if content_type == PROBE:
            raise RequestError(f"{PROBE} only asks whether this worker has loaded its model. It has.")
        server: attributes.Server = "sagegen"
        if context is not None and not isinstance(context, Context):
            server = "toolkit"
            check_key(headers_of(context), self._settings)  # sagegen's server does so before it reads a body
        if take_question(context):
            info = self._service.info if self._service else None
            context.set_response_header(0, attributes.HEADER, attributes.answer(info, server))
        if _stands_in(context) and isinstance(body, bytes):
            return bytearray(body)
        return body

    def _predict(self, data: Any, model: Any, context: Any) -> Any:
        model = model_for(context, model)

        def predict(data: Any) -> Any:
            return self._call("predict_fn", context, data, model)

        if isinstance(model, Service):
            result = predict(data)
            return Records(result) if isinstance(data, Records) and isinstance(result, list) else result
        with self._turn(model):
            if isinstance(data, Records):  # the script was written for one request
                wanted = takewhile(lambda _: not current_call().cancelled, data)
                blamed = blaming("predict_fn", self._settings)(predict)
                return Records(answer_record(blamed, record) for record in wanted)
            return predict(data)

    def _output(self, prediction: Any, accept: str | None, context: Any) -> Any:
        if not isinstance(prediction, Iterator):
            if isinstance(prediction, Records) and isinstance(context, Context):
                context.set_response_content_type(0, media.JSON_LINES)
            return self._call("output_fn", context, prediction, accept)
        if not isinstance(context, Context):
            return "".join(self._events(prediction, accept, context))
        context.set_response_content_type(0, media.EVENT_STREAM)
        if isinstance(prediction, Stream) and "output_fn" not in self.own:
            return prediction.through(encode_stream)  # none of the script's code runs, so it needs no thread
        return self._events(prediction, accept, context)

    def _events(self, events: Iterator[Any], accept: str | None, context: Any) -> Iterator[str]:
        """Each event through the script's output_fn, which leaves one out by returning None."""
        event = None
        for event in events:
            text = self._call("output_fn", context, event, accept)
            if text is not None:
                yield server_sent(as_bytes(text).decode())
        if ending := end_of_stream(event):
            yield ending


def as_bytes(output: Any) -> bytes:
    """What an output_fn returned: text, bytes, a pair of body and content type, or JSON data."""
    if isinstance(output, tuple) and len(output) == 2:
        output = output[0]
    if isinstance(output, bytes | bytearray):
        return bytes(output)
    text = output if isinstance(output, str) else dumps(output) + "\n"
    # In parts, since encoding all of a large response would hold the GIL, and so /ping.
    return b"".join([text[start : start + MEGABYTE].encode() for start in range(0, len(text), MEGABYTE)])


@contextmanager
def blaming(hook: str, settings: Settings) -> Iterator[None]:
    """Turns whatever a script raises into an error with a status, whose message only the client gets."""
    try:
        yield
    except SagegenError:
        raise
    except Exception as error:
        message = f"{hook} raised {type(error).__name__}: {str(error)[:500]}"
        if _refuses_the_body(hook, error):
            raise UnreadableBodyError(message) from error
        log_failure(hook, error, log_text=settings.log_text)
        raise GenerationError(message) from error


def _refuses_the_body(hook: str, error: Exception) -> bool:
    """Whether `error` is one of the two ways in which scripts refuse a body."""
    if type(error).__module__ == "sagemaker_inference.errors" and getattr(error, "status_code", 400) < 500:
        return True
    return hook == "input_fn" and isinstance(error, ValueError)


def _stands_in(context: Any) -> bool:
    return isinstance(context, Context) and context.host.stock_image


def _finish(output: Any, context: Any) -> Any:
    """Ends a toolkit's request. Our own hosts take the output or the error as it is."""
    if context is None and isinstance(output, SagegenError):
        raise output
    if context is not None and call_of(context).untold_warnings:
        _tell_of_warnings(context)
    if _stands_in(context) and isinstance(output, tuple):
        return list(output)  # that toolkit sends even (body, content type) as an array, and clients parse it
    if context is None or isinstance(context, Context):
        return output
    if isinstance(output, str | bytes) and (size := len(as_bytes(output))) > _max_toolkit_response():
        output = GenerationError(
            f"The response has {size:,} bytes, over the toolkit's limit of {_max_toolkit_response():,}. "
            "Send fewer records, or leave out details and the full text."
        )
    if not isinstance(output, SagegenError):
        log_request(call_of(context), 200, None)
        return output
    log_request(call_of(context), output.status, output.error_type)
    # The phrase must be fixed ASCII, or the worker dies.
    context.set_response_status(code=output.status, phrase=HTTPStatus(output.status).phrase)
    for name, value in error_headers(output).items():
        context.set_response_header(0, name, value)
    return encode_error(output)


def _tell_of_warnings(context: Any) -> None:
    """The body is the script's, so this takes the one header that SageMaker passes on, if it is free."""
    if attributes.HEADER not in map(str.lower, context.get_response_headers(0)):
        context.set_response_header(0, attributes.HEADER, _UNTOLD_WARNINGS)


def _max_toolkit_response() -> int:
    """One byte more kills the worker."""
    size = os.environ.get("MMS_MAX_RESPONSE_SIZE") or os.environ.get("TS_MAX_RESPONSE_SIZE") or ""
    return int(size) if size.isdecimal() else 6_553_500


def _with_context(name: str, hook: Hook) -> Hook:
    """As in the toolkits, a hook gets the context when it has exactly one more parameter."""
    if name not in _ARGUMENTS:
        raise LoadError(f"{name} is not the name of a hook. They are {', '.join(_ARGUMENTS)}.")
    if not callable(hook):
        raise LoadError(f"{name} in inference.py must be a function; it is a {type(hook).__name__}.")
    signature = inspect.signature(hook)
    count = _ARGUMENTS[name]
    takes_context = len(signature.parameters) == count + 1 and _accepts(signature, count + 1)
    if not takes_context and not _accepts(signature, count):
        raise LoadError(
            f"{name}{signature} must take {count} arguments, and may take the context after them."
        )

    def call(*arguments: Any, context: Any) -> Any:
        return hook(*arguments, context) if takes_context else hook(*arguments)

    return call


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
