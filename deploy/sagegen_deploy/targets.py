"""A model that runs elsewhere: behind a URL, or a SageMaker endpoint by its name."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urljoin

import urllib3

from sagegen.errors import NotReadyError, RequestError, SagegenError, SettingsError, quote
from sagegen.hooks.events import as_data
from sagegen.hooks.fingerprint import digest_of
from sagegen.parameters import ALIASES, normalize_key
from sagegen.protocol.sse import read_event_data
from sagegen.service.base import Answerer
from sagegen.service.ordered import answer_in_order
from sagegen.service.texts import text_key
from sagegen.settings import load_settings
from sagegen_deploy.aws.client import DeployError, explained
from sagegen_deploy.aws.client.answers import answer_error, decode_event
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied
from sagegen_deploy.aws.endpoint.adapters import components_of
from sagegen_deploy.aws.endpoint.description import no_such_endpoint, read_endpoint
from sagegen_deploy.aws.predictor import Endpoint

_TIMEOUT = urllib3.Timeout(connect=10, read=600)
_NO_MODEL = (403, 404, 405, 502, 504)  # these say nothing of the request itself
_NOT_UP = (502, 503, 504)
_MODEL_FACTS = ("model_id", "model_sha", "architecture", "precision", "adapters")  # of /info
_PROBE = "Hello"


@dataclass(frozen=True)
class Identity:
    """What a running model tells of itself."""

    parts: dict[str, str] = field(default_factory=dict)  # a digest each, by its name in a message
    checked: bool = False  # whether any other model would have other parts
    changing: bool = False  # two versions may be answering


def open_target(
    place: str, *, clients: int, region: str | None, profile: str | None
) -> "Endpoint | _UrlClient":
    """Returns a client of the model at `place`, a URL or an endpoint's name, for `clients` threads."""
    if place.lower().startswith(("http://", "https://")):
        if region or profile:
            raise RequestError("--region and --profile are for an endpoint's name; leave them out for a URL.")
        return _UrlClient(place, clients)
    if any(mark in place for mark in ":/."):
        raise RequestError(
            f"{quote(place)} is neither an endpoint's name nor a URL, which starts with http:// or https://."
        )
    return Endpoint(place, region=region, profile=profile)


class RemoteModel(Answerer):
    """A running model, as an `Answerer`. It is sent `max_batch_size` requests at once."""

    own_model = False

    def __init__(
        self, place: str, overrides: Mapping[str, Any], region: str | None, profile: str | None
    ) -> None:
        fixed = overrides.keys() - {"parameters", "max_batch_size"}
        if fixed:
            raise SettingsError(
                f"A running model keeps its own {min(fixed)}. Set only parameters.* and max_batch_size."
            )
        self.settings = load_settings(None, overrides)
        self._place = place
        self._parameters = dict(overrides.get("parameters", {}))
        self._target = open_target(
            place, clients=self.settings.max_batch_size, region=region, profile=profile
        )

    def answer(self, body: Any) -> Any:
        """Sends a body or a bare prompt, with each of the settings' parameters that it lacks."""
        if isinstance(body, str):
            body = {"inputs": body}
        if not isinstance(body, dict):
            raise RequestError(f"A record must be an object or a prompt; got {quote(body)}.")
        given_keys = list(body)
        if isinstance(body.get("parameters"), dict):
            given_keys += body["parameters"]
        given_names = set(map(_parameter_name, given_keys))
        defaults = {
            key: value for key, value in self._parameters.items() if _parameter_name(key) not in given_names
        }
        return self._send(defaults | body)

    def identity(self) -> "Identity":
        """Asks what runs there now, and returns that with a digest of the parameters that are sent."""
        if isinstance(self._target, _UrlClient):
            found = self._target.identity()
        else:
            found = _endpoint_identity(self._target)
        parts = found.parts | {"parameters": digest_of(self._parameters)}
        if not found.checked:
            parts["address"] = digest_of(self._place)
        return replace(found, parts=parts)

    def takes_chats(self) -> bool:
        """Returns whether a chat reaches a chat template there, by two requests for one token each.

        Each asks for its prompt back, which shows any hook that changes it or expects text.
        """
        chat = [{"role": "user", "content": _PROBE}]
        as_text = self._probe(_PROBE)
        if not str(as_text.get(text_key(as_text))).startswith(_PROBE):
            return False
        as_chat = self._probe(chat)
        echoed = as_chat.get(text_key(as_chat))
        if not isinstance(echoed, list) or echoed[:-1] != chat:
            return False
        if "details" not in as_chat or "details" not in as_text:
            return True  # vLLM, which refuses a chat when it has no template
        return bool(as_chat["details"]["input_length"] > as_text["details"]["input_length"])

    def _probe(self, inputs: object) -> dict[str, Any]:
        """Asks for one token and the prompt back, and returns the answer or the error as a record's line."""
        parameters = {"max_new_tokens": 1, "min_new_tokens": 0, "n": 1, "return_full_text": True}
        body = {"inputs": inputs, "parameters": parameters | {"details": True}}
        [line] = answer_in_order(self._send, [body], 1)
        if "details" in str(line.get("error")):  # vLLM has none
            [line] = answer_in_order(self._send, [{"inputs": inputs, "parameters": parameters}], 1)
        return line

    def _send(self, body: dict[str, Any]) -> Any:
        """Sends a body as it is, and returns the result or the stream's events."""
        try:
            if body.get("stream"):
                return self._target.events(body)
            return self._target.predict(body)
        except DeployError as error:  # it is no record's fault, so it ends the run
            raise NotReadyError(str(error)) from error

    def close(self) -> None:
        """Does nothing: the model runs on."""


