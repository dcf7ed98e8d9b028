"""Deleting what sagegen made for a name, and nothing else."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from botocore import xform_name
from botocore.exceptions import ClientError

from sagegen_deploy.aws.client import (
    Account,
    ApiCall,
    DeployError,
    Json,
    ignoring_missing,
    leaving,
    naming,
    s3,
)
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.exceptions import ignoring, is_denied, reword
from sagegen_deploy.aws.endpoint import autoscaling, guardrails
from sagegen_deploy.aws.endpoint.adapters import (
    archive_of,
    components_of,
    delete_component,
    delete_when_idle,
)
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    check_changeable,
    image_of,
    is_for_components,
    model_data_of,
    read_endpoint,
    require_ours,
    wait_until_idle,
)
from sagegen_deploy.aws.model import ecr
from sagegen_deploy.aws.model.model_data import was_uploaded
from sagegen_deploy.aws.model.role_and_bucket import default_bucket
from sagegen_deploy.terminal import console, harmless

_BOOKKEEPING = (naming.OWNER, naming.FORMAT, naming.PROVEN, naming.VERSIONS, naming.ADOPTED, naming.INSTANCES)


def delete_all(account: Account, name: str, bucket: str | None = None, keep_logs: bool = False) -> "Cleanup":
    """Deletes all that sagegen made for `name`, and returns the record of what went and what stayed.

    `bucket` is for a run that was cut short before any model recorded where its upload went.
    """
    present = read_endpoint(account, name)
    check_changeable(present)  # a stack's templates name the bundles that would go
    command = _delete_command(account, name, bucket, keep_logs)
    with leaving(lambda: f"Parts of {name} may be left, and billed. To carry on:\n  {command}"):
        if present and present.ours:
            present = wait_until_idle(account, name)  # a busy endpoint cannot be deleted
        foreign = present if present and not present.ours else None
        keep = [foreign.config] if foreign else []
        cleanup = Cleanup(account, name, keep=keep)
        if foreign:
            disown(account, foreign)
            cleanup.kept.append(f"the endpoint {name}, which is not sagegen's")
        else:
            cleanup.remove_endpoint(present, keep_logs=keep_logs)
        cleanup.remove_alarms()
        cleanup.stop_jobs()
        for place in sorted({bucket or default_bucket(account), *cleanup.buckets}):
            with cleanup.noting_denial(f"any bundle in s3://{place}", place in {bucket, *cleanup.buckets}):
                cleanup.remove_bundles(place)
                cleanup.remove_adapters(place)
                cleanup.remove_requests(place)
            cleanup.abort_uploads(place)
        with cleanup.noting_denial("any image in ECR", cleanup.uses_own_image):
            cleanup.remove_images()
        cleanup.remove_configs_and_models()
    if foreign and not cleanup.deleted:
        raise DeployError(
            f"The endpoint {name} is not sagegen's, so it was left alone. If it should go, run "
            f"`aws sagemaker delete-endpoint --endpoint-name {name} {account.flags}`."
        )
    return cleanup


def _delete_command(account: Account, name: str, bucket: str | None, keep_logs: bool) -> str:
    """Returns the command that carries on with an interrupted `delete_all`."""
    command = f"sagegen delete {name}"
    if bucket:
        command += f" --bucket {bucket}"
    if keep_logs:
        command += " --keep-logs"
    return f"{command} {account.flags}"


def prune(account: Account, name: str, bundle: str) -> None:
    """Removes what an update no longer needs, and says what stays. `bundle` is the new version's URI."""
    present = require_ours(account, name)
    cleanup = Cleanup(account, name, keep=[present.config, *present.versions])
    with ignoring(is_denied):  # then it could make none
        guardrails.remove_alarms(account, name)
    for place in sorted({s3.split(bundle)[0], *cleanup.buckets}):
        cleanup.remove_bundles(place, report_foreign=False)
    if cleanup.uses_own_image:
        cleanup.remove_images()
    cleanup.remove_configs_and_models()
    cleanup.report_kept()


def delete_components(account: Account, name: str) -> None:
    """Deletes an endpoint's components, which SageMaker would leave behind."""
    for component in _own_components(account, name):
        delete_component(account, component)


