"""Checks that a container in the user's VPC can reach a package index, which it needs at every start."""

from collections.abc import Sequence

from sagegen_deploy.aws.client import Account, DeployError, Json
from sagegen_deploy.aws.client.exceptions import AWS_ERRORS, reword
from sagegen_deploy.terminal import console


def check_way_out(account: Account, subnets: Sequence[str]) -> None:
    """Raises DeployError for subnets with no route to the internet. If it cannot tell, it says so."""
    try:
        found = account.items("ec2", "DescribeSubnets", SubnetIds=list(subnets))
        closed = [
            subnet["SubnetId"] for subnet in found if not any(map(_leads_out, _routes(account, subnet)))
        ]
    except AWS_ERRORS as error:
        console.print(
            f"The subnets' route to PyPI is not checked; without one, give --vendor. {reword(error)}"
        )
        return
    if closed:
        raise DeployError(
            f"The container installs packages at its start, but {', '.join(closed)} cannot reach PyPI. "
            "That takes a NAT gateway, since SageMaker gives it no public address. Give --vendor to put the "
            "packages in the bundle, or name a mirror with --env PIP_INDEX_URL=URL."
        )


def _routes(account: Account, subnet: Json) -> list[Json]:
    """Returns the routes of a described subnet: those of its own table, or else of its VPC's main one."""
    in_vpc = [{"Name": "vpc-id", "Values": [subnet["VpcId"]]}]
    routes: list[Json] = []
    for table in account.items("ec2", "DescribeRouteTables", Filters=in_vpc):
        for association in table["Associations"]:
            if association.get("SubnetId") == subnet["SubnetId"]:
                return list(table["Routes"])
            if association.get("Main"):
                routes = table["Routes"]
    return routes


def _leads_out(route: Json) -> bool:
    """Whether a route is the default one, through a NAT gateway or the like. 0.0.0.0/1 is half of one."""
    is_default = route.get("DestinationCidrBlock", "").startswith("0.0.0.0/")
    needs_public_address = route.get("GatewayId", "").startswith("igw-")
    return is_default and not needs_public_address and route.get("State") != "blackhole"
