"""InvokeEndpoint, or its streaming or async form: one request, and the errors of its answer."""

import json
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from botocore.exceptions import ClientError

from sagegen.errors import GenerationError, NotReadyError, OverloadedError, RequestError
from sagegen_deploy.aws import containers
from sagegen_deploy.aws.client import (
    Account,
    ApiCall,
    DeployError,
    Json,
    explained,
    ignoring_missing,
    naming,
    s3,
)
from sagegen_deploy.aws.client.answers import answer_error
from sagegen_deploy.aws.client.exceptions import code, ignoring, is_callers, is_denied, reword
from sagegen_deploy.aws.client.waiting import polling, retry
from sagegen_deploy.aws.containers import Container
from sagegen_deploy.aws.containers.variables import LONGEST_REQUEST
from sagegen_deploy.terminal import console

TEST_BODY = {"inputs": "Hello", "parameters": {"max_new_tokens": 8}}
_JSON = {"ContentType": "application/json", "Accept": "application/json"}
_QUEUE_SECONDS = 1800  # long enough for an endpoint at zero to start an instance
_LONGEST_WAIT = _QUEUE_SECONDS + LONGEST_REQUEST


class NoAnswerError(DeployError):
    """SageMaker got no answer from the container."""


# What went wrong with the endpoint, as opposed to the caller's credentials or network.
ANSWER_ERRORS = (RequestError, OverloadedError, NotReadyError, GenerationError, NoAnswerError)


@dataclass(frozen=True)
class Answer:
    body: bytes
    attributes: str = ""  # the response's CustomAttributes; an async one has none


@dataclass
class Route:
    """How requests reach the model of the endpoint `name`."""

    account: Account
    name: str
    queue: Json | None = None  # an async endpoint's AsyncInferenceConfig
    streams: bool = True
    component: bool = False  # learnt from SageMaker's refusal, when the caller may not describe
    container: Container = containers.DEFAULT  # likewise, from the container's refusal of a shape
    container_known: bool = False  # the caller has described the model, or may not

    @classmethod
    def to(cls, account: Account, name: str, config: Json, container: Container) -> Self:
        """Returns the route to an endpoint with that config, whose model runs in `container`."""
        queue = config.get("AsyncInferenceConfig")
        variant = config.get("ProductionVariants", [{}])[0]
        return cls(
            account,
            name,
            queue=queue,
            streams=not queue and "ServerlessConfig" not in variant,
            component="ExecutionRoleArn" in config,
            container=container,
        )

    def send(self, body: object, patience: int | None = None, **more: str) -> Answer:
        """Sends a JSON body in the container's format, and returns the answer in the body's own shape.

        `patience` is the seconds to wait for an async answer, and `more` are parameters of InvokeEndpoint.
        """
        request_format = self.container.request_format(body)
        try:
            answer = self._send(request_format.request, patience, more)
        except RequestError as error:
            if not self._learn_container(error):
                raise
            return self.send(body, patience, **more)
        return Answer(request_format.answer(answer.body), answer.attributes)

    def stream(self, body: object) -> Iterator[bytes]:
        """Sends a JSON body, and yields its answer in parts, which may end even inside a character."""
        request_format = self.container.request_format(body)
        try:
            yield from request_format.stream(self._stream(request_format.request))
        except RequestError as error:
            if not self._learn_container(error):
                raise
            yield from self.stream(body)

    def _learn_container(self, refusal: RequestError) -> bool:
        """Switches to the container that `refusal` gives away, if that is another. Returns whether it did."""
        container = containers.recognise_refusal(str(refusal))
        if container is None or container is self.container:
            return False
        self.container = container
        return True

    def _send(self, body: object, patience: int | None, more: Json) -> Answer:
        """Sends `body` as it is, through the queue if there is one, and returns the whole answer."""
        if self.queue:
            data = json.dumps(body).encode()
            output = self.queue["OutputConfig"]
            return Answer(_invoke_async(self.account, self.name, data, output, patience or _LONGEST_WAIT))
        with _answer_errors():
            answer = self._call_when_ready("InvokeEndpoint", body, more)
            return Answer(answer["Body"].read(), answer.get("CustomAttributes", ""))

    def _stream(self, body: object) -> Iterator[bytes]:
        """Sends `body` as it is, and yields the answer's parts: just one, in a mode that cannot stream."""
        if not self.streams:
            yield self._send(body, None, {}).body
            return
        with (
            _answer_errors(),
            closing(self._call_when_ready("InvokeEndpointWithResponseStream", body, {})["Body"]) as events,
        ):
            yield from (event["PayloadPart"]["Bytes"] for event in events)

    def _call_when_ready(self, operation: str, body: object, more: Json) -> Json:
        """Makes the call, waiting through a serverless cold start or a component's waking from zero."""
        has_announced = False

        def is_starting(error: Exception) -> bool:
            """Whether `error` means that an instance is on its way. Tells the user once, if none runs."""
            nonlocal has_announced
            if _at_zero(error) and not has_announced:
                console.print(
                    f"{self.name} has no instance running. Waiting for one, which takes some minutes."
                )
                has_announced = True
            return _at_zero(error) or code(error) == "ModelNotReadyException"

        return retry(partial(self._call_model, operation, body, more), on=is_starting, seconds=_QUEUE_SECONDS)

    def _call_model(self, operation: str, body: object, more: Json) -> Json:
        """Calls the endpoint itself, the component of the body's adapter, or the model's component."""
        if not self.component:
            with ignoring(lambda error: "inference component name" in str(error).lower()):
                return self._call(operation, body, more)
            self.component = True
        to_base = more | {"InferenceComponentName": self.name}
        adapter, rest = _without_adapter(body)
        if adapter and naming.is_name(naming.adapter_component(self.name, adapter)):
            to_adapter = more | {"InferenceComponentName": naming.adapter_component(self.name, adapter)}
            try:
                return self._call(operation, rest, to_adapter)
            except ClientError as error:
                if _at_zero(error):
                    with suppress(ClientError):  # the alarm that wakes it counts the calls to its base
                        self._call(operation, TEST_BODY, to_base)
                    raise
                if code(error) != "ValidationError" and not is_denied(error):
                    raise  # otherwise there is no such component, and the bundle may have the adapter
        return self._call(operation, body, to_base)

    def _call(self, operation: str, body: object, more: Json) -> Json:
        """Makes one call of the runtime API with `body` as JSON, and the further parameters `more`."""
        params = {"EndpointName": self.name, "Body": json.dumps(body).encode(), **_JSON, **more}
        return self.account.make(ApiCall("sagemaker-runtime", operation, params))


