"""Runs one type's tiny model on sagegen, and says how it ran and whether it equals transformers."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

from benchmarks.shapes import number_tokenizer
from sagegen.errors import LoadError
from sagegen.models import coverage
from sagegen.models.registry import FAMILIES
from support import tiny
from support.rig import Rig
from sweep.shapes import VOCABULARY, tiny_model

TYPES = {
    "causal": list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": list(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
PAGED = ("hand-written", "transformers' code")
_PROMPTS = [[3 + (7 * at + length) % 200 for at in range(length)] for length in (5, 41, 19)]
_NEW_TOKENS = 3
_SETTINGS = {"max_step_tokens": 16, "cache_memory": "64MB", "max_input_tokens": 200}


@dataclass
class Verdict:
    kind: str
    model_type: str
    way: str  # one of PAGED, or "padded", "one at a time", "refused", "not built" or "wrong"
    reason: str = ""


def judge(kind, model_type):
    auto_class = AutoModelForCausalLM if kind == "causal" else AutoModelForSeq2SeqLM
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = _save(Path(folder), model_type, auto_class)
        except Exception as error:
            return Verdict(kind, model_type, "not built", _one_line(error))
        try:
            return Verdict(kind, model_type, *_run(Path(folder), model))
        except LoadError as error:
            return Verdict(kind, model_type, "refused", str(error).replace(folder, "MODEL"))
        except Exception as error:
            return Verdict(kind, model_type, "wrong", _one_line(error))


def _one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _save(folder, model_type, auto_class):
    """Saves a tiny model, and returns it as transformers reads it back."""
    torch.manual_seed(0)
    model = tiny_model(model_type, auto_class)
    tiny.randomize(model, gain=1.0)
    model.generation_config = type(model.generation_config)(eos_token_id=2, pad_token_id=0)
    if model.config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = 1
    model.save_pretrained(folder)
    number_tokenizer(VOCABULARY, end_token=2).save_pretrained(folder)
    model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    assert _next_logits(model, _PROMPTS[1], [5]).isfinite().all(), "its own logits are not finite"
    return model


@torch.no_grad()
def _next_logits(model, prompt, new_tokens):
    inputs = {"input_ids": torch.tensor([prompt + new_tokens])}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([[1, *new_tokens]])}
    return model(**inputs, use_cache=False).logits[0, -1]


def _load(folder, config):
    """The engine, and why it is not paged. What an earlier sweep found of this type plays no part."""
    if config.is_encoder_decoder or config.model_type in FAMILIES:
        with patch.dict(coverage.NOT_PAGED, clear=True):
            rig = Rig(folder, **_SETTINGS)
        return rig, "".join(rig.runner.notes[:1]).removeprefix("no tuned runner: ")
    try:
        return Rig(folder, runner="transformers", **_SETTINGS), ""
    except LoadError as error:
        reason = str(error).partition("cannot have the tuned runner: ")[2].removesuffix(".")
        if not reason:
            raise
    return Rig(folder, runner="general", **_SETTINGS), reason


def _run(folder, model):
    """The way in which the model ran, and the reason. Raises AssertionError for other logits than its own."""
    rig, reason = _load(folder, model.config)
    with rig:
        handles = [rig.add(" ".join(map(str, prompt)), max_new_tokens=_NEW_TOKENS) for prompt in _PROMPTS]
        rig.finish()
    for handle in handles:
        prompt = handle.request.prompt  # some types get a tokenizer of their own, whatever was saved
        steps = range(len(handle.tokens))
        expected = torch.stack([_next_logits(model, prompt, handle.tokens[:step]) for step in steps])
        difference = (handle.logits - expected).abs().max() / expected.std()
        assert difference < 2e-3, f"{rig.runner.name} differs by {difference:.2g}"
    if rig.runner.name != "general":
        return PAGED[rig.runner.name.startswith("transformers'")], ""
    return "padded" if rig.runner.capacity.batches else "one at a time", reason
