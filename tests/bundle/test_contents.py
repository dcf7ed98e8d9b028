import json
import tomllib

import pytest

from sagegen.errors import LoadError, SettingsError
from sagegen.settings import read_assignments
from sagegen.sources import locate
from sagegen_deploy.bundle import plan
from sagegen_deploy.bundle.archive import write_folder
from sagegen_deploy.bundle.code import FOOTER
from support.checkpoints import adapter, model, put, tensors, torch_zip

pytestmark = pytest.mark.usefixtures("hub")

PLAIN = ["config.json", "model.safetensors", "sagegen.toml", "tokenizer.json"]


def contents(*arguments, **options):
    return {entry.name: entry.read() for entry in plan(*arguments, **options).entries}


def outside_code(files):
    return [name for name in files if not name.startswith("code/")]


def test_a_training_checkpoint_gives_one_copy_of_the_weights_and_nothing_else(tmp_path):
    clutter = ("optimizer.pt", "training_args.bin", "trainer_state.json", "README.md", "train.py", ".env")
    model(tmp_path, dict.fromkeys(clutter, "x"))
    model(tmp_path / "checkpoint-500")
    torch_zip(tmp_path / "pytorch_model.bin")
    files = contents(tmp_path)
    assert outside_code(files) == PLAIN
    assert {"code/inference.py", "code/handler.py", "code/sagegen/presets/nf4.toml"} < files.keys()
    assert not [name for name in files if "__pycache__" in name or "sagegen_deploy" in name]


def test_shards_go_with_their_index(tmp_path):
    index = {"model.safetensors.index.json": {"weight_map": {"x": "a.safetensors"}}}
    put(
        tmp_path,
        {"config.json": {}, "spiece.model": "", "a.safetensors": tensors(), "old.safetensors": ""} | index,
    )
    assert outside_code(contents(tmp_path)) == [
        "a.safetensors",
        "config.json",
        *index,
        "sagegen.toml",
        "spiece.model",
    ]


def test_every_part_is_found_again_inside_the_bundle(hub, tmp_path):
    hub.publish("acme/base", model(tmp_path / "base"))
    hub.publish("acme/words", put(tmp_path / "words", {"spiece.model": "words", "tokenizer_config.json": {}}))
    named = {
        "../sql": adapter(tmp_path / "sql", "acme/base"),
        "..-sql": adapter(tmp_path / "other", "acme/base"),
    }
    overrides = {"tokenizer": "acme/words", "adapters": named}
    write_folder(
        plan(adapter(tmp_path / "lora", "acme/base"), overrides=overrides), bundle := tmp_path / "out"
    )
    hub.stop()
    source = locate(bundle)
    assert (source.adapter, source.weights, source.tokenizer) == (
        bundle,
        bundle / "base",
        bundle / "tokenizer",
    )
    assert source.adapters.keys() == named.keys()
    assert len({path for path in source.adapters.values() if path.parent == bundle / "adapters"}) == 2
    assert str(tmp_path) not in (bundle / "sagegen.toml").read_text()


@pytest.mark.parametrize(
    "assignments",
    [
        ["preset=chatyuan", "parameters.temperature=0.3", "max_input_tokens=", "cache_memory=1GB"],
        ["preset=instruct", "parameters.max_length=9", "parameters.stop=", "config.attn_config.alibi=true"],
        ["preset=mpt-long", "parameters.top_k=3", "parameters.sample=false", 'default_prompt="a\\n\\"b"'],
        ['parameters.response_format={"type": "json_object"}', "parameters.early_stopping=never"],
    ],
)
def test_a_bundle_has_the_settings_that_it_was_made_with(tmp_path, monkeypatch, assignments):
    folder = model(tmp_path / "model", {"sagegen.toml": "threads = 3\n[parameters]\nmax_new_tokens = 4"})
    monkeypatch.setenv("SAGEGEN_MAX_QUEUE", "7")
    bundle = plan(folder, overrides=read_assignments(assignments))
    write_folder(bundle, tmp_path / "out")
    monkeypatch.delenv("SAGEGEN_MAX_QUEUE")
    assert locate(tmp_path / "out").settings == bundle.source.settings


