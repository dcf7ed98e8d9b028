"""boto3's clients for one account, their errors, and the names and tags of what sagegen makes."""

from sagegen_deploy.aws.client.account import Account, ApiCall, Json
from sagegen_deploy.aws.client.exceptions import explained, ignoring_missing, leaving
from sagegen_deploy.errors import DeployError

__all__ = ["Account", "ApiCall", "DeployError", "Json", "explained", "ignoring_missing", "leaving"]
