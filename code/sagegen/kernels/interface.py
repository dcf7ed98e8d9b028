"""What a tuned model may ask of a device. A model file knows nothing else about where it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

from torch import Tensor

from sagegen.kernels.step import Ints, Step

# "clamped_swiglu" is gpt-oss's, and is always gated: g * sigmoid(SWIGLU_ALPHA * g) * (v + 1). The gate g
# is at most SWIGLU_LIMIT, and the value v is within ±SWIGLU_LIMIT.
Activation = Literal["relu", "silu", "gelu", "gelu_tanh", "clamped_swiglu"]
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
Gate = Literal["identity", "sigmoid", "silu"]
Matrix = Any  # a linear layer in the form that its kernels chose
Rows = TypeVar("Rows")  # [tokens of the step, width], with no padding between sequences
QUANTIZED_RUN = 32  # weights that share a scale are a whole output's, or a multiple of this
DELTA_COLUMNS = 32  # the delta rule's values are a multiple of this
MAX_DELTA_KEY_SIZE = 256


@dataclass(frozen=True)
class Heads:
    """How a row of fused projections splits: queries, then keys, then values."""

    queries: int
    keys: int
    size: int


@dataclass(frozen=True)
class CacheShape:
    """What a model keeps of a sequence: keys and values for each token, and any recurrent state."""

    layers: int  # of the KV cache
    heads: tuple[Heads, ...]  # each kind that those layers have. All layers get room for the widest
    state_layers: int = 0
    state_size: int = 0  # the float32 numbers of one such layer's state

    @property
    def state_numbers(self) -> int:
        """Returns `state_size`, rounded up to whole cache lines."""
        return self.state_size + -self.state_size % 16

    @property
    def state_bytes(self) -> int:
        """Returns the memory of one sequence's state, in all layers together."""
        return 4 * self.state_layers * self.state_numbers


@dataclass(frozen=True)
class SpecialToken:
    """A token whose embedding is not in the table."""

    token: int
    embedding: Tensor  # float32 [width], which takes no scale

    def replace_in(self, x: Tensor, tokens: Tensor) -> None:
        """Overwrites the rows of `x` that are this token's."""
        x.copy_(self.embedding.where(tokens[:, None] == self.token, x))


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm, with its weights."""

    weight: Tensor
    eps: float
    centered: bool = False  # layer norm subtracts the mean; RMS norm does not
    bias: Tensor | None = None
    replaces: bool = False  # the residual stream goes on from the result, as in a post-norm model


@dataclass(frozen=True)
class Rotary:
    """Rotary position embeddings, which turn each pair of numbers that lie half a head apart."""

    angles: Tensor  # [positions, size]: cosines, then sines
    norm: Norm | None = None  # an RMS norm of each head comes first; its weight is [queries + keys, size]
    normalizes_values: bool = False  # they get that norm too, and its weight has further rows for them


@dataclass(frozen=True, eq=False)
class Attention:
    """How a layer attends: its heads, which keys a query sees, and what is done to the scores."""

    heads: Heads
    scale: float
    # A token attends to its sequence up to itself, to all of it, or to its encoder's output.
    # "merged" is "causal" and "cross" in one softmax. It may have a window, of its own keys, and no bias.
    kind: Literal["causal", "full", "cross", "merged"] = "causal"
    window: int = 0  # it sees only keys that are fewer positions away than this. 0 is no sliding window
    # [heads, 2 * reach + 1], indexed by key position - query position + reach, clamped at both ends.
    bias: Tensor | None = None
    slopes: Tensor | None = None  # ALiBi, [heads]: a score gains slope * (key position - query position)
    softcap: float = 0.0  # a score becomes softcap * tanh(score / softcap), unless this is 0
    sinks: Tensor | None = None  # [heads]: a further score in each softmax, which has no value


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal convolution of each channel alone. Its last inputs lie at the start of a layer's state."""

    filters: Tensor  # [taps, channels], of which the last tap takes the token itself
    bias: Tensor | None
    activates: bool  # SiLU follows

    @property
    def state_size(self) -> int:
        """Returns how many numbers it keeps of a sequence."""
        taps, channels = self.filters.shape
        return (taps - 1) * channels


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """The gated delta rule. It keeps a matrix S for each value head, at the end of a layer's state.

    A token has a query q and a key k, both scaled to length 1, a value v, and two gates b and a. Then:

        S *= exp(-rate * softplus(a + bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S / sqrt(key_size)
    """

    key_heads: int  # neighbouring value heads share a query and a key
    value_heads: int
    key_size: int
    value_size: int
    rates: Tensor  # [value_heads]
    biases: Tensor  # [value_heads]

    @property
    def state_size(self) -> int:
        """Returns how many numbers it keeps of a sequence."""
        return self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class Quantized:
    """A matrix of weights in 4 or 8 bits.

    Each value is its level's code, less its group's zero point, times its group's scale.
    """

    format: Literal["int8", "fp8", "int4", "nf4", "fp4", "mxfp4"]
    # int8 [outputs, inputs], which for fp8 holds the bits of float8_e4m3fn numbers.
    # With 4 bits, uint8 [outputs, inputs / 2] with the first of a pair on top.
    levels: Tensor
    scales: Tensor  # float32 [outputs, groups]. mxfp4's are uint8, and each stands for 2 ** (it - 127)
    codes: Tensor | None = None  # float32 [16], which for int4 count up; an 8-bit level is its own code
    zeros: Tensor | None = None  # as `scales`
    order: Tensor | None = None  # [inputs]: the input that each column of `levels` takes

    @property
    def bits(self) -> int:
        """Returns the bits of one level."""
        return 8 if self.format in ("int8", "fp8") else 4

    @property
    def shape(self) -> tuple[int, int]:
        """Returns the numbers of outputs and of inputs."""
        return len(self.levels), self.levels.shape[1] * 8 // self.bits

    @property
    def group(self) -> int:
        """Returns how many consecutive inputs share a scale."""
        return self.shape[1] // self.scales.shape[1]

    def __getitem__(self, outputs: Tensor | slice) -> "Quantized":
        """Returns the matrix of just those outputs."""
        zeros = None if self.zeros is None else self.zeros[outputs]
        return replace(self, levels=self.levels[outputs], scales=self.scales[outputs], zeros=zeros)


