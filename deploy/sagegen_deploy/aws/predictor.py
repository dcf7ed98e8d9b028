"""`Endpoint`, which calls a deployed model as the sagemaker SDK's Predictor does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from sagegen.service.base import body_for
from sagegen.service.texts import text_key, text_pieces, texts_of
from sagegen_deploy.aws.arguments import check_name
from sagegen_deploy.aws.client import Account, DeployError, Json, explained
from sagegen_deploy.aws.client.answers import read_events
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.aws.endpoint import adapters
from sagegen_deploy.aws.endpoint.create_or_update import Deployment
from sagegen_deploy.aws.endpoint.delete import delete_all
from sagegen_deploy.aws.endpoint.description import no_such_endpoint, read_endpoint, variant_of
from sagegen_deploy.aws.endpoint.versions import recognise_container
from sagegen_deploy.aws.runtime import openai_route
from sagegen_deploy.aws.runtime.invoke import Route
from sagegen_deploy.aws.status import status_of

Messages = Sequence[Mapping[str, str]]


class Endpoint:
    """A SageMaker endpoint that serves a sagegen bundle, in any mode.

    A request that the endpoint refuses raises `sagegen.RequestError`. The end of a `with` statement
    deletes the endpoint only if the handle is from the `deploy` call that created it.
    """

    def __init__(self, name: str, *, region: str | None = None, profile: str | None = None) -> None:
        self.name = check_name(name)
        self._account = Account(region, profile)
        self.region = self._account.region
        self._created_at: datetime | None = None  # of the endpoint, if this handle's deployment created it

    def __repr__(self) -> str:
        return f"Endpoint({self.name!r}, region={self.region!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Deletes the endpoint, if this handle's own deployment created it."""
        if self._created_at is None:
            return
        with explained():
            found = self._account.describe("Endpoint", self.name)
        if not found or found["CreationTime"] == self._created_at:  # else someone has created another
            self.delete()

    def predict(self, inputs: str | Sequence[str] | Messages | Mapping[str, Any], **parameters: Any) -> Any:
        """Returns the new text for a prompt or a chat, or a list for several prompts or sequences.

        A dict is a whole body, in any shape that the endpoint takes, and gets its JSON answer as it is.
        Otherwise, an answer that a limit cut short, or a prompt that lost text, gives an AnswerWarning.
        """
        body = body_for(inputs, parameters)
        answer = self._route_for(body).send(body).body
        try:
            result = json.loads(answer)
        except ValueError:  # a script's own output_fn, or a stream that was asked for in the body
            return answer.decode()
        if isinstance(inputs, Mapping):
            return result
        return plain_answer(result, inputs)

    def stream(self, inputs: str | Messages, **parameters: Any) -> Iterator[str]:
        """Yields the new text piece by piece. From the toolkit, serverless or async, all come at the end."""
        return text_pieces(self.events(body_for(inputs, parameters)))

    @property
    def openai_url(self) -> str:
        """The `base_url` for OpenAI's client. Raises DeployError when that client cannot reach the model."""
        if self._local_url:
            return f"{self._local_url}/v1"
        with explained():
            route = self._described_route()
        reason = openai_route.obstacle(route)
        if reason:
            raise DeployError(f"OpenAI's client cannot reach {self.name}: {reason}.")
        return openai_route.base_url(route)

    def token(self, seconds: int = openai_route.TOKEN_SECONDS) -> str:
        """Returns a new bearer token. Give OpenAI's client this method as `api_key`, and none expires."""
        return openai_route.token(self._account, seconds)

    def status(self) -> Json:
        """Returns the facts that `sagegen status --json` prints."""
        with explained():
            return status_of(self._account, self.name)

    def delete(self) -> None:
        """Deletes the endpoint and all that sagegen made for it, and says what was kept."""
        with explained():
            delete_all(self._account, self.name).report_kept()

    def rollback(self, to: str | None = None, *, test_body: Any = None) -> None:
        """Goes back to the version before this one, or to the one whose id `status` gives."""
        with explained():
            Deployment.rollback(self._account, self.name, to, test_body).run()
        vars(self).pop("_route", None)

    def add_adapter(self, name: str, place: str | Path, *, test_body: Any = None) -> None:
        """Adds or replaces a LoRA adapter with no redeploy. Requests choose it with `adapter_id=name`."""
        with explained():
            adapters.add_adapter(self._account, self.name, name, place, test_body)

    def remove_adapter(self, name: str) -> None:
        """Removes an adapter that `add_adapter` added, and its archive in S3."""
        with explained():
            adapters.remove_adapter(self._account, self.name, name)

    def adapters(self) -> list[Json]:
        """Returns each adapter's name and status, and its inference component unless it is in the bundle."""
        with explained():
            return adapters.list_adapters(self._account, self.name)

    def events(self, body: Mapping[str, Any]) -> Iterator[Json]:
        """Asks for `body` as a stream, and yields its events."""
        yield from read_events(self._route_for(body).stream({**body, "stream": True}), self.name)

    @property
    def _local_url(self) -> str | None:
        """The address of `sagegen serve`, when requests go there and AWS is not to be asked."""
        url = self._account.client("sagemaker-runtime").meta.endpoint_url
        control_url = self._account.client("sagemaker").meta.endpoint_url
        is_local = url != control_url and urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        return url.rstrip("/") if is_local else None

    def _described_route(self) -> Route:
        """Returns the route that the endpoint's config and model call for, after describing both."""
        account = self._account
        found = read_endpoint(account, self.name) or no_such_endpoint(account, self.name)
        config = account.describe("EndpointConfig", found.config)
        serving = found.version if found.has_component else variant_of(config).get("ModelName")
        model = account.describe("Model", serving) if serving else {}
        return Route.to(account, self.name, config, recognise_container(model))

    def _route_for(self, body: Mapping[str, Any]) -> Route:
        """Returns the route for `body`, with its container looked up if the body has OpenAI's shape.

        A container that takes no other shape gives itself away by refusing one. In OpenAI's shape it would
        only pass over sagegen's keys.
        """
        route = self._route
        if body.keys() & {"messages", "prompt"} and not (route.container_known or self._local_url):
            with explained(), ignoring(is_denied):
                route.container = self._described_route().container
            route.container_known = True
        return route

    @cached_property
    def _route(self) -> Route:
        """The route by the endpoint's mode. It is real-time for `sagegen serve`, or if AWS will not say."""
        account = self._account
        route = Route(account, self.name)
        if self._local_url:
            return route
        with explained(), ignoring(is_denied):
            found = account.describe("Endpoint", self.name) or no_such_endpoint(account, self.name)
            route.queue = found.get("AsyncInferenceConfig")
            serverless = any(
                "CurrentServerlessConfig" in variant for variant in found.get("ProductionVariants", [])
            )
            route.streams = not route.queue and not serverless
        return route


