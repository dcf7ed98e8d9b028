"""Adapters that are added to a running endpoint. Each is an inference component inside the model's own."""

import tarfile
from pathlib import Path

from sagegen import disk
from sagegen.errors import quote, suggest
from sagegen.sources.cache import cache_folder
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
from sagegen_deploy.aws.client.exceptions import is_changing
from sagegen_deploy.aws.client.waiting import retry
from sagegen_deploy.aws.endpoint.adapter_checks import check_adapter
from sagegen_deploy.aws.endpoint.description import (
    EndpointDescription,
    model_data_of,
    require_ours,
    wait_until_idle,
)
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.runtime import invoke
from sagegen_deploy.aws.runtime.smoke_test import try_adapters
from sagegen_deploy.bundle import local_adapter
from sagegen_deploy.bundle.entry import Entry
from sagegen_deploy.bundle.secrets import refuse_adapter_secrets, without_saved_token
from sagegen_deploy.terminal import console

_KIND = "InferenceComponent"
_SCALING_SECONDS = 1800


def components_of(account: Account, name: str) -> dict[str, Json]:
    """Returns the summary of each component that the endpoint `name` hosts or has left behind, by name."""
    summaries = account.items("sagemaker", f"List{_KIND}s", EndpointNameEquals=name)
    return {summary[f"{_KIND}Name"]: summary for summary in summaries}


def adapters_of(account: Account, name: str) -> dict[str, Json]:
    """Returns the component's summary of each adapter that was added, by the adapter's own name."""
    return {
        component.removeprefix(f"{name}-"): summary
        for component, summary in components_of(account, name).items()
        if component != name and account.tags(summary[f"{_KIND}Arn"]).get(naming.OWNER) == name
    }


def list_adapters(account: Account, name: str) -> list[Json]:
    """Returns a row for each adapter in the endpoint's bundle, and for each that was added."""
    endpoint = require_ours(account, name)
    version = Version.read_serving(account, endpoint)
    bundled = version.contents.adapters if version else {}
    added = adapters_of(account, name) if endpoint.has_component else {}
    rows = [{"name": adapter, "status": endpoint.state, "component": None} for adapter in bundled]
    for adapter, summary in added.items():
        rows.append(
            {"name": adapter, "status": summary[f"{_KIND}Status"], "component": summary[f"{_KIND}Name"]}
        )
    return rows


def add_adapter(
    account: Account, name: str, adapter: str, place: str | Path, test_body: object = None
) -> None:
    """Adds or replaces `adapter`, and proves it with a request. One that fails is undone."""
    endpoint, version = _read_host(account, name, adapter)
    files = _checked_files(account, name, version, adapter, place)
    component = naming.adapter_component(name, adapter)
    before = account.wait(_KIND, component)
    if before and adapter not in adapters_of(account, name):
        raise DeployError(
            f"An inference component named {component} exists, and is not an adapter of {name}."
        )
    bucket, _ = s3.split(model_data_of(version.model))
    digest = naming.fingerprint(sorted((file.name, file.digest()) for file in files))
    url = f"s3://{bucket}/{naming.adapters_prefix(name)}{adapter}/{digest}.tar.gz"
    failure = ""
    undo = f"sagegen adapter remove {name} {adapter} {account.flags}"
    with leaving(
        lambda: f"An archive of the adapter may be in S3, which is billed as storage. To remove it:\n  {undo}"
    ):
        if not _serves(before, url):
            _upload(account, url, files, version.config.get("KmsKeyId"))
        try:
            _load(account, endpoint, component, url, before)
            route = invoke.Route.to(account, name, version.config, version.container)
            try_adapters(route, test_body, [adapter], version.start_seconds)
        except (AdapterFailedError, *invoke.ANSWER_ERRORS) as error:
            log = Log.of_endpoint(account, name, component=True).ending(since=0)
            failure = f"The adapter {adapter} does not work on {name}: {error}\n{log}"
            if before and archive_of(before) != url:
                _load(account, endpoint, component, archive_of(before), account.wait(_KIND, component))
                failure += "\nIts earlier version serves again."
            elif not before:
                delete_component(account, component)
            url = archive_of(before)
        _remove_archives(account, version, before, name, adapter, keep=url)
    if failure:
        raise DeployError(failure)


def _checked_files(
    account: Account, name: str, version: Version, adapter: str, place: str | Path
) -> list[Entry]:
    """Returns the files of the adapter at `place`. Raises DeployError if the endpoint could not serve it."""
    container = version.container
    if container.has_only_invocations:
        raise DeployError(
            f"{name} runs {container.name}, which has no routes for adapters. Deploy it with --server "
            "sagegen, or put the adapter in its bundle with `sagegen deploy --adapter`."
        )
    folder, paths = local_adapter(place, account.region, account.profile)
    files = [without_saved_token(Entry.of(path.relative_to(folder).as_posix(), path)) for path in paths]
    refuse_adapter_secrets(files)
    check_adapter(account, name, version, adapter, folder)
    return files


def _serves(component: Json, url: str) -> bool:
    """Whether a described component is in service with the archive at `url`."""
    return archive_of(component) == url and component[f"{_KIND}Status"] == "InService"


def remove_adapter(account: Account, name: str, adapter: str) -> None:
    """Deletes an added adapter's component and archives. Raises DeployError if there is neither."""
    _, version = _read_host(account, name, adapter)
    added = adapters_of(account, name)
    component = naming.adapter_component(name, adapter)
    found = account.describe(_KIND, component) if adapter in added else {}
    if found:
        delete_component(account, component)
    had_archives = _remove_archives(account, version, found, name, adapter)
    if adapter not in added and not had_archives:
        raise DeployError(f"{name} has no adapter {adapter}.{suggest(adapter, added)}")


