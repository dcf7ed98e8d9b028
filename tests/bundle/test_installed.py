"""sagegen as users get it: installed from a wheel or a git URL, with no checkout in sight."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv

import pytest

from support import FLAN, ROOT
from support.environments import pip_install

pytestmark = pytest.mark.integration


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is tested is what is here now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("code", "deploy"):
        shutil.copytree(ROOT / name, folder / name)
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *author, "commit", "--quiet", "--message=test", cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_generates_and_packages(repository, tmp_path, origin):
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=repository)  # by way of the sdist
    package = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+{repository.as_uri()}"
    venv.create(environment := tmp_path / "env", symlinks=True)
    python = environment / "bin/python"
    run(*pip_install(python, "--no-deps", package), cwd=tmp_path)
    # A bare path lends the development packages, but does not follow their link to the checkout.
    (site,) = environment.glob("lib/python*/site-packages")
    (site / "development.pth").write_text(sysconfig.get_path("purelib"))
    paths = run(python, "-c", "import sys; print(*sys.path, sep='\\n')", cwd=tmp_path).splitlines()
    assert not {str(ROOT / "code"), str(ROOT / "deploy")} & set(paths)
    assert not list(site.glob("*.py"))

    sagegen = environment / "bin/sagegen"
    assert run(sagegen, "package", FLAN, cwd=tmp_path) == "model.tar.gz\n"
    with tarfile.open(tmp_path / "model.tar.gz") as tar:
        assert tar.extractfile("code/inference.py").read() == (repository / "code/inference.py").read_bytes()
        assert "code/sagegen/presets/instruct.toml" in tar.getnames()
    prompt = "translate English to German: The house is wonderful."
    assert "Haus" in run(sagegen, "generate", "model.tar.gz", prompt, "--set=kernels=torch", cwd=tmp_path)
    run(python, "-c", "from sagegen_deploy import container; container.context_digest(False)", cwd=tmp_path)
