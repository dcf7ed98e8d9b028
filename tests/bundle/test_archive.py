import hashlib
import os
import subprocess
import tarfile
import tracemalloc

import pytest

from sagegen.errors import LoadError
from sagegen_deploy.bundle import archive, parallel_gzip, plan
from support.checkpoints import adapter, listing, model, put, tensors

pytestmark = pytest.mark.usefixtures("hub")

SEVERAL_CHUNKS = {"model.safetensors": tensors(1_500_000)}


def packed(source, destination, **options):
    archive.write(plan(source, **options), destination)
    return destination.read_bytes()


def test_tar_reads_back_regular_files_from_a_hub_cache_of_links(hub, tmp_path):
    hub.publish("acme/model", model(tmp_path / "model", SEVERAL_CHUNKS))
    code = put(tmp_path / "code", {f"{'long/' * 30}名前.txt": "text", "empty.txt": "", "inference.py": ""})
    bundle = plan("acme/model", code=code)
    assert (bundle.source.weights / "model.safetensors").is_symlink()
    archive.write(bundle, tmp_path / "model.tar.gz")
    (out := tmp_path / "out").mkdir()
    subprocess.run(["tar", "-xzf", tmp_path / "model.tar.gz", "-C", out], check=True)
    assert {name: (out / name).read_bytes() for name in listing(out)} == {
        entry.name: entry.read() for entry in bundle.entries
    }
    with tarfile.open(tmp_path / "model.tar.gz", "r|gz") as stream:  # which takes only one gzip member
        assert [member.isreg() for member in stream] == [True] * len(bundle.entries)


def test_the_bytes_do_not_depend_on_place_time_mode_or_cores(tmp_path, monkeypatch):
    first = packed(model(tmp_path / "a", SEVERAL_CHUNKS), tmp_path / "a.tar.gz")
    other = model(tmp_path / "b", SEVERAL_CHUNKS)
    os.utime(other / "config.json", (1, 1))
    (other / "config.json").chmod(0o600)
    monkeypatch.setattr(parallel_gzip, "_WORKERS", 5)
    assert packed(other, tmp_path / "b.tar.gz") == first


@pytest.mark.parametrize("script", [{}, {"inference.py": "def model_fn(folder): ..."}])
def test_packaging_a_bundle_again_changes_nothing(tmp_path, script):
    base = model(tmp_path / "base")
    first = packed(
        adapter(tmp_path / "lora", base),
        tmp_path / "first.tar.gz",
        overrides={"preset": "lora-int8", "adapters": {"sql": adapter(tmp_path / "sql", base)}},
        code=put(tmp_path / "code", {"requirements.txt": "peft", **script}),
    )
    assert packed(tmp_path / "first.tar.gz", tmp_path / "second.tar.gz") == first


def test_the_last_archive_is_not_packed_into_the_next(tmp_path):
    folder, code = model(tmp_path / "model"), put(tmp_path / "code", {"inference.py": ""})
    assert packed(folder, code / "last.tar.gz", code=code) == packed(folder, code / "last.tar.gz", code=code)


def test_memory_does_not_grow_with_the_weights(tmp_path, monkeypatch):
    bundle = plan(model(tmp_path, {"model.safetensors": tensors(16_000_000)}))
    monkeypatch.setattr(parallel_gzip, "_WORKERS", 2)
    tracemalloc.start()
    try:
        archive.write(bundle, tmp_path / "model.tar.gz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < bundle.size / 2


@pytest.mark.parametrize("write", [archive.write, archive.write_folder])
@pytest.mark.parametrize("content", ["longer than it was", ""])
def test_a_failure_leaves_nothing_behind(tmp_path, write, content):
    bundle = plan(model(tmp_path / "model"))
    (tmp_path / "model/tokenizer.json").write_text(content)
    with pytest.raises(LoadError, match=r"tokenizer.json changed while"):
        write(bundle, tmp_path / "out/bundle")
    assert list((tmp_path / "out").iterdir()) == []


def test_an_interruption_keeps_the_earlier_archive(tmp_path, monkeypatch):
    def interrupt(data, huffman_only):
        raise KeyboardInterrupt

    put(tmp_path / "out", {"model.tar.gz": "earlier"})
    monkeypatch.setattr(parallel_gzip, "_deflate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        archive.write(plan(model(tmp_path / "model")), tmp_path / "out/model.tar.gz", force=True)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["earlier"]


def test_a_change_of_code_does_not_read_the_weights_again(tmp_path, monkeypatch):
    folder = model(tmp_path / "model", SEVERAL_CHUNKS)
    before = plan(folder, code=put(tmp_path / "code", {"inference.py": "1"})).digest()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert plan(folder, code=tmp_path / "code").digest() == before
        after = plan(folder, code=put(tmp_path / "code", {"inference.py": "2"})).digest()
    put(folder, {"model.safetensors": tensors(1_500_000, seed=9)})
    assert len({before, after, plan(folder, code=tmp_path / "code").digest()}) == 3