def delete_component(account: Account, component: str) -> None:
    """Deletes an inference component, and waits until it is gone. Raises DeployError if it stays."""
    delete_when_idle(account, _KIND, component)
    left = account.wait(_KIND, component)
    if left:
        raise DeployError(f"{component} was not deleted: {left.get('FailureReason', left[f'{_KIND}Status'])}")


def delete_when_idle(account: Account, kind: str, name: str) -> None:
    """Starts to delete an endpoint or a component, once no change such as scaling is under way."""

    def attempt() -> None:
        if account.wait(kind, name):
            account.make(ApiCall("sagemaker", f"Delete{kind}", {f"{kind}Name": name}))

    with ignoring_missing():
        retry(attempt, on=is_changing, seconds=_SCALING_SECONDS)


def archives_of(account: Account, name: str) -> dict[str, str]:
    """Returns the S3 URI of each adapter that was added to the endpoint `name`, by the adapter's name."""
    return {
        adapter: archive_of(account.describe(_KIND, summary[f"{_KIND}Name"]))
        for adapter, summary in adapters_of(account, name).items()
    }


def restore_adapters(account: Account, endpoint: EndpointDescription, archives: dict[str, str]) -> None:
    """Has the endpoint serve each adapter of `archives_of` again. Raises AdapterFailedError."""
    for adapter, url in archives.items():
        component = naming.adapter_component(endpoint.name, adapter)
        _load(account, endpoint, component, url, account.wait(_KIND, component))


class AdapterFailedError(DeployError):
    """SageMaker could not load an adapter."""


def _read_host(account: Account, name: str, adapter: str) -> tuple[EndpointDescription, Version]:
    """Returns the endpoint and its version. Raises DeployError unless `adapter` can be added there."""
    if not naming.is_name(adapter) or not naming.is_name(naming.adapter_component(name, adapter)):
        raise DeployError(
            f"{quote(adapter)} cannot name an adapter of {name}: use at most {62 - len(name)} letters, "
            "digits and inner hyphens."
        )
    endpoint = require_ours(account, name)
    version = Version.read_serving(account, endpoint)
    if version and adapter in version.contents.adapters:
        raise DeployError(
            f"The adapter {adapter} is in the bundle of {name}. `sagegen deploy --name {name}` replaces it "
            f"with --adapter {adapter}=PLACE, and removes it with --set adapters.{adapter}=."
        )
    if not version or not version.component:
        raise DeployError(
            f"{name} runs no inference component, so its adapters come with `sagegen deploy --adapter`. To "
            "add them to a running endpoint, deploy one with --component or --min-instances 0."
        )
    return endpoint, version


def archive_of(component: Json) -> str:
    """Returns the S3 URI of a described adapter component's archive. Empty if it has none."""
    return str(component.get("Specification", {}).get("Container", {}).get("ArtifactUrl", ""))


def _upload(account: Account, url: str, files: list[Entry], kms_key: str | None) -> None:
    """Packs `files` into an archive, and uploads that to `url`."""
    with disk.scratch(cache_folder("uploads")) as scratch, console.status(f"Uploading {url}"):
        path = scratch / "adapter.tar.gz"
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for file in files:
                member = tarfile.TarInfo(file.name)
                member.size = file.size
                with file.open() as content:
                    archive.addfile(member, content)
        account.client("s3").upload_file(str(path), *s3.split(url), s3.encryption(kms_key))


def _load(account: Account, endpoint: EndpointDescription, component: str, url: str, now: Json) -> None:
    """Has `component`, which `now` describes if it exists, serve the archive at `url`.

    Raises AdapterFailedError if SageMaker cannot load it.
    """
    params: Json = {f"{_KIND}Name": component, "Specification": {"Container": {"ArtifactUrl": url}}}
    wait_until_idle(account, endpoint.name)
    if now.get(f"{_KIND}Status") == "Failed":  # SageMaker refuses to update it
        delete_component(account, component)
        now = {}
    if not now:
        params["Specification"]["BaseInferenceComponentName"] = endpoint.name
        params |= {
            "EndpointName": endpoint.name,
            "Tags": naming.tag_list(endpoint.user_tags | {naming.OWNER: endpoint.name}),
        }
        account.create(ApiCall("sagemaker", f"Create{_KIND}", params))
    elif not _serves(now, url):
        account.make(ApiCall("sagemaker", f"Update{_KIND}", params))
    ended = account.wait(_KIND, component)
    if not _serves(ended, url):
        raise AdapterFailedError(ended.get("FailureReason", "SageMaker gave no reason."))


def _remove_archives(
    account: Account, version: Version, component: Json, name: str, adapter: str, keep: str = ""
) -> bool:
    """Deletes an adapter's archives but for `keep`, and returns whether there were any.

    The component's own may be in a bucket that the endpoint has left since.
    """
    removed = []
    for bucket in {s3.split(uri)[0] for uri in (model_data_of(version.model), archive_of(component)) if uri}:
        keys = s3.list_objects(account, bucket, f"{naming.adapters_prefix(name)}{adapter}/")
        archives = [key for key in keys if naming.is_adapter_archive(key) and f"s3://{bucket}/{key}" != keep]
        removed += s3.delete_objects(account, bucket, archives)
    return bool(removed)
