"""The prefix cache, the encoder cache, speculation, preemption and chunked prompts change no answer."""

import pytest
import torch

from support import FLAN, SMOL
from support.oracle import PROMPTS
from support.rig import Rig

OFF = {"prefix_cache": False, "speculation": False}
SYSTEM = "You are a careful assistant who answers in few words and never guesses. " * 12
PASSAGE = "The quick brown fox jumps over the lazy dog while the farmer counts his sheep by the river."
COPYING = {SMOL: f"{PASSAGE}\n{PASSAGE}\nThe quick", FLAN: f"Fix the grammar: {PASSAGE}"}


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("model", ["tiny_llama", "tiny_t5"])
def test_a_repeated_prompt_is_not_computed_again(model, kernels, request):
    folder = request.getfixturevalue(model)
    prompts = [SYSTEM + "First?", SYSTEM + "First?", SYSTEM + "And a second question?"]
    with Rig(folder, kernels=kernels, **OFF) as off, Rig(folder, kernels=kernels) as on:
        for prompt in prompts:
            cached, plain = on.run(prompt, max_new_tokens=8), off.run(prompt, max_new_tokens=8)
            assert cached.tokens == plain.tokens
            torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=0)
        repeats = 1 if model == "tiny_t5" else 2  # an encoder's output depends on all of its prompt
        assert repeats * 150 < on.core.scheduler.cached_tokens < repeats * 250
        assert off.core.scheduler.cached_tokens == 0


@pytest.mark.parametrize("how", [{}, {"kernels": "torch"}, {"runner": "general"}, {"prefix_cache": False}])
@pytest.mark.parametrize("model", ["tiny_llama", "tiny_t5"])
def test_preempted_requests_give_the_tokens_of_an_unbroken_run(model, how, request):
    lengths = {"max_new_tokens": 40, "min_new_tokens": 40}
    cases = [{}, {"temperature": 1.5, "seed": 3, "num_return_sequences": 2}, {"num_beams": 3}]
    with Rig(
        request.getfixturevalue(model), max_batch_size=7, max_step_tokens=24, speculation=False, **how
    ) as rig:
        unbroken = [rig.run(PASSAGE, **lengths, **case).all_tokens for case in cases]
        first = rig.add("Hi", max_new_tokens=60, min_new_tokens=60)
        handles = [rig.add(PASSAGE, caller=first.request.caller, **lengths, **case) for case in cases]
        rig.step(25)
        rig.add("Why?", max_new_tokens=3, num_beams=6)
        rig.finish()
        assert rig.core.scheduler.preemptions == 3
    assert [handle.all_tokens for handle in handles] == unbroken


@pytest.mark.parametrize("name", [SMOL, FLAN])
def test_speculation_saves_steps_on_copied_text_and_changes_nothing(name):
    cases = [
        {},
        {"temperature": 0.6, "seed": 3},
        {"repetition_penalty": 1.05, "stop": "sheep", "details": True},
    ]
    with Rig(name, **OFF) as off, Rig(name) as on:
        for case in cases:
            guessed, plain = (rig.run(COPYING[name], max_new_tokens=22, **case) for rig in (on, off))
            assert list(guessed.completions[0].tokens) == list(plain.completions[0].tokens)
        assert len(on.steps) < 0.7 * len(off.steps)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_wrong_guesses_leave_nothing_behind(tiny_llama, kernels):
    case = {"max_new_tokens": 80, "repetition_penalty": 0.05, "seed": 1, "temperature": 30.0, "top_k": 3}
    with Rig(tiny_llama, kernels=kernels, **OFF) as off, Rig(tiny_llama, kernels=kernels) as on:
        assert on.run("a b c a c b", **case).tokens == off.run("a b c a c b", **case).tokens
        assert on.core.totals["drafted_tokens"] > on.core.totals["accepted_tokens"] > 0


def test_a_long_prompt_goes_in_chunks_while_a_running_request_gets_a_token_each_step(tiny_llama):
    with Rig(tiny_llama, max_step_tokens=16, **OFF) as rig:
        running = rig.add("Hi", max_new_tokens=30, min_new_tokens=30)
        rig.step()
        rig.add(SYSTEM, max_new_tokens=1)
        rig.step(8)
        assert running.request.sequences[0].num_generated == 9
        assert [[len(span.tokens) for span in spans] for spans in rig.steps[1:]] == [[1, 16]] * 8


def test_on_the_cpu_kernels_logits_are_the_same_bits_in_any_batch(pair):
    rig, _ = pair
    alone = rig.run(PROMPTS[2], max_new_tokens=10)
    together = [rig.add(prompt, max_new_tokens=10) for prompt in PROMPTS * 3]
    rig.finish()
    assert torch.equal(together[7].logits, alone.logits)
