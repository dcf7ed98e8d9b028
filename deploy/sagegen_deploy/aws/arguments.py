"""What a user asks of a deployment or a batch job, checked before any call is made.

Each field is the one declaration of an option: a keyword in Python and, with its `typer.Option`, a flag of
`sagegen deploy` or `sagegen transform`. Every command imports this file, so it must not import boto3.
"""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import typer
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from typer.models import OptionInfo

from sagegen.errors import explain, quote, suggest
from sagegen.text.charsets import codec_name
from sagegen_deploy.aws.argument_checks import check_bucket, check_tags, check_variables
from sagegen_deploy.errors import DeployError

Mode = Literal["realtime", "serverless", "async"]
InputFormat = Literal["jsonl", "csv", "text"]
SERVERLESS_MEMORY = (1024, 2048, 3072, 4096, 5120, 6144)
_MAX_TAGS = 44  # AWS allows 50, and sagegen needs up to six
_S3Uri = Annotated[str, Field(pattern=r"^s3://[^/]+(/.*)?$")]

# Each of these makes a flag in one panel of --help.
capacity_flag = partial(typer.Option, rich_help_panel="Capacity")
update_flag = partial(typer.Option, rich_help_panel="Updates")
container_flag = partial(typer.Option, rich_help_panel="Container")
security_flag = partial(typer.Option, rich_help_panel="Security")
model_flag = partial(typer.Option, rich_help_panel="Model")
aws_flag = partial(typer.Option, rich_help_panel="AWS")


def check_name(name: str) -> str:
    """Returns `name` if an endpoint can have it. Raises DeployError, which suggests one that it can."""
    from sagegen_deploy.aws.client import naming  # imports boto3

    if not naming.is_name(name):
        usable = re.sub(r"[^a-zA-Z0-9]+", "-", name)[:63].strip("-") or "demo"
        raise DeployError(
            f"{quote(name)} cannot name an endpoint: use at most 63 letters, digits and inner hyphens, "
            f"such as {usable!r}."
        )
    return name