def _parameter_name(key: str) -> str:
    """Returns the parameter that a key stands for, however it is spelled or aliased."""
    return ALIASES.get(normalize_key(key), normalize_key(key))


def _endpoint_identity(endpoint: Endpoint) -> Identity:
    """Returns an endpoint's version and added adapters. A caller who may only invoke learns nothing."""
    if endpoint._local_url:
        return _UrlClient(endpoint._local_url, clients=1).identity()
    account = endpoint._account
    with explained(), ignoring(is_denied):
        found = read_endpoint(account, endpoint.name) or no_such_endpoint(account, endpoint.name)
        adapters = {}
        if found.has_component:
            for name in components_of(account, endpoint.name).keys() - {endpoint.name}:
                component = account.describe("InferenceComponent", name)
                adapters[name] = component.get("Specification", {}).get("Container")
        changing = found.heading_for != found.config
        version = digest_of([account.region, found.version, changing])
        parts = {"endpoint's version": version, "adapters": digest_of(adapters)}
        return Identity(parts, checked=True, changing=changing)
    return Identity()


class _UrlClient:
    """A client of a server at a URL, with the same `predict` and `events` as an `Endpoint`."""

    def __init__(self, url: str, clients: int) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except ValueError:
            raise RequestError(f"{quote(url)} is not a valid URL.") from None
        self._url = url
        if parts.path in (None, "/"):
            self._url = parts._replace(path="/invocations").url
        headers = {"Content-Type": "application/json"}
        key = os.environ.get("SAGEGEN_API_KEY", "").strip()
        if key:
            headers["Authorization"] = f"Bearer {key}"
        # Connections are kept, so that handshakes are not measured. A retry would hide a failure.
        self._pool = urllib3.PoolManager(maxsize=clients, headers=headers, timeout=_TIMEOUT, retries=False)

    def predict(self, body: Mapping[str, Any]) -> Any:
        """Posts a body, and returns the answer as JSON data, or as text when it is no JSON."""
        with self._post(body) as response:
            return as_data(response.data)

    def events(self, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Posts a body as a request for a stream, and yields its events as they arrive."""
        with self._post({**body, "stream": True}) as response:
            parts = response.stream(decode_content=True)
            # Any server may be here, with fields of its own. A page that is no stream gives no events.
            for data in read_event_data(parts, self._url, strict=False):
                yield decode_event(data)

    def identity(self) -> Identity:
        """Returns the server's fingerprint. An older sagegen, and TGI, give only some facts of /info."""
        fingerprint = self._get("fingerprint")
        if "weights" in fingerprint:
            return Identity({part: str(digest) for part, digest in fingerprint.items()}, checked=True)
        info = self._get("info")
        return Identity({"server's model": digest_of([info.get(key) for key in _MODEL_FACTS])})

    def _get(self, route: str) -> dict[str, Any]:
        """Returns the JSON object at a route beside the one that generates, or `{}` if there is none."""
        url = urljoin(self._url, route)
        try:
            response = self._pool.request("GET", url)
        except urllib3.exceptions.HTTPError as error:
            raise self._no_answer(error) from error
        if response.status in _NOT_UP:
            raise NotReadyError(f"{url} answered {response.status}: {quote(as_data(response.data))}")
        content = as_data(response.data)
        if response.status != 200 or not isinstance(content, dict):
            return {}
        return content

    def _no_answer(self, error: Exception) -> NotReadyError:
        """Returns the error for a connection that failed or timed out."""
        return NotReadyError(f"No answer from {self._url}: {error.__cause__ or error}")

    @contextmanager
    def _post(self, body: Mapping[str, Any]) -> Iterator[urllib3.BaseHTTPResponse]:
        """Posts a body, and gives the unread response to a `with` block. Any status but 200 raises."""
        try:
            response = self._pool.request(
                "POST", self._url, body=json.dumps(body).encode(), preload_content=False
            )
            if response.status != 200:
                raise self._refusal(response)
            yield response
        except urllib3.exceptions.HTTPError as error:
            raise self._no_answer(error) from error

    def _refusal(self, response: urllib3.BaseHTTPResponse) -> SagegenError:
        """Returns the error for a status other than 200. It is NotReadyError if no request would succeed."""
        if response.status == 401:
            return NotReadyError(f"{self._url} wants an API key. Set SAGEGEN_API_KEY to the right one.")
        message = f"{self._url} answered {response.status}: {response.data.decode(errors='replace')[:2000]}"
        if response.status in _NO_MODEL:
            return NotReadyError(message)
        return answer_error(response.status, message)
