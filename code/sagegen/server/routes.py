"""The routes. All are coroutines that never wait for the model, so `/ping` answers under any load."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from sagegen.errors import NotFoundError, SagegenError, quote
from sagegen.hooks.api_key import check_key
from sagegen.hooks.fingerprint import digest_of
from sagegen.protocol import limits, media
from sagegen.protocol.encode import encode
from sagegen.server import dialects
from sagegen.server.adapter_routes import adapter_routes
from sagegen.server.app_state import AppState
from sagegen.server.exchange import Exchange
from sagegen.server.openapi import describe
from sagegen.server.tokenizer_routes import tokenizer_routes
from sagegen.version import __version__

_ANY_SHAPE = ("inputs", "ask", "messages", "prompt")
_GENERATION = (
    ("/invocations", dialects.Dialect(), "SageMaker's container route", _ANY_SHAPE),
    ("/endpoints/{name}/invocations", dialects.Runtime(), "InvokeEndpoint", _ANY_SHAPE),
    (
        "/endpoints/{name}/invocations-response-stream",
        dialects.RuntimeStream(),
        "InvokeEndpointWithResponseStream",
        _ANY_SHAPE,
    ),
    ("/invocations-response-stream", dialects.RuntimeStream(), "The same, without a name", _ANY_SHAPE),
    ("/", dialects.Dialect(), "TGI: a list, or a stream", ("inputs",)),
    ("/generate", dialects.Generate(), "TGI: one object", ("inputs",)),
    ("/generate_stream", dialects.Dialect(always_streams=True), "TGI: a stream", ("inputs",)),
    ("/v1/chat/completions", dialects.Dialect(openai_errors=True), "OpenAI: chat", ("messages",)),
    ("/v1/completions", dialects.Dialect(openai_errors=True), "OpenAI: completion", ("prompt",)),
    (
        "/endpoints/{name}/openai/v1/chat/completions",
        dialects.Dialect(openai_errors=True),
        "SageMaker's OpenAI route",
        ("messages",),
    ),
    (
        "/endpoints/{name}/inference-components/{component}/openai/v1/chat/completions",
        dialects.Dialect(openai_errors=True),
        "The same, for an inference component",
        ("messages",),
    ),
)
_IN_PATH = {"name": "Any name.", "component": "An adapter's name, or the endpoint's for the base."}


class MethodError(SagegenError):
    status = 405
    error_type = "method_not_allowed"


def build_asgi_app(state: AppState) -> ASGIApp:
    """Serves `build_app`'s routes. Generation skips FastAPI's layers, which would each wrap every write."""
    app = build_app(state)
    direct = [
        Route(path, _generation(path, dialect, state), methods=["POST"]) for path, dialect, *_ in _GENERATION
    ]

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        for route in direct:
            match, found = route.matches(scope)
            if match is Match.FULL:
                exchange = await route.endpoint(Request({**scope, **found}, receive))
                await exchange(scope, receive, send)
                return
        await app(scope, receive, send)

    return dispatch


def build_app(state: AppState) -> FastAPI:
    """Every route. Those that generate are here for the OpenAPI page, and to refuse other methods."""
    # The documentation's routes are added below, behind the API key.
    app = FastAPI(title="sagegen", version=__version__, openapi_url=None, redirect_slashes=False)
    app.add_exception_handler(SagegenError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(ClientDisconnect, _to_nobody)
    for path, dialect, summary, shapes in _GENERATION:
        names = [
            {"name": key, "in": "path", "required": True, "description": text, "schema": {"type": "string"}}
            for key, text in _IN_PATH.items()
            if f"{{{key}}}" in path
        ]
        extra = describe(*shapes) | ({"parameters": names} if names else {})
        route = app.post(path, summary=summary, tags=["generation"], openapi_extra=extra)
        route(_generation(path, dialect, state))

    @app.get("/ping", tags=["health"])
    @app.post("/ping", include_in_schema=False)
    @app.get("/health", tags=["health"])
    async def health() -> Response:
        """200 once a real generation has worked; 503 before that, and when the engine is dead or stuck."""
        state.ready()
        return _json({"status": "ok"})

    async def guard(request: Request) -> None:
        check_key(request.headers, state.settings)

    for router in (_facts(app, state), adapter_routes(state), tokenizer_routes(state)):
        app.include_router(router, dependencies=[Depends(guard)])
    return app


def _generation(path: str, dialect: dialects.Dialect, state: AppState) -> Callable[[Request], Any]:
    async def generate(request: Request) -> Response:
        return Exchange(request, path, dialect, state)

    return generate


def _facts(app: FastAPI, state: AppState) -> APIRouter:
    router = APIRouter(tags=["facts"])
    started = int(time.time())

    def models() -> list[dict[str, Any]]:
        state.ready()
        names = (state.name, *(state.service.info.adapters if state.service else ()))
        return [{"id": name, "object": "model", "created": started, "owned_by": "sagegen"} for name in names]

    @router.get("/info")
    async def info() -> Response:
        """What was loaded and how it runs."""
        state.ready()
        engine = asdict(state.service.info) if state.service else {}
        return _json(
            {"model_id": state.name, "version": __version__, **engine, "max_queue": state.settings.max_queue}
        )

    @router.get("/fingerprint")
    async def fingerprint() -> Response:
        """Digests of all that decides the answers. The first request reads the weights."""
        model = state.ready()
        parts = await asyncio.to_thread(lambda: model.fingerprint.parts)
        added = state.service.info.added_adapters if state.service else ()
        return _json(parts | {"added adapters": digest_of(added)})

    @router.get("/execution-parameters")
    async def execution_parameters() -> Response:
        """For Batch Transform. One record a request lets each join the batch, with a time-out of its own."""
        # A GPU's own batch size may be larger than the setting, but would shrink the largest record.
        rows = min(state.ready().concurrency, state.settings.max_batch_size)
        concurrency = min(rows, limits.MAX_BATCH_BYTES // limits.MEGABYTE)
        payload = min(limits.MAX_BODY_BYTES, limits.MAX_BATCH_BYTES // concurrency) // limits.MEGABYTE
        return _json(
            {
                "MaxConcurrentTransforms": concurrency,
                "BatchStrategy": "SINGLE_RECORD",
                "MaxPayloadInMB": payload,
            }
        )

    @router.get("/v1/models")
    async def list_models() -> Response:
        """The model and its adapters."""
        return _json({"object": "list", "data": models()})

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        if found := [model for model in models() if model["id"] == name]:
            return _json(found[0])
        raise NotFoundError(f"There is no model {quote(name)}. /v1/models lists them.")

    @router.get("/metrics")
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(state.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/openapi.json", include_in_schema=False)
    async def schema() -> Response:
        return _json(app.openapi())

    @router.get("/docs", include_in_schema=False)
    async def page() -> Response:
        return get_swagger_ui_html(openapi_url="openapi.json", title="sagegen")

    return router


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    headers = getattr(error, "headers", None) or {}
    if not isinstance(error, SagegenError):
        wrong = MethodError if "Allow" in headers else NotFoundError
        error = wrong(f"There is no route {request.method} {quote(path)}. /docs lists the routes.")
    reply = dialects.Dialect(openai_errors=path.startswith("/v1/") or "/openai/v1/" in path).error(error)
    return Response(reply.body, reply.status, reply.headers | headers)


async def _to_nobody(request: Request, error: Exception) -> Response:
    """The client has left in the middle of its body, which is no fault to log."""
    return Response(status_code=400)


def _json(value: Any) -> Response:
    return Response(encode(value), media_type=media.JSON)
