"""Puts the user's tags on what is not created with them, and on what was made before they changed."""

from collections.abc import Iterable, Iterator

from botocore.exceptions import ClientError

from sagegen_deploy.aws.client import Account, ApiCall, naming
from sagegen_deploy.aws.client.cloudwatch import Log
from sagegen_deploy.aws.client.exceptions import reword
from sagegen_deploy.aws.endpoint.adapters import components_of
from sagegen_deploy.aws.endpoint.autoscaling import Autoscaling
from sagegen_deploy.aws.endpoint.spec import EndpointSpec
from sagegen_deploy.terminal import console


def tag_parts(account: Account, spec: EndpointSpec) -> None:
    """Tags the version that serves, its components, its autoscaling and its log."""
    if not spec.tags:
        return
    _make_each(account, _sagemaker_calls(account, spec))
    _make_each(account, _log_calls(account, spec))
    scaling = Autoscaling.of(spec.name, spec.version.config).read(account)
    if scaling.arn:
        params = {"ResourceARN": scaling.arn, "Tags": spec.tags}
        _make_each(account, [ApiCall("application-autoscaling", "TagResource", params)])
    if scaling.alarm:
        tag_alarms(account, [scaling.alarm_name], spec.tags)


def tag_alarms(account: Account, names: list[str], tags: dict[str, str]) -> None:
    """Tags alarms that exist. Tags in PutMetricAlarm would cost the alarm itself, where they are denied."""
    if not tags:
        return
    calls = []
    for alarm in account.items("cloudwatch", "DescribeAlarms", AlarmNames=names):
        params = {"ResourceARN": alarm["AlarmArn"], "Tags": naming.tag_list(tags)}
        calls.append(ApiCall("cloudwatch", "TagResource", params))
    _make_each(account, calls)


def _sagemaker_calls(account: Account, spec: EndpointSpec) -> Iterator[ApiCall]:
    """Yields a call for each of the model, the config and the components that lacks a tag."""
    version = spec.version
    arns = [
        account.describe("Model", version.model["ModelName"])["ModelArn"],
        account.describe("EndpointConfig", version.config_name)["EndpointConfigArn"],
    ]
    if version.component:
        arns += [summary["InferenceComponentArn"] for summary in components_of(account, spec.name).values()]
    for arn in arns:
        present = account.tags(arn)
        if present.get(naming.OWNER) == spec.name and not spec.tags.items() <= present.items():
            yield ApiCall("sagemaker", "AddTags", {"ResourceArn": arn, "Tags": naming.tag_list(spec.tags)})


def _log_calls(account: Account, spec: EndpointSpec) -> Iterator[ApiCall]:
    """Yields the call that tags the log group, if SageMaker has made it."""
    group = Log.of_endpoint(account, spec.name, component=bool(spec.version.component)).describe()
    if group:
        yield ApiCall(
            "logs", "TagResource", {"resourceArn": group["arn"].removesuffix(":*"), "tags": spec.tags}
        )


def _make_each(account: Account, calls: Iterable[ApiCall]) -> None:
    """Makes the calls. No deployment depends on them, so a refusal is only reported."""
    try:
        for call in calls:
            account.make(call)
    except ClientError as error:
        console.print(f"Not everything got your tags. {reword(error)}")
