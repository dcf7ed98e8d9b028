"""From options to the endpoint that should exist, with every check that can be made before an upload."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.aws.client import naming
from sagegen_deploy.aws.client.account import Account, Call, Json
from sagegen_deploy.aws.client.exceptions import DeployError
from sagegen_deploy.aws.endpoint import description as state
from sagegen_deploy.aws.endpoint.autoscaling import Scaling
from sagegen_deploy.aws.endpoint.description import State
from sagegen_deploy.aws.endpoint.inherit import Kept, inherit
from sagegen_deploy.aws.model import images
from sagegen_deploy.aws.model.environment import ASYNC_PAYLOAD_MB, Serving
from sagegen_deploy.aws.model.model_data import UNCOMPRESSED_ABOVE
from sagegen_deploy.aws.model.role_and_bucket import Site
from sagegen_deploy.aws.model.sagemaker_model import Release, check_hardware, package
from sagegen_deploy.aws.sizing.instances import GB, has_local_disk
from sagegen_deploy.aws.sizing.sizer import Placement, Sizer

_SERVERLESS_CONCURRENCY = 5


@dataclass(frozen=True)
class Blueprint:
    options: EndpointOptions
    release: Release
    kept: Kept

    @classmethod
    def draw(cls, options: EndpointOptions, *, dry_run: bool = False) -> Self:
        account, kept = Account(options.region, options.profile), Kept()
        if options.mode:
            options.check_mode()
        check_hardware(account, options, batch=False, own_image=bool(options.streaming))
        site = Site.unchecked(account, options) if dry_run and not options.adopt else None
        if site is None:
            present = state.read(account, options.name)
            check_ownership(options, present)
            if present and present.status != "Deleting":
                options, kept = inherit(account, options, present)
                check_hardware(account, options, batch=False, own_image=bool(options.streaming))
            site = Site.check(account, options)
        options.check_mode()
        _check_concurrency(options, kept)
        release = _release(site, options)
        release.announce()
        if release.own_image and not dry_run:
            release.own_image.check()
        return cls(options, release, kept)

    @property
    def name(self) -> str:
        return self.options.name

    @property
    def account(self) -> Account:
        return self.release.site.account

    @property
    def variant(self) -> str:
        return self.kept.variant

    @property
    def queued(self) -> bool:
        return self.options.mode == "async"

    @cached_property
    def config(self) -> Call:
        options, release, kept = self.options, self.release, self.kept
        variant = {"VariantName": self.variant, "ModelName": release.model_name, **self._capacity()}
        encrypted = {"KmsKeyId": options.kms_key} if options.kms_key else {}
        params: Json = {"ProductionVariants": [variant], **kept.features, **encrypted}
        if self.queued:
            output = naming.async_results(release.site.bucket, self.name)
            params["AsyncInferenceConfig"] = {
                "ClientConfig": {"MaxConcurrentInvocationsPerInstance": self._concurrency},
                "OutputConfig": output | (encrypted if kept.output is None else kept.output),
            }
        tags = {naming.ADOPTED: kept.adopted_from} if kept.adopted_from else {}
        return release.creation("EndpointConfig", params, tags)

    @property
    def config_name(self) -> str:
        return str(self.config.params["EndpointConfigName"])

    @property
    def tags(self) -> dict[str, str]:
        if self.options.mode == "serverless":
            return self.release.tags
        return self.release.tags | {naming.INSTANCES: "{}-{}".format(*self.options.instances)}

    def scaling(self, present: Scaling, bounds: tuple[int, int]) -> Scaling:
        """Policies that someone else wrote stay in charge, and sagegen adds none beside them."""
        if present.foreign_policies and bounds[0] < bounds[1]:
            return Scaling(self.name, self.variant, bounds)
        return Scaling.wanted(
            self.name, self.variant, bounds, queued=self.queued, concurrency=self._concurrency
        )

    @property
    def start_seconds(self) -> int:
        """How long the download may take, and then the start."""
        return min(3600, 600 + 30 * math.ceil(self.release.bundle.size / GB))

    @property
    def _concurrency(self) -> int:
        return self.release.serving.workers or self.release.bundle.source.settings.max_batch_size

    def _capacity(self) -> Json:
        placement, gigabytes = self.release.placement, self.release.bundle.size / GB
        if placement.instance_type is None:
            concurrency = self.options.max_concurrency or _SERVERLESS_CONCURRENCY
            serverless = {"MemorySizeInMB": placement.memory, "MaxConcurrency": concurrency}
            if self.kept.provisioned_concurrency:
                serverless["ProvisionedConcurrency"] = self.kept.provisioned_concurrency
            return {"ServerlessConfig": serverless}
        capacity: Json = {
            "InstanceType": placement.instance_type,
            "InitialInstanceCount": max(1, self.options.instances[0]),
            "ModelDataDownloadTimeoutInSeconds": self.start_seconds,
            "ContainerStartupHealthCheckTimeoutInSeconds": self.start_seconds,
        }
        if not self.queued:  # generations differ so much in length that random routing queues
            capacity["RoutingConfig"] = {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"}
        if self.release.gpu:
            capacity["InferenceAmiVersion"] = images.ENDPOINT_AMI
        if gigabytes > 1 and not has_local_disk(placement.instance_type):  # room for an archive and its files
            capacity["VolumeSizeInGB"] = min(512, 8 + math.ceil(2 * gigabytes))
        return capacity


def check_ownership(options: EndpointOptions, present: State | None) -> None:
    if present is None or present.ours or present.status == "Deleting":
        return
    if not options.adopt:
        raise DeployError(
            f"The endpoint {present.name} exists and is not sagegen's. Choose another --name, or give "
            "--adopt to move it onto sagegen; its present config is kept as the way back."
        )
    if present.status != "InService":
        raise DeployError(
            f"{present.name} is {present.status}; only an endpoint that is InService can be adopted."
        )


def _check_concurrency(options: EndpointOptions, kept: Kept) -> None:
    most, warm = options.max_concurrency, kept.provisioned_concurrency
    if most and warm and most < warm:
        raise DeployError(
            f"--max-concurrency {most} is below the provisioned concurrency of {options.name}, {warm}. "
            f"Give {warm} or more, or lower that first."
        )


def _release(site: Site, options: EndpointOptions) -> Release:
    streaming = bool(options.streaming)
    serverless, queued = options.mode == "serverless", options.mode == "async"

    def place(sizer: Sizer) -> Placement:
        if serverless:
            return sizer.place_serverless(options.memory)
        return sizer.place(options.instance_type, options.workers)

    bundle, placement = package(options, place, own_image=streaming)
    serving = Serving(None if streaming else placement.workers, queued, ASYNC_PAYLOAD_MB if queued else None)
    uncompressed = options.uncompressed
    if uncompressed is None:
        uncompressed = bundle.size > UNCOMPRESSED_ABOVE and not serverless
    return Release(site, options, options.name, bundle, placement, serving, uncompressed, streaming)
