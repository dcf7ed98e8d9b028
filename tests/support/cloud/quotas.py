"""Service Quotas, and the limits that SageMaker enforces by them. The codes are made up."""

import zlib

from support.cloud.shapes import Refusal, service_model

SERVERLESS = "Memory size in MB per serverless endpoint"
_TYPES = service_model("sagemaker").shape_for("ProductionVariantInstanceType").enum
_LISTED = [
    name for name in _TYPES if name.split(".")[1] in ("c7i", "m5", "m7i", "g4dn", "g5", "g6", "g6e", "p5")
]


class Quotas:
    def __init__(self):
        self.default = 20  # for each instance type that `instances` lacks
        self.instances = {}  # by type, for endpoints and for batch jobs alike
        self.serverless_memory = 6144
        self.lists_serverless_memory = True  # real accounts often do not

    def as_in_a_new_account(self, **by_size):
        """Nothing but the types given, as in `g5_xlarge=1`."""
        self.default, self.serverless_memory, self.lists_serverless_memory = 0, 3072, False
        self.instances = {f"ml.{name.replace('_', '.')}": count for name, count in by_size.items()}

    def of(self, instance_type):
        return self.instances.get(instance_type, self.default)

    def check(self, instance_type, in_use, more, use="endpoint"):
        if in_use + more > self.of(instance_type):
            raise Refusal(
                f"The account-level service limit '{instance_type} for {use} usage' is "
                f"{self.of(instance_type)} Instances, with current utilization of {in_use} Instances and a "
                f"request delta of {more} Instances.",
                "ResourceLimitExceeded",
            )

    def check_serverless(self, memory):
        if memory > self.serverless_memory:
            raise Refusal(
                f"The account-level service limit '{SERVERLESS}' is {self.serverless_memory} MBs.",
                "ResourceLimitExceeded",
            )

    def ListServiceQuotas(self, ServiceCode, MaxResults=10, NextToken="0"):
        assert ServiceCode == "sagemaker"
        values = {
            f"{name} for {use} usage": self.of(name)
            for name in _LISTED
            for use in ("endpoint", "transform job")
        }
        if self.lists_serverless_memory:
            values[SERVERLESS] = self.serverless_memory
        found = [
            {"QuotaName": name, "QuotaCode": code(name), "Value": float(value)}
            for name, value in values.items()
        ]
        end = int(NextToken) + MaxResults
        return {"Quotas": found[int(NextToken) : end]} | ({"NextToken": str(end)} if end < len(found) else {})


def code(name):
    return f"L-{zlib.crc32(name.encode()):08X}"
