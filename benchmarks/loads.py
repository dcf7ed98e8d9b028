"""The requests that every contender gets."""

import random
import time
from dataclasses import dataclass
from pathlib import Path

MODELS = ["google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PASSAGE = (Path(__file__).parent / "passage.txt").read_text()
CLIENTS = 16
LONG_PROMPT = 2000


@dataclass(frozen=True)
class Call:
    prompt: str
    new_tokens: int | None  # None leaves that to the model's generation_config.json


def excerpt(tokenizer, length, offset=0):
    """About `length` tokens of the passage, which repeats as needed."""
    tokens = tokenizer(PASSAGE, add_special_tokens=False, verbose=False).input_ids
    length -= tokenizer.num_special_tokens_to_add()
    return tokenizer.decode([tokens[(offset + at) % len(tokens)] for at in range(length)])


def single(tokenizer):
    return [Call(excerpt(tokenizer, 64), 64)]


def long(tokenizer):
    return [Call(excerpt(tokenizer, LONG_PROMPT), 1)]


def mixed(tokenizer):
    """64 calls, 16 to 256 tokens in and 8 to 128 out. Every 16 in turn have each of the lengths once."""
    chance, calls = random.Random(0), []
    for _ in range(4):
        lengths = (chance.sample(range(step, 17 * step, step), 16) for step in (16, 8))
        calls += [
            Call(excerpt(tokenizer, size, chance.randrange(400)), out)
            for size, out in zip(*lengths, strict=True)
        ]
    return calls


def numbered(calls, tokenizer):
    """The same calls for `save_random`'s tokenizer, which knows no words: only their count is kept."""
    chance = random.Random(0)
    words = range(3, len(tokenizer))
    return [
        Call(" ".join(str(chance.choice(words)) for _ in call.prompt.split()), call.new_tokens)
        for call in calls
    ]


def for_beams(calls):
    """The same prompts, with the model's own length: no peer can end each search of a batch at its own."""
    return [Call(call.prompt, None) for call in calls]


def check_lengths(calls, counts):
    if any(call.new_tokens not in (None, count) for call, count in zip(calls, counts, strict=True)):
        raise RuntimeError(f"a contender generated other lengths than were asked for: {counts}")


def tokens_per_second(run, calls):
    """`run` answers the calls and returns how many tokens each got."""
    started = time.perf_counter()
    counts = run(calls)
    seconds = time.perf_counter() - started
    check_lengths(calls, counts)
    return sum(counts) / seconds