def _unwrapped(sequences: object) -> object:
    """Returns the only item of a list of one, and anything else as it is."""
    if isinstance(sequences, list) and len(sequences) == 1:
        return sequences[0]
    return sequences


def handle_for(deployment: Deployment) -> Endpoint:
    """Returns the handle to the endpoint of a deployment that has run."""
    account = deployment.account
    endpoint = Endpoint(deployment.spec.name, region=account.region, profile=account.profile)
    endpoint._created_at = deployment.created_at
    return endpoint


def plain_answer(result: Any, inputs: str | Sequence[Any]) -> Any:
    """Returns the texts of the result for `inputs`, or its objects where they hold more than text."""
    sequences = [result] if isinstance(result, dict) else result  # a script may answer with one object
    if _has_only_texts(sequences):
        return texts_of(sequences, inputs, stacklevel=3)
    if not isinstance(result, list):
        return result
    if isinstance(inputs, str) or isinstance(inputs[0], Mapping):
        return _unwrapped(result)
    return [_unwrapped(group) for group in result]  # a causal model gives each prompt a list


def _has_only_texts(result: object) -> bool:
    """Whether a result holds nothing but texts: no details, and no form of a script's own."""
    if not isinstance(result, list) or not result:
        return False
    for item in result:
        is_text = isinstance(item, dict) and text_key(item) in item and "details" not in item
        if not is_text and not _has_only_texts(item):
            return False
    return True
