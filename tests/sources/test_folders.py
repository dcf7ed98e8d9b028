import pytest

from sagegen.errors import LoadError
from sagegen.sources import locate, weight_files
from support.checkpoints import adapter, model, put, tensors, torch_zip

INDEX = "model.safetensors.index.json"


def test_a_plain_folder_has_every_part(tmp_path):
    source = locate(model(tmp_path, {"code/inference.py": ""}))
    assert (source.root, source.weights, source.tokenizer) == (tmp_path,) * 3
    assert (source.adapter, source.adapters, source.code) == (None, {}, tmp_path / "code")


def test_the_final_model_is_found_below_and_beside_checkpoints(tmp_path):
    for name in ("out/final", "out/checkpoint-500", "out/final/checkpoint-9"):
        model(tmp_path / name)
    assert locate(tmp_path).weights == tmp_path / "out/final"


def test_of_several_models_the_setting_chooses(tmp_path):
    model(tmp_path / "checkpoint-1", tokenizer=False)
    model(tmp_path / "checkpoint-2", tokenizer=False)
    put(tmp_path, {"tokenizer.json": {}})
    with pytest.raises(LoadError, match=r"2 models: 'checkpoint-1', 'checkpoint-2'.*--set model="):
        locate(tmp_path)
    source = locate(tmp_path, {"model": "checkpoint-1"})
    assert (source.weights, source.tokenizer) == (tmp_path / "checkpoint-1", tmp_path)


def test_a_bundle_one_folder_down_keeps_its_settings_and_code(tmp_path):
    model(tmp_path / "bundle", {"sagegen.toml": "threads = 3", "code/inference.py": ""})
    source = locate(tmp_path)
    assert (source.settings.threads, source.code) == (3, tmp_path / "bundle/code")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no config.json or adapter_config.json. It is empty"),
        ({"notes/a.txt": ""}, "It holds 'notes/a.txt'"),
        ({"config.json": "{", "tokenizer.json": {}}, "config.json is not valid JSON"),
        ({"config.json": {}, "tokenizer.json": {}, "q4.gguf": ""}, "no weights that sagegen reads.*q4.gguf"),
        ({"config.json": {}, "model.safetensors": tensors()}, "has no tokenizer.*set tokenizer"),
    ],
)
def test_an_incomplete_folder_is_described(tmp_path, files, message):
    with pytest.raises(LoadError, match=message):
        locate(put(tmp_path, files))


@pytest.mark.parametrize("name", ["./missing", "missing.tar.gz", "a/b/c", "~nobody-at-all/x", "x" * 5000, ""])
def test_a_missing_path_is_not_taken_for_a_hub_id(name):
    with pytest.raises(LoadError, match=r"does not exist here|is empty"):
        locate(name)


@pytest.mark.parametrize("setting", ["base_model", "revision"])
def test_a_setting_that_cannot_apply_is_refused(tmp_path, setting):
    with pytest.raises(LoadError, match=f"{setting} is set, but"):
        locate(model(tmp_path), {setting: "x"})


def test_the_fallback_tokenizer_serves_only_a_model_with_none(tmp_path):
    overrides = {"fallback_tokenizer": put(tmp_path / "spare", {"tokenizer.json": {}})}
    assert locate(model(tmp_path / "with"), overrides).tokenizer == tmp_path / "with"
    assert locate(model(tmp_path / "without", tokenizer=False), overrides).tokenizer == tmp_path / "spare"


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    model(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "ByT5Tokenizer"}}, tokenizer=False)
    assert locate(tmp_path).tokenizer == tmp_path


def test_an_adapter_finds_its_base_and_prefers_its_own_tokenizer(tmp_path):
    base = model(tmp_path / "base")
    bare = locate(adapter(tmp_path / "bare", base))
    assert (bare.adapter, bare.weights, bare.tokenizer) == (tmp_path / "bare", base, base)
    assert locate(adapter(tmp_path / "own", base, {"tokenizer.json": {}})).tokenizer == tmp_path / "own"


@pytest.mark.parametrize("trained_on", ["/opt/ml/input/data/base", "models/base", None])
def test_an_adapter_whose_base_was_elsewhere_asks_for_base_model(tmp_path, trained_on):
    folder = adapter(tmp_path / "lora", trained_on)
    with pytest.raises(LoadError, match="--set base_model="):
        locate(folder)
    assert locate(folder, {"base_model": model(tmp_path / "base")}).weights == tmp_path / "base"


def test_a_named_adapter_must_be_one(tmp_path):
    with pytest.raises(LoadError, match=r"adapters.sql: .* is not a PEFT adapter"):
        locate(model(tmp_path / "base"), {"adapters": {"sql": model(tmp_path / "whole")}})


def test_one_copy_of_the_weights_is_chosen(tmp_path):
    torch_zip(tmp_path / "pytorch_model.bin")
    assert weight_files(tmp_path) == [tmp_path / "pytorch_model.bin"]
    shards = {"a.safetensors": tensors(), "b.safetensors": tensors()}
    put(tmp_path, {INDEX: {"weight_map": {"x": "b.safetensors", "y": "a.safetensors"}}, **shards})
    assert weight_files(tmp_path) == [tmp_path / name for name in shards]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": tensors()[:-1]}, r"model.safetensors is cut short or damaged: it has \d+ b"),
        ({"model.safetensors": tensors() + b"x"}, r"model.safetensors is cut short or damaged: it has \d+ b"),
        ({"model.safetensors": tensors()[:20]}, "model.safetensors is cut short or damaged"),
        ({"model.safetensors": b""}, "model.safetensors is cut short or damaged"),
        ({"model.safetensors": b"<html>Not found</html>"}, "model.safetensors is cut short or damaged"),
        ({"model.safetensors": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"pytorch_model.bin": b"PK\x03\x04" + bytes(100)}, "pytorch_model.bin is cut short"),
        ({INDEX: {"weight_map": {"x": "b.safetensors"}}}, "lacks 'b.safetensors'"),
        ({INDEX: {"weight_map": {"x": "../a.safetensors"}}, "../a.safetensors": tensors()}, "lacks '../a"),
        ({INDEX: {}}, "has no weight_map"),
    ],
)
def test_broken_weights_are_named(tmp_path, files, message):
    with pytest.raises(LoadError, match=message):
        weight_files(put(tmp_path / "model", files))
