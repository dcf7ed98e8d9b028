"""The requests that prove a model and each of its adapters. They raise one of ANSWER_ERRORS."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

from sagegen.errors import CANNOT_READ, NotReadyError, OverloadedError, RequestError
from sagegen.protocol import attributes
from sagegen.settings.task import NEEDS_LANGUAGES
from sagegen_deploy.aws.client.waiting import retry
from sagegen_deploy.aws.runtime.invoke import ANSWER_ERRORS, TEST_BODY, Answer, Route, with_adapter
from sagegen_deploy.terminal import console, harmless


def try_model(route: Route, body: object, patience: int) -> Literal["as deployed", "fallback"]:
    """Sends a test request, and returns who answered: "fallback" is the toolkit, in place of our server.

    `body` is None for the default one.
    """
    body = TEST_BODY if body is None else body
    served_by = _ask(route, body, patience, "A test request").attributes
    if not served_by.startswith(attributes.ANSWER):
        console.print(
            "This answer cannot say which server, device and kernels gave it. They are logged at the start: "
            f"`sagegen logs {route.name} --lines 1000 {route.account.flags}`."
        )
        return "as deployed"
    if attributes.OWN_MODEL in served_by:  # what a script writes in its first request counts as set-up
        served_by = _ask(route, body, patience, "A second one").attributes
    console.print(f"Served by: {harmless(served_by.removeprefix(attributes.ANSWER))}")
    fallback_warning = route.container.fallback_warning(served_by)
    warning = fallback_warning or _script_warning(served_by)
    if warning:
        console.print(warning, style="yellow")
    return "fallback" if fallback_warning else "as deployed"


def try_adapters(route: Route, body: object, adapters: Iterable[str], patience: int) -> None:
    """Sends a test request to each of `adapters`. `body` is None for the default one."""
    body = TEST_BODY if body is None else body
    for adapter in adapters:
        if not isinstance(body, dict):
            console.print(f"The adapter {harmless(adapter)} was not tested: only a JSON object can name it.")
            continue
        try:
            _ask(route, with_adapter(body, adapter), patience, f"A test of the adapter {harmless(adapter)}")
        except ANSWER_ERRORS as error:
            raise type(error)(f"With the adapter {adapter}: {error}") from error


def _script_warning(served_by: str) -> str | None:
    """Returns a warning if `served_by`, a response's custom attributes, shows that requests take turns."""
    if attributes.server_in(served_by) != "sagegen":  # a toolkit's worker never batches a script's model
        return None
    if attributes.ONE_AT_A_TIME in served_by:
        problem = "Your script runs one request at a time"
    elif attributes.ON_TRANSFORMERS in served_by:
        problem = "Your script runs on transformers, wholly or in part, where requests take turns"
    else:
        return None
    return (
        f"{problem}. The line above says why. If that must stay, --server toolkit runs a worker for each "
        "copy that fits, and scales the endpoint by their number."
    )


def _ask(route: Route, body: object, patience: int, what: str) -> Answer:
    """Sends `body`, and prints the start of the answer under the name `what`.

    An endpoint that is busy, or whose workers are still loading a large model, gets `patience` seconds.
    """
    with console.status("Sending a test request"):
        answer = retry(
            partial(
                send_test, partial(route.send, patience=patience, CustomAttributes=attributes.QUESTION), body
            ),
            on=lambda error: isinstance(error, NotReadyError | OverloadedError),
            seconds=patience,
        )
    console.print(f"{what} was answered: {harmless(answer.body.decode(errors='replace').strip()[:200])}")
    return answer


def send_test(send: Callable[[object], Answer], body: object) -> Answer:
    """Sends `body` once. A model that works, but cannot take sagegen's own English prompt, passes too."""
    try:
        return send(body)
    except RequestError as error:
        if not isinstance(body, dict) or body.get("inputs") != TEST_BODY["inputs"]:
            raise
        if NEEDS_LANGUAGES in str(error):
            # Only the tokenizer knows its languages, and any first token proves that the model generates.
            return send(body | {"forced_bos_token_id": 0})
        if CANNOT_READ in str(error):
            # Its vocabulary has no English. Only an engine that has generated at its start says so.
            return Answer(str(error).encode())
        raise
