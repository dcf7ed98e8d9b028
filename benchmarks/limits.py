"""The time and memory of the largest legal request at each limit, beside one a tenth its size. Linux only.

The model is a random two-layer Llama, so that its own work hides none of the server's.
"""

import argparse
import gc
import json
import math
import re
import socket
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.contenders import server
from benchmarks.loads import MODELS
from benchmarks.report import table
from sagegen import parameters
from sagegen.protocol import limits
from sagegen.server import limits as server_limits

MOST_RATIO = 12  # of time and of memory, over those of a tenth the size
MOST_SECONDS = 30
MOST_MEMORY = 500e6
MOST_PING = 0.2
# A request first uses the memory that the server's start has freed, so its growth may read this much too low.
MEMORY_NOISE = 6e6
LEAST_SECONDS = 0.02  # a shorter time is noise, and counts as this
ROUNDS = 3
CROWD_PAUSE = 0.001  # after opening a connection, and after closing it
SHORT = {"max_new_tokens": 2}
CUT = SHORT | {"truncate": 64}
WIDE = SHORT | {"num_beams": parameters.MAX_BEAMS, "top_n_tokens": parameters.MAX_TOP_TOKENS}
UNREAD = {"ask": "Hi", "stream": True, "id": "x" * 1000, "top_n_tokens": 20, "max_new_tokens": 16}
CROWD = server_limits.SPARE_CONNECTIONS * 3 // 2  # more than the server keeps
SETTINGS = {
    "cache_memory": "16MB",
    "request_timeout": 600,
    "unknown_keys": "warn",
    "unknown_models": "refuse",
}


@dataclass(frozen=True)
class Post:
    """A body for another route than /invocations."""

    route: str
    body: dict


@dataclass(frozen=True)
class Crowd:
    """Connections that each send `data` and then stall. What is timed is a short request after them."""

    count: int
    data: str


def raw_post(route, body, missing_bytes=0):
    content = json.dumps(body)
    return f"POST {route} HTTP/1.1\r\nContent-Length: {len(content) + missing_bytes}\r\n\r\n{content}"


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


def scored(tokens):
    return {"details": True, "top_n_tokens": 20, "max_new_tokens": tokens}


def records(count, more=lambda _: {}):
    return [{"ask": "Hi", **SHORT, **more(number)} for number in range(count)]