class ModelOptions(BaseModel):
    """The options that endpoints and batch jobs have in common."""

    # With defer_build, a command that parses no options does not pay for their validators.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    model: str | Path  # the commands' argument MODEL

    instance_type: Annotated[
        str | None,
        capacity_flag(
            metavar="TYPE",
            help="Such as ml.g5.xlarge. For an endpoint, A,B falls back on B when A has no capacity.",
            show_default="the smallest that fits",
        ),
    ] = None
    workers: Annotated[
        int | None,
        Field(ge=1, le=1000),
        capacity_flag(
            metavar="N",
            help="Use the toolkit, with this many workers.",
            show_default="from the instance's memory",
        ),
    ] = None

    vendor: Annotated[
        bool | None, container_flag(help="Bundle the wheels that the image lacks, to start with no network.")
    ] = None
    server: Annotated[
        Literal["sagegen", "toolkit"] | None,
        container_flag(help="What answers requests in the stock image.", show_default="sagegen"),
    ] = None
    image_uri: Annotated[
        str | None,
        Field(pattern=r"^\S+$", max_length=255),
        container_flag(metavar="URI", help="Any other image.", show_default="AWS's Hugging Face image"),
    ] = None
    env: Annotated[
        dict[str, str],
        AfterValidator(check_variables),
        container_flag(metavar="KEY=VALUE", help="A variable, but no secret. Repeatable."),
    ] = {}

    subnets: Annotated[
        list[str],
        Field(max_length=16),
        security_flag(
            "--subnet", metavar="ID", help="A subnet of your VPC. Repeatable; an endpoint needs two."
        ),
    ] = []
    security_groups: Annotated[
        list[str],
        Field(max_length=5),
        security_flag("--security-group", metavar="ID", help="A security group. Repeatable."),
    ] = []
    network_isolation: Annotated[
        bool | None, security_flag(help="Give the container no network. Implies --vendor.")
    ] = None
    kms_key: Annotated[
        str | None,
        Field(pattern=r"^[a-zA-Z0-9:/_-]+$"),
        security_flag(metavar="KEY", help="Encrypt the bundle, the volume and the results with it."),
    ] = None

    settings: dict[str, Any] = {}  # from --preset, --set and --adapter, as in every command with a MODEL
    code: Annotated[
        Path | None,
        model_flag(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="Your own files, laid over code/: an inference.py with any of the hooks, or a handler.py.",
        ),
    ] = None

    role: Annotated[
        str | None,
        aws_flag(metavar="ARN", help="The execution role's ARN or name.", show_default="the notebook's own"),
    ] = None
    bucket: Annotated[
        Annotated[str, AfterValidator(check_bucket)] | None,
        aws_flag(metavar="NAME", help="Where bundles go.", show_default="sagemaker-REGION-ACCOUNT"),
    ] = None
    tags: Annotated[
        dict[str, str],
        Field(max_length=_MAX_TAGS),
        AfterValidator(check_tags),
        aws_flag("--tag", metavar="KEY=VALUE", help="A tag for what is created. Repeatable."),
    ] = {}
    region: Annotated[str | None, aws_flag("--region", metavar="REGION", help="The AWS region.")] = None
    profile: Annotated[str | None, aws_flag(metavar="NAME", help="The AWS profile.")] = None

    @classmethod
    def flags(cls) -> dict[str, OptionInfo]:
        """Returns the flag of each field that declares one, by the field's name."""
        flags = {}
        for name, field in cls.model_fields.items():
            for annotation in field.metadata:
                if isinstance(annotation, OptionInfo):
                    flags[name] = annotation
        return flags

    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Returns the checked options. Raises DeployError for an unknown keyword or a wrong value."""
        for key in given:
            if key not in cls.model_fields:
                raise DeployError(f"{quote(key)} is not an option.{suggest(key, cls.model_fields)}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            is_about_env = any(finding["loc"][:1] == ("env",) for finding in error.errors())
            if is_about_env:  # pydantic's message would quote the value, which may be a secret
                raise DeployError('env takes names and values as text, such as {"LEVEL": "1"}.') from None
            raise DeployError(explain(error)) from None

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        """Refuses shared options that contradict each other."""
        if bool(self.subnets) != bool(self.security_groups):
            raise ValueError("A VPC needs both --subnet and --security-group")
        return self

    @property
    def instance_types(self) -> list[str]:
        """Returns the types of --instance-type, in order of priority. Several make an instance pool."""
        if not self.instance_type:
            return []
        return [name.strip() for name in self.instance_type.split(",")]


class EndpointOptions(ModelOptions):
    """The options of an endpoint.

    None, or an empty list, leaves the choice to a running endpoint and then to the default.
    """

    name: Annotated[
        str,
        AfterValidator(check_name),
        typer.Option(
            "--name",
            metavar="NAME",
            help="The endpoint to create or update.",
            show_default="from sagegen.toml",
        ),
    ]
    adopt: Annotated[
        bool,
        typer.Option("--adopt", help="Take over an endpoint that sagegen did not make, keeping its config."),
    ] = False
    test_body: Annotated[
        Any,
        typer.Option(metavar="JSON", help="The request that proves the endpoint, if --code needs its own."),
    ] = None
    trial: Annotated[
        bool | None,
        typer.Option(
            help="Start the bundle on this machine before the upload.", show_default="where it fits"
        ),
    ] = None

    mode: Annotated[
        Mode | None, capacity_flag(help="How the endpoint takes requests.", show_default="realtime")
    ] = None
    min_instances: Annotated[
        int | None,
        Field(ge=0),
        capacity_flag(
            metavar="N", help="The fewest instances; 0 scales to zero.", show_default="1; for async, 0"
        ),
    ] = None
    max_instances: Annotated[
        int | None, Field(ge=1), capacity_flag(metavar="N", help="Scale with the load, up to this many.")
    ] = None
    component: Annotated[
        bool | None,
        capacity_flag(
            help="Run the model as an inference component, which can take adapters while it runs.",
            show_default="with --min-instances 0",
        ),
    ] = None

    canary: Annotated[
        int | None,
        Field(ge=1, le=50),  # SageMaker allows half at most
        update_flag(metavar="PERCENT", help="Move this share of the traffic first, then the rest."),
    ] = None
    rolling: Annotated[
        bool | None, update_flag("--rolling", help="Replace a quarter of the instances at a time.")
    ] = None
    alarms: Annotated[
        bool | None, update_flag(help="Roll back when requests fail.", show_default="where permitted")
    ] = None
    allow_removal: Annotated[
        bool,
        update_flag(
            "--allow-removal", help="Remove the adapters, settings and the like that are not given again."
        ),
    ] = False
    unset_env: Annotated[
        list[str], update_flag(metavar="KEY", help="Remove a variable that --env set. Repeatable.")
    ] = []

    memory: Annotated[
        int | None, capacity_flag(metavar="MB", help="Serverless memory.", show_default="the least that fits")
    ] = None
    max_concurrency: Annotated[
        int | None,
        Field(ge=1, le=200),
        capacity_flag(metavar="N", help="Serverless containers at most.", show_default="5"),
    ] = None

    streaming: Annotated[
        bool | None, container_flag(help="Build sagegen's own image with Docker, push it to ECR and use it.")
    ] = None
    engine: Annotated[
        str | None,  # the containers know the values
        container_flag(
            metavar="NAME",
            help="sagegen, or vllm, which spreads a large model over several GPUs.",
            show_default="sagegen",
        ),
    ] = None
    ami_version: Annotated[
        str | None,
        container_flag(
            metavar="NAME",
            help="The host's AMI, which holds the GPU driver.",
            show_default="to suit the image",
        ),
    ] = None
    uncompressed: Annotated[
        bool | None,
        container_flag(
            "--uncompressed/--compressed",
            help="Upload plain files, or one archive.",
            show_default="plain above 1 GB",
        ),
    ] = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        """Refuses an endpoint's options that contradict each other, or that SageMaker would refuse."""
        if self.min_instances and self.max_instances and self.min_instances > self.max_instances:
            raise ValueError(
                f"--min-instances {self.min_instances} is above --max-instances {self.max_instances}"
            )
        if self.memory not in (None, *SERVERLESS_MEMORY):
            raise ValueError(f"--memory must be one of {SERVERLESS_MEMORY} (MB); got {self.memory}")
        if self.canary and self.rolling:
            raise ValueError("--canary and --rolling are two ways to shift traffic; give only one of them")
        if (self.canary or self.rolling) and self.alarms is False:
            flag = "--canary" if self.canary else "--rolling"
            raise ValueError(f"{flag} waits on alarms between its steps, so it cannot go with --no-alarms")
        for name in self.unset_env:
            if name in self.env:
                raise ValueError(f"--env and --unset-env both name {quote(name)}; give only one of them")
        if len(set(self.subnets)) == 1:
            raise ValueError(
                "An endpoint needs subnets in two availability zones, even for one instance. "
                f"Give another --subnet beside {self.subnets[0]}"
            )
        return self


