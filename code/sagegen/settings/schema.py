"""Every setting, with its type and its default."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field, SecretStr

from sagegen.parameters import Parameters


def _require_placeholder(template: str) -> str:
    if "{prompt}" not in template:
        raise ValueError("must hold {prompt}, where the user's text goes")
    return template


def _require_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError("must be 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return name


class Settings(BaseModel):
    """Every setting, after the layers are merged. docs/settings.md explains each."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    preset: str | None = None

    model: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    fallback_tokenizer: str | None = None
    base_model: str | None = None
    adapters: dict[str, str] = {}
    trust_remote_code: bool = False
    config: dict[str, Any] = {}

    device: Annotated[str, AfterValidator(_require_device_name)] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantize: Literal["none", "int8", "int4", "nf4"] = "none"

    task: str | None = None  # see check_task
    prompt_template: Annotated[str, AfterValidator(_require_placeholder)] | None = None
    allow_control_tokens: bool = False
    escape_whitespace: bool = False
    default_prompt: str | None = None
    max_input_tokens: int | None = Field(default=None, ge=1)
    overflow: Literal["refuse", "keep_start", "keep_end"] = "refuse"
    unknown_keys: Literal["refuse", "warn"] = "refuse"
    unknown_models: Literal["auto", "ignore", "refuse"] = "auto"
    endpoint_name: str | None = None  # a second name for the model, which clients of an endpoint send
    parameters: Parameters = Parameters()
    sampling: Parameters = Parameters()  # the file's [parameters.sampling]

    max_batch_size: int = Field(default=32, ge=1)
    max_queue: int = Field(default=128, ge=0)
    max_step_tokens: int = Field(default=512, ge=1)
    cache_memory: ByteSize | None = Field(default=None, gt=0)
    adapter_memory: ByteSize = Field(default=ByteSize(0), ge=0)
    merge_adapter: bool = True
    request_timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    threads: int | None = Field(default=None, ge=1)

    runner: Literal["auto", "tuned", "transformers", "general"] = "auto"
    kernels: Literal["auto", "triton", "torch"] = "auto"
    prefix_cache: bool = True
    speculation: bool = True
    cuda_graphs: bool = True
    overlap: bool = True
    shared_engine: bool = True
    script_engine: bool = True

    log_text: bool = False
    api_key: SecretStr | None = None

    def demands_tuned_runner(self) -> str | None:
        """Returns the setting that forbids the general runner, worded for a message, or None."""
        if self.quantize == "int4":
            return 'quantize is "int4"'
        if self.kernels == "triton":
            return 'kernels is "triton"'
        if self.runner in ("tuned", "transformers"):
            return f'runner is "{self.runner}"'
        return None