# name: (the limit, the body for a size). A pair is a content type and text. A name may begin with "refused".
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
    "salted prompts": (limits.MAX_WORK, lambda n: records(n, lambda at: {"cache_salt": f"user {at}"})),
    "bytes: a salt": (limits.MAX_BODY_BYTES - 99, lambda n: {"ask": "Hi", "user": "x" * n, **SHORT}),
    "cut answers": (100, lambda n: {"inputs": ["Hi"] * n}),
    "end tokens with beams": (
        parameters.MAX_BEAM_END_TOKENS,
        lambda n: {"inputs": "a", "eos_token_id": list(range(n)), **WIDE},
    ),
    "log-probabilities on /generate": (
        limits.MAX_BODY_BYTES // limits.BYTES_A_DETAIL,
        lambda n: Post("/generate", {"inputs": ["Hi"] * 48, **scored(n // (48 * 21))}),
    ),
    "bytes: /tokenize": (limits.MEGABYTE - 99, lambda n: Post("/tokenize", {"prompt": "1" * n})),
    "bytes: /detokenize": (limits.MEGABYTE - 99, lambda n: Post("/detokenize", {"tokens": [99] * (n // 4)})),
    "idle connections": (CROWD, lambda n: Crowd(n, "")),
    "half-sent heads": (CROWD, lambda n: Crowd(n, "POST / HTTP/1.1\r\n" + "Name: value\r\n" * 20)),
    "half-sent bodies": (CROWD, lambda n: Crowd(n, raw_post("/tokenize", {}, missing_bytes=1))),
    "unread streams": (100, lambda n: Crowd(n, raw_post("/", UNREAD))),
    "refused: end tokens with beams": (
        parameters.MAX_LISTED_TOKENS,
        lambda n: {"inputs": "a", "eos_token_id": list(range(n)), **WIDE},
    ),
    "refused: unknown models": (limits.MAX_WORK, lambda n: records(n, lambda at: {"model": f"sql-{at}"})),
    "refused: near-miss keys": (limits.MAX_WORK, lambda n: records(n, lambda _: {"max_new_token": 4})),
    "refused: lone surrogates": (limits.MAX_WORK, lambda n: records(n, lambda _: {"logit_bias": "\ud800"})),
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


def timed_post(client, route, body, refused):
    """Returns a function that sends the body, which is encoded already, and returns the seconds."""
    if isinstance(body, tuple):
        content_type, text = body
    else:
        content_type = "application/json"
        text = json.dumps(body)

    def timed():
        started = time.perf_counter()
        response = client.post(route, content=text, headers={"content-type": content_type})
        seconds = time.perf_counter() - started
        if (b'"error_type"' in response.content) != refused or response.is_server_error:
            raise RuntimeError(f"{response.status_code}: {response.text[:300]}")
        return seconds

    return timed


def post_in_a_crowd(client, crowd):
    """Returns the seconds of a short request, once the crowd's connections are open and its work is done."""
    address = urlsplit(str(client.base_url))
    with ExitStack() as links:
        for _ in range(crowd.count):
            links.callback(time.sleep, CROWD_PAUSE)
            link = links.enter_context(socket.create_connection((address.hostname, address.port)))
            link.sendall(crowd.data.encode())
            time.sleep(CROWD_PAUSE)
        while "sagegen_requests_in_flight 0.0" not in client.get("/metrics").text:
            time.sleep(0.1)
        return timed_post(client, "/invocations", {"ask": "Hi", **SHORT}, refused=False)()


def send(client, body, refused):
    """Returns the request's seconds, and those of the slowest /ping meanwhile."""
    if isinstance(body, Crowd):
        work = partial(post_in_a_crowd, client, body)
    elif isinstance(body, Post):
        work = timed_post(client, body.route, body.body, refused)
    else:
        work = timed_post(client, "/invocations", body, refused)
    pings = []
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(work)
        while not pings or not answer.done():
            pings.append(client.get("/ping").raise_for_status().elapsed.total_seconds())
            time.sleep(0.01)
        return answer.result(), max(pings)


@dataclass(frozen=True)
class Figures:
    seconds: float
    memory: float  # the growth of the server's peak, in bytes
    ping: float


def measure(model, name):
    """Returns the figures for a tenth of the limit, and for the limit.

    Each case has a new server, since a process keeps much of the memory that it frees.
    """
    limit, body = CASES[name]
    refused = name.startswith("refused")
    settings = SETTINGS | {"prefix_cache": "salt" in name}
    no_keep_alive = httpx.Limits(max_keepalive_connections=0)  # so that each /ping needs a descriptor
    with (
        server(model, **settings) as (process, post),
        httpx.Client(base_url=post.url, timeout=600, limits=no_keep_alive) as client,
    ):

        def memory(key):
            status = Path(f"/proc/{process.pid}/status").read_text()
            return 1024 * int(re.search(rf"{key}:\s*(\d+)", status)[1])

        post({"ask": "Hi", "grammar": schema(1), **SHORT})  # the first grammar indexes the vocabulary
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        before = memory("VmRSS")
        figures = []
        for size in (math.ceil(limit / 10), limit):
            seconds, pings = zip(*(send(client, body(size), refused) for _ in range(ROUNDS)), strict=True)
            figures.append(Figures(min(seconds), memory("VmHWM") - before, max(pings)))
    return figures


def over_their_bounds(small, large):
    """Returns a phrase for each figure that is."""
    bounds = {
        f"over {MOST_SECONDS} s": large.seconds > MOST_SECONDS,
        f"over {MOST_MEMORY / 1e6:.0f} MB": large.memory > MOST_MEMORY,
        f"over {MOST_RATIO} times a tenth's time": large.seconds
        > MOST_RATIO * max(small.seconds, LEAST_SECONDS),
        f"over {MOST_RATIO} times a tenth's memory": large.memory
        > MOST_RATIO * (small.memory + MEMORY_NOISE),
        f"/ping over {MOST_PING} s": max(small.ping, large.ping) > MOST_PING,
    }
    return [phrase for phrase, is_over in bounds.items() if is_over]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated")
    names = parser.parse_args().case or CASES
    server_limits.make_room_for_connections(CROWD)  # this process holds their other ends
    gc.disable()  # a collection in this process would count as a slow /ping
    rows = []
    missed = []
    with tempfile.TemporaryDirectory() as model:
        tiny_model(model)
        for name in names:
            small, large = measure(model, name)
            if over_their_bounds(small, large):  # a fault of the server's comes again, and noise seldom does
                print(f"{name}: {', '.join(over_their_bounds(small, large))}; once more", file=sys.stderr)
                small, large = measure(model, name)
            row = [
                name,
                f"{large.seconds:.2f}",
                f"{large.seconds / max(small.seconds, LEAST_SECONDS):.1f}",
                f"{large.memory / 1e6:.0f}",
                f"{large.memory / max(small.memory, MEMORY_NOISE):.1f}",
                f"{max(small.ping, large.ping) * 1e3:.0f}",
            ]
            print(*row, file=sys.stderr)
            rows.append(row)
            missed += [f"{name}: {phrase}" for phrase in over_their_bounds(small, large)]
    table(["at the limit of", "seconds", "over a tenth's", "MB", "over a tenth's", "slowest /ping, ms"], rows)
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
