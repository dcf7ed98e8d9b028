"""The tokenizer's routes, in vLLM's shapes, for clients such as lm-evaluation-harness."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, cast

from fastapi import APIRouter, Request, Response

from sagegen.errors import NotFoundError
from sagegen.protocol import decode, media
from sagegen.protocol.encode import encode
from sagegen.protocol.limits import MEGABYTE
from sagegen.server.app_state import AppState
from sagegen.server.bodies import read_body

if TYPE_CHECKING:
    from sagegen.service.local import LocalService

_THREADS = 2  # more would take the engine's cores, and each holds a large text's tokens


def tokenizer_routes(state: AppState) -> APIRouter:
    router = APIRouter(tags=["tokenizer"])
    threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="sagegen-tokenizer")

    def service() -> "LocalService":
        if (found := state.ready().service) is None:
            raise NotFoundError("This script loads a model of its own, so sagegen has no tokenizer to offer.")
        return cast("LocalService", found)  # this server has no other kind

    def takes(example: dict[str, Any]) -> dict[str, Any]:
        return {"requestBody": {"content": {media.JSON: {"example": example}}}}

    async def answer(request: Request, work: Callable[[Any], Any]) -> Response:
        body = await read_body(request, MEGABYTE, state.large_uploads)
        content_type = request.headers.get("content-type")
        text = await state.in_thread(threads, lambda: encode(work(decode(body, content_type))))
        return Response(text, media_type=media.JSON)

    @router.post("/tokenize", openapi_extra=takes({"prompt": "Hello", "add_special_tokens": False}))
    async def tokenize(request: Request) -> Response:
        """The token ids of a `prompt`, or of `messages` in the chat template."""
        return await answer(request, service().tokenize)

    @router.post("/detokenize", openapi_extra=takes({"tokens": [1, 2, 3]}))
    async def detokenize(request: Request) -> Response:
        """The text of `tokens`."""
        return await answer(request, service().detokenize)

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """The special tokens and the chat template."""
        return Response(encode(service().tokenizer_info()), media_type=media.JSON)

    return router