def test_a_null_in_config_goes_into_config_json(tmp_path):
    files = contents(model(tmp_path), overrides={"config": {"sliding_window": None, "rope_theta": 5}})
    assert json.loads(files["config.json"]) == {"model_type": "llama", "sliding_window": None}
    assert tomllib.loads(files["sagegen.toml"].decode()) == {"format": 1, "config": {"rope_theta": 5}}


def test_a_users_files_lie_over_the_models_and_ours(tmp_path):
    folder = model(
        tmp_path / "model", {"code/kept.py": "1", "code/helper.py": "2", "code/sagegen/old.py": ""}
    )
    script = "def model_fn(folder):\r\n    return None"
    code = put(
        tmp_path / "code", {"inference.py": script, "helper.py": "3", "env/pyvenv.cfg": "", "a/b.txt": "4"}
    )
    (code / "a/loop").symlink_to(code)
    files = contents(folder, code=code)
    assert files["code/inference.py"].decode() == f"{script}\n{FOOTER}"
    assert [files[f"code/{name}"] for name in ("kept.py", "helper.py", "a/b.txt")] == [b"1", b"3", b"4"]
    assert not [name for name in files if name.startswith(("code/env", "code/a/loop", "code/sagegen/old"))]


@pytest.mark.parametrize("place", [".", "model"])
def test_a_model_inside_the_code_folder_is_not_packed_twice(tmp_path, place):
    put(tmp_path, {"inference.py": "", "model.tar.gz": "x"})
    model(tmp_path / place, {"optimizer.pt": "x", "checkpoint-1/model.safetensors": "x"})
    files = contents(tmp_path / place, code=tmp_path)
    assert [name for name in files if name.endswith((".safetensors", ".pt", ".gz"))] == ["model.safetensors"]


def test_a_model_one_folder_down_moves_up_unless_a_script_looks_for_it(tmp_path):
    model(tmp_path / "final")
    assert outside_code(contents(tmp_path)) == PLAIN
    put(tmp_path, {"code/inference.py": ""})
    assert "final/model.safetensors" in contents(tmp_path)


def test_a_script_that_cannot_run_is_refused(tmp_path):
    with pytest.raises(LoadError, match=r"inference.py is not valid Python.*line 1"):
        plan(model(tmp_path / "model"), code=put(tmp_path / "code", {"inference.py": "def model_fn(:"}))


def test_a_repositorys_code_is_bundled_only_with_the_flag(hub, tmp_path):
    config = {"model_type": "mpt", "auto_map": {"AutoModelForCausalLM": "net.Net"}}
    extra = {
        "config.json": config,
        "net.py": "",
        "code/theirs.py": "",
        "sagegen.toml": "trust_remote_code = true",
    }
    hub.publish("acme/model", model(tmp_path, extra))
    trusted = contents("acme/model", overrides={"trust_remote_code": True})
    assert {"net.py", "code/theirs.py"} < trusted.keys()
    files = contents("acme/model")  # with that code in the cache by now
    assert not {"net.py", "code/theirs.py"} & files.keys()
    assert files["sagegen.toml"] == b"format = 1\n"


def test_code_from_another_repository_moves_in(hub, tmp_path):
    hub.publish("acme/nets", model(tmp_path / "nets", {"net.py": "1", "words.py": "2"}))
    config = {"model_type": "novel", "auto_map": {"AutoModelForCausalLM": "acme/nets--net.Net"}}
    words = {"auto_map": {"AutoTokenizer": ["acme/nets--words.Words", None]}}
    folder = model(tmp_path / "model", {"config.json": config, "tokenizer_config.json": words})
    with pytest.raises(LoadError, match=r"'novel', which runs only with its own code.*trust_remote_code"):
        plan(folder)
    assert hub.downloads == []
    files = contents(folder, overrides={"trust_remote_code": True})
    assert (files["net.py"], files["words.py"]) == (b"1", b"2")
    assert json.loads(files["config.json"])["auto_map"] == {"AutoModelForCausalLM": "net.Net"}
    assert json.loads(files["tokenizer_config.json"])["auto_map"] == {"AutoTokenizer": ["words.Words", None]}
    assert "acme/nets/model.safetensors" not in hub.downloads


@pytest.mark.parametrize("options", [{"target": "lambda"}, {"target": "hf-endpoint", "vendor": True}])
def test_options_that_mean_nothing_are_refused(tmp_path, options):
    with pytest.raises(SettingsError, match="hf-endpoint"):
        plan(model(tmp_path), **options)
