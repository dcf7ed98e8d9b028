"""A mixture of experts: which ones each token takes, and their products.

A choice is one token with one of its experts. Each choice gets a row, and the rows are sorted by expert, so
an expert's weights are read once for all its tokens, and not at all if it has none.
"""

from typing import Any

import numpy as np

from sagegen.kernels.cpu import linear
from sagegen.kernels.cpu.intrinsics import addresses, floats, inlined_kernel, kernel
from sagegen.kernels.cpu.rowwise import copy_bits, exp, top_scores
from sagegen.kernels.cpu.tape import Record

f32 = np.float32
_ONE_THREAD: Any = np.int64(1)  # for a plain 1, numba would compile its callees twice


@inlined_kernel
def _known_expert(number: f32, num_experts: int) -> int:
    """Returns a route's expert. A number that no expert has cannot lead outside the weights."""
    whole: Any = np.int64(number)
    expert: int = min(max(whole, 0), num_experts - 1)
    return expert


@kernel
def route(op: Record, source: int, target: int) -> None:
    """Writes the weights of a token's best experts, and then their numbers."""
    num_chosen = op.num_chosen
    top_scores(source, op.x_width, target, target + 4 * num_chosen, num_chosen)
    weights = floats(target)
    peak = weights[0]
    scores = floats(target if op.renormalizes else source)
    total = f32(0)
    for i in range(num_chosen if op.renormalizes else op.x_width):
        total += exp(scores[i] - peak)
    for i in range(num_chosen):
        weights[i] = exp(weights[i] - peak) / total
        if op.expert_scales:
            weights[i] *= floats(op.expert_scales)[_known_expert(weights[num_chosen + i], op.x_width)]


@inlined_kernel
def _expert_of(op: Record, choice: int) -> int:
    """Returns the expert of a choice."""
    routes = floats(op.routes + choice // op.num_chosen * op.routes_stride)
    return _known_expert(routes[op.num_chosen + choice % op.num_chosen], op.num_experts)


@kernel
def sort_choices(op: Record, num_tokens: int) -> None:
    """Gives each choice its row, by a counting sort, and lists the experts that have any."""
    starts = addresses(op.expert_starts)
    used = addresses(op.used_experts)
    next_rows = used  # until all choices have theirs
    num_choices = num_tokens * op.num_chosen
    for expert in range(op.num_experts + 1):
        starts[expert] = 0
    for choice in range(num_choices):
        starts[_expert_of(op, choice) + 1] += 1
    for expert in range(op.num_experts):
        next_rows[expert] = starts[expert]
        starts[expert + 1] += starts[expert]
    for choice in range(num_choices):
        chosen = _expert_of(op, choice)
        addresses(op.choice_rows)[choice] = next_rows[chosen]
        next_rows[chosen] += 1

    num_used = 0
    for expert in range(op.num_experts):
        used[expert] = -1
        if starts[expert + 1] > starts[expert]:
            used[num_used] = expert
            num_used += 1


@kernel
def gather(op: Record, token: int) -> None:
    """Copies a token's row to the row of each of its choices."""
    for choice in range(token * op.num_chosen, (token + 1) * op.num_chosen):
        row = addresses(op.choice_rows)[choice]
        copy_bits(op.x + token * op.x_stride, op.out + row * op.out_stride, op.x_width)


@inlined_kernel
def count_items(op: Record, num_choices: int, num_threads: int) -> int:
    """Returns the items of an EXPERT_LINEAR: one for each thread, for as many experts as can be in use.

    It must not depend on the routes, which a thread that wakes late would find overwritten.
    """
    num_items: int = min(op.num_experts, num_choices) * num_threads
    return num_items


@kernel
def multiply(op: Record, item: int, num_threads: int, scratch: int) -> None:
    """Multiplies one expert's rows by a thread's part of its panels."""
    expert = addresses(op.used_experts)[item // num_threads]
    if expert < 0:
        return
    first_row = addresses(op.expert_starts)[expert]
    num_rows = addresses(op.expert_starts)[expert + 1] - first_row
    num_pieces = linear.count_items(op, num_rows, _ONE_THREAD)
    part = item % num_threads
    for piece in range(part * num_pieces // num_threads, (part + 1) * num_pieces // num_threads):
        linear.run_item(op, piece, num_pieces, expert, first_row, num_rows, _ONE_THREAD, scratch)


@kernel
def combine(op: Record, token: int) -> None:
    """Writes or adds the weighted sum of a token's choices to its row, in the order of its routes."""
    out = floats(op.out + token * op.out_stride)
    width = op.out_width
    if not op.adds_to_out:
        for i in range(width):
            out[i] = 0
    for number in range(op.num_chosen):
        weight = floats(op.routes + token * op.routes_stride)[number]
        x = floats(op.x + addresses(op.choice_rows)[token * op.num_chosen + number] * op.x_stride)
        for i in range(width):
            out[i] += weight * x[i]
