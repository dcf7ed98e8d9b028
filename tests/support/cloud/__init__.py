"""AWS on one loopback port: a SageMaker stand-in, with moto for everything else.

Every call of the code under test is recorded, checked against botocore's service model where it is JSON,
and can be denied, throttled or interrupted. A test's own calls, through `client`, pass unseen.
"""

import contextlib
import io
import json
import logging
import threading
import time
import traceback
from dataclasses import dataclass
from enum import Enum
from operator import itemgetter

import boto3
import httpx
from moto.applicationautoscaling import models as scaling_models
from moto.applicationautoscaling import responses as scaling_responses
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, MotoRequestHandler, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

from support.cloud import openai_route, pricing, runtime
from support.cloud.actions import actions_of, identify
from support.cloud.containers import Containers, own_server
from support.cloud.metrics import Metrics
from support.cloud.quotas import Quotas
from support.cloud.sagemaker import ACCOUNT, SageMaker
from support.cloud.shapes import Refusal, check, check_call, service_model

REGION = "us-east-1"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/sagemaker-execution"
BUCKET = f"sagemaker-{REGION}-{ACCOUNT}"
# moto's own list lacks inference components.
_DIMENSIONS = service_model("application-autoscaling").shape_for("ScalableDimension").enum
for _module in (scaling_models, scaling_responses):
    _module.ScalableDimensionValueSet = Enum("Dimensions", {each: each for each in _DIMENSIONS})
_UNSEEN_KEY = "unseen"
_READS = ("Describe", "List", "Get", "Head", "BatchGet", "Invoke")


@dataclass(frozen=True)
class Seen:
    service: str
    operation: str
    params: dict  # for S3: Key and the bytes that were sent

    @property
    def changes(self):
        return not self.operation.startswith(_READS)