@dataclass(frozen=True)
class LowRank:
    """Every adapter's update to one projection. Ranks are padded with zeros, and adapter 0 is all zeros."""

    column: int  # where the projection starts in its fused matrix
    down: Tensor  # [adapters, rank, inputs]
    up: Tensor  # [adapters, rank, outputs], with the adapter's scale folded in


class Ops(Protocol[Rows]):
    """The operations of one forward pass, over the spans of the current step."""

    def embed(
        self, table: Tensor, scale: float = 1.0, positions: Tensor | None = None,
        special: SpecialToken | None = None,
    ) -> Rows:  # fmt: skip
        """Starts the residual stream: each token's row of `table` times `scale`, plus its position's row.

        Only `norm`, `outputs` and an `add_to` take it.
        """

    def norm(self, x: Rows, norm: Norm | None, add_to: Rows | None = None) -> Rows:
        """Returns a layer's input: the norm of the residual stream `x`, or with no `norm` the stream.

        With `add_to`, `x` is a product instead, and its norm is added to that stream in place. An RMS norm
        that is narrower than `x` then takes each part of a row alone.
        """

    def linear(self, x: Rows, matrix: Matrix, add_to: Rows | None = None) -> Rows:
        """Returns x @ weight.T + bias, with each row's adapter. With `add_to`, adds that to it in place."""

    def activate(self, x: Rows, activation: Activation, gated: bool, wide: bool = False) -> Rows:
        """Returns activation(x), or when gated, activation(first half) * second half.

        It is `wide` when it feeds a matrix that is.
        """

    def columns(self, x: Rows, first: int, width: int) -> Rows:
        """Returns a view of some columns. Only `gate`, `store`, `attend` and `convolve` take it."""

    def gate(self, x: Rows, gates: Rows, activation: Gate, norm: Norm | None = None) -> Rows:
        """Returns x * activation(gates), where a row has a gate for each number, or one for all.

        With an RMS `norm`, each head of `x` goes through that first. A head is as wide as its weight.
        """

    def store(
        self, x: Rows, layer: int, rotary: Rotary | None = None, clip: float = 0.0, heads: Heads | None = None
    ) -> None:
        """Writes the keys and values that end each row to the KV cache. Queries may come before them.

        First, in place, the row is clamped to ±`clip` unless that is 0, and queries and keys are rotated.
        The `heads` are the cache's first kind, unless they are given. With no heads of keys, it only rotates.
        """

    def attend(self, x: Rows, layer: int, attention: Attention) -> Rows:
        """Returns the attention of the queries that start each row, over that layer's KV cache."""

    def convolve(self, x: Rows, layer: int, convolution: Convolution) -> Rows:
        """Returns the convolution over each sequence, and advances that layer of its state.

        A sequence's state counts as zeros before its first token.
        """

    def delta_rule(self, x: Rows, gates: Rows, layer: int, rule: DeltaRule) -> Rows:
        """Returns the rule's result for each value head, and advances that layer of each sequence's state.

        A row of `x` has queries, keys and values, and a row of `gates` has every b and then every a.
        """

    def route(self, scores: Rows, num_chosen: int, renormalize: bool, scales: Tensor | None = None) -> Rows:
        """Returns each row's routes, in float32: the weights of its best experts, and then their numbers.

        The weights come from a softmax over all scores, or with `renormalize` over the chosen ones. Each is
        then multiplied by its expert's entry in any `scales`.
        """

    def experts(
        self, x: Rows, routes: Rows, up: Matrix, activate: Callable[[Rows], Rows], down: Matrix,
        add_to: Rows | None = None,
    ) -> Rows:  # fmt: skip
        """Returns the weighted sum of down(activate(up(x))) over each row's experts, or adds it to `add_to`.

        `activate` gets a row for each choice of an expert, in any order.
        """

    def outputs(self, x: Rows) -> Rows:
        """Returns the rows that need logits. Every later operation works on those."""

    def scale(self, x: Rows, factor: float) -> Rows:
        """Multiplies the residual stream in place, and returns it."""

    def softcap(self, x: Rows, limit: float) -> Rows:
        """Returns limit * tanh(x / limit)."""


