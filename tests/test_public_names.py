"""Every name that the last release's manual shows still exists, and nothing else is exported.

That manual is read from git, so no edit beside the code can take a name out of it.
"""

import functools
import json
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
import typer.main

import sagegen
import sagegen_deploy
from sagegen import hooks
from sagegen.parameters import PARAMETER_NAMES
from sagegen.server.routes import build_app
from sagegen.settings import Settings, load_settings
from sagegen_deploy.aws.arguments import EndpointOptions
from sagegen_deploy.cli import app
from support import ROOT

LAST_RELEASE = "392387d"
# What a user reads. The manual tells them to edit the two scripts.
MANUAL = ("README.md", "docs", "notebooks", "code/inference.py", "code/handler.py")


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


def is_for_users(path):
    return path != "docs/architecture.md" and Path(path).suffix in (".md", ".ipynb", ".py")


@functools.cache
def released(path):
    return git("show", f"{LAST_RELEASE}:{path}")


def released_manual():
    paths = git("ls-tree", "-r", "--name-only", LAST_RELEASE, *MANUAL).split()
    return "\n".join(released(path) for path in paths if is_for_users(path))


def found(pattern, text):
    """The matches, of which there must be some, or the pattern would test nothing."""
    matches = set(re.findall(pattern, text, re.MULTILINE))
    assert matches
    return matches


def section(page, heading):
    return released(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def names_in_columns(text, count):
    """The words in backticks, in the first `count` columns of the text's tables."""
    rows = [line.split("|")[1 : count + 1] for line in text.splitlines() if line.startswith("| `")]
    return found(r"`\[?(\w+)[\](`]", " ".join(cell for row in rows for cell in row))


def flags_of(command):
    usage = released("docs/commands.md").partition(f"## `sagegen {command}`\n")[2].partition("\n#")[0]
    return found(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(found(r"^\* `(-.*?)`", usage)))


def python_names(manual):
    names = found(r"\bsagegen(?:_deploy)?(?:\.\w+)+", manual) - {"sagegen.toml"}
    names |= {f"sagegen.{name}" for name in found(r"(?<![\w./])hooks\.\w+", manual)}
    return names | {
        f"{module}.{name}" for module, name in found(r"from (sagegen[\w.]*) import (\w+)", manual)
    }


def test_python_names():
    for name in python_names(released_manual()):
        assert pkgutil.resolve_name(name)


def test_members_of_a_model():
    shown = names_in_columns(section("docs/clients.md", "Python, with no server"), 1)
    shown |= found(r"\bmodel\.(\w+_adapter)\(", released_manual())
    assert shown <= {*dir(sagegen.Service), *sagegen.Service.__annotations__}
    assert callable(hooks.HookedModel.invoke) and callable(hooks.Hooks.hook)


def test_members_of_an_endpoint():
    shown = found(r"\b(?:endpoint|Endpoint\(\w+\))\.(\w+)", released_manual())
    shown -= {"hook", "session", "runtime"}  # the scripts and the notebooks have an `endpoint` of their own
    assert shown <= set(dir(sagegen_deploy.Endpoint("demo")))


def test_commands_and_flags():
    for path in found(r"^#+ `sagegen (.+)`", released("docs/commands.md")):
        command = typer.main.get_command(app)
        for word in path.split():
            command = command.commands[word]
        flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        assert flags_of(path) <= flags | {"--help"}, path


def test_the_flags_of_deploy_are_keywords_in_python():
    only_flags = {"--help", "--json", "--dry-run", "--export", "--output", "-o", "--compressed"}
    settings = {"--set", "--preset", "--adapter"}
    flags = {flag for flag in flags_of("deploy") - only_flags - settings if not flag.startswith("--no-")}
    plurals = {"tag": "tags", "subnet": "subnets", "security_group": "security_groups"}
    keywords = {flag.removeprefix("--").replace("-", "_") for flag in flags}
    assert {plurals.get(keyword, keyword) for keyword in keywords} <= set(EndpointOptions.model_fields)


def test_settings_and_presets():
    assert names_in_columns(section("docs/settings.md", "Keys"), 1) <= set(Settings.model_fields)
    for preset in names_in_columns(section("docs/settings.md", "Presets"), 1):
        assert load_settings(None, {"preset": preset}).preset == preset


def test_parameters():
    schema = json.dumps(build_app(None).openapi())
    known = set(PARAMETER_NAMES) | found(r'"(\w+)": \{', schema)
    assert names_in_columns(section("docs/requests.md", "Parameters"), 2) <= known


def test_routes():
    paths = build_app(None).openapi()["paths"]
    served = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    served |= {("GET", "/docs"), ("GET", "/openapi.json")}  # which the schema leaves out
    assert found(r"`(GET|POST|DELETE) (/[^`]*)`", section("docs/serving.md", "Routes")) <= served


@pytest.mark.parametrize("package", [sagegen, hooks, sagegen_deploy], ids=lambda package: package.__name__)
def test_today_s_manual_shows_every_export(package):
    paths = git("ls-files", *MANUAL).split()
    shown = python_names("\n".join((ROOT / path).read_text() for path in paths if is_for_users(path)))
    assert {f"{package.__name__}.{name}" for name in package.__all__} <= shown
