"""One account in one region: its clients, and calls as data so that a dry run can print them."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import boto3
import botocore.session
from botocore import xform_name
from botocore.config import Config
from botocore.loaders import create_loader

from sagegen.errors import quote, suggest
from sagegen.version import __version__
from sagegen_deploy.aws.client.exceptions import DeployError, explained

Json = dict[str, Any]

# A generation that is sent again is paid for again, and the identity check should fail fast.
_ATTEMPTS = {"sagemaker-runtime": 3, "sts": 3}
_DEFAULT_ATTEMPTS = 8
_READ_SECONDS = 500  # a stream may last eight minutes
_LOADER = create_loader(os.environ.get("AWS_DATA_PATH"))


def core_session() -> Any:
    """A new botocore session that shares the parsed service models, which take half a second to read."""
    session = botocore.session.get_session()
    session.register_component("data_loader", _LOADER)
    return session


@dataclass(frozen=True)
class Call:
    """An API call in botocore's names."""

    service: str
    operation: str
    params: Json


class Account:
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
        if service not in self._clients:
            retries: Json = {"mode": "standard"}
            if "AWS_MAX_ATTEMPTS" not in os.environ:
                retries["total_max_attempts"] = _ATTEMPTS.get(service, _DEFAULT_ATTEMPTS)
            config = Config(retries=retries, user_agent_extra=f"sagegen/{__version__}")
            if service == "sagemaker-runtime":
                config = config.merge(Config(read_timeout=_READ_SECONDS, max_pool_connections=64))
            self._clients[service] = self._session.client(service, config=config)
        return self._clients[service]

    def make(self, call: Call) -> Json:
        answer: Json = getattr(self.client(call.service), xform_name(call.operation))(**call.params)
        return answer

    def items(self, service: str, operation: str, key: str, **params: Any) -> Iterator[Json]:
        """The list `key`, over all the pages of `operation`."""
        for page in self.client(service).get_paginator(xform_name(operation)).paginate(**params):
            yield from page.get(key, [])

    @cached_property
    def identity(self) -> Json:
        return self.make(Call("sts", "GetCallerIdentity", {}))

    @property
    def id(self) -> str:
        return str(self.identity["Account"])

    @property
    def flags(self) -> str:
        """What a printed command needs in order to reach this account."""
        return f"--region {self.region}" + (f" --profile {self.profile}" if self.profile else "")


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def polling(longest_pause: float = 15) -> Iterator[float]:
    """Yields the seconds waited so far, pausing a tenth of that between turns."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(min(max(waited / 10, 0.1), longest_pause))
