"""Refuses an added adapter that the endpoint's server would answer wrongly for."""

from pathlib import Path, PurePosixPath

from sagegen import disk
from sagegen.errors import quote
from sagegen.sources.chat_template import read_chat_template
from sagegen.sources.files import GENERATION_CONFIG, TOKENIZER_CONFIG
from sagegen_deploy.aws.client import Account, DeployError
from sagegen_deploy.aws.endpoint.description import model_data_of
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model import vllm
from sagegen_deploy.aws.model.contents import read_files

# The keys of a generation config that change no answer. The end tokens are compared as a set.
_NOT_COMPARED = (
    "transformers_version", "_from_model_config", "use_cache", "bos_token_id", "pad_token_id", "eos_token_id",
)  # fmt: skip


def check_adapter(account: Account, name: str, version: Version, adapter: str, folder: Path) -> None:
    """vLLM, and sagegen before 0.2.0, prompt and decode every adapter as they do the model."""
    runs_vllm = vllm.runs(version.variables)
    if not runs_vllm and not version.runs_earlier_code:
        return
    with disk.scratch() as base:
        _download_defaults(account, version, base)
        if runs_vllm:
            vllm.check_added(adapter, folder, base, version.variables)
            return
        ignored = _own_defaults(folder, base)
    if ignored:
        raise DeployError(
            f"The adapter {quote(adapter)} has its own {', '.join(ignored)}, which the earlier sagegen that "
            f"{name} runs would ignore. Run `sagegen deploy MODEL --name {name}` again, and then add it."
        )


def _download_defaults(account: Account, version: Version, folder: Path) -> None:
    """Puts the deployed model's chat template and generation config in `folder`."""
    settings = version.contents.settings
    main = settings.get("model", ".")
    weights = PurePosixPath(settings.get("base_model") or main)
    tokenizer = PurePosixPath(settings.get("tokenizer") or main)
    paths = [weights / GENERATION_CONFIG, tokenizer / TOKENIZER_CONFIG, tokenizer / "chat_template.jinja"]
    for name, content in read_files(account, model_data_of(version.model), list(map(str, paths))).items():
        (folder / PurePosixPath(name).name).write_bytes(content)


def _own_defaults(adapter: Path, base: Path) -> list[str]:
    differing = []
    if read_chat_template(adapter) not in (None, read_chat_template(base)):
        differing.append("chat template")
    own = vllm.generation_config(adapter)
    bases = vllm.generation_config(base)
    for key, value in own.items():
        if key not in _NOT_COMPARED and value not in (None, bases.get(key)):
            differing.append(key)
    if not vllm.end_tokens(own) <= vllm.end_tokens(bases):
        differing.append("eos_token_id")
    return differing
