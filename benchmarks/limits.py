"""The time and memory of the largest legal request at each limit, beside one a tenth its size. Linux only.

The model is a random two-layer Llama, so that its own work hides none of the server's.
"""

import argparse
import gc
import json
import re
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.contenders import server
from benchmarks.loads import MODELS
from benchmarks.report import table
from sagegen import parameters
from sagegen.protocol import limits

MOST_RATIO, MOST_PING = 12, 0.2
LEAST_MEMORY = 2e6  # a smaller growth is the allocator's noise, and counts as this
ROUNDS = 3
SHORT = {"max_new_tokens": 2}
CUT = SHORT | {"truncate": 64}


def schema(fields):
    """Never the same twice, so that none is found compiled."""
    names = [f"{uuid.uuid4().hex[:8]}_{number}" for number in range(fields)]
    properties = {name: {"type": "string"} for name in names}
    return {"type": "json", "value": {"properties": properties, "required": names}}


def phrases(count, token=None):
    return [[token or 100 + number] * 64 for number in range(count)]


def chat(messages, content):
    return [
        {"role": ("assistant", "user")[(messages - at) % 2], "content": content} for at in range(messages)
    ]


def records(count, more=lambda _: {}):
    return [{"ask": "Hi", **SHORT, **more(number)} for number in range(count)]


# name: (the limit, the body for a size). A pair is a content type and text.
CASES = {
    "bytes: one prompt": (limits.MAX_BODY_BYTES - 99, lambda n: {"ask": "word " * (n // 5), **CUT}),
    "bytes: token ids": (
        limits.MAX_BODY_BYTES - 99,
        lambda n: records(n // 12_400, lambda _: {"suppress_tokens": [7] * parameters.MAX_LISTED_TOKENS}),
    ),
    "objects and lists": (
        limits.MAX_CONTAINERS - 9,
        lambda n: {"messages": chat(1, [{"type": "text", "text": "word"}] * n), **CUT},
    ),
    "keys, unknown and ignored": (
        limits.MAX_KEYS - 2,
        lambda n: records(1000, lambda _: {f"key_{at}": 1 for at in range(n)}),
    ),
    "lines": (limits.MAX_LINES - 2, lambda n: ("text/csv", "ask,max_tokens\n" + ",\n" * n + "Hi,2\n")),
    "prompts": (limits.MAX_WORK, lambda n: {"inputs": ["Hi"] * n, **SHORT}),
    "records": (limits.MAX_WORK, records),
    "rows": (limits.MAX_WORK, lambda n: ("text/csv", "ask,max_tokens\n" + "Hi,2\n" * n)),
    "messages": (limits.MAX_MESSAGES, lambda n: {"messages": chat(n, "word " * 600), **CUT}),
    "beams": (parameters.MAX_BEAMS, lambda n: {"ask": "Hi", "num_beams": n, "max_new_tokens": 64}),
    "sequences": (
        parameters.MAX_SEQUENCES,
        lambda n: {"ask": "Hi", "n": n, "do_sample": True, "max_new_tokens": 64},
    ),
    "log-probabilities": (
        limits.MAX_BODY_BYTES // limits.BYTES_A_DETAIL,
        lambda n: {"prompt": ["Hi"] * 48, "logprobs": 20, "max_new_tokens": n // (48 * 21)},
    ),
    "repeated prompts": (
        limits.MAX_BODY_BYTES * limits.ECHO_A_BYTE,
        lambda n: {"inputs": "word " * (n // 160), "n": 32, "do_sample": True, **CUT},
    ),
    "stop strings": (
        parameters.MAX_STOPS,
        lambda n: {"ask": "Hi", "stop": [f"{at:256}" for at in range(n)], "max_new_tokens": 256},
    ),
    "grammar": (parameters.MAX_GRAMMAR_LENGTH, lambda n: {"ask": "Hi", "grammar": schema(n // 55), **SHORT}),
    "prompts with bad words": (
        limits.MAX_WORK,
        lambda n: {"inputs": ["Hi"] * n, "bad_words_ids": phrases(n), **SHORT},
    ),
    "prompts with a schema": (
        limits.MAX_WORK,
        lambda n: {"inputs": ["Hi"] * n, "grammar": schema(100), **SHORT},
    ),
    "records with their own schema and end token": (
        limits.MAX_WORK,
        lambda n: records(n, lambda at: {"grammar": schema(5), "eos_token_id": at}),
    ),
    "refused: bad words": (
        parameters.MAX_LISTED_TOKENS,
        lambda n: {"ask": "Hi", "bad_words_ids": phrases(n, -1)},
    ),
}


def tiny_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(MODELS[1])
    sizes = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def send(client, body, refused):
    """The request's seconds, and those of the slowest /ping meanwhile."""
    kind, text = body if isinstance(body, tuple) else ("application/json", json.dumps(body))

    def post():
        started = time.perf_counter()
        response = client.post("/invocations", content=text, headers={"content-type": kind})
        seconds = time.perf_counter() - started
        if (b'"error_type"' in response.content) != refused:
            raise RuntimeError(f"{response.status_code}: {response.text[:300]}")
        return seconds

    pings = []
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(post)
        while not pings or not answer.done():
            pings.append(client.get("/ping").raise_for_status().elapsed.total_seconds())
            time.sleep(0.01)
        return answer.result(), max(pings)


def measure(model, name):
    """A new server for each, since a process keeps much of the memory that it frees."""
    (limit, body), refused = CASES[name], name.startswith("refused")
    with (
        server(model, prefix_cache=False, cache_memory="16MB", request_timeout=600, unknown_keys="warn") as (
            process,
            post,
        ),
        httpx.Client(base_url=post.url, timeout=600) as client,
    ):

        def memory(key):
            return 1024 * int(
                re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
            )

        post({"ask": "Hi", "grammar": schema(1), **SHORT})  # the first grammar indexes the vocabulary
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before, figures = memory("VmRSS"), []
        for size in (-(-limit // 10), limit):
            seconds, pings = zip(*(send(client, body(size), refused) for _ in range(ROUNDS)), strict=True)
            figures.append((min(seconds), max(memory("VmHWM") - before, LEAST_MEMORY), max(pings)))
    (small_time, small_memory, small_ping), (seconds, peak, ping) = figures
    return seconds, seconds / small_time, peak, peak / small_memory, max(ping, small_ping)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated")
    rows, missed = [], []
    gc.disable()  # a collection in this process would count as a slow /ping
    with tempfile.TemporaryDirectory() as model:
        tiny_model(model)
        for name in parser.parse_args().case or CASES:
            seconds, times, peak, peaks, ping = measure(model, name)
            rows.append(
                [
                    name,
                    f"{seconds:.2f}",
                    f"{times:.1f}",
                    f"{peak / 1e6:.0f}",
                    f"{peaks:.1f}",
                    f"{ping * 1e3:.0f}",
                ]
            )
            print(*rows[-1], file=sys.stderr)
            missed += [name] if max(times, peaks) > MOST_RATIO or ping > MOST_PING else []
    table(["at the limit of", "seconds", "over a tenth's", "MB", "over a tenth's", "slowest /ping, ms"], rows)
    if missed:
        sys.exit(f"Over {MOST_RATIO} times, or /ping over {MOST_PING} s: {', '.join(missed)}")


if __name__ == "__main__":
    main()
