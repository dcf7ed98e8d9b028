"""The time to a first answer, peak memory, and what rounding does to the top token."""

import importlib.util
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks import llama_peers, loads, report
from benchmarks.contenders import CTranslate2, Transformers, server, through
from sagegen.kernels.step import Span, Step
from sagegen.models.device import default_threads
from sagegen.models.facts import ModelFacts
from sagegen.models.loader import load_model
from sagegen.models.plan import Machine, make_plan
from sagegen.sources import locate

CACHE_MB = 400
PROMPTS, FORCED_TOKENS = 48, 48


def start_seconds(name, quantize):
    with tempfile.TemporaryDirectory() as empty:  # so that the kernels are compiled anew
        started = time.perf_counter()
        with server(name, {"NUMBA_CACHE_DIR": empty}, quantize=quantize) as (_, post):
            post({"inputs": "Hello", "parameters": {"max_new_tokens": 8}})
            return time.perf_counter() - started


def peak_memory(name, tokenizer, quantize):
    settings = {"quantize": quantize, "cache_memory": f"{CACHE_MB}MB"}
    with (
        tempfile.TemporaryDirectory() as empty,  # the compiler's memory counts too
        server(name, {"NUMBA_CACHE_DIR": empty}, **settings) as (process, post),
    ):
        through(post)(loads.mixed(tokenizer))
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
    source = locate(name, settings)
    weights = make_plan(ModelFacts.of(source), source.settings, Machine(0)).weight_bytes
    return f"{peak / 1e6:.0f} = {weights / 1e6:.0f} + {CACHE_MB} + {(peak - weights) / 1e6 - CACHE_MB:.0f}"


@torch.inference_mode()
def agreement(name, tokenizer):
    """Along text that float32 sampled, how often each rounded model's top token is float32's."""
    plain = Transformers(name, tokenizer)
    prompts = torch.tensor(
        [tokenizer(loads.excerpt(tokenizer, 40, 7 * n)).input_ids[-32:] for n in range(PROMPTS)]
    )
    torch.manual_seed(0)
    lengths = {"max_new_tokens": FORCED_TOKENS, "min_new_tokens": FORCED_TOKENS}
    output = plain.model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        output_logits=True,
        return_dict_in_generate=True,
        **lengths,
    )
    expected = torch.stack(output.logits, dim=1).argmax(2)
    cases = list(zip(prompts.tolist(), output.sequences[:, :-1].tolist(), strict=True))

    widths = [{"dtype": "float16"}, *({"quantize": kind} for kind in ("int8", "int4", "nf4"))]
    tops = {f"sagegen {', '.join(one.values())}": _own_tops(name, one, plain, cases) for one in widths}
    if importlib.util.find_spec("ctranslate2"):
        peer = CTranslate2(name, tokenizer, "int8", default_threads())
        tops["CTranslate2 int8"] = [_peer_tops(peer, prompt, forced) for prompt, forced in cases]
    for kind in ("Q8_0", "Q4_0") if llama_peers.has_llama_cpp() and not plain.seq2seq else ():
        file = llama_peers.gguf_file(name, tokenizer, kind)
        with llama_peers.llama_server(file, default_threads()) as generate:
            tops[f"llama.cpp {kind}"] = [
                [
                    generate(forced[: len(prompt) + done], 1, scoring=True)["tokens"][0]
                    for done in range(FORCED_TOKENS)
                ]
                for prompt, forced in cases
            ]
    return {
        f"keeps the top token, {label}": f"{(torch.tensor(own) == expected).float().mean():.1%}"
        for label, own in tops.items()
    }


def _own_tops(name, settings, plain, cases):
    runner, tops = load_model(locate(name, settings), len(plain.tokenizer)).runner, []
    own, encoder = list(range(8)), list(range(8, 16))
    block_size = runner.capacity.block_size
    for prompt, forced in cases:
        if plain.seq2seq:
            runner.encode(Step.of([Span(0, prompt, 0, encoder, 0)], block_size))
        span = Span(0, forced, 0, own, FORCED_TOKENS, 0, encoder, len(prompt))
        logits = runner.forward(Step.of([span], block_size))
        tops.append(logits.argmax(1).tolist())
    runner.close()
    return tops


def _peer_tops(peer, prompt, forced):
    if not peer.seq2seq:
        return np.array(peer.model.forward_batch([forced]))[0, -FORCED_TOKENS:].argmax(1).tolist()
    # A translator shows its top token only where it chooses, so each position is a row with its own prefix.
    prefixes = [peer.words(forced[1:end]) for end in range(1, len(forced) + 1)]
    chosen = {}

    def record(step):
        chosen[step.batch_id] = step.token_id
        return step.step == len(prefixes[step.batch_id])

    sources = [peer.words(prompt)] * len(prefixes)
    peer.model.translate_batch(sources, prefixes, beam_size=1, min_decoding_length=0, callback=record)
    return [chosen[row] for row in range(len(prefixes))]


def measure(name):
    tokenizer, figures = AutoTokenizer.from_pretrained(name), {}
    for label, quantize in (("full precision", "none"), ("int8", "int8")):
        least, median, most = sorted(start_seconds(name, quantize) for _ in range(3))
        figures[f"seconds from start to first answer, {label}"] = f"{median:.1f} ({least:.1f} to {most:.1f})"
        figures[f"peak MB = weights + cache + the rest, {label}"] = peak_memory(name, tokenizer, quantize)
    return figures | agreement(name, tokenizer)


if __name__ == "__main__":
    report.for_each_model(measure, __doc__)
