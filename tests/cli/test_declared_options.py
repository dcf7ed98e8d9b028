"""A deploy option is declared once, as a field, and the commands take their flags from there."""

import re
import subprocess
import sys
from typing import Annotated

import pytest
import typer
from pydantic import Field
from typer.testing import CliRunner

from sagegen.errors import SettingsError
from sagegen_deploy.aws.arguments import BatchOptions, EndpointOptions, capacity_flag
from sagegen_deploy.cli.aws_options import read_flags, with_flags
from sagegen_deploy.errors import DeployError


class WithVolume(EndpointOptions):
    volume_size: Annotated[
        int, Field(ge=1, le=512), capacity_flag(metavar="GB", help="The disk of each instance.")
    ] = 30


app = typer.Typer()


@app.command()
@with_flags(WithVolume)
def deploy(model: str, **flags):
    return WithVolume.parse(model=model, **read_flags(WithVolume, flags))


def parse_command_line(*flags):
    return app(["gpt2", "--name=demo", *flags], standalone_mode=False)


def test_a_new_field_is_a_flag_with_its_help_in_its_panel():
    page = CliRunner().invoke(app, ["--help"], env={"COLUMNS": "200"}).output
    page = re.sub(r"\x1b\[[0-9;]*m", "", page)
    capacity_panel = page[page.index(" Capacity ") : page.index(" Updates ")]
    assert re.search(r"--volume-size +GB +The disk of each instance\. \[default: 30\]", capacity_panel)


def test_a_new_field_has_one_default_and_one_limit_for_the_command_and_for_python():
    assert parse_command_line() == WithVolume.parse(model="gpt2", name="demo", volume_size=30)
    assert parse_command_line("--volume-size=64").volume_size == 64
    refusal = "volume_size: must be less than or equal to 512; got 513"
    with pytest.raises(DeployError, match=refusal):
        parse_command_line("--volume-size=513")
    with pytest.raises(DeployError, match=refusal):
        WithVolume.parse(model="gpt2", name="demo", volume_size=513)


def test_lists_dicts_json_and_settings_reach_their_fields():
    flags = "--tag=team=a=b --env=LEVEL=1 --unset-env=OLD --preset=nf4 --no-alarms --bucket=s3://mine/"
    options = parse_command_line(*flags.split(), '--test-body={"inputs": "hi"}')
    assert options == WithVolume.parse(
        model="gpt2",
        name="demo",
        tags={"team": "a=b"},
        env={"LEVEL": "1"},
        unset_env=["OLD"],
        settings={"preset": "nf4"},
        alarms=False,
        bucket="mine",
        test_body={"inputs": "hi"},
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--tag=x", "--tag takes KEY"), ("--env=x", "--env takes KEY"), ("--test-body={", "--test-body takes")],
)
def test_a_malformed_value_is_refused_under_its_flags_name(flag, message):
    with pytest.raises(SettingsError, match=message):
        parse_command_line(flag)


@pytest.mark.parametrize(
    ("options_class", "filled_by_the_command"),
    [
        (EndpointOptions, {"model", "settings"}),
        (BatchOptions, {"model", "settings", "format", "encoding", "header"}),
    ],
)
def test_no_field_lacks_its_flag(options_class, filled_by_the_command):
    assert options_class.model_fields.keys() - options_class.flags().keys() == filled_by_the_command


def test_help_imports_neither_boto3_nor_torch():
    main = "from sagegen_deploy.cli import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", main, "deploy", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.search(r"\| +sagegen_deploy\.aws\.arguments\n", imports)
    assert not re.search(r"\| +(boto3|botocore|torch)\n", imports)
