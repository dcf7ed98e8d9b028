"""The peers for a Llama: llama.cpp's server, and OpenVINO GenAI's batching pipeline."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.contenders import CONVERTED, from_clients, listening
from benchmarks.loads import CLIENTS, LONG_PROMPT

CONVERTER = "convert_hf_to_gguf.py"


def has_openvino():
    return shutil.which("optimum-cli") and importlib.util.find_spec("openvino_genai")


def has_llama_cpp(model_type="llama"):
    """Any model but a Llama needs llama.cpp's converter too."""
    if model_type != "llama" and not shutil.which(CONVERTER):
        return False
    return shutil.which("llama-server") and shutil.which("llama-quantize")


@contextmanager
def llama_server(file, threads, program="llama-server"):
    """Gives the function from a prompt's tokens and a length to the server's greedy answer."""
    command = [*shlex.split(program), "--model", file, "--host", "127.0.0.1", "--threads", threads]
    command += ["--cache-ram", 0, "--ctx-checkpoints", 0]  # no prompt repeats
    command += ["--parallel", CLIENTS, "--ctx-size", CLIENTS * (LONG_PROMPT + 48)]
    with listening(command, "/health", "/completion") as (_, post):
        fixed = {"temperature": 0, "samplers": ["temperature"], "return_tokens": True}
        yield lambda tokens, count, scoring=False: post(
            {
                "prompt": tokens,
                "n_predict": count,
                "cache_prompt": scoring,
                "ignore_eos": not scoring,
                **fixed,
            }
        )


def llama_cpp(generate, tokenizer):
    return from_clients(
        lambda call: generate(tokenizer(call.prompt).input_ids, call.new_tokens)["tokens_predicted"]
    )


def openvino(name, tokenizer, precision, threads):
    """It admits a call whenever one of sixteen ends, as if sixteen clients sent them."""
    folder = CONVERTED / f"{Path(name).name}-openvino-{precision}"
    if not (folder / "openvino_model.xml").exists():
        command = [
            "optimum-cli",
            "export",
            "openvino",
            "--model",
            name,
            "--task",
            "text-generation-with-past",
        ]
        command += ["--weight-format", precision, folder]
        command += ["--sym", "--group-size", "64", "--ratio", "1"] if precision == "int4" else []
        subprocess.run(
            command, check=True, stdout=sys.stderr, env=os.environ | {"CI": "true"}
        )  # no telemetry
    sys.modules["openvino_telemetry"] = None
    import openvino_genai as genai
    from openvino import Tensor

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs, scheduler.enable_prefix_caching, scheduler.cache_size = CLIENTS, False, 1
    pipeline = genai.ContinuousBatchingPipeline(
        str(folder), scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads}
    )

    def run(calls):
        prompts = [Tensor(np.array([tokenizer(call.prompt).input_ids])) for call in calls]
        lengths = [genai.GenerationConfig(max_new_tokens=call.new_tokens, ignore_eos=True) for call in calls]
        return [len(result.m_generation_ids[0]) for result in pipeline.generate(prompts, lengths)]

    return run


def gguf_file(name, tokenizer, precision):
    file = CONVERTED / f"{Path(name).name}-{precision}.gguf"
    if not file.exists() and precision == "F16":
        model_type = AutoConfig.from_pretrained(name).model_type
        if model_type == "llama":
            _write(name, tokenizer, file)
        else:
            command = [sys.executable, shutil.which(CONVERTER), name, "--outtype", "f16", "--outfile", file]
            subprocess.run(command + ["--no-mtp"] * (model_type == "qwen3_5_text"), check=True)
    elif not file.exists():
        command = ["llama-quantize", gguf_file(name, tokenizer, "F16"), file, precision]
        subprocess.run(command, check=True, capture_output=True)
    return file


def _write(name, tokenizer, file):
    """For a byte-level tokenizer. llama.cpp's own converter needs its source tree."""
    import gguf

    model = AutoModelForCausalLM.from_pretrained(name)
    config = model.config
    file.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    words = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([word or f"unused{token}" for token, word in enumerate(words)])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(words))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        weight = weight.detach()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(names.get_name(key, [".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
