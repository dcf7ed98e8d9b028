"""The tokenizer's routes, in vLLM's shapes, for clients such as lm-evaluation-harness."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, cast

from fastapi import APIRouter, Request, Response

from sagegen.errors import NotFoundError
from sagegen.protocol import decode, media
from sagegen.protocol.bodies.tokenizer import DetokenizeBody, TokenizeBody
from sagegen.protocol.encode import encode
from sagegen.protocol.limits import MEGABYTE
from sagegen.server.app_state import AppState
from sagegen.server.bodies import read_body
from sagegen.server.openapi import body_schema, schema_of

if TYPE_CHECKING:
    from sagegen.service.local import LocalService

_THREADS = 2  # more would take the engine's cores, and each holds a large text's tokens


def tokenizer_routes(state: AppState) -> APIRouter:
    """Returns the routes /tokenize, /detokenize and /tokenizer_info."""
    router = APIRouter(tags=["tokenizer"])
    threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="sagegen-tokenizer")
    text_or_chat = {"anyOf": [schema_of(TokenizeBody), body_schema("messages")]}
    tokenize_page = _describe_body(text_or_chat, example={"prompt": "Hello", "add_special_tokens": False})
    detokenize_page = _describe_body(schema_of(DetokenizeBody), example={"tokens": [1, 2, 3]})

    def ready_service() -> "LocalService":
        """Returns the service, or raises if it is not ready or a script has its own model."""
        service = state.ready().service
        if service is None:
            raise NotFoundError("This script loads a model of its own, so sagegen has no tokenizer to offer.")
        return cast("LocalService", service)  # this server has no other kind

    async def answer(request: Request, work: Callable[[Any], Any]) -> Response:
        """Reads the body, and responds with what `work` makes of it on one of the tokenizer's threads."""
        body = await read_body(request, MEGABYTE, state.large_uploads)
        content_type = request.headers.get("content-type")
        text = await state.in_thread(threads, lambda: encode(work(decode(body, content_type))))
        return Response(text, media_type=media.JSON)

    @router.post("/tokenize", openapi_extra=tokenize_page)
    async def tokenize(request: Request) -> Response:
        """Returns the token ids of a `prompt`, or of `messages` in the chat template."""
        return await answer(request, ready_service().tokenize)

    @router.post("/detokenize", openapi_extra=detokenize_page)
    async def detokenize(request: Request) -> Response:
        """Returns the text of `tokens`."""
        return await answer(request, ready_service().detokenize)

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """Returns the special tokens and the chat template."""
        return Response(encode(ready_service().tokenizer_info()), media_type=media.JSON)

    return router


def _describe_body(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route that takes this JSON body."""
    return {"requestBody": {"content": {media.JSON: {"schema": schema, "example": example}}}}