class BatchOptions(ModelOptions):
    """The options of a batch job."""

    input: Annotated[
        _S3Uri,
        typer.Option(
            "--input", metavar="FILE|S3_URI", help="A table here or in S3, or an S3 prefix of files."
        ),
    ]
    output: Annotated[
        _S3Uri,
        typer.Option(
            "--output", "-o", metavar="FILE|S3_URI", help="A table's file, or the prefix for each FILE.out."
        ),
    ]
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--raw",
            help="Send each prompt as a user's message, or as it is.",
            show_default="--chat for a model with a chat template",
        ),
    ] = None
    force: Annotated[
        bool, typer.Option("--force", help="Replace an existing output even if sagegen did not write it.")
    ] = False
    instances: Annotated[
        int, Field(ge=1), capacity_flag(metavar="N", help="How many instances share the input's files.")
    ] = 1

    # What is left of the flags that describe a table, in cli/options.py, when SageMaker splits the files.
    format: InputFormat | None = None
    encoding: Annotated[str, AfterValidator(codec_name)] | None = None
    header: Literal["present", "absent"] | None = None

    # What an endpoint chooses, and a job cannot.
    streaming: ClassVar[bool] = False
    engine: ClassVar[str] = "sagegen"

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        """Refuses an output that lies under the input's prefix."""
        input_prefix = self.input
        if input_prefix.count("/") == 2:  # a whole bucket
            input_prefix += "/"
        output_prefix = self.output.rstrip("/") + "/"
        if output_prefix.startswith(input_prefix):
            raise ValueError(
                "--input is a prefix of --output, so a later job would read these results as input"
            )
        return self


AnyOptions = EndpointOptions | BatchOptions
