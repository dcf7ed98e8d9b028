"""The execution role and the bucket: found, or checked when the user names them."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from botocore.exceptions import ClientError

from sagegen.errors import quote
from sagegen_deploy import studio
from sagegen_deploy.aws.arguments import ModelOptions
from sagegen_deploy.aws.client import Account, ApiCall, DeployError, Json
from sagegen_deploy.aws.client.exceptions import code, ignoring, is_denied, is_missing

_ROLE_ARN = re.compile(r"arn:aws[a-z-]*:iam::(\d{12}):role/[\w+=,.@/-]+")


@dataclass(frozen=True)
class RoleAndBucket:
    """Where a model goes, and as whom it runs."""

    role: str
    bucket: str
    setup: list[ApiCall]  # creates the default bucket when it is missing
    offline: bool = False  # a dry run that asks AWS nothing

    @classmethod
    def find(cls, account: Account, options: ModelOptions, *, offline: bool) -> Self:
        """Finds and checks both. An `offline` dry run takes the options' own on trust."""
        if offline:
            return cls(str(options.role), str(options.bucket), [], offline=True)
        role = _find_role(account, options.role)
        bucket = options.bucket or default_bucket(account)
        return cls(role, bucket, _check_bucket(account, bucket))

    @property
    def account_id(self) -> str:
        """The account that the role is in."""
        return self.role.split(":")[4]


def needs_no_lookup(options: ModelOptions) -> bool:
    """Whether the options give a role's ARN and a bucket, so that a dry run need not ask AWS."""
    return bool(options.bucket and _role_account(options.role))


def _role_account(role: str | None) -> str | None:
    """Returns the account in a role's ARN, or None for anything that is not one."""
    match = _ROLE_ARN.fullmatch(role or "")
    return match[1] if match else None


def _find_role(account: Account, given: str | None) -> str:
    """Returns the ARN of the role that SageMaker runs the model as. `given` is an ARN or a name."""
    role = given or _notebooks_role(account)
    if role is None:
        return _callers_role(account)
    owner = _role_account(role)
    if owner is None and not re.fullmatch(r"[\w+=,.@-]{1,64}", role):
        raise DeployError(
            f"--role {quote(role)} is neither a role's name nor arn:aws:iam::ACCOUNT:role/NAME."
        )
    if owner not in (None, account.id):
        raise DeployError(
            f"The role {role} is in account {owner}, but these credentials are for {account.id}."
        )
    try:
        found = account.client("iam").get_role(RoleName=role.rpartition("/")[2])["Role"]
    except ClientError as error:
        if is_missing(error):
            raise DeployError(f"The role {role} does not exist in account {account.id}.") from error
        if is_denied(error) and owner:
            return role  # using a role takes no right to read it
        raise
    if not _trusts_sagemaker(found):
        raise DeployError(
            f"SageMaker cannot assume the role {role}. Add sagemaker.amazonaws.com to its trust policy."
        )
    return str(found["Arn"])


def _notebooks_role(account: Account) -> str | None:
    """Returns the role of the Studio space or the notebook instance that this runs in, if any.

    Studio names its role. A notebook instance names only itself, and its role may seldom read IAM.
    """
    here = studio.metadata()
    role: str | None = here.get("ExecutionRoleArn")
    if role is None and "ResourceName" in here and "DomainId" not in here:
        with suppress(ClientError):  # the credentials may be another account's
            named = {"NotebookInstanceName": here["ResourceName"]}
            role = account.client("sagemaker").describe_notebook_instance(**named).get("RoleArn")
    return role


def _callers_role(account: Account) -> str:
    """Returns the caller's own role if it is an execution role, as in a SageMaker job, or raises."""
    caller = account.identity["Arn"]
    assumed = re.search(r":assumed-role/([^/]+)/", caller)
    if assumed:
        with ignoring(is_denied):
            found = account.client("iam").get_role(RoleName=assumed[1])["Role"]
            if _trusts_sagemaker(found):
                return str(found["Arn"])
    raise DeployError(
        f"Give --role with the execution role that SageMaker should run the model as; {caller} is not "
        "known to be one. docs/permissions.md says what the role needs."
    )


def _trusts_sagemaker(role: Json) -> bool:
    """Whether SageMaker may assume a role, which is as GetRole describes it."""
    return "sagemaker.amazonaws.com" in json.dumps(role["AssumeRolePolicyDocument"])


def default_bucket(account: Account) -> str:
    """Returns the sagemaker SDK's default bucket, which the usual execution roles can already read."""
    return f"sagemaker-{account.region}-{account.id}"


def _check_bucket(account: Account, bucket: str) -> list[ApiCall]:
    """Returns the call that creates the default bucket when it is missing. Any other must exist."""
    is_default = bucket == default_bucket(account)
    # Anyone can register the default name, and the bundle holds code that will run as the role.
    owner = {"ExpectedBucketOwner": account.id} if is_default else {}
    try:
        answer = account.client("s3").head_bucket(Bucket=bucket, **owner)
    except ClientError as error:
        if is_denied(error):
            raise DeployError(
                f"The bucket {bucket} belongs to another account, or these credentials lack the permission "
                "s3:ListBucket on it. Give another --bucket."
            ) from error
        if code(error) != "404":
            raise
        if not is_default:
            raise DeployError(
                f"The bucket {bucket} does not exist. Create it, or leave out --bucket."
            ) from error
        params: Json = {"Bucket": bucket}
        if account.region != "us-east-1":
            params["CreateBucketConfiguration"] = {"LocationConstraint": account.region}
        return [ApiCall("s3", "CreateBucket", params)]
    region = answer.get("BucketRegion", account.region)
    if region != account.region:
        raise DeployError(
            f"The bucket {bucket} is in {region}, and SageMaker reads models only from its own region, "
            f"{account.region}. Give another --bucket or --region."
        )
    return []
