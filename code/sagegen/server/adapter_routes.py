"""The routes by which SageMaker attaches an adapter's inference component to its base's container."""

import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from sagegen.errors import AdapterError, SagegenError, UnreadableBodyError, explain, quote
from sagegen.hooks.context import OWN_MODEL
from sagegen.protocol import media
from sagegen.protocol.encode import encode
from sagegen.server.app_state import AppState
from sagegen.server.bodies import SMALL_BODY_BYTES, read_body
from sagegen.server.openapi import schema_of
from sagegen.service.base import Service

logger = logging.getLogger(__name__)

_ALIAS_HEADER = "x-amzn-sagemaker-adapter-alias"  # as in AWS's own containers, only the answer uses it
# Keys that ask for something other than the folder's adapter as it was trained.
_CHANGES_THE_ADAPTER = re.compile(r"scal|weight|alpha|rank|revision|folder|template|task", re.IGNORECASE)
_OBJECT = TypeAdapter(dict[str, Any])


class Registration(BaseModel):
    """An adapter to add. SageMaker sends these in the query, and a JSON body works too."""

    model_config = ConfigDict(extra="allow")  # what SageMaker may add one day must not stop an endpoint

    name: str = Field(min_length=1, description="What requests will call it.")
    src: str = Field(min_length=1, description="A folder on the server.")
    preload: bool = Field(True, description="Changes nothing: every adapter is loaded at once.")
    pin: bool = Field(False, description="Changes nothing: no adapter is evicted.")


def adapter_routes(state: AppState) -> APIRouter:
    """Returns the routes that add and remove an adapter."""
    router = APIRouter(tags=["adapters"])
    thread = ThreadPoolExecutor(1, thread_name_prefix="sagegen-adapters")  # one is added at a time
    schema = {"content": {media.JSON: {"schema": schema_of(Registration)}}}

    def ready_service() -> Service:
        """Returns the service, or raises if it is not ready or a script has its own model."""
        service = state.ready().service
        if service is None:
            raise AdapterError(OWN_MODEL)
        return service

    @router.post("/adapters", openapi_extra={"requestBody": schema})
    async def add_adapter(request: Request) -> Response:
        """Loads a LoRA while requests run. A refusal names its cause and changes nothing."""
        try:
            service = ready_service()
            body = await read_body(request, SMALL_BODY_BYTES, state.large_uploads)
            registration = read_registration(request.query_params, body)
            await state.in_thread(thread, partial(service.add_adapter, registration.name, registration.src))
        except SagegenError as error:  # SageMaker's caller may never see this answer
            logger.warning("An adapter was refused: %r", str(error))
            raise
        return _confirmation(request, registration.name, "registered")

    @router.delete("/adapters/{name:path}")
    async def remove_adapter(name: str, request: Request) -> Response:
        """Removes an adapter that was added. Its running requests finish."""
        ready_service().remove_adapter(name)
        return _confirmation(request, name, "unregistered")

    return router


def read_registration(query: Mapping[str, str], body: bytes) -> Registration:
    """Validates the query and the JSON body as one. Raises UnreadableBodyError."""
    try:
        fields: dict[str, Any] = _OBJECT.validate_json(body) if body.strip() else {}
        registration = Registration.model_validate({**query, **fields})
    except ValidationError as error:
        raise UnreadableBodyError(f"Send name and src, in the query or as JSON. {explain(error)}") from None
    for key in registration.model_extra or ():
        if _CHANGES_THE_ADAPTER.search(key):
            raise UnreadableBodyError(
                f"{quote(key)} would have no effect: an adapter is served as its folder has it. Leave the "
                "key out, and change the folder."
            )
    if registration.model_extra:
        logger.warning("Ignored unknown keys: %s.", quote(list(registration.model_extra)))
    return registration


def _confirmation(request: Request, name: str, outcome: str) -> Response:
    """Returns the response that says what became of an adapter, by its alias if the request has one."""
    status = f"Adapter {request.headers.get(_ALIAS_HEADER) or name} {outcome}"
    return Response(encode({"status": status}), media_type=media.JSON)
