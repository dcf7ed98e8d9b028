"""The flags of the commands that reach AWS."""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import typer

from sagegen.errors import SettingsError, quote
from sagegen_deploy.cli import options
from sagegen_deploy.cli.options import aws

Command = TypeVar("Command", bound=Callable[..., None])

capacity = partial(aws, rich_help_panel="Capacity", metavar="N")
container = partial(aws, rich_help_panel="Container")
updates = partial(aws, rich_help_panel="Updates")
security = partial(aws, rich_help_panel="Security")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The endpoint's name.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the calls, and change nothing.")]
Bucket = Annotated[
    str | None, aws(metavar="NAME", help="Where bundles go.", show_default="sagemaker-REGION-ACCOUNT")
]
TestBody = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="The request that proves the endpoint, if --code needs its own."),
]


class EndpointFlags:
    """The fields that EndpointOptions adds to ModelOptions."""

    mode: Annotated[
        Literal["realtime", "serverless", "async"] | None,
        capacity(metavar=None, help="How the endpoint takes requests.", show_default="realtime"),
    ]
    min_instances: Annotated[
        int | None, capacity(help="The fewest instances; 0 scales to zero.", show_default="1; for async, 0")
    ]
    max_instances: Annotated[int | None, capacity(help="Scale with the load, up to this many.")]
    component: Annotated[
        bool | None,
        capacity(
            metavar=None,
            help="Run the model as an inference component, which can take adapters while it runs.",
            show_default="with --min-instances 0",
        ),
    ]
    canary: Annotated[
        int | None, updates(metavar="PERCENT", help="Move this share of the traffic first, then the rest.")
    ]
    rolling: Annotated[
        bool | None, updates("--rolling", help="Replace a quarter of the instances at a time.")
    ]
    alarms: Annotated[
        bool | None, updates(help="Roll back when requests fail.", show_default="where permitted")
    ]
    allow_removal: Annotated[
        bool | None,
        updates(
            "--allow-removal", help="Remove the adapters, settings and the like that are not given again."
        ),
    ]
    unset_env: Annotated[
        list[str] | None, updates(metavar="KEY", help="Remove a variable that --env set. Repeatable.")
    ]
    memory: Annotated[
        int | None, capacity(metavar="MB", help="Serverless memory.", show_default="the least that fits")
    ]
    max_concurrency: Annotated[int | None, capacity(help="Serverless containers at most.", show_default="5")]
    streaming: Annotated[
        bool | None, container(help="Build sagegen's own image with Docker, push it to ECR and use it.")
    ]
    engine: Annotated[
        Literal["sagegen", "vllm"] | None,
        container(metavar=None, help="vllm spreads a large model over several GPUs.", show_default="sagegen"),
    ]
    ami_version: Annotated[
        str | None,
        container(
            metavar="NAME",
            help="The host's AMI, which holds the GPU driver.",
            show_default="to suit the image",
        ),
    ]
    uncompressed: Annotated[
        bool | None,
        container(
            "--uncompressed/--compressed",
            help="Upload plain files, or one archive.",
            show_default="plain above 1 GB",
        ),
    ]
    vendor: Annotated[
        bool | None, container(help="Bundle the wheels that the image lacks, to start with no network.")
    ]


class ModelFlags:
    """What `deploy` and `transform` share. `model_options` turns it into the fields of ModelOptions."""

    instance_type: Annotated[
        str | None,
        capacity(
            metavar="TYPE",
            help="Such as ml.g5.xlarge. For an endpoint, A,B falls back on B when A has no capacity.",
            show_default="the smallest that fits",
        ),
    ]
    server: Annotated[
        Literal["sagegen", "toolkit"] | None,
        container(metavar=None, help="What answers requests in the stock image.", show_default="sagegen"),
    ]
    workers: Annotated[
        int | None,
        capacity(help="Use the toolkit, with this many workers.", show_default="from the instance's memory"),
    ]
    image_uri: Annotated[
        str | None, container(metavar="URI", help="Any other image.", show_default="AWS's Hugging Face image")
    ]
    env: Annotated[
        list[str] | None, container(metavar="KEY=VALUE", help="A variable, but no secret. Repeatable.")
    ]
    subnets: Annotated[
        list[str] | None,
        security("--subnet", metavar="ID", help="A subnet of your VPC. Repeatable; an endpoint needs two."),
    ]
    security_groups: Annotated[
        list[str] | None, security("--security-group", metavar="ID", help="A security group. Repeatable.")
    ]
    network_isolation: Annotated[
        bool | None, security(help="Give the container no network. Implies --vendor.")
    ]
    kms_key: Annotated[
        str | None, security(metavar="KEY", help="Encrypt the bundle, the volume and the results with it.")
    ]
    preset: options.Preset
    sets: options.Sets
    adapters: options.Adapters
    code: options.Code
    role: Annotated[
        str | None,
        aws(metavar="ARN", help="The execution role's ARN or name.", show_default="the notebook's own"),
    ]
    bucket: Bucket
    tags: Annotated[
        list[str] | None, aws("--tag", metavar="KEY=VALUE", help="A tag for what is created. Repeatable.")
    ]
    region: options.Region
    profile: options.Profile


def with_flags(*groups: type) -> Callable[[Command], Command]:
    """Shows typer each field of `groups` as a flag. The command gets them in its `**flags`."""
    flag = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)
    added = [flag(name, annotation=hint) for group in groups for name, hint in group.__annotations__.items()]

    def decorate(command: Command) -> Command:
        *named, _ = inspect.signature(command).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*named, *added])
        return command

    return decorate


def model_options(flags: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None}
    settings = options.overrides(*(given.pop(name, None) for name in ("preset", "sets", "adapters")))
    tables = {"env": pairs("--env", flags["env"]), "tags": pairs("--tag", flags["tags"])}
    return given | tables | {"settings": settings}


def pairs(flag: str, assignments: Sequence[str] | None) -> dict[str, str]:
    table: dict[str, str] = {}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        if not equals or not key:
            raise SettingsError(f"{flag} takes KEY=VALUE.")  # what was given may be a secret
        if table.setdefault(key, value) != value:
            raise SettingsError(f"{flag} gives {quote(key)} two values.")
    return table


def json_value(flag: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise SettingsError(f"{flag} takes JSON; got {quote(text)} ({error}).") from None
