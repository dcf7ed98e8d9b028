"""What a user asks of a deployment or a batch job, checked before any call is made."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from sagegen.errors import explain, quote, suggest
from sagegen.text.charsets import codec_name
from sagegen_deploy.aws.client import DeployError, naming
from sagegen_deploy.secret_text import holds_a_credential, looks_secret

Mode = Literal["realtime", "serverless", "async"]
InputFormat = Literal["jsonl", "csv", "text"]
SERVERLESS_MEMORY = (1024, 2048, 3072, 4096, 5120, 6144)
_MAX_TAGS = 45  # AWS allows 50, and sagegen needs a few
TENSOR_PARALLEL = "SM_VLLM_TENSOR_PARALLEL_SIZE"
_TAG_TEXT = r"[\w .:/=+@-]"


def check_name(name: str) -> str:
    if not naming.is_name(name):
        usable = re.sub(r"[^a-zA-Z0-9]+", "-", name)[:63].strip("-") or "demo"
        raise DeployError(
            f"{quote(name)} cannot name an endpoint: use at most 63 letters, digits and inner hyphens, "
            f"such as {usable!r}."
        )
    return name


def _bucket(name: str) -> str:
    name = name.removeprefix("s3://").rstrip("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", name):
        raise ValueError("must be a bucket's name, with no path")
    return name


def _tags(tags: dict[str, str]) -> dict[str, str]:
    for key, value in tags.items():
        # DeployError, since pydantic's own message would quote the values.
        if holds_a_credential(key) or holds_a_credential(value):
            raise DeployError("A --tag looks like a secret, and anyone who may list tags could read it.")
        if key.lower().startswith(("aws:", "sagegen:")):
            raise ValueError(f"the prefix of {quote(key)} is reserved")
        if not re.fullmatch(_TAG_TEXT + "{1,128}", key) or not re.fullmatch(_TAG_TEXT + "{0,256}", value):
            raise ValueError(
                f"{quote(key)} needs a key of at most 128 and a value of at most 256 letters, digits, "
                "spaces and _.:/=+-@"
            )
    return tags


def _environment(variables: dict[str, str]) -> dict[str, str]:
    """Raises DeployError, since pydantic's own message would quote the values."""
    for name, value in variables.items():
        if holds_a_credential(name):
            raise DeployError("--env was given a secret as a name. The container needs no Hub token.")
        if not re.fullmatch(r"[a-zA-Z_]\w{0,1023}", name, re.ASCII) or len(value.encode()) > 1024:
            raise DeployError(
                f"--env {quote(name)} must be a variable's name with at most 1,024 bytes of value."
            )
        if looks_secret(name, value):
            raise DeployError(
                f"--env {name} looks like a secret, and anyone who may describe the model could read it. "
                "The weights are in the bundle, so no Hub token is needed; keep others in Secrets Manager. "
                "If it is no secret, give the variable another name."
            )
        if name == TENSOR_PARALLEL and not re.fullmatch(r"[1-9][0-9]?", value):
            raise DeployError(f"--env {name} must be a number of GPUs; got {quote(value)}.")
        if name == "HF_MODEL_ID":
            raise DeployError(
                "--env HF_MODEL_ID would make the image skip the bundle. Give that id as MODEL."
            )
    return variables


_S3Uri = Annotated[str, Field(pattern=r"^s3://[^/]+(/.*)?$")]


