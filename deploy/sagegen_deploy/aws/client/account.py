"""One account in one region: its clients, and calls as data so that a dry run can print them."""

import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import boto3
import botocore.session
from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import NoCredentialsError
from botocore.loaders import create_loader

from sagegen.errors import quote, suggest
from sagegen.version import __version__
from sagegen_deploy.aws.client.exceptions import (
    DeployError,
    explained,
    ignoring,
    ignoring_missing,
    is_duplicate,
)
from sagegen_deploy.aws.client.waiting import polling
from sagegen_deploy.terminal import console

Json = dict[str, Any]
BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting", "InProgress", "Stopping")
SLOW_SECONDS = 600

# A generation that is sent again is paid for again, and the identity check should fail fast.
_ATTEMPTS = {"sagemaker-runtime": 3, "sts": 3, "service-quotas": 4, "ec2": 3}
_ONLY_FOR_CHECKS = ("service-quotas", "ec2")  # a VPC may have no route to these, and nothing depends on them
_DEFAULT_ATTEMPTS = 8
_READ_SECONDS = 500  # a stream may last eight minutes
_LOADER = create_loader(os.environ.get("AWS_DATA_PATH"))


def core_session() -> Any:
    """Returns a new botocore session. All share the service models, which take half a second to read."""
    session = botocore.session.get_session()
    session.register_component("data_loader", _LOADER)
    return session


@dataclass(frozen=True)
class ApiCall:
    """An API call in botocore's names."""

    service: str
    operation: str
    params: Json


class Account:
    """One AWS account in one region, with a boto3 client for each service."""

    def __init__(self, region: str | None = None, profile: str | None = None) -> None:
        with explained():
            self._session = boto3.Session(
                region_name=region or os.environ.get("AWS_REGION"),
                profile_name=profile,
                botocore_session=core_session(),
            )
        self.profile = profile
        self.region: str = self._session.region_name
        self._clients: dict[str, Any] = {}
        if not self.region:
            raise DeployError("No AWS region is set. Give --region, or set AWS_DEFAULT_REGION.")
        if not re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", self.region):
            known = self._session.get_available_regions("sagemaker")
            raise DeployError(f"{quote(self.region)} is not a region.{suggest(self.region, known)}")

    def client(self, service: str) -> Any:
        """Returns the boto3 client of a service, with sagegen's retries and time-outs."""
        if service not in self._clients:
            retries: Json = {"mode": "standard"}
            if "AWS_MAX_ATTEMPTS" not in os.environ:
                retries["total_max_attempts"] = _ATTEMPTS.get(service, _DEFAULT_ATTEMPTS)
            config = Config(retries=retries, user_agent_extra=f"sagegen/{__version__}")
            if service == "sagemaker-runtime":
                config = config.merge(Config(read_timeout=_READ_SECONDS, max_pool_connections=64))
            if service in _ONLY_FOR_CHECKS:
                config = config.merge(Config(connect_timeout=2, read_timeout=10))
            self._clients[service] = self._session.client(service, config=config)
        return self._clients[service]

    def credentials(self) -> Any:
        """Returns one consistent set of credentials, renewed first if it is about to expire."""
        credentials = self._session.get_credentials()
        if credentials is None:
            raise NoCredentialsError
        return credentials.get_frozen_credentials()

    def make(self, call: ApiCall) -> Json:
        """Makes an API call, and returns AWS's answer."""
        answer: Json = getattr(self.client(call.service), xform_name(call.operation))(**call.params)
        return answer

    def create(self, *calls: ApiCall) -> None:
        """Makes Create calls, and accepts that a resource exists already.

        boto3 sends a call again when its answer was lost, and the second then finds the first's work.
        """
        for call in calls:
            with ignoring(is_duplicate):
                self.make(call)

    def items(self, service: str, operation: str, **params: Any) -> Iterator[Json]:
        """Yields the items that a List or Describe operation gives, over all its pages."""
        pages = self.client(service).get_paginator(xform_name(operation)).paginate(**params)
        return filter(None, pages.search(pages.result_keys[0].expression))

    def describe(self, kind: str, name: str) -> Json:
        """Describes a SageMaker resource of a `kind` such as Endpoint. Returns {} if there is none."""
        with ignoring_missing():
            return self.make(ApiCall("sagemaker", f"Describe{kind}", {f"{kind}Name": name}))
        return {}

    def wait(
        self, kind: str, name: str, *, limit: float = math.inf, if_slow: Callable[[Json], None] | None = None
    ) -> Json:
        """Waits until an endpoint, a component or a job is not busy, and describes it. `limit` is hours.

        `if_slow` is called once with the description, after ten minutes.
        """
        with console.status("") as spinner:
            for waited in polling():
                found = self.describe(kind, name)
                status = found.get(f"{kind}Status")
                if status not in BUSY:
                    break
                if waited > limit * 3600:
                    raise DeployError(f"{name} is still {status} after {limit} hours.")
                if if_slow and waited > SLOW_SECONDS:
                    if_slow(found)
                    if_slow = None
                spinner.update(f"{name} is {status} ({timedelta(seconds=int(waited))})")
        return found

    def tags(self, arn: str) -> dict[str, str]:
        """Returns the tags of a SageMaker resource."""
        return {tag["Key"]: tag["Value"] for tag in self.items("sagemaker", "ListTags", ResourceArn=arn)}

    @cached_property
    def identity(self) -> Json:
        """Who the credentials belong to, as GetCallerIdentity says."""
        return self.make(ApiCall("sts", "GetCallerIdentity", {}))

    @property
    def id(self) -> str:
        return str(self.identity["Account"])

    @property
    def flags(self) -> str:
        """The flags that a printed command needs in order to reach this account."""
        if self.profile:
            return f"--region {self.region} --profile {self.profile}"
        return f"--region {self.region}"
