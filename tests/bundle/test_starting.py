"""A bundle starts from its own files alone, and answers as the model that it was made from."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from sagegen.hooks import HookedModel
from sagegen_deploy.bundle import archive, plan
from support import releases, tiny
from support.checkpoints import listing, put

HERE = Path(__file__).parent
PROMPT = "The house is"
BODY = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8, "return_full_text": False}}
REMOTE_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel

class NovelConfig(GPT2Config):
    model_type = "novel"

class NovelModel(GPT2LMHeadModel):
    config_class = NovelConfig
"""


def answers_when_sealed(folder, host, *bodies):
    (home := folder.parent / "home").mkdir()
    environment = {"HOME": str(home), "PATH": os.defpath, "PYTHONPATH": sysconfig.get_path("purelib")}
    before = listing(folder)
    command = [sys.executable, "-S", HERE / "sealed.py", folder, host, *map(json.dumps, bodies)]
    out = subprocess.check_output(command, env=environment, cwd=home, text=True)
    assert listing(folder) == before
    return [result[0]["generated_text"] for result in json.loads(out.splitlines()[-1])]


def expected(model, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.eval().generate(**prompt, max_new_tokens=8, do_sample=False)[0]
    new = tokens if model.config.is_encoder_decoder else tokens[prompt.input_ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


def test_an_archive_starts_read_only_with_no_cache_and_no_network(tiny_t5, tmp_path):
    archive.write(plan(tiny_t5), tmp_path / "model.tar.gz")
    with tarfile.open(tmp_path / "model.tar.gz") as tar:
        tar.extractall(tmp_path / "model", filter="data")
    oracle = expected(AutoModelForSeq2SeqLM.from_pretrained(tiny_t5), AutoTokenizer.from_pretrained(tiny_t5))
    assert answers_when_sealed(tmp_path / "model", "hooks", BODY) == [oracle]


@pytest.mark.integration
def test_an_hf_endpoint_folder_starts_from_its_root_and_runs_a_users_hook(tiny_t5, tmp_path):
    script = "from shout import shout\ndef predict_fn(data, model): return shout(model.answer(data))"
    helper = "def shout(result): return [{'generated_text': result[0]['generated_text'] + '!'}]"
    code = put(tmp_path / "code", {"inference.py": script, "shout.py": helper})
    archive.write_folder(plan(tiny_t5, code=code, target="hf-endpoint"), tmp_path / "endpoint")
    assert "pydantic" in (tmp_path / "endpoint/requirements.txt").read_text()
    oracle = expected(AutoModelForSeq2SeqLM.from_pretrained(tiny_t5), AutoTokenizer.from_pretrained(tiny_t5))
    assert answers_when_sealed(tmp_path / "endpoint", "handler", BODY) == [oracle + "!"]


@pytest.mark.integration
def test_an_adapter_with_added_tokens_starts_once_its_base_is_gone(tiny_llama, tmp_path):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["house is"])
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    torch.manual_seed(0)
    tuned = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "lora")
    oracle = expected(tuned, tokenizer)
    archive.write_folder(plan(tmp_path / "lora"), tmp_path / "bundle")
    shutil.rmtree(base)
    assert answers_when_sealed(tmp_path / "bundle", "hooks", BODY) == [oracle]


@pytest.mark.integration
def test_remote_code_from_another_repository_starts_with_no_network(tmp_path, request):
    folder = tiny.save(tmp_path / "model", "gpt2")
    oracle = expected(AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))
    auto_map = {
        "AutoConfig": "acme/nets--net.NovelConfig",
        "AutoModelForCausalLM": "acme/nets--net.NovelModel",
    }
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "novel", "auto_map": auto_map}
    put(folder, {"config.json": config})
    nets = put(tmp_path / "nets", {"config.json": {}, "net.py": REMOTE_CODE})
    request.getfixturevalue("hub").publish(
        "acme/nets", nets
    )  # only now: the tokenizer came from the real one
    archive.write_folder(plan(folder, overrides={"trust_remote_code": True}), tmp_path / "bundle")
    assert answers_when_sealed(tmp_path / "bundle", "hooks", BODY) == [oracle]


def test_a_stored_format_1_bundle_still_loads(monkeypatch):
    """sagegen 0.1.0 packaged it, and its copy of sagegen was taken out. Never make it again.

    It is a one-layer Llama with a LoRA adapter. The texts are what transformers and peft give.
    """
    monkeypatch.setattr(sys, "path", list(sys.path))
    with HookedModel(releases.bundle(releases.FIRST)) as model:
        assert model.generate("one") == " moon sun cat four one moon"
        assert model.generate("two", adapter_id="tuned") == " red moon one sun sun sea"