def _own_components(account: Account, name: str) -> list[str]:
    """Returns an endpoint's components, adapters before their base. Raises DeployError for someone else's."""
    found = components_of(account, name)
    foreign = [
        key
        for key, summary in found.items()
        if account.tags(summary["InferenceComponentArn"]).get(naming.OWNER) != name
    ]
    if foreign:
        raise DeployError(
            f"{name} also hosts the inference components {', '.join(foreign)}, which sagegen did not make. "
            "Delete those first."
        )
    return sorted(found, key=lambda component: component == name)


def delete_endpoint(account: Account, name: str) -> None:
    """Deletes an endpoint with its components, and waits until it is gone."""
    present = read_endpoint(account, name)
    if present and present.has_component:
        delete_components(account, name)
    # boto3 may have sent it again after losing the answer.
    with ignoring(lambda _: account.describe("Endpoint", name).get("EndpointStatus") in (None, "Deleting")):
        delete_when_idle(account, "Endpoint", name)
    left = wait_until_idle(account, name)
    if left:
        raise DeployError(f"{name} was not deleted: {left.response.get('FailureReason', left.status)}")


def disown(account: Account, endpoint: EndpointDescription) -> None:
    """Takes sagegen's tags off an endpoint that is its old owner's again."""
    if endpoint.tagged:
        keys = [key for key in _BOOKKEEPING if key in endpoint.tags]
        account.client("sagemaker").delete_tags(ResourceArn=endpoint.response["EndpointArn"], TagKeys=keys)


