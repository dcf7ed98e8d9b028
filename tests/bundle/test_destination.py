"""A bundle replaces only what sagegen wrote."""

import gzip
import io
import shutil
import tarfile

import pytest

from sagegen.errors import LoadError
from sagegen_deploy.bundle import archive, plan
from sagegen_deploy.bundle.parallel_gzip import GZIP_HEADER
from support import releases
from support.checkpoints import listing, model, put

pytestmark = pytest.mark.usefixtures("hub")

EARLIER_RELEASE = releases.bundle(releases.FIRST)


@pytest.fixture
def bundle(tmp_path):
    return plan(model(tmp_path / "model"))


def tar_of(folder):
    """An archive of the folder under the gzip header that sagegen writes, as Go's library does too."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name in listing(folder):
            tar.add(folder / name, name)
    return GZIP_HEADER + gzip.compress(content.getvalue())[len(GZIP_HEADER) :]


@pytest.mark.parametrize("kind", ["trained", "trained from a bundle", "text", "damaged"])
def test_a_foreign_archive_is_replaced_only_by_force(bundle, tmp_path, kind):
    archive.write_folder(bundle, tmp_path / "unpacked")
    foreign = {
        "trained": tar_of(tmp_path / "model"),
        "trained from a bundle": tar_of(tmp_path / "unpacked"),
        "text": b"notes",
        "damaged": GZIP_HEADER + b"\xff" * 100,
    }[kind]
    output = put(tmp_path, {"model.tar.gz": foreign}) / "model.tar.gz"
    with pytest.raises(LoadError, match=r"sagegen did not write it.*--force"):
        archive.write(bundle, output)
    assert output.read_bytes() == foreign
    archive.write(bundle, output, force=True)
    assert output.read_bytes() != foreign


def test_an_archive_of_any_release_and_an_empty_file_are_replaced(bundle, tmp_path):
    archive.write(bundle, tmp_path / "this.tgz")
    expected = (tmp_path / "this.tgz").read_bytes()
    shutil.copy(EARLIER_RELEASE, tmp_path / "earlier.tgz")
    (tmp_path / "empty.tgz").touch()
    for name in ("this.tgz", "earlier.tgz", "empty.tgz"):
        archive.write(bundle, tmp_path / name)
        assert (tmp_path / name).read_bytes() == expected


def test_a_folder_that_was_only_served_is_replaced_whole(bundle, tmp_path):
    code = put(tmp_path / "code", {"inference.py": "", "old.txt": ""})
    archive.write_folder(plan(tmp_path / "model", code=code), tmp_path / "out")
    put(tmp_path / "out", {"code/__pycache__/inference.pyc": ""})
    archive.write_folder(bundle, tmp_path / "out")
    assert listing(tmp_path / "out") == [entry.name for entry in bundle.entries]
    assert not list(tmp_path.glob(".sagegen-*"))


@pytest.mark.parametrize("changed", ["code/inference.py", "README.md", ".notes"])
def test_a_folder_with_a_users_work_in_it_is_replaced_only_by_force(bundle, tmp_path, changed):
    archive.write_folder(bundle, tmp_path / "out")
    put(tmp_path / "out", {changed: "mine"})
    with pytest.raises(LoadError, match=r"not an empty folder.*--force"):
        archive.write_folder(bundle, tmp_path / "out")
    assert (tmp_path / "out" / changed).read_text() == "mine"
    archive.write_folder(bundle, tmp_path / "out", force=True)
    assert listing(tmp_path / "out") == [entry.name for entry in bundle.entries]


@pytest.mark.parametrize(
    ("output", "message"),
    [("model", "made from"), (".", "made from"), ("here", "current folder"), ("clone", "git repository")],
)
def test_force_spares_the_inputs_the_current_folder_and_a_repository(
    bundle, tmp_path, monkeypatch, output, message
):
    put(tmp_path, {"here/notes.txt": "", "clone/.git/HEAD": ""})
    monkeypatch.chdir(tmp_path / "here")
    before = listing(tmp_path)
    with pytest.raises(LoadError, match=message):
        archive.write_folder(bundle, tmp_path / output, force=True)
    assert listing(tmp_path) == before
