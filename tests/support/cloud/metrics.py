"""SageMaker's invocation metrics, and the alarms on them. moto stores alarms, but evaluates none."""

import operator
import statistics

_STATISTICS = {
    "SampleCount": len,
    "Sum": sum,
    "Average": statistics.mean,
    "Maximum": max,
    "p50": statistics.median_low,
    "p99": lambda values: sorted(values)[len(values) * 99 // 100],
}
_COMPARISONS = {"GreaterThanOrEqualToThreshold": operator.ge, "GreaterThanThreshold": operator.gt}


def _key(metric):
    dimensions = frozenset((each["Name"], each["Value"]) for each in metric["Dimensions"])
    return metric["Namespace"], metric["MetricName"], dimensions


class Metrics:
    """As in CloudWatch, a metric is found only by the whole of one of its sets of dimensions."""

    def __init__(self):
        self._values = {}

    def add(self, dimensions, **values):
        for name, value in values.items():
            self._values.setdefault(("AWS/SageMaker", name, frozenset(dimensions.items())), []).append(value)

    def add_answer(self, dimensions, answer, *, is_async=False):
        """An async endpoint has another name for its failures, and no metric of one config."""
        failed = int(answer.status_code != 200)
        if is_async:
            dimensions = {key: value for key, value in dimensions.items() if key != "EndpointConfigName"}
            if failed:
                self.add(dimensions, InvocationFailures=1)
        else:
            self.add(dimensions, InvocationModelErrors=failed)
        self.add(
            dimensions,
            Invocation4XXErrors=int(400 <= answer.status_code < 500),
            Invocation5XXErrors=int(answer.status_code >= 500),
        )

    def trips(self, alarm):
        values = self._values.get(_key(alarm))
        compare = _COMPARISONS[alarm["ComparisonOperator"]]
        return bool(values) and compare(_STATISTICS[alarm["Statistic"]](values), alarm["Threshold"])

    def GetMetricData(self, MetricDataQueries, StartTime, EndTime):
        results = []
        for query in MetricDataQueries:
            assert query["MetricStat"]["Period"] == EndTime - StartTime, "this would be several values"
            values = self._values.get(_key(query["MetricStat"]["Metric"]))
            found = [_STATISTICS[query["MetricStat"]["Stat"]](values)] if values else []
            results.append({"Id": query["Id"], "Values": found, "StatusCode": "Complete"})
        return {"MetricDataResults": results}
