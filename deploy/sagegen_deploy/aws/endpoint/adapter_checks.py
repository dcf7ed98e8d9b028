"""Refuses an added adapter that the endpoint's server would answer wrongly for."""

from pathlib import Path, PurePosixPath

from sagegen import disk
from sagegen.sources.files import GENERATION_CONFIG, TOKENIZER_CONFIG
from sagegen_deploy.aws.client import Account
from sagegen_deploy.aws.endpoint.description import model_data_of
from sagegen_deploy.aws.endpoint.versions import Version
from sagegen_deploy.aws.model.contents import read_files


def check_adapter(account: Account, name: str, version: Version, adapter: str, folder: Path) -> None:
    """Raises DeployError if the container of the endpoint `name` would ignore part of the adapter."""
    container = version.container
    if not container.ignores_adapter_defaults(version.variables):
        return
    with disk.scratch() as base:
        _download_defaults(account, version, base)
        container.check_added_adapter(version.deployed_model(name), adapter, folder, base)


def _download_defaults(account: Account, version: Version, folder: Path) -> None:
    """Puts the deployed model's chat template and generation config in `folder`."""
    settings = version.contents.settings
    main = settings.get("model", ".")
    weights = PurePosixPath(settings.get("base_model") or main)
    tokenizer = PurePosixPath(settings.get("tokenizer") or main)
    paths = [weights / GENERATION_CONFIG, tokenizer / TOKENIZER_CONFIG, tokenizer / "chat_template.jinja"]
    for name, content in read_files(account, model_data_of(version.model), list(map(str, paths))).items():
        (folder / PurePosixPath(name).name).write_bytes(content)
