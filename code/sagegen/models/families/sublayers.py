"""The parts that a decoder's layers are made of: a mixer, which looks at earlier tokens, and an MLP."""

from dataclasses import dataclass
from functools import partial

from sagegen.kernels.interface import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Matrix,
    Norm,
    Ops,
    Rotary,
    Rows,
)


def add_projection(ops: Ops[Rows], x: Rows, hidden: Rows, matrix: Matrix, norm: Norm | None) -> Rows:
    """Adds `hidden` times `matrix` to the residual stream `x`, through `norm` if there is one."""
    if norm:
        return ops.norm(ops.linear(hidden, matrix), norm, x)
    return ops.linear(hidden, matrix, x)


@dataclass(frozen=True)
class SelfAttention:
    """Attention over the sequence's own tokens."""

    qkv: Matrix
    rotary: Rotary | None
    attention: Attention
    clip: float = 0.0  # of queries, keys and values; 0 is none
    gated: bool = False  # `qkv` starts with a sigmoid gate for each number of the result

    def mix(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        """Stores the rows' keys and values in that layer of the KV cache, and returns their attention."""
        heads = self.attention.heads
        projected = ops.linear(x, self.qkv)
        qkv = projected
        width = heads.queries * heads.size
        if self.gated:
            qkv = ops.columns(projected, width, width + 2 * heads.keys * heads.size)
        ops.store(qkv, layer, self.rotary, self.clip, heads)
        attended = ops.attend(qkv, layer, self.attention)
        if self.gated:
            return ops.gate(attended, ops.columns(projected, 0, width), "sigmoid")
        return attended


@dataclass(frozen=True)
class DeltaNet:
    """Gated delta-net: a short convolution, the delta rule, and a gated norm of each head."""

    into: Matrix  # to queries, keys and values, and then the norm's gates
    rule_gates: Matrix
    convolution: Convolution
    rule: DeltaRule
    norm: Norm

    @property
    def state_size(self) -> int:
        """Returns how many numbers it keeps of a sequence."""
        return self.convolution.state_size + self.rule.state_size

    def mix(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        """Advances that layer of each sequence's state, and returns the rows' results."""
        qkv_width = self.convolution.filters.shape[1]
        projected = ops.linear(x, self.into)
        qkv = ops.convolve(ops.columns(projected, 0, qkv_width), layer, self.convolution)
        results = ops.delta_rule(qkv, ops.linear(x, self.rule_gates), layer, self.rule)
        gates = ops.columns(projected, qkv_width, self.rule.value_heads * self.rule.value_size)
        return ops.gate(results, gates, "silu", self.norm)


@dataclass(frozen=True)
class GatedConvolution:
    """LFM2's mixer: a short convolution, with a gate before it and one after it."""

    into: Matrix  # to those two gates, and then the values
    convolution: Convolution

    @property
    def state_size(self) -> int:
        """Returns how many numbers it keeps of a sequence."""
        return self.convolution.state_size

    def mix(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        """Advances that layer of each sequence's state, and returns the rows' results."""
        width = self.convolution.filters.shape[1]
        projected = ops.linear(x, self.into)
        before, after, values = (ops.columns(projected, part * width, width) for part in range(3))
        convolved = ops.convolve(ops.gate(values, before, "identity"), layer, self.convolution)
        return ops.gate(convolved, after, "identity")


@dataclass(frozen=True)
class Mlp:
    """Two linear layers, with an activation between them."""

    up: Matrix  # when gated, the gate and then the value
    down: Matrix
    activation: Activation
    gated: bool = False
    norm_after: Norm | None = None  # of the result, before it joins the residual stream
    sigmoid_gate: Matrix | None = None  # gives each token one gate for its whole result

    def add(self, ops: Ops[Rows], normed: Rows, x: Rows) -> Rows:
        """Adds its result for `normed` to the residual stream `x`."""
        return add_projection(ops, x, self._hidden(ops, normed), self.down, self.norm_after)

    def run(self, ops: Ops[Rows], normed: Rows) -> Rows:
        """Returns its result, before any `norm_after`."""
        return ops.linear(self._hidden(ops, normed), self.down)

    def _hidden(self, ops: Ops[Rows], normed: Rows) -> Rows:
        hidden = ops.activate(ops.linear(normed, self.up), self.activation, self.gated)
        if self.sigmoid_gate is None:
            return hidden
        return ops.gate(hidden, ops.linear(normed, self.sigmoid_gate), "sigmoid")


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts, each a gated MLP. A `shared` one takes every token."""

    router: Matrix
    up: Matrix
    down: Matrix
    activation: Activation
    num_chosen: int
    renormalize: bool = True
    shared: Mlp | None = None

    def add(self, ops: Ops[Rows], normed: Rows, x: Rows) -> Rows:
        """Adds its result for `normed` to the residual stream `x`."""
        routes = ops.route(ops.linear(normed, self.router), self.num_chosen, self.renormalize)
        activate = partial(ops.activate, activation=self.activation, gated=True)
        x = ops.experts(normed, routes, self.up, activate, self.down, add_to=x)
        if self.shared:
            return self.shared.add(ops, normed, x)
        return x


Mixer = SelfAttention | DeltaNet | GatedConvolution