class Cleanup:
    """Removes sagegen's resources for a name, but for the configs and models in `keep` and what they need."""

    def __init__(self, account: Account, name: str, *, keep: Sequence[str]) -> None:
        self._account = account
        self._name = name
        self.deleted: list[str] = []
        self.kept: list[str] = []  # each with its reason
        self._needed: dict[str, Json] = {}  # the models that stay, by name
        for version in dict.fromkeys(keep):
            self._needed |= self._models_of(version)
        self._configs = self._owned("EndpointConfig", but=keep)
        self._models = self._owned("Model", but=self._needed)
        self.buckets = {s3.split(model_data_of(model))[0] for model in self._models.values()}
        self.uses_own_image = any(ecr.is_ours(image_of(model)) for model in self._models.values())
        if self._configs or self._models:
            self._spare_other_endpoints()

    def report_kept(self) -> None:
        """Prints what was left in place, and why."""
        for what in self.kept:
            console.print(f"Kept {harmless(what)}")

    def _owned(self, kind: str, *, but: Container[str]) -> dict[str, Json]:
        """Describes each Model or EndpointConfig that sagegen made for the name, except those in `but`."""
        names = [name for name in naming.owned(self._account, kind, self._name) if name not in but]
        described = {name: self._account.describe(kind, name) for name in names}
        return {name: description for name, description in described.items() if description}

    def _models_of(self, version: str) -> dict[str, Json]:
        """Describes the models of a config. A name that is no config's is that of a component's model."""
        config = self._account.describe("EndpointConfig", version)
        names = [version]
        if config:
            variants = [*config["ProductionVariants"], *config.get("ShadowProductionVariants", [])]
            names = [variant["ModelName"] for variant in variants if "ModelName" in variant]
        return {name: self._account.describe("Model", name) for name in names}

    def _spare_other_endpoints(self) -> None:
        """Keeps each config, model and bundle that another endpoint needs in order to start an instance."""
        bundles = naming.bundles_prefix(self._name)
        for summary in self._account.items("sagemaker", "ListEndpoints"):
            other = summary["EndpointName"]
            if other == self._name:
                continue
            with ignoring(is_denied):  # another team's
                config = self._account.describe("Endpoint", other).get("EndpointConfigName")
                models = self._models_of(config) if config else {}
                for name, model in models.items():
                    if s3.split(model_data_of(model))[1].startswith(bundles):
                        self._needed[name] = model
                        self._models.pop(name, None)
                        self._configs.pop(str(config), None)
                        self.kept.append(f"the model {name} and its bundle, which the endpoint {other} runs")

    def remove_endpoint(self, present: EndpointDescription | None, *, keep_logs: bool) -> None:
        """Deletes the endpoint with its components, its scaling and its log."""
        account = self._account
        name = self._name
        had_components = any(map(is_for_components, self._configs.values()))
        components = _own_components(account, name) if had_components else []
        configs = list(self._configs.values())
        serving = account.describe("EndpointConfig", present.config) if present else None
        if serving:
            configs.append(serving)
        scaling_error = None
        try:
            self._remove_scaling(configs)  # first, since SageMaker deletes nothing that is being scaled
        except ClientError as error:
            scaling_error = error  # which must not keep the instances running
        for component in components:
            archive = archive_of(account.describe("InferenceComponent", component))
            if archive:
                self.buckets.add(s3.split(archive)[0])
            delete_component(account, component)
            self.deleted.append(f"inference component {component}")
        if present:
            delete_endpoint(account, name)
            self.deleted.append(f"endpoint {name}")
        if scaling_error:
            raise scaling_error

        group = Log.of_endpoint(account, name).group
        earlier = self._adopted_from(present)
        if earlier:
            self.kept.append(f"the config {earlier}, its model and the log {group}, from before the adoption")
        elif (present or configs) and not keep_logs:
            records = [present.response] if present else configs
            deployed_at = min(record["CreationTime"].timestamp() for record in records)
            self._remove_log(Log.of_endpoint(account, name), deployed_at)
            if had_components:
                self._remove_log(Log.of_endpoint(account, name, component=True), deployed_at)

    def _adopted_from(self, present: EndpointDescription | None) -> str | None:
        """Returns the config that the endpoint had before --adopt, which its later configs record too."""
        if present and naming.ADOPTED in present.tags:
            return present.tags[naming.ADOPTED]
        for config in self._configs.values():
            earlier = self._account.tags(config["EndpointConfigArn"]).get(naming.ADOPTED)
            if earlier:
                return earlier
        return None

    def _remove_scaling(self, configs: list[Json]) -> None:
        """Removes sagegen's autoscaling under each of `configs`. A target with someone's own rules stays."""
        targets: list[Autoscaling] = []
        for config in configs:
            target = Autoscaling.of(self._name, config)
            if target not in targets:
                targets.append(target)
        for target in targets:
            scaling = target.read(self._account)
            wanted = scaling.none()
            rules = scaling.foreign_rules(self._account)
            if rules:
                wanted = replace(wanted, bounds=scaling.bounds)
                self.kept.append(f"the scaling rules {', '.join(rules)}, which sagegen did not make")
            calls = scaling.calls_to(wanted)
            if calls:
                autoscaling.apply(self._account, calls)
                self.deleted.append(f"autoscaling of {self._name}")

    def _remove_log(self, log: Log, deployed_at: float) -> None:
        """Deletes a log group, unless it is older than `deployed_at` and so is not this deployment's."""
        with self.noting_denial(f"the log {log.group}"), ignoring_missing():
            group = log.describe()
            if group is None:
                return
            if group["creationTime"] / 1000 < deployed_at:
                self.kept.append(f"the log {log.group}, which was there before this deployment")
                return
            self._account.client("logs").delete_log_group(logGroupName=log.group)
            self.deleted.append(f"log {log.group}")

    def remove_alarms(self) -> None:
        """Deletes the alarms that an interrupted update left."""
        with self.noting_denial("any alarm of an interrupted update"):
            for alarm in guardrails.remove_alarms(self._account, self._name):
                self.deleted.append(f"alarm {alarm}")

    def stop_jobs(self) -> None:
        """Stops the name's running batch jobs, and waits until they have ended."""
        for job in naming.owned(self._account, "TransformJob", self._name, StatusEquals="InProgress"):
            self._account.client("sagemaker").stop_transform_job(TransformJobName=job)
            self._account.wait("TransformJob", job)
            self.deleted.append(f"running batch job {job}")

    def remove_bundles(self, bucket: str, *, report_foreign: bool = True) -> None:
        """Deletes the name's bundles that no kept model needs. `report_foreign` notes others' files."""
        prefix = naming.bundles_prefix(self._name)
        needed = [uri for uri in map(model_data_of, self._needed.values()) if uri]  # a model may have no data
        places = (*needed, *map(naming.record_of, needed))
        keys = s3.list_objects(self._account, bucket, prefix)
        unused = [key for key in keys if not f"s3://{bucket}/{key}".startswith(places)]
        ours = [key for key in unused if was_uploaded(self._account, bucket, key)]
        self._remove_objects("bundles", bucket, prefix, ours)
        if report_foreign:
            self._note_foreign(bucket, sorted(set(unused) - set(ours)))

    def remove_adapters(self, bucket: str) -> None:
        """Deletes the archives of the adapters that were added to the endpoint."""
        prefix = naming.adapters_prefix(self._name)
        keys = s3.list_objects(self._account, bucket, prefix)
        self._remove_objects("adapters", bucket, prefix, list(filter(naming.is_adapter_archive, keys)))
        self._note_foreign(bucket, [key for key in keys if not naming.is_adapter_archive(key)])

    def remove_requests(self, bucket: str) -> None:
        """Deletes sagegen's own async requests. The results of other callers are their data, and stay."""
        home = naming.async_prefix(self._name)
        keys = s3.list_objects(self._account, bucket, home)
        ours = list(filter(naming.is_async_request, keys))
        s3.delete_objects(self._account, bucket, ours)
        results = len(keys) - len(ours)
        if results:
            self.kept.append(f"{results:,} async results in s3://{bucket}/{home}, which are your data")

    def _remove_objects(self, kind: str, bucket: str, prefix: str, keys: list[str]) -> None:
        """Deletes `keys`, and notes that the `kind` of objects under `prefix` went."""
        what = f"{kind} in s3://{bucket}/{prefix}"
        deleted = s3.delete_objects(self._account, bucket, keys)
        if deleted:
            self.deleted.append(what)
        if any(result.get("DeleteMarker") for result in deleted):
            self.kept.append(
                f"versions of the deleted {what}, since the bucket is versioned. They are billed until "
                "you or a lifecycle rule remove them."
            )

    def _note_foreign(self, bucket: str, keys: list[str]) -> None:
        """Notes that `keys` stay, since sagegen did not write them."""
        if keys:
            others = f" and {len(keys) - 1:,} more" if len(keys) > 1 else ""
            self.kept.append(f"s3://{bucket}/{keys[0]}{others}, which sagegen did not write")

    def abort_uploads(self, bucket: str) -> None:
        """Aborts the uploads that a killed process left. No listing shows their parts, which are billed."""
        with self.noting_denial(f"any unfinished upload to {bucket}"), ignoring_missing():
            unfinished: list[Json] = []
            for prefix in (naming.bundles_prefix(self._name), naming.adapters_prefix(self._name)):
                unfinished += self._account.items("s3", "ListMultipartUploads", Bucket=bucket, Prefix=prefix)
            shapes = (naming.is_bundle_file, naming.is_table_file, naming.is_adapter_archive)
            ours = [upload for upload in unfinished if any(fits(upload["Key"]) for fits in shapes)]
            for upload in ours:
                self._account.client("s3").abort_multipart_upload(
                    Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )
            if ours:
                self.deleted.append(f"unfinished uploads to s3://{bucket}")

    def remove_images(self) -> None:
        """Removes the name's tags in ECR, but for those of the images that a kept model runs."""
        tags = ecr.remove_images(self._account, self._name, keep=map(image_of, self._needed.values()))
        self.deleted += [f"image {ecr.REPOSITORY}:{tag}" for tag in tags]

    def remove_configs_and_models(self) -> None:
        """Deletes the configs and the models. They go last, as they record where the rest is."""
        for kind, names in (("EndpointConfig", self._configs), ("Model", self._models)):
            for name in names:
                with ignoring_missing():
                    self._account.make(ApiCall("sagemaker", f"Delete{kind}", {f"{kind}Name": name}))
                self.deleted.append(f"{xform_name(kind, ' ')} {name}")

    @contextmanager
    def noting_denial(self, what: str, certain: bool = False) -> Iterator[None]:
        """Notes `what` as kept if the block lacks a permission. It raises if `what` is `certain` to exist."""
        try:
            yield
        except ClientError as error:
            if certain or not is_denied(error):
                raise
            self.kept.append(f"{what}. {reword(error)}")
