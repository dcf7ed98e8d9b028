import io
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from sagegen.errors import LoadError
from sagegen.sources import locate
from support.checkpoints import listing, model, tensors


def packed(tmp_path, *members, weights=None):
    """An archive of a model, and of `members`: (name, tar type, link target)."""
    folder = model(tmp_path / "model", {"model.safetensors": weights or tensors()})
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(folder, ".")
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member, io.BytesIO())
    return tmp_path / "model.tar.gz"


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_a_model_one_folder_down_in_an_archive_is_found(tmp_path, kind):
    folder = model(tmp_path / "my-model")
    archive = shutil.make_archive(tmp_path / "model", kind, tmp_path, "my-model")
    assert listing(locate(archive).weights) == listing(folder)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("../" * 30 + "{outside}/file", tarfile.REGTYPE, "")], "would land outside"),
        ([("{outside}/file", tarfile.REGTYPE, "")], "would land outside"),
        ([("..\\file", tarfile.REGTYPE, "")], "would land outside"),
        ([("door", tarfile.SYMTYPE, "{outside}"), ("door/file", tarfile.REGTYPE, "")], "is a link to"),
        ([("notes", tarfile.SYMTYPE, "{outside}/kept")], "tar --dereference"),
        ([("notes", tarfile.LNKTYPE, "{outside}/kept")], "tar --dereference"),
        ([("pipe", tarfile.FIFOTYPE, "")], "a device or a pipe"),
    ],
)
def test_nothing_is_unpacked_or_linked_outside(tmp_path, members, message):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("kept")
    members = [(name.format(outside=outside), kind, to.format(outside=outside)) for name, kind, to in members]
    with pytest.raises(LoadError, match=message):
        locate(packed(tmp_path, *members))
    assert listing(outside) == ["kept"]
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("config.json"))


def test_a_zip_with_backslashes_unpacks_into_folders(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as zipped:
        zipped.writestr("inner\\", "")
        for path in model(tmp_path / "model").iterdir():
            zipped.writestr(f"inner\\{path.name}", path.read_bytes())
    assert listing(locate(tmp_path / "model.zip").weights) == listing(tmp_path / "model")


def test_a_link_within_the_archive_becomes_a_file(tmp_path):
    root = locate(packed(tmp_path, ("copy/words.json", tarfile.SYMTYPE, "../tokenizer.json"))).root
    assert (root / "copy/words.json").read_text() == "{}"
    assert not (root / "copy/words.json").is_symlink()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-8] + bytes(8),
        lambda data: b"text",
        lambda _: b"",
    ],
    ids=["half", "checksum", "text", "empty"],
)
def test_a_damaged_archive_is_named(tmp_path, damage):
    archive = packed(tmp_path, weights=tensors(100_000))
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(LoadError, match=r"model.tar.gz is .*cut short"):
        locate(archive)


def test_an_archive_is_unpacked_once_and_again_when_it_changes(tmp_path):
    first = locate(packed(tmp_path)).root
    (first / "mark").touch()
    assert (locate(tmp_path / "model.tar.gz").root / "mark").exists()
    second = locate(packed(tmp_path, weights=tensors(8))).root
    assert (second / "model.safetensors").read_bytes() == tensors(8)
    assert first.exists()  # this process may still be serving it


def test_an_old_copy_goes_once_nothing_uses_it(tmp_path):
    script = "import sys; from sagegen.sources import locate; print(locate(sys.argv[1]).root, end='')"
    first = Path(subprocess.check_output([sys.executable, "-c", script, packed(tmp_path)], text=True))
    assert first.exists()
    locate(packed(tmp_path, weights=tensors(8)))
    assert not first.exists()


def test_an_archive_unpacks_where_there_can_be_no_cache(tmp_path, monkeypatch):
    archive = packed(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(archive))
    assert "config.json" in listing(locate(archive).root)