Block = Callable[[Ops[Any], Any], Any]  # some operations, from rows to rows


class EagerOps(Protocol):
    """What transformers' own code needs. Each operation runs at once, and its rows are contiguous tensors."""

    step: Step  # under a CUDA graph it is not the step that runs
    states: Tensor  # float32 [layers, slots, numbers]

    def inputs(self) -> tuple[Tensor, Tensor]:
        """Returns each row's token and its position."""

    def on_rows(self, rows: Ints) -> "EagerOps":
        """Returns operations whose `run` takes just these of the step's rows."""

    def run(self, block: Block, x: Tensor) -> Tensor:
        """Returns the block's result for `x`. An equal block must do the same, since it may be recorded.

        A block that is only a norm may get several rows for each token.
        """

    def experts(
        self, x: Tensor, routes: Tensor, up: Matrix, activate: Callable[[Tensor], Tensor], down: Matrix
    ) -> Tensor: ...

    def outputs(self, x: Tensor) -> Tensor: ...


Forward = Callable[[Any], Any]  # it takes Ops or EagerOps
# Returns float32 [outputs, vocabulary]. The caller may change it, and it is valid until the next call.
Pass = Callable[[Step], Tensor]


class Kernels(Protocol):
    """Owns a device's weights, its KV cache and its recurrent states."""

    name: str
    block_size: int  # tokens in a cache block
    notes: list[str]  # why a fast path is off
    asynchronous: bool  # a pass returns before it has run, and takes pending tokens
    has_threads: bool  # it runs a pass on threads of its own, not on torch's
    packs_weights: bool  # `matrix` copies a weight into its own layout, and rounds its own int8 and int4

    def constant(self, tensor: Tensor) -> Tensor:
        """Returns a norm's weight or a position table, in float32 on the device."""

    def table(self, tensor: Tensor) -> Tensor:
        """Returns an embedding table in the form that `embed` takes."""

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None, wide: bool = False, head: bool = False
    ) -> Matrix:
        """Returns a linear layer in the form that `linear` takes. `weight` is [outputs, inputs].

        A `wide` layer's results would overflow float16. Neither that nor the `head` is rounded to four bits.
        """

    def router(self, weight: Tensor | Quantized, bias: Tensor | None) -> Matrix:
        """Returns a small linear layer that is never rounded, since a little error would count for much."""

    def experts(self, weight: Tensor | Quantized, bias: Tensor | None, num_experts: int) -> Matrix:
        """Returns the same layer of every expert, in the form that `experts` takes.

        `weight` is [experts * outputs, inputs].
        """

    def set_updates(self, matrix: Matrix, updates: Sequence[LowRank]) -> None:
        """Replaces the matrix's adapters. Passes hold addresses, so they must be compiled again."""

    def updates(self, matrix: Matrix) -> Sequence[LowRank]:
        """Returns views of the matrix's adapters, in the kernels' precision and perhaps padded in rank."""

    def block_bytes(self, shape: CacheShape) -> int:
        """Returns the bytes that one block of the KV cache takes, in all layers together."""

    def allocate(self, shape: CacheShape, blocks: int, states: int = 0) -> None:
        """Makes a new KV cache of that many blocks, and slots for states. Passes must be compiled again."""

    def copy_state(self, source: int, target: int) -> None:
        """Copies one slot's state to another, after the passes so far and before the next."""

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Returns the log probabilities for rows of a pass's result. It may overwrite those rows."""

    def top_scores(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns each float32 row's `count` highest scores and their tokens, as `topk` does."""

    def compile(self, forward: Forward, max_rows: int, max_keys: int, decodes: bool) -> Pass:
        """Returns a pass that runs `forward` on any step within these sizes. It leaves the cache as it is.

        A pass that `decodes` is the one run for every token, and is compiled last.
        """

    def compile_eager(self, forward: Forward, max_rows: int, max_keys: int, graphs: bool) -> Pass:
        """Returns a pass that decodes, for a `forward` that takes EagerOps.

        `graphs` allows CUDA graphs, which suit a `forward` that does not read `step`.
        """

    def close(self) -> None:
        """Releases what the kernels hold, such as threads. No pass may run afterwards."""
