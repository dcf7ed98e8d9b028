"""Tokens a second of sagegen, through its HTTP server, and of the peers that are installed."""

import argparse
import importlib.util
import math
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from benchmarks import llama_peers, loads, report
from benchmarks.contenders import CONVERTED, PLAIN, CTranslate2, Transformers, server, through
from benchmarks.shapes import NEWER_SHAPES, llama_sized, marian_sized, newer_sized
from sagegen.models.checkpoint import Checkpoint
from sagegen.models.device import default_threads
from sagegen.sources import locate

RANDOM = {"Llama-1B-sized": llama_sized, "Marian-sized": marian_sized}
RANDOM |= dict.fromkeys(NEWER_SHAPES, newer_sized)
LLAMA_CPP_TYPES = ("llama", "qwen3_5_text", "qwen3_moe")
MODELS = [*loads.MODELS, "facebook/bart-large-cnn", "openai-community/gpt2", *RANDOM]
# For each of sagegen's `quantize` or `dtype`, that width in the words of CTranslate2, llama.cpp and OpenVINO.
WIDTHS = {
    "none": ("float32", "F16", "fp16"),
    "float16": (None, "F16", "fp16"),
    "int8": ("int8", "Q8_0", "int8"),
    "int4": (None, "Q4_0", "int4"),
    "nf4": (None, None, None),
}
OURS = "sagegen"
LLAMA_SERVERS = {"llama.cpp": "llama-server"}


def peers(stack, name, tokenizer, quantize, threads, llama_servers):
    ctranslate2, gguf, openvino = WIDTHS[quantize]
    model_type = AutoConfig.from_pretrained(name).model_type
    if model_type not in LLAMA_CPP_TYPES:
        if importlib.util.find_spec("ctranslate2"):
            yield "CTranslate2", CTranslate2(name, tokenizer, ctranslate2, threads)
        return
    if gguf and llama_peers.has_llama_cpp(model_type):
        for label, program in llama_servers.items():
            started = llama_peers.llama_server(llama_peers.gguf_file(name, tokenizer, gguf), threads, program)
            yield label, llama_peers.llama_cpp(stack.enter_context(started), tokenizer)
    if openvino and model_type == "llama" and llama_peers.has_openvino():
        yield "OpenVINO", llama_peers.openvino(name, tokenizer, openvino, threads)


def beams_of(name):
    """How many beams a model searches with by default."""
    if not AutoConfig.from_pretrained(name).is_encoder_decoder:
        return 1
    return GenerationConfig.from_pretrained(name).num_beams or 1


def measure(name, quantize, threads, rounds, runner=None, llama_servers=LLAMA_SERVERS):
    """Each load's tokens a second, by contender."""
    tokenizer, config = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name)
    beams = beams_of(name)
    calls = {"single": loads.single(tokenizer)}
    if config.model_type in LLAMA_CPP_TYPES:
        calls["long"] = loads.long(tokenizer)
    is_large = config.hidden_size >= 1024 and not config.is_encoder_decoder
    calls["mixed"] = loads.mixed(tokenizer)[: 16 if is_large else 32]  # last, since a peer may die of it
    if beams > 1:
        calls = {load: loads.for_beams(own) for load, own in calls.items()}
    settings = PLAIN | {
        "threads": threads,
        "max_batch_size": max(32, beams * loads.CLIENTS),
        "request_timeout": 900,
        "dtype" if quantize == "float16" else "quantize": quantize,
    }
    with ExitStack() as stack:
        runs = {OURS: through(stack.enter_context(server(name, **settings))[1])}
        if runner:
            runs[f"runner = {runner}"] = through(
                stack.enter_context(server(name, runner=runner, **settings))[1]
            )
        runs |= peers(stack, name, tokenizer, quantize, threads, llama_servers)
        speeds = {
            load: report.medians(
                {label: (run, own) for label, run in runs.items()}, rounds + 2 * (load == "single")
            )
            for load, own in calls.items()
        }
        if beams == 1:
            trials = (steps_per_byte(runs[OURS], calls["single"][0]) for _ in range(rounds + 2))
            speeds["decoding"] = {OURS: statistics.median(trials)}
    if quantize == "none" and name in loads.MODELS:
        plain = Transformers(name, tokenizer)
        speeds["single"] |= report.medians({"generate()": (plain.one_at_a_time, calls["single"])}, 1)
        speeds["mixed"] |= report.medians({"generate()": (plain.batched, calls["mixed"][:16])}, 1)
    if "long" in speeds:  # in the prompt's tokens
        speeds["long"] = {label: speed * loads.LONG_PROMPT for label, speed in speeds["long"].items()}
    return speeds


