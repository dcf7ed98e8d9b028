"""A sample of the sweep, and that the plan's table says what it finds."""

import pytest

from sagegen.models import coverage
from sweep.judge import judge

SAMPLE = {
    "olmo2": "transformers' code",
    "mixtral": "transformers' code",
    "deepseek_v3": "transformers' code",  # latent attention
    "nemotron_h": "transformers' code",  # Mamba-2, and experts with no gate
    "doge": "padded",  # it adds to its mask
    "blenderbot": "transformers' code",  # it ignores position_ids
    "git": "transformers' code",  # older attention, and a mask that looks up images
    "minimax": "one at a time",  # its state is of a kind of its own
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_type_equals_transformers_in_the_way_that_the_plan_expects(model_type):
    verdict = judge("causal", model_type)
    assert verdict.way == SAMPLE[model_type], verdict.reason
    assert coverage.NOT_PAGED.get(model_type, "") == verdict.reason
    assert (model_type in coverage.ONE_AT_A_TIME["causal"]) == (verdict.way == "one at a time")


def test_a_seq2seq_model_with_experts_equals_transformers():
    assert judge("seq2seq", "nllb-moe").way == "one at a time"
