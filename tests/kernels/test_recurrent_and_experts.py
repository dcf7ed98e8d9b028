"""The recurrent kernels and the experts' product at real sizes, against plain arithmetic."""

import pytest
import torch
from torch.nn import functional

from sagegen.kernels.cpu.kernels import CpuKernels
from sagegen.kernels.interface import CacheShape, Convolution, DeltaRule, Heads
from sagegen.kernels.step import Span, Step
from sagegen.kernels.torch import forms, recurrent
from sagegen.kernels.torch.kernels import TorchKernels
from sagegen.kernels.torch.layout import BLOCK_SIZE, HostLayout
from sagegen.kernels.triton.experts import expert_linear
from sagegen.kernels.triton.recurrent import delta_rule
from sagegen.kernels.triton.target import Target
from sagegen.models.quantization.rounding import quantize

TOKENS = 75  # more than a chunk of any form
CHANNELS = 2 * 128 + 2 * 192


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


TABLE = random(TOKENS, CHANNELS)
GATES = random(4, CHANNELS) / 20
CONVOLUTION = Convolution(random(4, CHANNELS), random(CHANNELS), activates=True)
RULE = DeltaRule(1, 2, 128, 192, rates=torch.tensor([0.02, 3.0]), biases=torch.tensor([-1.0, 22.0]))


def exact_delta_net():
    padded = functional.pad(TABLE.double(), (0, 0, 3, 0))
    convolved = sum(padded[tap : tap + TOKENS] * CONVOLUTION.filters[tap] for tap in range(4))
    matrices = torch.zeros(2, 128, 192, dtype=torch.float64)
    results = []
    for row, gates in zip(functional.silu(convolved + CONVOLUTION.bias), TABLE @ GATES.T, strict=True):
        query, key = functional.normalize(row[:256].view(2, 128), dim=1)
        matrices *= (-RULE.rates * functional.softplus(gates[2:] + RULE.biases)).exp()[:, None, None]
        change = gates[:2, None].sigmoid() * (row[256:].view(2, 192) - key @ matrices)
        matrices += key[:, None] * change[:, None]
        results.append((query @ matrices).flatten() / 128**0.5)
    return torch.stack(results).float()


@pytest.mark.parametrize("lengths", [[TOKENS], [1, 2, 70, 1, 1]], ids=str)
@pytest.mark.parametrize("form", ["numba", "torch"])
def test_a_delta_net_carries_its_state_from_step_to_step_and_to_a_copy(form, lengths):
    kernels = CpuKernels(2) if form == "numba" else TorchKernels(torch.device("cpu"), torch.float32)
    gates = kernels.router(GATES, None)

    def forward(ops):
        x = ops.norm(ops.embed(TABLE), None)
        return ops.outputs(ops.delta_rule(ops.convolve(x, 1, CONVOLUTION), ops.linear(x, gates), 1, RULE))

    kernels.allocate(CacheShape(1, (Heads(1, 1, 16),), 2, CONVOLUTION.state_size + RULE.state_size), 5, 2)
    (kernels._cache.states if form == "numba" else kernels._states).fill_(torch.nan)
    run = kernels.compile(forward, TOKENS, TOKENS, decodes=True)
    results = []
    for number, tokens in enumerate(torch.arange(TOKENS).split(lengths)):
        span = Span(0, tokens.tolist(), int(tokens[0]), list(range(5)), len(tokens), state=number % 2)
        results.append(run(Step.of([span], kernels.block_size)).clone())
        kernels.copy_state(span.state, 1 - span.state)
    kernels.close()
    torch.testing.assert_close(torch.cat(results), exact_delta_net(), atol=2e-5, rtol=0)


def test_triton_s_delta_rule_in_chunks_and_steps_for_spans_that_start_anywhere(device):
    rule = DeltaRule(1, 2, 24, 32, RULE.rates.to(device) / 9, torch.tensor([-1.0, 2.0], device=device))
    spans = [(5, 1), (0, 35), (9, 16), (0, 3), (7, 17)]  # the tokens before each, and its own
    step = Step.of(
        [Span(0, [0] * count, start, [0] * 3, state=slot) for slot, (start, count) in enumerate(spans)],
        BLOCK_SIZE,
    )
    rows = torch.from_numpy(HostLayout(step).arrays["rows"]).to(device)
    x = (random(len(rows), 2 * 24 + 2 * 32) + 1).to(device, torch.float16)  # its keys overlap
    gates = random(len(rows), 4).to(device, torch.float16)
    states, expected_states = (random(len(spans), rule.state_size).to(device) for _ in range(2))
    found = delta_rule(Target.of(x.device), x, gates, states, rows, rule)
    expected = recurrent.delta_rule(x.float(), gates.float(), expected_states, rows, rule)
    torch.testing.assert_close(found.float(), expected, atol=3e-3, rtol=0)
    torch.testing.assert_close(states, expected_states, atol=5e-3, rtol=0)


@pytest.mark.parametrize("num_tokens", [1, 5, 90])
def test_the_cpu_s_experts_with_an_unused_one_that_is_not_finite(num_tokens):
    ups = random(5, 2 * 200, CHANNELS).bfloat16() / 16
    downs = random(5, 50, 200).bfloat16() / 16
    ups[3] = downs[3] = torch.nan
    scorer = random(5, CHANNELS) / 20
    bias = torch.tensor([0, 0, 0, -99.0, 0])
    table = random(num_tokens, CHANNELS)
    kernels = CpuKernels(3)
    router = kernels.router(scorer, bias)
    up, down = (kernels.experts(weight.flatten(0, 1), None, 5) for weight in (ups, downs))

    def forward(ops):
        x = ops.embed(table)
        routes = ops.route(ops.linear(x, router), 2, renormalize=False)
        return ops.outputs(ops.experts(x, routes, up, lambda y: ops.activate(y, "silu", True), down))

    kernels.allocate(CacheShape(1, (Heads(1, 1, 16),)), 6)
    run = kernels.compile(forward, 90, 90, decodes=True)
    span = Span(0, list(range(num_tokens)), 0, list(range(6)), num_tokens)
    found = run(Step.of([span], kernels.block_size))
    kernels.close()
    weights, chosen = (table @ scorer.T + bias).softmax(1).topk(2)
    gate, value = torch.einsum("tcoi,ti->tco", ups[chosen].float(), table).chunk(2, dim=2)
    expected = torch.einsum("tc,tcoi,tci->to", weights, downs[chosen].float(), functional.silu(gate) * value)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["none", "int8", "int4"])
def test_triton_s_experts_in_16_bits_with_an_unused_and_a_crowded_one(kind, device):
    weight = random(3 * 72, 160).to(device, torch.float16)
    experts = forms.Experts(weight if kind == "none" else quantize(weight, kind), weight[:, 0].clone(), 3)
    choices = forms.ExpertGroups.of(torch.tensor([[2.0, 0.0]] * 17 + [[0.0, 2.0]], device=device), 3)
    for rows in (18, 36):
        x = random(rows, 160).to(device, torch.float16)
        found = expert_linear(Target.of(x.device), x, experts, choices)
        expected = forms.expert_linear(x.float(), experts, choices)
        torch.testing.assert_close(found.float(), expected, atol=0.1, rtol=0)