class Cloud:
    def __init__(self, launch=own_server):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.containers = Containers(launch)
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._lock = threading.Lock()
        self._clients = {}
        self._server = make_server("127.0.0.1", 0, self._serve, True, request_handler=MotoRequestHandler)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.reset()

    def reset(self):
        """An empty account, but for an execution role. Running containers are kept for reuse."""
        httpx.post(f"{self.url}/moto-api/reset").raise_for_status()
        self.sagemaker = SageMaker(self)
        self.metrics = Metrics()
        self.prices = dict(pricing.PRICES)
        self.quotas = Quotas()
        self.scaling_activities = []  # newest first, as DescribeScalingActivities gives them
        self.tags = {}  # by ARN, of what is not SageMaker's. moto lacks some of these calls
        self.calls = []
        self.faults = []  # the stand-in's own exceptions, which no test should cause
        self.permits = lambda action: True
        self.before = self.after = lambda call: None  # either may raise a Refusal
        trust = {
            "Effect": "Allow",
            "Action": "sts:AssumeRole",
            "Principal": {"Service": "sagemaker.amazonaws.com"},
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [trust]})
        self.client("iam").create_role(RoleName=ROLE.rpartition("/")[2], AssumeRolePolicyDocument=policy)

    def close(self):
        self._server.shutdown()
        self.containers.close()

    def client(self, service):
        if service not in self._clients:
            session = boto3.Session(_UNSEEN_KEY, "testing", region_name=REGION)
            self._clients[service] = session.client(service, endpoint_url=self.url)
        return self._clients[service]

    def refuse(self, operation, code, status=400):
        """Until `before` is set again."""

        def hook(call):
            if call.operation == operation:
                raise Refusal("Not now.", code, status)

        self.before = hook

    def changes(self, *, s3=False):
        return [call.operation for call in self.calls if call.changes and (s3 or call.service != "s3")]

    def params(self, operation):
        """Of the last such call."""
        return [call.params for call in self.calls if call.operation == operation][-1]

    def actions(self):
        return {action for call in self.calls for action in actions_of(call.service, call.operation)}

    def endpoint(self, name):
        return self.sagemaker.resources["Endpoint"].get(name)

    def component(self, name):
        return self.sagemaker.resources["InferenceComponent"].get(name)

    def scalable_targets(self, name=""):
        found = self.client("application-autoscaling").describe_scalable_targets(ServiceNamespace="sagemaker")
        return [
            each for each in found["ScalableTargets"] if each["ResourceId"].partition("/")[2].startswith(name)
        ]

    def bounds(self):
        return [(target["MinCapacity"], target["MaxCapacity"]) for target in self.scalable_targets()]

    def scaling_policies(self):
        found = self.client("application-autoscaling").describe_scaling_policies(ServiceNamespace="sagemaker")
        return {each["PolicyName"]: each for each in found["ScalingPolicies"]}

    def log(self, group, stream, text):
        logs = self.client("logs")
        with contextlib.suppress(logs.exceptions.ResourceAlreadyExistsException):
            logs.create_log_group(logGroupName=group)
        with contextlib.suppress(logs.exceptions.ResourceAlreadyExistsException):
            logs.create_log_stream(logGroupName=group, logStreamName=stream)
        now = int(time.time() * 1000)
        if events := [{"timestamp": now, "message": line} for line in text.splitlines()[-100:] if line]:
            logs.put_log_events(logGroupName=group, logStreamName=stream, logEvents=events)

    def everything(self):
        """All in the account but the role, empty buckets and repositories, and jobs that have ended."""
        found = [
            f"{kind} {name}"
            for kind, resources in self.sagemaker.resources.items()
            for name, each in resources.items()
            if kind != "TransformJob" or each.status == "InProgress"
        ]
        s3, ecr = self.client("s3"), self.client("ecr")
        for bucket in (each["Name"] for each in s3.list_buckets()["Buckets"]):
            found += [
                f"s3://{bucket}/{each['Key']}"
                for each in s3.list_objects_v2(Bucket=bucket).get("Contents", [])
            ]
            found += [
                f"parts of {each['Key']}"
                for each in s3.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
            ]
        for repository in ecr.describe_repositories()["repositories"]:
            images = ecr.list_images(repositoryName=repository["repositoryName"])["imageIds"]
            found += [f"image {each.get('imageTag')}" for each in images]
        found += [f"target {each['ResourceId']}" for each in self.scalable_targets()]
        found += [f"policy {name}" for name in self.scaling_policies()]
        found += [
            f"alarm {each['AlarmName']}"
            for each in self.client("cloudwatch").describe_alarms()["MetricAlarms"]
        ]
        groups = (each["logGroupName"] for each in self.client("logs").describe_log_groups()["logGroups"])
        return found + [f"log {group}" for group in groups if group != "/aws/sagemaker/TransformJobs"]

    def _serve(self, environ, start_response):
        request = Request(environ)
        if request.path.startswith("/moto-api"):
            return self._moto(environ, start_response)
        body = request.get_data()
        environ.update({"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))})
        service, operation = identify(request)
        is_json = "X-Amz-Target" in request.headers
        params = json.loads(body) if is_json else {"Key": request.path, "bytes": len(body)}
        call, seen = (
            Seen(service, operation, params),
            f"={_UNSEEN_KEY}/" not in request.headers["Authorization"],
        )
        try:
            if seen:
                self._admit(call, is_json)
            response = self._answer(call, request, json.loads(body) if is_json else None)
            if seen:
                self.after(call)
        except Refusal as refusal:
            response = _refused(refusal, service)
        except Exception:
            self.faults.append(traceback.format_exc())
            response = _refused(Refusal(self.faults[-1], "StandInFault"), service)
        return response(environ, start_response)

    def _admit(self, call, is_json):
        self.calls.append(call)
        self.before(call)
        for action in actions_of(call.service, call.operation):
            if not self.permits(action):
                if call.service == "s3":
                    raise Refusal("Access Denied", "AccessDenied", 403)
                code = "AccessDeniedException" if is_json else "AccessDenied"
                raise Refusal(
                    f"User: tester is not authorized to perform: {action} on resource: *", code, 403
                )
        if is_json:
            check_call(call.service, call.operation, call.params)

    def _answer(self, call, request, params):
        if call.operation == openai_route.OPERATION:
            return openai_route.invoke(self, request, REGION)
        if call.service == "sagemaker-runtime":
            return runtime.invoke(self, call.operation, request)
        if call.operation == "GetMetricData":
            return Response(json.dumps(self.metrics.GetMetricData(**params)))
        if call.service == "pricing":
            return Response(json.dumps(pricing.GetProducts(self.prices, **params)))
        if call.service == "servicequotas":
            return Response(json.dumps(self.quotas.ListServiceQuotas(**params)))
        if call.operation == "DescribeScalingActivities":
            found = [each for each in self.scaling_activities if each["ResourceId"] == params["ResourceId"]]
            return Response(json.dumps({"ScalingActivities": found}))
        if call.operation == "TagResource":
            values = {key.lower(): value for key, value in params.items()}
            tags = values["tags"]
            pairs = tags.items() if isinstance(tags, dict) else map(itemgetter("Key", "Value"), tags)
            self.tags.setdefault(values["resourcearn"], {}).update(pairs)
            return Response("{}")
        if call.service != "sagemaker":
            response = Response.from_app(self._moto, request.environ, buffered=True)
            if (
                call.operation == "GetObject"
                and response.status_code == 404
                and not self.permits("s3:ListBucket")
            ):
                raise Refusal("Access Denied", "AccessDenied", 403)  # S3 does not say what is missing
            return response
        with self._lock:
            answer = getattr(self.sagemaker, call.operation)(**params) or {}
        if shape := service_model("sagemaker").operation_model(call.operation).output_shape:
            check(answer, shape, "answer")
        return Response(json.dumps(answer), content_type="application/x-amz-json-1.1")


def _refused(refusal, service):
    if service == "ec2":
        error = f"<Error><Code>{refusal.code}</Code><Message>{refusal}</Message></Error>"
        return Response(f"<Response><Errors>{error}</Errors></Response>", refusal.status)
    if service in ("s3", "sts", "iam"):
        error = f"<Error><Code>{refusal.code}</Code><Message>{refusal}</Message></Error>"
        return Response(
            error if service == "s3" else f"<ErrorResponse>{error}</ErrorResponse>", refusal.status
        )
    body = {"__type": refusal.code, "Message": str(refusal), **refusal.fields}
    return Response(json.dumps(body), refusal.status, {"x-amzn-ErrorType": refusal.code})
