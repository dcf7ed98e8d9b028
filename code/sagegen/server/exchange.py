"""One generation request. The event loop reads and writes; a thread runs the hooks and never waits for it.

A stream that passes through no hook of a user's gives its thread back at once. The loop encodes its events.
"""

import asyncio
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sagegen.errors import NotFoundError, NotReadyError, SagegenError, quote
from sagegen.hooks.api_key import check_key
from sagegen.hooks.context import Context
from sagegen.hooks.pipeline import HookedModel
from sagegen.hooks.request_log import log_request
from sagegen.protocol.limits import max_body_bytes
from sagegen.protocol.parsed import ADAPTER_HEADER
from sagegen.server.app_state import AppState
from sagegen.server.bodies import read_body
from sagegen.server.dialects import Dialect, Reply
from sagegen.service.call import Call
from sagegen.service.stream import Stream

_CLIENT_LEFT = 499  # nginx's status for it; only the log and the metrics see it
_ID_HEADERS = ("x-request-id", "x-amzn-sagemaker-inference-id")
_COMPONENT_HEADER = "x-amzn-sagemaker-inference-component"
_SAFE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_EVENTS_AT_ONCE = 256  # that the loop encodes for one stream before it turns to other work
_END = object()  # follows a stream's chunks


class Exchange(Response):
    def __init__(self, request: Request, route: str, dialect: Dialect, state: AppState) -> None:
        super().__init__()
        self._request, self._route, self._dialect, self._state = request, route, dialect, state
        self._call = Call(hosted=True, can_stream=dialect.can_stream)
        self._call.endpoint = request.path_params.get("name")
        ids = (request.headers.get(name, "") for name in _ID_HEADERS)
        self._call.id = next(filter(_SAFE_ID.fullmatch, ids), self._call.id)
        self._loop = asyncio.get_running_loop()
        # Unbounded, so a client that stops reading holds no place.
        self._chunks: list[bytes] = []
        self._outcome: object = None  # what ends the response: a Reply, _END after a stream, or an error
        self._arrival: asyncio.Future[None] | None = None  # of either, while `_relay` waits for one
        self._stream: Iterator[bytes | None] | None = None  # the stream, while the loop reads it
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        status = _CLIENT_LEFT
        error_type = None
        self._state.aborters.add(self._abort)
        try:
            with suppress(ClientDisconnect):
                try:
                    status = await self._serve(receive)
                except SagegenError as error:
                    status = error.status
                    error_type = error.error_type
                    await self._fail(error)
        finally:
            self._outcome = _END  # an error's traceback leads back here, and holds the body
            self._state.aborters.discard(self._abort)
            self._call.cancel()
            log_request(self._call, status, error_type, self._route)
            self._state.record(self._call, self._route, status)

    async def _serve(self, receive: Receive) -> int:
        check_key(self._request.headers, self._state.settings)
        model = self._state.ready()
        self._call.adapter = self._request.headers.get(ADAPTER_HEADER) or self._component_adapter(model)
        self._state.admission.check()  # a full server reads no body
        body = await read_body(self._request, max_body_bytes(), self._state.large_uploads)
        context = Context(model.host, self._call, self._request.headers.mutablecopy())
        self._state.admission.acquire()
        self._call.admitted = True
        self._state.thread_pool.submit(self._work, model, body, context)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await self._relay(context)
        finally:
            watcher.cancel()
        return context.status

    def _component_adapter(self, model: HookedModel) -> str | None:
        """Returns the adapter that an inference component stands for, on the routes that are SageMaker's.

        The base's component has the endpoint's name or the model's, or any while there has been no adapter.
        """
        if not (model.service and self._route.startswith("/endpoints/")):
            return None
        info = model.service.info
        endpoint = self._request.path_params["name"]
        component = self._request.path_params.get("component") or self._request.headers.get(_COMPONENT_HEADER)
        if component in info.adapters:
            return component
        is_the_base = not component or component in (endpoint, info.name, model.settings.endpoint_name)
        if is_the_base or not (info.adapters or info.has_had_adapters):
            return None
        raise NotFoundError(
            f"There is no inference component {quote(component)}. The base's has the endpoint's name, "
            f"{quote(endpoint)}. The adapters are: {', '.join(info.adapters) or 'none'}."
        )

    def _work(self, model: HookedModel, body: bytes, context: Context) -> None:
        """Runs the hooks in the request's thread, and posts what they give."""
        content_type = self._request.headers.get("content-type")
        accept = self._request.headers.get(self._dialect.accept_header)
        outcome: object = _END
        try:
            output = model.respond(body, content_type, accept, context, stream=self._dialect.always_streams)
            if isinstance(output, bytes) or not self._dialect.can_stream or context.status != 200:
                whole = output if isinstance(output, bytes) else b"".join(output)
                outcome = self._dialect.whole(Reply(context.status, context.response_headers, whole))
            elif isinstance(output, Stream):
                self._stream = output.polled(self._wake)
                self._wake()
                return
            else:
                for chunk in output:
                    if self._call.cancelled:
                        break
                    self._post(self._dialect.chunk(chunk))
        except BaseException as error:  # such as a script's sys.exit(); the client must still hear
            outcome = self._explained(error)
        self._state.admission.release()  # first, or a client's next request could find its own place taken
        self._post(outcome)

    def _wake(self) -> None:
        """Has the loop `_poll`: at once for the first token, and with the other streams for the rest."""
        if self._streaming:
            self._state.wakeups.add(self._loop, self._poll)
        else:
            self._on_loop(self._poll)

    def _poll(self) -> None:
        """On the loop: takes the stream's events that have arrived."""
        if self._stream is None:
            return
        outcome: object = _END
        try:
            for count, chunk in enumerate(self._stream, 1):
                if chunk is None:
                    return
                self._accept(self._dialect.chunk(chunk))
                if count == _EVENTS_AT_ONCE:
                    self._loop.call_soon(self._poll)
                    return
        except Exception as error:
            outcome = self._explained(error)
        self._stream = None
        self._state.admission.release()
        self._accept(outcome)

    def _explained(self, error: BaseException) -> SagegenError:
        return self._state.explained(error, f"Request {self._call.id}")

    def _post(self, item: object) -> None:
        """`_accept`, from any thread."""
        self._on_loop(partial(self._accept, item))

    def _on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the client is gone with it
            self._loop.call_soon_threadsafe(callback)

    def _accept(self, item: object) -> None:
        """Hands `_relay` a stream's chunk, or the outcome."""
        if self._outcome is not None:
            return
        if isinstance(item, bytes):
            self._chunks.append(item)
        else:
            self._outcome = item
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _abort(self) -> None:
        self._post(
            NotReadyError("The server stopped before the answer was complete. Send the request again.")
        )

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._accept(ClientDisconnect())
        self._call.cancel()

    async def _relay(self, context: Context) -> None:
        """Sends what arrives. The status waits for the first chunk, so an early failure has its own."""
        outcome = None
        while outcome is None:
            if not self._chunks and self._outcome is None:
                self._arrival = self._loop.create_future()
                await self._arrival
            outcome = self._outcome
            data = b"".join(self._chunks)  # all that has piled up goes out in one write
            self._chunks.clear()
            if isinstance(outcome, Reply):
                await self._send_whole(outcome)
                return
            if not self._streaming and (data or not isinstance(outcome, Exception)):
                await self._start(200, self._dialect.stream_headers(context.response_headers))
                self._streaming = True
            if self._streaming:
                await self._write(data, last=outcome is _END)
        if isinstance(outcome, Exception):
            raise outcome

    async def _fail(self, error: SagegenError) -> None:
        self._call.cancel()
        if self._streaming:
            await self._write(self._dialect.late_error(error), last=True)
        else:
            await self._send_whole(self._dialect.error(error))

    async def _send_whole(self, reply: Reply) -> None:
        await self._start(reply.status, reply.headers | {"content-length": str(len(reply.body))})
        # Through a view, the transport copies what it cannot send at once only once.
        await self._write(memoryview(reply.body), last=True)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        headers = headers | {"x-request-id": self._call.id}
        raw = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers.items()]
        await self._deliver({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, data: bytes | memoryview, *, last: bool) -> None:
        await self._deliver({"type": "http.response.body", "body": data, "more_body": not last})

    async def _deliver(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:
            raise ClientDisconnect from None
