"""What each feature gains or costs, as a ratio to the same work without it."""

import statistics
import tempfile
import time
from itertools import cycle
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import sagegen
from benchmarks import loads, report
from benchmarks.contenders import PLAIN, Transformers, from_clients, through
from benchmarks.loads import Call

CHATYUAN = {"top_p": 0.45, "temperature": 0.7, "top_k": 50, "no_repeat_ngram_size": 3, "seed": 0}
PARAGRAPH = loads.PASSAGE.splitlines()[1]
COPYING = {
    True: f"Fix the grammar: {PARAGRAPH}",  # seq2seq
    False: f"Original text:\n{PARAGRAPH}\n\nExact copy:\n{PARAGRAPH[:23]}",
}
OPEN_ENDED = ["Write a story about a lighthouse.", "Explain why the sky is blue.", "How do I bake bread?"]


def ratio(changed, plain, calls, rounds=5):
    speeds = report.medians({"with": (changed, calls), "without": (plain, calls)}, rounds)
    return f"{speeds['with'] / speeds['without']:.2f}"


def first_token_gain(cached, plain, tokenizer):
    """A causal model gets a new question each time; an encoder's cache needs the same whole prompt."""
    system, seconds = loads.excerpt(tokenizer, 1000), {cached: [], plain: []}
    for number in range(4):
        prompt = system + ("" if cached.info.seq2seq else f" Question {number}: what did the council decide?")
        for model, own in seconds.items():
            started = time.perf_counter()
            model.generate(prompt, max_new_tokens=1)
            own.append(time.perf_counter() - started)
    return f"{statistics.median(seconds[plain][1:]) / statistics.median(seconds[cached][1:]):.0f}"


def small_cache_gain(name, tokenizer, calls):
    """Each call may take 512 tokens and ends early. Reserving those, the cache would hold only four calls."""
    with sagegen.load(name, cache_memory=1 << 30) as probe:
        quarter = {"cache_memory": (1 << 30) // probe.info.cache_tokens * 4 * (512 + 32), **PLAIN}

    def ending_early(model):
        def send(call):
            ends = {"min_tokens": call.new_tokens - 1, "logit_bias": {str(tokenizer.eos_token_id): 100}}
            body = {"prompt": call.prompt[:60], "temperature": 0, "max_tokens": 512, **ends}
            return model.answer(body)["usage"]["completion_tokens"]

        return from_clients(send)

    with sagegen.load(name, **quarter) as model, sagegen.load(name, max_batch_size=4, **quarter) as reserving:
        return ratio(ending_early(model), ending_early(reserving), calls, 3)


def eight_adapters(name, tokenizer, folder):
    """Rank 8 on every linear layer, with random weights."""
    config = LoraConfig(r=8, target_modules="all-linear")
    model = get_peft_model(Transformers(name, tokenizer).model, config)
    for number in range(8):
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            torch.nn.init.normal_(weight, std=0.01)
        model.save_pretrained(folder / str(number), save_embedding_layers=False)
    return {f"a{number}": str(folder / str(number)) for number in range(8)}


def measure(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    single, sixteen = loads.single(tokenizer), loads.mixed(tokenizer)[: loads.CLIENTS]
    figures = {}
    with sagegen.load(name, **PLAIN) as plain, tempfile.TemporaryDirectory() as folder:
        greedy, sampled = through(plain.answer), through(plain.answer, lambda: CHATYUAN)
        figures["sampling as `chatyuan` does / greedy, single"] = ratio(sampled, greedy, single)
        figures["sampling as `chatyuan` does / greedy, 16 clients"] = ratio(sampled, greedy, sixteen, 3)

        with sagegen.load(name, speculation=False) as cached:
            figures["first token of a repeated 1,000-token prompt, times sooner"] = first_token_gain(
                cached, plain, tokenizer
            )
        with sagegen.load(name, prefix_cache=False) as guessing:
            guessed = through(guessing.answer)
            figures["speculation on / off, copying a paragraph"] = ratio(
                guessed, greedy, [Call(COPYING[plain.info.seq2seq], 80)], 3
            )
            # Sampled, since a small model's greedy text soon repeats itself, which flatters speculation.
            free = [
                through(model.answer, lambda: {"temperature": 1.0, "seed": 0}, clients=1)
                for model in (guessing, plain)
            ]
            figures["speculation on / off, open-ended"] = ratio(
                *free, [Call(prompt, 48) for prompt in OPEN_ENDED]
            )

        figures["a quarter of the worst case's cache, shared / reserved"] = small_cache_gain(
            name, tokenizer, loads.mixed(tokenizer)[:32]
        )
        adapters = eight_adapters(name, tokenizer, Path(folder))
        with sagegen.load(name, adapters=adapters, **PLAIN) as adapted:
            names = cycle([None, *adapters])
            mixed = through(adapted.answer, lambda: {"adapter_id": next(names)})
            figures["eight adapters and the base / the base, 16 clients"] = ratio(mixed, greedy, sixteen, 3)

        for label, small, large in (
            ("160 requests / 16", [Call("Hello there", 16)] * 16, [Call("Hello there", 16)] * 160),
            ("640 new tokens / 64", single, [Call(single[0].prompt, 640)]),
        ):
            speeds = report.medians({"small": (greedy, small), "large": (greedy, large)}, 1)
            figures[f"time for {label}"] = f"{10 * speeds['small'] / speeds['large']:.1f}"
    return figures


if __name__ == "__main__":
    report.for_each_model(measure, __doc__)