def with_adapter(body: Json, adapter: str) -> Json:
    """Returns `body` with `adapter` as its adapter_id, where its shape has that key."""
    if "inputs" in body:
        return body | {"parameters": (body.get("parameters") or {}) | {"adapter_id": adapter}}
    return body | {"adapter_id": adapter}


def _without_adapter(body: object) -> tuple[str | None, object]:
    """Returns the adapter that `body` names, if any, and the body without that name."""
    if not isinstance(body, dict):
        return None, body
    adapter = body.get("adapter_id")
    if isinstance(adapter, str):
        return adapter, {key: value for key, value in body.items() if key != "adapter_id"}
    adapter, parameters = _without_adapter(body.get("parameters"))
    if not adapter:
        return None, body
    return adapter, body | {"parameters": parameters}


def _at_zero(error: Exception) -> bool:
    """Whether `error` is SageMaker's for a component that has scaled to zero."""
    return code(error) == "ValidationError" and "has no capacity" in str(error)


def _invoke_async(account: Account, name: str, body: bytes, output: Json, patience: int) -> bytes:
    """Sends an async request through S3, returns its answer, and leaves nothing there.

    `output` is the endpoint's OutputConfig, and `patience` the seconds to wait.
    """
    bucket, results = s3.split(output["S3OutputPath"])
    key = f"{results.rstrip('/').removesuffix('/output')}/{naming.REQUESTS}{uuid.uuid4()}.json".lstrip("/")
    places = [f"s3://{bucket}/{key}"]
    with explained():
        account.client("s3").put_object(
            Bucket=bucket, Key=key, Body=body, **s3.encryption(output.get("KmsKeyId"))
        )
        try:
            with _answer_errors():
                queued = account.client("sagemaker-runtime").invoke_endpoint_async(
                    EndpointName=name,
                    InputLocation=places[0],
                    **_JSON,
                    RequestTTLSeconds=min(patience, _QUEUE_SECONDS),
                    InvocationTimeoutSeconds=min(patience, LONGEST_REQUEST),
                )
            places += filter(None, (queued["OutputLocation"], queued.get("FailureLocation")))
            return _await_result(account, queued, patience)
        finally:
            for place in places:
                place_bucket, place_key = s3.split(place)
                s3.delete_objects(account, place_bucket, [place_key])


def _await_result(account: Account, queued: Json, patience: int) -> bytes:
    """Waits up to `patience` seconds for a queued request's answer, and returns it or raises its error."""
    for waited in polling(longest_pause=5):
        answer = _read(account, queued["OutputLocation"])
        if answer is not None:
            return answer
        failure = _read(account, queued["FailureLocation"]) if "FailureLocation" in queued else None
        if failure is not None:
            raise answer_error(None, failure.decode(errors="replace"))
        if waited > patience:
            break
    raise NoAnswerError(
        f"The async request {queued['InferenceId']} got no answer in {patience // 60} minutes. Either the "
        "queue is that long, or `sagegen logs` shows why."
    )


def _read(account: Account, uri: str) -> bytes | None:
    """Returns the content of an object in S3, or None if it is not there yet."""
    bucket, key = s3.split(uri)
    with ignoring_missing():
        return bytes(account.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
    return None


@contextmanager
def _answer_errors() -> Iterator[None]:
    """Turns the runtime API's errors into the container's own error, or into NoAnswerError."""
    with explained():
        try:
            yield
        except ClientError as error:
            if is_callers(error):
                raise
            if code(error) not in ("ModelError", "ModelStreamError"):
                raise NoAnswerError(reword(error)) from error
            message = error.response.get("OriginalMessage") or error.response["Error"].get("Message", "")
            raise answer_error(error.response.get("OriginalStatusCode"), message) from error
