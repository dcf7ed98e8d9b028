"""One generation request. The event loop reads and writes, and a thread runs the hooks.

That thread never waits for the client. A stream that passes through no hook of a user's gives its thread
back at once, and the loop encodes its events.
"""

import asyncio
import re
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from typing import cast

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sagegen.errors import NotFoundError, NotReadyError, SagegenError, quote
from sagegen.hooks.context import Context
from sagegen.hooks.pipeline import HookedModel
from sagegen.protocol.attributes import ADAPTER_HEADER
from sagegen.protocol.limits import max_body_bytes
from sagegen.server.app_state import AppState
from sagegen.server.bodies import read_body
from sagegen.server.dialects import Dialect, Reply
from sagegen.service.api_key import check_key
from sagegen.service.call import Call
from sagegen.service.request_log import log_request
from sagegen.service.stream import Stream

_CLIENT_LEFT = 499  # nginx's status for it; only the log and the metrics see it
_ID_HEADERS = ("x-request-id", "x-amzn-sagemaker-inference-id")
_COMPONENT_HEADER = "x-amzn-sagemaker-inference-component"
_SAFE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_EVENTS_AT_ONCE = 256  # that the loop encodes for one stream before it turns to other work
_END = object()  # follows a stream's chunks


class Exchange(Response):
    """One generation request with its response, as an ASGI application.

    `_serve` reads the request, `_answer_on_thread` answers it on a thread, and `_send_response` writes the
    answer. In between, each chunk and then the outcome pass through `_enqueue`, on the loop.
    """

    def __init__(self, request: Request, route: str, dialect: Dialect, state: AppState) -> None:
        super().__init__()
        self._request = request
        self._route = route
        self._dialect = dialect
        self._state = state
        self._call = _new_call(request, dialect)
        self._loop = asyncio.get_running_loop()
        # Unbounded, so a client that stops reading holds no place.
        self._chunks: list[bytes] = []
        self._outcome: object = None  # what ends the response: a Reply, _END after a stream, or an error
        self._arrival: asyncio.Future[None] | None = None  # of either, while the sender waits for one
        self._stream: Iterator[bytes | None] | None = None  # the stream, while the loop reads it
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serves the request, sends any error, and logs and counts the request however it ends."""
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
                    await self._send_error(error)
        finally:
            self._outcome = _END  # an error's traceback leads back here, and holds the body
            self._state.aborters.discard(self._abort)
            self._call.cancel()
            log_request(self._call, status, error_type, self._route)
            self._state.record(self._call, self._route, status)

    async def _serve(self, receive: Receive) -> int:
        """Admits the request, starts its hooks on a thread and sends their answer. Returns the status."""
        check_key(self._request.headers, self._state.settings)
        model = self._state.ready()
        self._call.adapter = self._request.headers.get(ADAPTER_HEADER) or self._component_adapter(model)
        self._state.admission.check()  # a full server reads no body
        body = await read_body(self._request, max_body_bytes(), self._state.large_uploads)
        headers = cast(MutableMapping[str, str], self._request.headers.mutablecopy())
        context = Context(model.host, self._call, headers)
        self._state.admission.acquire()
        self._call.admitted = True
        self._state.thread_pool.submit(self._answer_on_thread, model, body, context)
        watcher = asyncio.create_task(self._watch_for_disconnect(receive))
        try:
            await self._send_response(context)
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

    def _answer_on_thread(self, model: HookedModel, body: bytes, context: Context) -> None:
        """Runs the hooks in the request's thread, and posts what they give to the loop."""
        content_type = self._request.headers.get("content-type")
        accept = self._request.headers.get(self._dialect.accept_header)
        outcome: object = _END
        try:
            output = model.respond(body, content_type, accept, context)
            if isinstance(output, bytes) or not self._dialect.can_stream or context.status != 200:
                outcome = self._whole_reply(output, context)
            elif isinstance(output, Stream):  # the loop reads it from here on, and frees its place
                self._stream = output.polled(self._wake)
                self._wake()
                return
            else:
                self._post_chunks(output)
        except BaseException as error:  # such as a script's sys.exit(); the client must still hear
            outcome = self._client_error(error)
        self._state.admission.release()  # first, or a client's next request could find its own place taken
        self._post(outcome)

    def _whole_reply(self, output: bytes | Iterator[bytes], context: Context) -> Reply:
        """Returns the hooks' output as one response. A stream is read to its end first."""
        body = output if isinstance(output, bytes) else b"".join(output)
        return self._dialect.wrap_reply(Reply(context.status, context.response_headers, body))

    def _post_chunks(self, chunks: Iterator[bytes]) -> None:
        """Reads a stream that runs the script's code, and posts each chunk, until the client leaves."""
        for chunk in chunks:
            if self._call.cancelled:
                return
            self._post(self._dialect.wrap_chunk(chunk))

    def _wake(self) -> None:
        """Has the loop poll the stream: at once for the first token, and with other streams for the rest."""
        if self._streaming:
            self._state.wakeups.add(self._loop, self._poll_stream)
        else:
            self._call_on_loop(self._poll_stream)

    def _poll_stream(self) -> None:
        """Encodes and enqueues the stream's events that have arrived. It runs on the loop."""
        if self._stream is None:
            return
        outcome: object = _END
        try:
            for count, chunk in enumerate(self._stream, 1):
                if chunk is None:
                    return
                self._enqueue(self._dialect.wrap_chunk(chunk))
                if count == _EVENTS_AT_ONCE:
                    self._loop.call_soon(self._poll_stream)
                    return
        except Exception as error:
            outcome = self._client_error(error)
        self._stream = None
        self._state.admission.release()
        self._enqueue(outcome)

    def _client_error(self, error: BaseException) -> SagegenError:
        """Returns the error that the client gets. An unforeseen one is logged with the request's id."""
        return self._state.client_error(error, f"Request {self._call.id}")

    def _post(self, item: object) -> None:
        """Has the loop enqueue a chunk or the outcome. Any thread may call this."""
        self._call_on_loop(partial(self._enqueue, item))

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        """Has the loop call `callback` soon. Any thread may call this."""
        with suppress(RuntimeError):  # the loop has closed, and the client is gone with it
            self._loop.call_soon_threadsafe(callback)

    def _enqueue(self, item: object) -> None:
        """Adds a stream's chunk, or the outcome, to what `_send_response` will send next."""
        if self._outcome is not None:
            return
        if isinstance(item, bytes):
            self._chunks.append(item)
        else:
            self._outcome = item
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _abort(self) -> None:
        """Ends the request with a 503, since the server is stopping."""
        self._post(
            NotReadyError("The server stopped before the answer was complete. Send the request again.")
        )

    async def _watch_for_disconnect(self, receive: Receive) -> None:
        """Waits until the client disconnects, and then cancels the request."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._enqueue(ClientDisconnect())
        self._call.cancel()

    async def _send_response(self, context: Context) -> None:
        """Sends what is enqueued, up to the outcome. Raises that if it is an error.

        A stream's status waits for its first chunk, so that an early failure has its own.
        """
        outcome = None
        while outcome is None:
            if not self._chunks and self._outcome is None:
                self._arrival = self._loop.create_future()
                await self._arrival
            outcome = self._outcome
            data = b"".join(self._chunks)  # all that has piled up goes out in one write
            self._chunks.clear()
            if isinstance(outcome, Reply):
                await self._send_reply(outcome)
                return
            if not self._streaming and (data or not isinstance(outcome, Exception)):
                await self._send_head(200, self._dialect.stream_headers(context.response_headers))
                self._streaming = True
            if self._streaming:
                await self._send_body(data, last=outcome is _END)
        if isinstance(outcome, Exception):
            raise outcome

    async def _send_error(self, error: SagegenError) -> None:
        """Cancels the request and sends `error`: as the response, or as the last chunk of a stream."""
        self._call.cancel()
        if self._streaming:
            await self._send_body(self._dialect.error_chunk(error), last=True)
        else:
            await self._send_reply(self._dialect.error_reply(error))

    async def _send_reply(self, reply: Reply) -> None:
        """Sends a response that is not a stream, with its length."""
        await self._send_head(reply.status, reply.headers | {"content-length": str(len(reply.body))})
        # Through a view, the transport copies what it cannot send at once only once.
        await self._send_body(memoryview(reply.body), last=True)

    async def _send_head(self, status: int, headers: dict[str, str]) -> None:
        """Sends the response's status and headers, with the request's id."""
        headers = headers | {"x-request-id": self._call.id}
        raw = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers.items()]
        await self._send_message({"type": "http.response.start", "status": status, "headers": raw})

    async def _send_body(self, data: bytes | memoryview, *, last: bool) -> None:
        """Sends a part of the response's body. `last` ends the response."""
        await self._send_message({"type": "http.response.body", "body": data, "more_body": not last})

    async def _send_message(self, message: Message) -> None:
        """Sends an ASGI message. Raises ClientDisconnect if the connection has broken."""
        try:
            await self._send(message)
        except OSError:
            raise ClientDisconnect from None


def _new_call(request: Request, dialect: Dialect) -> Call:
    """Returns a request's call, with what its route asks for, and the client's id for it if that is safe."""
    call = Call(
        hosted=True,
        can_stream=dialect.can_stream,
        always_streams=dialect.always_streams,
        wants_one_object=dialect.gives_one_object,
        endpoint=request.path_params.get("name"),
    )
    for header in _ID_HEADERS:
        request_id = request.headers.get(header, "")
        if _SAFE_ID.fullmatch(request_id):
            call.id = request_id
            break
    return call
