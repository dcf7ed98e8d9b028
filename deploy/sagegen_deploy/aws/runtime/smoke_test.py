"""The requests that prove a model and each of its adapters. They raise one of ANSWER_ERRORS."""

from collections.abc import Iterable, Mapping
from functools import partial

from sagegen.errors import CANNOT_READ, NotReadyError, OverloadedError, RequestError
from sagegen.protocol import attributes
from sagegen.settings.task import NEEDS_LANGUAGES
from sagegen_deploy.aws.client.waiting import retry
from sagegen_deploy.aws.model.environment import batching_warning, fallback_warning
from sagegen_deploy.aws.runtime.invoke import ANSWER_ERRORS, TEST_BODY, Answer, Route, with_adapter
from sagegen_deploy.terminal import console, harmless


def try_model(route: Route, body: object, variables: Mapping[str, str], patience: int) -> bool:
    """Whether the toolkit answered in place of sagegen's server.

    `body` is None for the default one, and `variables` are the container's.
    """
    said = _ask(route, TEST_BODY if body is None else body, patience, "A test request").attributes
    if not said.startswith(attributes.ANSWER):
        console.print(
            "This answer cannot say which server, device and kernels gave it. They are logged at the start: "
            f"`sagegen logs {route.name} --lines 1000 {route.account.flags}`."
        )
        return False
    console.print(f"Served by: {harmless(said.removeprefix(attributes.ANSWER))}")
    fell_back = fallback_warning(variables, said)
    if warning := fell_back or batching_warning(variables, said):
        console.print(warning, style="yellow")
    return bool(fell_back)


def try_adapters(route: Route, body: object, adapters: Iterable[str], patience: int) -> None:
    body = TEST_BODY if body is None else body
    for adapter in adapters:
        if not isinstance(body, dict):
            console.print(f"The adapter {harmless(adapter)} was not tested: only a JSON object can name it.")
            continue
        try:
            _ask(route, with_adapter(body, adapter), patience, f"A test of the adapter {harmless(adapter)}")
        except ANSWER_ERRORS as error:
            raise type(error)(f"With the adapter {adapter}: {error}") from error


def _ask(route: Route, body: object, patience: int, what: str) -> Answer:
    """An endpoint that is busy, or whose workers are still loading a large model, gets more time."""
    ask = partial(route.send, patience=patience, CustomAttributes=attributes.QUESTION)

    def send() -> Answer:
        try:
            return ask(body)
        except RequestError as error:
            ours = isinstance(body, dict) and body.get("inputs") == TEST_BODY["inputs"] and body
            if ours and NEEDS_LANGUAGES in str(error):
                # Only the tokenizer knows its languages, and any first token proves that the model generates.
                return ask(ours | {"forced_bos_token_id": 0})
            if ours and CANNOT_READ in str(error):
                # Its vocabulary has no English. Only an engine that has generated at its start says so.
                return Answer(str(error).encode())
            raise

    with console.status("Sending a test request"):
        answer = retry(
            send,
            on=lambda error: isinstance(error, NotReadyError | OverloadedError),
            seconds=patience,
        )
    console.print(f"{what} was answered: {harmless(answer.body.decode(errors='replace').strip()[:200])}")
    return answer
