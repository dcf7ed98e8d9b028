"""The account's quotas for SageMaker, from Service Quotas, and what its other endpoints use of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from botocore.exceptions import ClientError

from sagegen_deploy.aws.client.account import Account, Json
from sagegen_deploy.aws.client.exceptions import AWS_ERRORS, DeployError, ignoring, is_denied
from sagegen_deploy.terminal import console

_SERVERLESS = "Memory size in MB per serverless endpoint"
_NEW_ACCOUNTS_MEMORY = 3072  # MB. Service Quotas often does not list that quota


@dataclass(frozen=True)
class Quota:
    name: str
    code: str
    value: int


@dataclass(frozen=True)
class Quotas:
    """The quotas that one endpoint or batch job meets. One that cannot be read refuses nothing."""

    account: Account
    endpoint: str | None  # whose own instances count as room; None for a batch job
    offline: bool = False  # a dry run that asks AWS nothing

    def room(self, instance_types: Sequence[str]) -> int | None:
        """Returns how many instances of these types it may have in all, or None if that is not known."""
        total = 0
        for name in instance_types:
            quota = self._of_type(name)
            if quota is None:
                return None
            total += max(quota.value - self._used_by_others[name], 0)
        return total if instance_types else None

    def allows(self, instance_types: Sequence[str], count: int) -> bool:
        """Whether it may have `count` instances of these types, as far as is known."""
        room = self.room(instance_types)
        return room is None or count <= room or self._has_reservation

    def shortage(self, instance_types: Sequence[str], count: int) -> str:
        """Words the quota that does not allow `count` instances, with the command that asks for them."""
        name = instance_types[0]
        quota = self._of_type(name)
        assert quota  # or it would have allowed them
        used = self._used_by_others[name]
        in_use = f", of which other endpoints use {used}" if used else ""
        return f"{self._described(quota)}{in_use}. {self._request(quota, used + count)}"

    def scaling_warning(self, instance_types: Sequence[str], most: int) -> str | None:
        """Returns a warning if the quota keeps the endpoint from reaching `most` instances."""
        if self.allows(instance_types, most):
            return None
        return f"It cannot scale beyond {self.room(instance_types)}. {self.shortage(instance_types, most)}"

    @property
    def serverless_memory(self) -> int:
        """The most MB that a serverless endpoint may have, or else what a new account allows."""
        quota = self._listed.get(_SERVERLESS)
        return quota.value if quota else _NEW_ACCOUNTS_MEMORY

    def check_serverless(self, memory: int) -> str | None:
        """Raises DeployError for more MB than the quota. Returns a warning if it may be more."""
        if memory <= self.serverless_memory:
            return None
        quota = self._listed.get(_SERVERLESS)
        if quota:
            raise DeployError(
                f"This needs {memory} MB. {self._described(quota)}. {self._request(quota, memory)}"
            )
        return (
            f"A new account allows {_NEW_ACCOUNTS_MEMORY} MB of serverless memory, and this one's limit is "
            f'not listed. If SageMaker refuses {memory}, ask AWS Support to raise "{_SERVERLESS}".'
        )

    def _described(self, quota: Quota) -> str:
        """Words a quota and its value."""
        return f'The quota "{quota.name}" is {quota.value} in {self.account.region}'

    def _request(self, quota: Quota, value: int) -> str:
        """Returns the advice to ask for `value`, which ends in the command on a line of its own."""
        return (
            "To ask for more, which can take two days:\n"
            "  aws service-quotas request-service-quota-increase --service-code sagemaker "
            f"--quota-code {quota.code} --desired-value {value} {self.account.flags}"
        )

    def _of_type(self, instance_type: str) -> Quota | None:
        """Returns an instance type's quota, if it is listed."""
        use = "endpoint" if self.endpoint else "transform job"
        return self._listed.get(f"{instance_type} for {use} usage")

    @cached_property
    def _listed(self) -> dict[str, Quota]:
        """SageMaker's quotas by name. If they cannot be read, it says why and is empty."""
        if self.offline:
            return {}
        try:
            found = self.account.items(
                "service-quotas", "ListServiceQuotas", ServiceCode="sagemaker", MaxResults=100
            )
            quotas = [Quota(item["QuotaName"], item["QuotaCode"], int(item["Value"])) for item in found]
        except AWS_ERRORS as error:
            problem = "Service Quotas did not answer"
            if isinstance(error, ClientError) and is_denied(error):
                problem = "these credentials lack servicequotas:ListServiceQuotas"
            console.print(f"The account's quotas are not checked: {problem}.")
            return {}
        return {quota.name: quota for quota in quotas}

    @cached_property
    def _has_reservation(self) -> bool:
        """Whether the endpoint runs on reserved capacity, which these quotas may not cover."""
        running = self.account.describe("Endpoint", self.endpoint) if self.endpoint else {}
        config = self.account.describe("EndpointConfig", running["EndpointConfigName"]) if running else {}
        return any("CapacityReservationConfig" in variant for variant in config.get("ProductionVariants", []))

    @cached_property
    def _used_by_others(self) -> Counter[str]:
        """The instances that other endpoints run, by type. Jobs end by themselves, so none is counted."""
        used = Counter[str]()
        if self.endpoint is None:
            return used
        with ignoring(is_denied):
            for summary in self.account.items("sagemaker", "ListEndpoints"):
                if summary["EndpointName"] != self.endpoint and summary["EndpointStatus"] != "Failed":
                    with ignoring(is_denied):  # another team's
                        used += self._instances_of(summary["EndpointName"])
        return used

    def _instances_of(self, name: str) -> Counter[str]:
        """Returns the instances that an endpoint runs, by type."""
        used = Counter[str]()
        endpoint = self.account.describe("Endpoint", name)
        if not endpoint:
            return used
        config = self.account.describe("EndpointConfig", endpoint["EndpointConfigName"])
        types = {
            variant["VariantName"]: variant.get("InstanceType")
            for variant in config.get("ProductionVariants", [])
        }
        for variant in endpoint.get("ProductionVariants", []):
            used += instances_by_type(variant, types.get(variant["VariantName"]))
        return used


def instances_by_type(variant: Json, instance_type: str | None) -> Counter[str]:
    """Counts the instances of a described endpoint's variant. Its config has the type, or a pool."""
    if instance_type:
        return Counter({instance_type: variant.get("CurrentInstanceCount", 0)})
    pools = variant.get("InstancePools", [])
    return Counter({pool["InstanceType"]: pool["CurrentInstanceCount"] for pool in pools})
