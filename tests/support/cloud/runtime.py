"""The SageMaker runtime API: passes a request to the endpoint's container."""

import json
import struct
import threading
import time
import uuid
import zlib
from contextlib import closing

import httpx
from werkzeug import Response

from support.cloud.containers import split
from support.cloud.shapes import Refusal, check_call

_PART_BYTES = 7  # so that parts end inside events and inside characters
_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
_CLIENT = httpx.Client(timeout=None, limits=httpx.Limits(max_keepalive_connections=0))


def invoke(cloud, operation, request):
    name = request.path.split("/")[2]
    endpoint = cloud.sagemaker.resources["Endpoint"].get(name)
    if endpoint is None or not (endpoint.container or endpoint.instances):
        raise Refusal(f"Endpoint {name} of account not found.", "ValidationError")
    config = cloud.sagemaker.config_of(endpoint)
    queue = config.get("AsyncInferenceConfig")
    serverless = "ServerlessConfig" in config["ProductionVariants"][0]
    if (operation == "InvokeEndpointAsync") != bool(queue) or (serverless and "Stream" in operation):
        raise Refusal(f"Endpoint {name} does not support this inference type.", "ValidationError")
    accept = request.headers.get("X-Amzn-SageMaker-Accept") or request.headers.get("Accept", "*/*")
    headers = {"Accept": accept} | _attributes(request)
    if kind := request.headers.get("X-Amzn-SageMaker-Content-Type") or request.headers.get("Content-Type"):
        headers["Content-Type"] = kind

    component, container = request.headers.get("X-Amzn-SageMaker-Inference-Component"), endpoint.container
    dimensions = {"EndpointName": name, "VariantName": config["ProductionVariants"][0]["VariantName"]}
    if bool(component) != ("ExecutionRoleArn" in config):
        problem = "is not allowed" if component else "is required"
        raise Refusal(f"Inference Component Name header {problem} for this endpoint.", "ValidationError")
    if component:
        container, more = cloud.sagemaker.route(endpoint, component)
        headers, dimensions = headers | more, {"InferenceComponentName": component}

    def post(body, stream=False):
        began = time.monotonic()
        sent = _CLIENT.build_request("POST", f"{container.url}/invocations", content=body, headers=headers)
        answer = _CLIENT.send(sent, stream=stream)
        cloud.metrics.add_answer(dimensions, answer, is_async=bool(queue))
        cloud.metrics.add(dimensions, ModelLatency=(time.monotonic() - began) * 1e6)
        return answer

    if queue:
        return _enqueue(cloud, request.headers["X-Amzn-SageMaker-InputLocation"], queue["OutputConfig"], post)
    check_call("sagemaker-runtime", operation, {"EndpointName": name, "Body": request.get_data()})
    answer = post(request.get_data(), stream=operation != "InvokeEndpoint")
    if answer.status_code != 200:
        answer.read()
        fields = {"OriginalStatusCode": answer.status_code, "OriginalMessage": answer.text}
        raise Refusal(_complaint(answer), "ModelError", 424, **fields)
    if operation == "InvokeEndpoint":
        return Response(
            answer.content, headers=_attributes(answer), content_type=answer.headers["Content-Type"]
        )
    return Response(_frames(answer))


def _frames(answer):
    with closing(answer):
        for chunk in answer.iter_bytes():
            yield from (
                _frame(chunk[start : start + _PART_BYTES]) for start in range(0, len(chunk), _PART_BYTES)
            )


def _attributes(message):
    value = message.headers.get(_ATTRIBUTES, "")
    assert len(value) <= 1024 and value.isascii() and value.isprintable(), "outside SageMaker's limits"
    return {_ATTRIBUTES: value} if value else {}


def _complaint(answer):
    side = "client" if answer.status_code < 500 else "server"
    return f'Received {side} error ({answer.status_code}) from primary with message "{answer.text}".'


def _enqueue(cloud, source, output, post):
    identity, s3 = str(uuid.uuid4()), cloud.client("s3")
    success = f"{output['S3OutputPath'].rstrip('/')}/{identity}.out"
    failure = f"{output['S3FailurePath'].rstrip('/')}/{identity}-error.out"
    bucket, key = split(source)
    body = s3.get_object(Bucket=bucket, Key=key)["Body"].read()

    def work():
        answer = post(body)
        bucket, key = split(success if answer.status_code == 200 else failure)
        s3.put_object(
            Bucket=bucket, Key=key, Body=answer.content if answer.status_code == 200 else _complaint(answer)
        )

    threading.Thread(target=work, daemon=True).start()
    places = {"X-Amzn-SageMaker-OutputLocation": success, "X-Amzn-SageMaker-FailureLocation": failure}
    return Response(json.dumps({"InferenceId": identity}), 202, places)


def _frame(payload):
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
        for name, value in ((b":message-type", b"event"), (b":event-type", b"PayloadPart"))
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
