"""SageMaker's on-demand prices in one region, from AWS's price list. It also shows what the region offers."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from sagegen_deploy.aws.client.account import Account, core_session
from sagegen_deploy.aws.client.exceptions import AWS_ERRORS, is_denied

_FILTERS = {
    "realtime": ("platoinstancetype", "Hosting"),
    "async": ("platoinstancetype", "AsyncInf"),
    "batch": ("platoinstancetype", "BatchTransform"),
    "serverless": ("productFamily", "ML Serverless"),
}
# Such as USE1-Host:ml.g5.xlarge, which is priced by the hour, and EU-ServerlessInf:Mem-4GB, by the second.
_USAGE_TYPE = re.compile(r"(?:^|-)(?:Host|AsyncInf|Tsform|ServerlessInf):(ml\.[\w.-]+|Mem-\dGB)$")
# A VPC may have no route to it, and no deployment should wait to learn that.
_HURRIED = Config(connect_timeout=2, read_timeout=5, retries={"total_max_attempts": 1})


@dataclass(frozen=True)
class PriceList:
    """The prices of one mode of hosting in one region."""

    region: str
    prices: dict[str, float] = field(default_factory=dict)  # by instance type or serverless size
    currency: str = "USD"
    problem: str | None = None  # why there are none

    @classmethod
    def read(cls, account: Account, mode: str, *, offline: bool = False) -> Self:
        """Asks AWS for the prices. It never fails, since no deployment depends on them."""
        if offline:
            return cls(account.region, problem="this dry run asks AWS nothing")
        try:
            client = _pricing_client(account)
            if not client:
                return cls(account.region, problem=f"there is no price list for {account.region}")
            found = list(_prices(client, account.region, mode))
        except AWS_ERRORS as error:
            if isinstance(error, ClientError) and is_denied(error):
                return cls(account.region, problem="these credentials lack pricing:GetProducts")
            return cls(account.region, problem="the price list did not answer")
        except (AttributeError, KeyError, TypeError, ValueError):
            return cls(account.region, problem="the price list has a form that sagegen does not know")
        if not found:
            return cls(account.region)
        _, _, currency = found[0]
        return cls(account.region, {name: price for name, price, _ in found}, currency)

    def of_instances(self, names: Sequence[str], fewest: int, most: int) -> str:
        """Words the price of `fewest` to `most` instances, each of one of the types `names`."""
        missing = self._missing(names)
        if missing:
            return missing
        prices = [self.prices[name] for name in names]
        total = _range(f"{fewest * min(prices):,.3f}", f"{most * max(prices):,.3f}")
        return (
            f"Price: {total} {self.currency} an hour for {_range(fewest, most)} x {' or '.join(names)}, "
            f"on demand in {self.region}."
        )

    def hourly(self, instances: Mapping[str, int]) -> dict[str, float] | None:
        """Returns the price of an hour of so many instances of each type, by its currency, if it is known."""
        if not instances or self._missing(list(instances)):
            return None
        total = sum(self.prices[name] * count for name, count in instances.items())
        return {self.currency: round(total, 3)}

    def of_serverless(self, memory: int) -> str:
        """Words the price of a serverless endpoint with `memory` MB."""
        name = f"Mem-{memory // 1024}GB"
        return self._missing([name]) or (
            f"Price: {self.prices[name]:.7f} {self.currency} for each second of a request with {memory} MB "
            f"({3600 * self.prices[name]:.3f} for a busy hour), on demand in {self.region}."
        )

    def _missing(self, names: Sequence[str]) -> str | None:
        """Says why no price can be shown for `names`. Returns None if all have one."""
        unlisted = ", ".join(name for name in names if name not in self.prices)
        why = self.problem or f"the price list has no {unlisted} in {self.region}, so it may not be offered"
        return f"No price is shown: {why}." if unlisted else None


def _pricing_client(account: Account) -> Any:
    """Returns a client in one of the few regions that serve the partition's price list, or None."""
    keys = account.credentials()  # or a new session would ask for an MFA code again
    session = boto3.Session(
        keys.access_key, keys.secret_key, keys.token, None, core_session(), account.profile
    )
    homes = session.get_available_regions("pricing", session.get_partition_for_region(account.region))
    return session.client("pricing", homes[-1], config=_HURRIED) if homes else None


def _prices(client: Any, region: str, mode: str) -> Iterator[tuple[str, float, str]]:
    """Yields the name, price and currency of each instance type or serverless size."""
    terms = (("regionCode", region), _FILTERS[mode])
    filters = [{"Type": "TERM_MATCH", "Field": key, "Value": value} for key, value in terms]
    pages = client.get_paginator("get_products").paginate(ServiceCode="AmazonSageMaker", Filters=filters)
    for product in (json.loads(text) for page in pages for text in page["PriceList"]):
        usage = _USAGE_TYPE.search(product["product"]["attributes"].get("usagetype", ""))
        if not usage:
            continue
        for term in product["terms"].get("OnDemand", {}).values():
            for dimension in term["priceDimensions"].values():
                for currency, price in dimension["pricePerUnit"].items():
                    if float(price):  # the free tier is listed at nothing
                        yield usage[1], float(price), currency


def _range(low: object, high: object) -> str:
    """Returns "1 to 4", or "1" if both ends are the same."""
    return f"{low}" if low == high else f"{low} to {high}"
