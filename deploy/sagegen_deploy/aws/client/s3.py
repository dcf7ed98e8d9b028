"""Objects in S3."""

from sagegen_deploy.aws.client.account import Account, Json
from sagegen_deploy.aws.client.exceptions import DeployError, ignoring_missing


def split(uri: str) -> tuple[str, str]:
    """Splits an s3:// URI into its bucket and its key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def encryption(kms_key: str | None) -> Json:
    """Returns the arguments that encrypt an upload with `kms_key`, if there is one."""
    return {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}


def listing(account: Account, bucket: str, prefix: str) -> list[Json]:
    """Lists the objects under a prefix, as ListObjectsV2 describes them. A missing bucket has none."""
    with ignoring_missing():
        return list(account.items("s3", "ListObjectsV2", Bucket=bucket, Prefix=prefix))
    return []


def list_objects(account: Account, bucket: str, prefix: str) -> dict[str, int]:
    """Returns the size of each object under a prefix, by its key."""
    return {item["Key"]: item["Size"] for item in listing(account, bucket, prefix)}


def delete_objects(account: Account, bucket: str, keys: list[str]) -> list[Json]:
    """Deletes objects, and returns S3's report on each.

    One whose report has a DeleteMarker is only hidden, since the bucket keeps versions.
    """
    deleted = []
    for start in range(0, len(keys), 1000):
        objects = [{"Key": key} for key in keys[start : start + 1000]]
        answer = account.client("s3").delete_objects(Bucket=bucket, Delete={"Objects": objects})
        if answer.get("Errors"):
            failure = answer["Errors"][0]
            raise DeployError(
                f"s3://{bucket}/{failure['Key']} was not deleted, which takes s3:DeleteObject. "
                f"AWS said: {failure['Message']}"
            )
        deleted += answer.get("Deleted", [])
    return deleted
