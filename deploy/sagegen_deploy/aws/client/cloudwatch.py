"""CloudWatch: the log of an endpoint or a batch job, and SageMaker's metrics."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Self

from sagegen_deploy.aws.client.account import Account, Json
from sagegen_deploy.aws.client.exceptions import AWS_ERRORS, ignoring_missing, reword

_STREAMS = 10  # an instance has one each; the most recently written are read
_FOLLOW_SECONDS = 2
_PAGE = 10_000  # the most events that one call returns
_LATE_SECONDS = 60  # instances deliver their lines out of order
_TAIL_LINES = 40
_RECENT_SECONDS = 3600
# By what `status` calls it. The count of latencies is the one count of calls that every mode reports.
_TRAFFIC = {
    "calls": ("ModelLatency", "SampleCount"),
    "4xx": ("Invocation4XXErrors", "Sum"),
    "5xx": ("Invocation5XXErrors", "Sum"),
    "p50_ms": ("ModelLatency", "p50"),
    "p99_ms": ("ModelLatency", "p99"),
}


def metric(name: str, dimensions: dict[str, str]) -> Json:
    """Returns one of SageMaker's metrics, as CloudWatch's calls name it."""
    listed = [{"Name": key, "Value": value} for key, value in dimensions.items()]
    return {"Namespace": "AWS/SageMaker", "MetricName": name, "Dimensions": listed}


def recent_traffic(account: Account, dimensions: dict[str, str]) -> dict[str, int]:
    """Returns the calls, errors and latencies of the last hour."""
    end = time.time() // 60 * 60  # CloudWatch rounds a start down to the minute, which would add a period
    queries = [
        {
            "Id": f"m{key}",
            "MetricStat": {"Metric": metric(name, dimensions), "Period": _RECENT_SECONDS, "Stat": stat},
        }
        for key, (name, stat) in _TRAFFIC.items()
    ]
    found = account.items(
        "cloudwatch", "GetMetricData", MetricDataQueries=queries, StartTime=end - _RECENT_SECONDS, EndTime=end
    )
    values = {result["Id"][1:]: result["Values"][0] for result in found if result["Values"]}
    traffic = {}
    for key in _TRAFFIC:
        if not key.endswith("_ms"):
            traffic[key] = round(values.get(key, 0))
        elif key in values:  # latencies are in microseconds, and there are none without a call
            traffic[key] = round(values[key] / 1000)
    return traffic


@dataclass(frozen=True)
class Log:
    """The CloudWatch log of an endpoint or a batch job. Each of its instances writes a stream."""

    account: Account
    group: str
    stream_prefix: str | None = None

    @classmethod
    def of_endpoint(cls, account: Account, name: str, *, component: bool = False) -> Self:
        kind = "InferenceComponents" if component else "Endpoints"
        return cls(account, f"/aws/sagemaker/{kind}/{name}")

    @classmethod
    def of_job(cls, account: Account, job: str) -> Self:
        return cls(account, "/aws/sagemaker/TransformJobs", f"{job}/")

    def describe(self) -> Json | None:
        """Describes the log group. Returns None if there is none."""
        for group in self.account.items("logs", "DescribeLogGroups", logGroupNamePrefix=self.group):
            if group["logGroupName"] == self.group:
                return group
        return None

    def tail(self, lines: int, since: float = 0) -> list[Json]:
        """Returns the last events of all streams, oldest first. `since` is in seconds of the epoch."""
        events: list[Json] = []
        order: Json = {"orderBy": "LastEventTime", "descending": True}
        choice = {"logStreamNamePrefix": self.stream_prefix} if self.stream_prefix else order
        with ignoring_missing():
            streams = self.account.items("logs", "DescribeLogStreams", logGroupName=self.group, **choice)
            for stream in islice(streams, _STREAMS):
                events += self._stream_tail(stream["logStreamName"], lines, since)
        return sorted(events, key=lambda event: event["timestamp"])[-lines:]

    def _stream_tail(self, stream: str, lines: int, since: float) -> list[Json]:
        """Returns the last events of one stream.

        CloudWatch may return a short or empty page before the end. The token repeats only at the end.
        """
        query = {"logGroupName": self.group, "logStreamName": stream, "startTime": int(since * 1000)}
        events: list[Json] = []
        token: Json = {}
        while len(events) < lines:
            page = self.account.client("logs").get_log_events(**query, **token, limit=min(lines, _PAGE))
            events[:0] = [event | {"logStreamName": stream} for event in page["events"]]
            if page["nextBackwardToken"] == token.get("nextToken"):
                break
            token = {"nextToken": page["nextBackwardToken"]}
        return events

    def follow(self, lines: int) -> Iterator[Json]:
        """Yields the last events, then each new one as it arrives. Never ends."""
        recent = self.tail(_PAGE, time.time() - _LATE_SECONDS)
        ending = self.tail(lines)
        yield from ending
        seen = {_identity(event) for event in (*recent, *ending)}
        while True:
            since = time.time() - _LATE_SECONDS
            time.sleep(_FOLLOW_SECONDS)
            recent = self.tail(_PAGE, since)
            yield from (event for event in recent if _identity(event) not in seen)
            seen = {_identity(event) for event in recent}

    def ending(self, since: float) -> str:
        """Returns the end of the log as text, for the report of a failure. An unreadable log is no error."""
        try:
            events = self.tail(_TAIL_LINES, since)
        except AWS_ERRORS as error:
            return f"The log {self.group} could not be read. {reword(error)}"
        if not events:
            return f"The log {self.group} has no lines from this run: the container may never have started."
        return "\n".join(
            [f"The end of {self.group}:", *(f"  {event['message'].rstrip()}" for event in events)]
        )


def _identity(event: Json) -> tuple[object, ...]:
    """Returns what tells one log event from another."""
    return event["logStreamName"], event["timestamp"], event["message"]
