"""`sagegen serve` and `sagegen package`, which stay on this machine."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from sagegen.errors import SettingsError
from sagegen_deploy.bundle import Bundle, Target, archive, destination, local_model, local_settings, plan
from sagegen_deploy.bundle.requirements import misfit
from sagegen_deploy.cli import options
from sagegen_deploy.script_environment import restart_for_script
from sagegen_deploy.terminal import console

_DEFAULT_OUTPUTS = {"sagemaker": Path("model.tar.gz"), "hf-endpoint": Path("endpoint")}


def serve(
    model: options.Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8080,
    preset: options.Preset = None,
    sets: options.Sets = None,
    adapters: options.Adapters = None,
    code: options.Code = None,
    no_install: options.NoInstall = False,
    region: options.Region = None,
    profile: options.Profile = None,
) -> None:
    """Serve MODEL on this machine.

    It has the routes of SageMaker, TGI and OpenAI.
    """
    overrides = options.overrides(preset, sets, adapters)
    model_place = local_model(model, region, profile)
    overrides = local_settings(model_place, overrides, region, profile)
    if not no_install:
        restart_for_script(model_place, overrides, code)
    from sagegen import server  # FastAPI is slow to import

    logging.getLogger("sagegen").handlers.clear()  # the server's log stays plain text, for tools to read
    server.serve(model_place, overrides=overrides, code=code, host=host, port=port)


def package(
    model: options.Model,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A .tar.gz, or a folder. By default model.tar.gz, or endpoint/ for hf-endpoint.",
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an output that sagegen did not write.")
    ] = False,
    target: Annotated[Target, typer.Option(help="Where the bundle will run.")] = "sagemaker",
    vendor: options.Vendor = False,
    preset: options.Preset = None,
    sets: options.Sets = None,
    adapters: options.Adapters = None,
    code: options.Code = None,
    region: options.Region = None,
    profile: options.Profile = None,
    as_json: options.Json = False,
) -> None:
    """Write a bundle, such as model.tar.gz.

    It holds the weights, the tokenizer, code/ and sagegen.toml, and never needs the Hub.
    """
    output = output or _DEFAULT_OUTPUTS[target]
    is_archive = _is_archive(output, target)
    inputs = [Path(model)]
    if code is not None:
        inputs.append(code)
    destination.check(output, is_archive=is_archive, force=force, inputs=inputs)

    overrides = options.overrides(preset, sets, adapters)
    model_place = local_model(model, region, profile)
    overrides = local_settings(model_place, overrides, region, profile)
    bundle = plan(model_place, overrides=overrides, code=code, target=target, vendor=vendor)
    if target == "sagemaker":
        _refuse_to_drop_api_key(bundle)
        problem = misfit(bundle.pins, bundle.stock_image)
        if problem:
            console.print(problem, style="yellow")

    if is_archive:
        archive.write(bundle, output, force=force)
        size = output.stat().st_size
    else:
        archive.write_folder(bundle, output, force=force)
        size = bundle.size
    console.print(f"Packaged {bundle.source.name}: {len(bundle.entries)} files, {decimal(size)}.")
    if as_json:
        files = {entry.name: entry.size for entry in bundle.entries}
        left_out = {str(path): reason for path, reason in bundle.left_out.items()}
        options.print_json({"path": output.absolute(), "size": size, "files": files, "left_out": left_out})
    else:
        print(output)


def _is_archive(output: Path, target: Target) -> bool:
    """Returns whether `output` names an archive, not a folder. Refuses a name that the target cannot use."""
    is_archive = output.name.lower().endswith((".tar.gz", ".tgz"))
    if is_archive and target == "hf-endpoint":
        raise SettingsError(f"--target hf-endpoint writes a folder, and {output} is an archive's name.")
    if not is_archive and output.suffix.lower() in (".tar", ".gz", ".zip", ".bz2", ".xz", ".zst"):
        raise SettingsError(f"SageMaker takes a .tar.gz, so {output} needs that ending.")
    return is_archive


def _refuse_to_drop_api_key(bundle: Bundle) -> None:
    """Raises SettingsError if the model has an `api_key`, which its bundle cannot hold.

    A deployed bundle is guarded by its host. This one may be served anywhere, and would be open there.
    """
    if bundle.source.settings.api_key and not os.environ.get("SAGEGEN_API_KEY"):
        raise SettingsError(
            "api_key is a secret, so a bundle cannot hold it, and a server started from this one would "
            "answer anybody. Package with `--set api_key=`, and set SAGEGEN_API_KEY on a server of your own."
        )
