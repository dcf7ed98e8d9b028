"""AWS's errors, reworded to name the missing permission, quota or credential."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from boto3.exceptions import Boto3Error
from botocore import exceptions

from sagegen.errors import SagegenError
from sagegen_deploy.errors import DeployError as DeployError
from sagegen_deploy.terminal import console, harmless

_DENIED = {"AccessDenied", "AccessDeniedException", "UnauthorizedOperation", "403"}
_EXPIRED = {
    "ExpiredToken", "ExpiredTokenException", "InvalidAccessKeyId", "InvalidClientTokenId",
    "SignatureDoesNotMatch", "UnrecognizedClientException",
}  # fmt: skip
_THROTTLED = {"SlowDown", "Throttling", "ThrottlingException", "TooManyRequestsException"}
_MISSING = {
    "404", "NoSuchBucket", "NoSuchEntity", "NoSuchKey", "ObjectNotFoundException",
    "RepositoryNotFoundException", "ResourceNotFound", "ResourceNotFoundException",
}  # fmt: skip
# S3's refusals often name no action, and these operations need one with another name.
_S3_ACTIONS = {
    "HeadBucket": "ListBucket", "ListObjectsV2": "ListBucket", "HeadObject": "GetObject",
    "GetObject": "GetObject, or s3:ListBucket to learn that an object is not there",
    "DeleteObjects": "DeleteObject", "CreateBucket": "CreateBucket",
    "ListMultipartUploads": "ListBucketMultipartUploads", "AbortMultipartUpload": "AbortMultipartUpload",
    **dict.fromkeys(
        ("PutObject", "CopyObject", "CreateMultipartUpload", "UploadPart", "UploadPartCopy",
         "CompleteMultipartUpload"),
        "PutObject",
    ),
}  # fmt: skip

AWS_ERRORS = (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error)


def code(error: Exception) -> str:
    """Returns AWS's name for the error. It is empty for one that did not come from AWS."""
    return str(getattr(error, "response", {}).get("Error", {}).get("Code", ""))


def is_denied(error: exceptions.ClientError) -> bool:
    """Returns whether AWS refused the call for lack of a permission."""
    return code(error) in _DENIED


def is_callers(error: exceptions.ClientError) -> bool:
    """Returns whether AWS turned the caller away: denied, throttled, or with expired credentials.

    Such an error says nothing about what was called.
    """
    return code(error) in _DENIED | _EXPIRED | _THROTTLED


def is_duplicate(error: exceptions.ClientError) -> bool:
    """Returns whether the resource to be created exists already."""
    return "already exist" in str(error) or "must be unique" in str(error) or "AlreadyExists" in code(error)


def is_changing(error: Exception) -> bool:
    """Returns whether SageMaker refused the call because another change, such as scaling, is under way.

    It has no code for that. These wordings are from users' reports.
    """
    return "Cannot update in-progress endpoint" in str(error) or "UPDATE_RC_IN_PROGRESS" in str(error)


def is_missing(error: exceptions.ClientError) -> bool:
    """Returns whether the resource that the call names does not exist.

    SageMaker has no code for a missing endpoint, config or model, only a wording.
    """
    return code(error) in _MISSING or "Could not find" in str(error)


@contextmanager
def ignoring(expected: Callable[[exceptions.ClientError], bool]) -> Iterator[None]:
    """Suppresses an AWS error for which `expected` is true."""
    try:
        yield
    except exceptions.ClientError as error:
        if not expected(error):
            raise


ignoring_missing = partial(ignoring, is_missing)


@contextmanager
def explained() -> Iterator[None]:
    """Turns boto3's errors into DeployError."""
    try:
        yield
    except AWS_ERRORS as error:
        raise DeployError(reword(error)) from error


def reword(error: Exception) -> str:
    """Returns the user's message for one of boto3's errors, with the remedy where one is known."""
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return "No AWS credentials were found. Run `aws configure` or `aws sso login`, or give --profile."
    if not isinstance(error, exceptions.ClientError):
        return str(error)
    operation = error.operation_name
    message = error.response.get("Error", {}).get("Message") or code(error)
    aws_words = f"AWS said: {message}"
    if is_denied(error):
        return (
            f"These credentials lack the permission {_missing_permission(operation, aws_words)}; "
            f"docs/permissions.md has a policy that grants it. {aws_words}"
        )
    if code(error) == "ResourceLimitExceeded":
        return (
            "A SageMaker quota of this account is too low. Ask for more in the Service Quotas console, or "
            f"choose other hardware. {aws_words}"
        )
    if code(error) in _EXPIRED:
        return f"The AWS credentials are wrong or have expired; renew them and run this again. {aws_words}"
    if code(error) in _THROTTLED:
        return f"AWS kept throttling {operation}; wait a minute and run this again. {aws_words}"
    return f"{operation} failed. {aws_words}"


def _missing_permission(operation: str, message: str) -> str:
    """Returns the IAM action that a refusal names, or else the one that its operation needs."""
    named_action = re.search(r"perform:? ([\w-]+:\w+)", message)
    if named_action:
        return named_action[1]
    if operation in _S3_ACTIONS:
        return f"s3:{_S3_ACTIONS[operation]}"
    return operation


@contextmanager
def leaving(leftovers: Callable[[], str]) -> Iterator[None]:
    """Tells the user what a block left behind, however it is cut short. `leftovers` gives that text."""
    try:
        with explained():
            yield
    except SagegenError as error:
        raise DeployError(f"{error}\n{leftovers()}") from error
    except BaseException:
        console.print(f"\nStopped. {harmless(leftovers())}")
        raise