class ModelOptions(BaseModel):
    """What endpoints and batch jobs have in common."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | Path
    settings: dict[str, Any] = {}
    code: Path | None = None
    vendor: bool | None = None

    region: str | None = None
    profile: str | None = None
    role: str | None = None
    bucket: Annotated[str, AfterValidator(_bucket)] | None = None

    instance_type: str | None = None
    server: Literal["sagegen", "toolkit"] | None = None
    workers: int | None = Field(None, ge=1, le=1000)
    image_uri: str | None = Field(None, pattern=r"^\S+$", max_length=255)
    env: Annotated[dict[str, str], AfterValidator(_environment)] = {}

    subnets: list[str] = Field([], max_length=16)
    security_groups: list[str] = Field([], max_length=5)
    network_isolation: bool | None = None
    kms_key: str | None = Field(None, pattern=r"^[a-zA-Z0-9:/_-]+$")
    tags: Annotated[dict[str, str], AfterValidator(_tags)] = Field({}, max_length=_MAX_TAGS)

    @classmethod
    def parse(cls, **given: Any) -> Self:
        for key in given.keys() - cls.model_fields.keys():
            raise DeployError(f"{quote(key)} is not an option.{suggest(key, cls.model_fields)}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            if any(
                finding["loc"][:1] == ("env",) for finding in error.errors()
            ):  # whose value it would quote
                raise DeployError('env takes names and values as text, such as {"LEVEL": "1"}.') from None
            raise DeployError(explain(error)) from None

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if bool(self.subnets) != bool(self.security_groups):
            raise ValueError("A VPC needs both --subnet and --security-group")
        if self.server == "sagegen" and self.workers:
            raise ValueError("--workers counts the toolkit's processes, and --server sagegen is one process")
        return self

    @property
    def instance_types(self) -> list[str]:
        """In order of priority. More than one make an instance pool."""
        return [name.strip() for name in self.instance_type.split(",")] if self.instance_type else []

    @property
    def tensor_parallel(self) -> int | None:
        """How many GPUs vLLM is told to use, if the user says."""
        return int(self.env[TENSOR_PARALLEL]) if TENSOR_PARALLEL in self.env else None


class EndpointOptions(ModelOptions):
    """None, or an empty list, leaves the choice to a running endpoint and then to the default."""

    name: Annotated[str, AfterValidator(check_name)]
    mode: Mode | None = None
    min_instances: int | None = Field(None, ge=0)
    max_instances: int | None = Field(None, ge=1)
    component: bool | None = None
    memory: int | None = None
    max_concurrency: int | None = Field(None, ge=1, le=200)
    streaming: bool | None = None
    engine: Literal["sagegen", "vllm"] | None = None
    ami_version: str | None = None
    uncompressed: bool | None = None
    canary: int | None = Field(None, ge=1, le=50)  # percent; SageMaker allows half at most
    rolling: bool | None = None
    alarms: bool | None = None
    adopt: bool = False
    allow_removal: bool = False
    unset_env: list[str] = []
    test_body: Any = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.min_instances or 0) > (self.max_instances or float("inf")):
            raise ValueError(
                f"--min-instances {self.min_instances} is above --max-instances {self.max_instances}"
            )
        if self.memory not in (None, *SERVERLESS_MEMORY):
            raise ValueError(f"--memory must be one of {SERVERLESS_MEMORY} (MB); got {self.memory}")
        if self.streaming and self.image_uri:
            raise ValueError("--streaming builds an image and --image-uri names one; give only one of them")
        if self.canary and self.rolling:
            raise ValueError("--canary and --rolling are two ways to shift traffic; give only one of them")
        if self.gradual and self.alarms is False:
            raise ValueError(
                f"{self.gradual} waits on alarms between its steps, so it cannot go with --no-alarms"
            )
        for name in self.unset_env:
            if name in self.env:
                raise ValueError(f"--env and --unset-env both name {quote(name)}; give only one of them")
        if len(set(self.subnets)) == 1:
            raise ValueError(
                "An endpoint needs subnets in two availability zones, even for one instance. "
                f"Give another --subnet beside {self.subnets[0]}"
            )
        return self

    def check_mode(self) -> None:
        """Refuses what the mode has no use for. Called once a running endpoint has had its say."""
        mode = self.mode or "realtime"
        unusable: dict[str, object] = {"--memory": self.memory, "--max-concurrency": self.max_concurrency}
        if mode == "serverless":
            unusable = {
                "--instance-type": self.instance_type,
                "--min-instances": self.min_instances is not None,
                "--max-instances": self.max_instances,
                "--subnet": self.subnets,
                "--network-isolation": self.network_isolation,
                "--uncompressed": self.uncompressed,
                "--workers": self.workers,
                "--ami-version": self.ami_version,
                "--engine vllm": self.engine == "vllm",
                "--canary": self.canary,
                "--rolling": self.rolling,
            }
        if mode != "realtime":
            unusable |= {"--streaming": self.streaming, "--component": self.component}
        elif self.streaming and self.workers:
            raise DeployError("--workers does not apply with --streaming, whose server is one process.")
        for flag in (flag for flag, value in unusable.items() if value):
            raise DeployError(f"{flag} does not apply to {mode} endpoints; leave it out or change --mode.")
        ours = {"--server": self.server, "--workers": self.workers, "--streaming": self.streaming}
        for flag, value in (ours | {"--code": self.code, "--vendor": self.vendor}).items():
            if value and self.engine == "vllm":
                raise DeployError(f"{flag} does not apply to vLLM; leave it out, or give --engine sagegen.")
        if self.is_component and self.component is False:
            raise DeployError(
                "Only an inference component takes a real-time endpoint to zero; drop --no-component."
            )

    @property
    def is_component(self) -> bool:
        """Whether the model runs as an inference component, and not as its endpoint's variant."""
        return self.mode in (None, "realtime") and bool(self.component or self.min_instances == 0)

    @property
    def gradual(self) -> str | None:
        """The flag that shifts traffic in steps."""
        return "--canary" if self.canary else "--rolling" if self.rolling else None

    @property
    def instances(self) -> tuple[int, int]:
        """The fewest and the most."""
        default = 0 if self.mode == "async" else 1
        fewest = default if self.min_instances is None else self.min_instances
        return fewest, self.max_instances or max(fewest, 1)


class BatchOptions(ModelOptions):
    input: _S3Uri
    output: _S3Uri
    instances: int = Field(1, ge=1)
    format: InputFormat | None = None
    encoding: Annotated[str, AfterValidator(codec_name)] | None = None
    header: Literal["present", "absent"] | None = None
    chat: bool | None = None  # None leaves it to the model: a chat if it has a template
    force: bool = False

    # What an endpoint chooses, and a job cannot.
    mode: ClassVar[str] = "batch"
    streaming: ClassVar[bool] = False
    engine: ClassVar[str] = "sagegen"
    uncompressed: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if f"{self.output.rstrip('/')}/".startswith(
            self.input if self.input.count("/") > 2 else f"{self.input}/"
        ):
            raise ValueError(
                "--input is a prefix of --output, so a later job would read these results as input"
            )
        return self


AnyOptions = EndpointOptions | BatchOptions
