"""The error of a deployment. It stands apart from aws/client/, so that it can be imported without boto3."""

from sagegen.errors import SagegenError


class DeployError(SagegenError):
    """A deployment cannot start, or AWS refused or failed one of its steps."""

    error_type = "deploy"
