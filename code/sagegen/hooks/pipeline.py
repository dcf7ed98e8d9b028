"""Runs a model's hooks where no toolkit does: in the server, in `handler.py` and on the command line."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sagegen.errors import GenerationError, OverloadedError, RequestError, SagegenError, SettingsError
from sagegen.hooks.context import Context
from sagegen.hooks.fingerprint import Fingerprint
from sagegen.hooks.script import Script, find_script
from sagegen.hooks.toolkit_adapter import as_bytes, blaming
from sagegen.protocol import media
from sagegen.protocol.encode import END_OF_OPENAI_STREAM
from sagegen.protocol.json_text import dumps
from sagegen.protocol.shapes import expand
from sagegen.service.base import Answerer, Service
from sagegen.service.call import Call, current_call
from sagegen.service.stream import Stream

_END = object()


class HookedModel(Answerer):
    """A model behind its script: the one in `code`, else the model's own, else our hooks."""

    def __init__(
        self, model: str | Path | Script, *, overrides: Mapping[str, Any] = {}, code: Path | None = None
    ) -> None:
        script = model if isinstance(model, Script) else find_script(model, overrides, code)
        self.host = script.host
        self.fingerprint = Fingerprint(script)
        self._hooks = script.import_hooks()
        self._model = self._hooks.model_fn(str(self.host.model_dir), Context(self.host))
        self.service = self._model if isinstance(self._model, Service) else None
        self.settings = self.service.settings if self.service else script.source.settings
        self.own_model = self.service is None  # then its bodies are the script's own too
        self.concurrency = self.service.info.max_batch_size if self.service else 1

    def respond(
        self,
        body: bytes,
        content_type: str | None,
        accept: str | None,
        context: Context,
        *,
        stream: bool = False,
    ) -> bytes | Iterator[bytes]:
        """One request through all the hooks. Raises SagegenError, and so may a stream.

        `stream` asks for a stream whatever the body says. The content type is left in `context`.
        """
        accept = media.JSON if accept in (None, "", "*/*") else accept
        with self._exclusive(context.call):
            output = self._run(_as_toolkits_pass(body, content_type), content_type, accept, context, stream)
        if isinstance(output, SagegenError):
            raise output
        if isinstance(output, tuple) and len(output) == 2:
            context.set_response_content_type(0, output[1])
        context.response_headers.setdefault("content-type", _content_type(accept))
        if isinstance(output, Stream) and not self._hooks.own.keys() & {"output_fn", "transform_fn"}:
            return output  # encoded already
        if isinstance(output, Iterator):
            return self._chunks(output, context.call)
        with blaming("output_fn", self.settings):
            return as_bytes(output)

    def _run(
        self, body: Any, content_type: str | None, accept: str | None, context: Context, stream: bool
    ) -> Any:
        hooks = self._hooks
        model = self._model
        if "transform_fn" in hooks.own:
            return hooks.transform_fn(model, body, content_type, accept, context)
        if "output_fn" not in hooks.own:
            media.response_type(accept)  # no need to generate what cannot be sent
        data = hooks.input_fn(body, content_type, context)
        if stream and "predict_fn" not in hooks.own:
            data = expand(data, self.settings)
        if stream and isinstance(data, dict):
            data = data | {"stream": True}
        return hooks.output_fn(hooks.predict_fn(data, model, context), accept, context)

    def _chunks(self, output: Iterator[Any], call: Call) -> Iterator[bytes]:
        """A script's generator runs only now, so it needs the lock again, and the call at each step."""
        on_its_thread = self.host.on_main_thread if self.own_model else None
        with self._exclusive(call, stream=True), blaming("A hook of the stream", self.settings):
            while True:
                with call.current():
                    chunk = on_its_thread(next, output, _END) if on_its_thread else next(output, _END)
                if chunk is _END:
                    return
                yield as_bytes(chunk)

    @contextmanager
    def _exclusive(self, call: Call, *, stream: bool = False) -> Iterator[None]:
        """A script with its own model was written for one request at a time, in all of its hooks."""
        if self.service:
            yield
            return
        seconds = call.seconds_left(self.settings, stream=stream)
        if not self._hooks.model_lock.acquire(timeout=-1 if seconds is None else seconds):
            raise OverloadedError(
                "The request's time ran out while it waited for the model. Try again later."
            )
        try:
            if call.cancelled:
                raise GenerationError("The request was cancelled while it waited for the model.")
            yield
        finally:
            self._hooks.model_lock.release()

    def send(self, body: Any, call: Call) -> bytes | Iterator[bytes]:
        """`respond`, for a body that is JSON data already."""
        try:
            text = dumps(body)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The request must be JSON data: {error}.") from None
        context = Context(self.host, call)
        output = self.respond(text.encode(), media.JSON, media.JSON, context)
        if context.status >= 400:  # the script set it itself, and there is no response here to carry it
            reason = (output if isinstance(output, bytes) else b"".join(output)).decode(errors="replace")
            raise (RequestError if context.status < 500 else GenerationError)(reason.strip())
        return output

    def invoke(self, body: Any) -> Any:
        """`answer`, for a host that cannot stream: it has an endpoint's time-out, and events are one text."""
        if self.settings.api_key is not None:
            raise SettingsError(
                "api_key is set, but this host gives a handler no headers to check. Unset it, and protect "
                "the endpoint with the host's own tokens."
            )
        output = self.send(body, Call(hosted=True))
        return as_data(output) if isinstance(output, bytes) else b"".join(output).decode()

    def answer(self, body: Any) -> Any:
        output = self.send(body, current_call())
        if isinstance(output, bytes):
            return as_data(output)
        events = (chunk for chunk in output if chunk != END_OF_OPENAI_STREAM.encode())
        return (as_data(chunk.removeprefix(b"data: ")) for chunk in events)

    def close(self) -> None:
        if self.service:
            self.service.close()


def as_data(output: bytes) -> Any:
    """A response as JSON data, or as text when it is no JSON."""
    try:
        return json.loads(output)
    except ValueError:
        return output.decode(errors="replace")


def _as_toolkits_pass(body: bytes, content_type: str | None) -> str | bytes:
    """Scripts expect text for exactly these two types, and bytes otherwise."""
    if content_type in (media.JSON, media.CSV) and b"\0" not in body:
        with suppress(UnicodeDecodeError):
            return body.decode()
    return body


def _content_type(accept: str | None) -> str:
    """A script's output_fn may serve types that ours does not; like the toolkits, take it at its word."""
    try:
        return media.response_type(accept)
    except RequestError:
        return (accept or media.JSON).partition(",")[0].strip()
