"""The names and tags by which sagegen knows what it made."""

import hashlib
import json
import posixpath
import re

from sagegen_deploy.aws.client.account import Account, Json

OWNER = "sagegen:name"  # on every model, config, endpoint and job: the name that it was made for
STACK = "sagegen:stack"  # in its place, on what an exported stack owns
VENDORED = "sagegen:vendored"  # on a model that was made with --vendor
CHOSEN = "sagegen:chosen"  # on a model: which of --workers, tokenizer, revision and the like were given
SERVER = "sagegen:server"  # on a model that was made with --server toolkit
CONCURRENCY = "sagegen:concurrency"  # on a model: the requests that an instance takes at once
# On an endpoint:
FORMAT = "sagegen:format"  # the version of these tags, and of those on its models and configs
PROVEN = "sagegen:proven"  # the last version that answered a request, and so the way back
VERSIONS = "sagegen:versions"  # the ids of those that are kept, newest first
COMPONENT = "sagegen:component"  # the inference component that runs its model, if one does
ADOPTED = "sagegen:adopted-from"  # its config before --adopt; on its later configs too, which outlive it
INSTANCES = "sagegen:instances"  # "1-4": outlives the scalable target, which some updates must drop

BATCH = "sagegen-batch-"  # how the name of a batch bundle starts
BUNDLES = "sagegen/bundles/"
REQUESTS = "sagegen-input/"  # beside an async endpoint's output; a name that no other caller would choose
_STEM = 50  # leaves room for a fingerprint in 63 characters
_VERSION_FOLDER = BUNDLES + "[^/]+/[0-9a-f]{12}/"


def fingerprint(value: object) -> str:
    """Returns 12 hexadecimal digits that stand for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def versioned(name: str, content: object) -> str:
    """Returns the name of a model or a config: `name` and a fingerprint of its content.

    The same content always gets the same name, which is what lets a rerun carry on.
    """
    return f"{stem(name)}-{fingerprint([name, content])}"


def version_id(version: str) -> str:
    """Returns the fingerprint at the end of a config's or a model's name."""
    return version.rpartition("-")[2]


def adapter_component(name: str, adapter: str) -> str:
    """Returns the name of the inference component that serves an adapter of the endpoint `name`."""
    return f"{name}-{adapter}"


def is_name(name: str) -> bool:
    """Whether SageMaker accepts `name` for an endpoint or a component."""
    return len(name) <= 63 and re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name) is not None


def batch_name(bundle_digest: str, output: str) -> str:
    """Returns the name that a batch job's resources are made under.

    `delete` stops every job under a name, so jobs that write to different places share none.
    """
    return BATCH + fingerprint([bundle_digest, output.rstrip("/")])[:8]


def stem(name: str) -> str:
    """Returns `name`, cut short enough for a fingerprint to follow it."""
    return name[:_STEM].rstrip("-")


def is_version_of(name: str, candidate: str) -> bool:
    """Whether `candidate` is named as a model, a config or a job that was made for `name`.

    A batch job's name also ends in the time, since no job's name can be used twice.
    """
    return re.fullmatch(re.escape(stem(name)) + r"-[0-9a-f]{12}(-\d+)?", candidate) is not None


def tag_list(tags: dict[str, str]) -> list[Json]:
    """Returns tags in the form that AWS's calls take."""
    return [{"Key": key, "Value": value} for key, value in sorted(tags.items())]


def bundles_prefix(name: str) -> str:
    return f"{BUNDLES}{name}/"


def tables_prefix(name: str) -> str:
    """Returns the prefix of a batch job's rows. It is inside the bundles', so `delete` removes them."""
    return f"{bundles_prefix(name)}tables/"


def adapters_prefix(name: str) -> str:
    return f"sagegen/adapters/{name}/"


def async_prefix(name: str) -> str:
    return f"sagegen/async/{name}/"


def async_results(bucket: str, name: str) -> dict[str, str]:
    """Returns where an async endpoint's answers go, in the keys of its OutputConfig."""
    home = f"s3://{bucket}/{async_prefix(name)}"
    return {"S3OutputPath": f"{home}output/", "S3FailurePath": f"{home}failure/"}


def is_bundle_file(key: str) -> bool:
    """Whether an object is named as a bundle's archive, its record, or one of its plain files."""
    return is_plain_file(key) or bool(re.fullmatch(_VERSION_FOLDER + r"(model\.tar\.gz|contents\.json)", key))


def is_plain_file(key: str) -> bool:
    """Whether an object is named as a file of an uncompressed bundle."""
    return bool(re.fullmatch(_VERSION_FOLDER + "model/.+", key))


def is_table_file(key: str) -> bool:
    """Whether an object is named as the rows or the answers of a table's batch job."""
    return bool(re.fullmatch(BUNDLES + r"[^/]+/tables/[0-9a-f]{12}/(in|out)put/part-\d+\.jsonl(\.out)?", key))


def is_adapter_archive(key: str) -> bool:
    return bool(re.fullmatch(r"sagegen/adapters/[^/]+/[^/]+/[0-9a-f]{12}\.tar\.gz", key))


def is_async_request(key: str) -> bool:
    return bool(re.fullmatch(f"sagegen/async/[^/]+/{REQUESTS}" + r"[0-9a-f-]{36}\.json", key))


def owned(account: Account, kind: str, name: str, **filters: str) -> list[str]:
    """Lists the names of the Models, EndpointConfigs or TransformJobs that sagegen made for `name`."""
    return [
        item[f"{kind}Name"]
        for item in account.items("sagemaker", f"List{kind}s", NameContains=stem(name), **filters)
        if is_version_of(name, item[f"{kind}Name"]) and account.tags(item[f"{kind}Arn"]).get(OWNER) == name
    ]


def record_of(bundle: str) -> str:
    """Returns the key or URI of the contents.json beside a bundle, given the bundle's."""
    return f"{posixpath.dirname(bundle.rstrip('/'))}/contents.json"