def steps_per_byte(run, call):
    """Decoding steps a second, over the bytes a second that memory gives just before."""
    bandwidth = report.read_bandwidth()
    time.sleep(0.2)  # torch's threads stop spinning
    first = 1 / loads.tokens_per_second(run, [loads.Call(call.prompt, 1)])
    return (
        (call.new_tokens - 1) / (call.new_tokens / loads.tokens_per_second(run, [call]) - first) / bandwidth
    )


def step_shapes(checkpoint):
    """The weights that one decoding step reads."""
    skipped = ("encoder.", "EncDecAttention.k", "EncDecAttention.v", "encoder_attn.k", "encoder_attn.v")
    skipped += (
        "cross_attn.k",
        "cross_attn.v",
        "embed_positions",
        "wpe",
        ".attn.bias",
        "embed_tokens_per_layer",
    )
    if "lm_head.weight" in checkpoint.shapes:
        skipped += ("shared.", "embed_tokens")
    return {
        key: shape for key, shape in checkpoint.shapes.items() if not any(part in key for part in skipped)
    }


def step_bytes(name, quantize):
    """With their scales. The head stays in 8 bits under int4, and as it was under nf4."""
    checkpoint, total = Checkpoint(locate(name).weights), 0
    config = AutoConfig.from_pretrained(name)
    groups = {"float16": (132, 132), "int8": (68, 68), "int4": (68, 36), "nf4": (None, 40)}
    head, rest = groups.get(quantize, (None, None))
    for key, shape in step_shapes(checkpoint).items():
        group = head if any(part in key for part in ("lm_head", "embed_tokens", "wte", "shared")) else rest
        share = config.num_experts_per_tok / config.num_experts if ".experts." in key else 1
        total += share * (math.prod(shape) * group / 64 if group else checkpoint.read(key).nbytes)
    return total


def rows_of(speeds, step_bytes):
    decoding = speeds.pop("decoding", None)
    for load, own in speeds.items():
        others = {label: speed for label, speed in own.items() if label != OURS}
        yield [
            load,
            f"{own[OURS]:.3g}",
            ", ".join(f"{label} {speed:.3g}" for label, speed in others.items()),
            f"{own[OURS] / max(others.values()):.2f}" if others else "",
            f"{decoding[OURS] * step_bytes:.0%}" if decoding and load == "single" else "",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="may be repeated")
    parser.add_argument("--quantize", action="append", choices=WIDTHS, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runner", help="also measure sagegen with this runner, as a peer")
    parser.add_argument(
        "--llama-server",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="a further build of llama.cpp's server, with its flags; may be repeated",
    )
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()
    llama_servers = LLAMA_SERVERS | dict(one.split("=", 1) for one in options.llama_server)
    torch.set_num_threads(options.threads)

    print(f"{report.processor()}, {options.threads} threads")
    for label in options.model or MODELS:
        name, rows = RANDOM[label](CONVERTED / label) if label in RANDOM else label, []
        has_every_width = AutoConfig.from_pretrained(name).model_type in LLAMA_CPP_TYPES
        for quantize in (one for one in options.quantize or WIDTHS if has_every_width or WIDTHS[one][0]):
            speeds = measure(name, quantize, options.threads, options.rounds, options.runner, llama_servers)
            rows += ([quantize, *row] for row in rows_of(speeds, step_bytes(name, quantize)))
        report.table([Path(label).name, "load", OURS, "peers", "times the best", "of bandwidth"], rows)


if __name__ == "__main__":
    main()
