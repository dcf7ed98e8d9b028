"""The engine's record of one prompt, and of each sequence that grows from it."""

import itertools
import random
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from sagegen.engine.ngrams import Phrases
from sagegen.text.detokenizer import Detokenizer
from sagegen.text.grammar import Constraint
from sagegen.types import Event, FinishReason, ReplyFormat, Token

new_id = itertools.count().__next__


@dataclass(frozen=True)
class Sampling:
    seed: int
    temperature: float = 1.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0


@dataclass(frozen=True)
class GenerationOptions:
    """A request's parameters with every default applied. Lengths count new tokens only."""

    max_new_tokens: int = 1
    min_new_tokens: int = 0
    max_time: float | None = None
    end_tokens: tuple[int, ...] = ()
    stop_tokens: tuple[int, ...] = ()  # stop strings that are special tokens, and so have no text to match
    stops: tuple[str, ...] = ()
    sampling: Sampling | None = None  # None is greedy

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biased_tokens: tuple[int, ...] = ()
    biases: tuple[float, ...] = ()
    no_repeat_ngram_size: int = 0
    banned_tokens: tuple[int, ...] = ()
    banned_first_tokens: tuple[int, ...] = ()
    banned_phrases: Phrases = field(default_factory=Phrases)
    forced_first_token: int | None = None
    forced_last_tokens: tuple[int, ...] = ()
    grammar: Constraint | None = None  # at its start, and shared: a sequence advances a fork of it

    sequences: int = 1
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False

    clean_up: bool = False
    logprobs: bool = False
    top_tokens: int = 0

    @property
    def width(self) -> int:
        """The most sequences that run at once."""
        return max(self.beams, self.sequences)


@dataclass(eq=False)
class Sequence:
    tokens: "array[int]"  # the decoder's: the prompt or the start token, then what was generated
    text: Detokenizer
    constraint: Constraint | None = None
    generated: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    index: int = 0  # among the request's returned sequences
    random: "random.Random | None" = None
    uniforms: list[float] = field(default_factory=list)  # drawn from it so far, one for each new token
    pending: Tensor | None = None  # [1]: its next token, chosen on the device and not yet seen here
    score: float = 0.0  # a beam's sum of log-probabilities

    # The scheduler owns these.
    id: int = field(default_factory=new_id)
    computed: int = 0  # how many tokens are in the cache
    block_table: list[int] = field(default_factory=list)
    prefix_hashes: list[bytes] = field(default_factory=list)  # of its full blocks, as far as they were needed
    draft_credit: int = 0

    def branch(self) -> "Sequence":
        """A copy that can go its own way. It holds no blocks until the scheduler forks it."""
        twin = Sequence(**self.__dict__)
        twin.id, twin.block_table, twin.prefix_hashes = new_id(), [], self.prefix_hashes[:]
        twin.tokens, twin.generated, twin.uniforms = self.tokens[:], self.generated[:], self.uniforms[:]
        twin.text, twin.constraint = self.text.fork(), self.constraint and self.constraint.fork()
        return twin

    def supposing(self, token: int) -> "Sequence":
        """What the logits processors would see after a drafted token. It shares the uniform numbers."""
        constraint = self.constraint and self.constraint.fork()
        if constraint:
            constraint.advance(token)
        tokens, generated = self.tokens + array("q", [token]), [*self.generated, Token(token, "")]
        return replace(self, tokens=tokens, generated=generated, constraint=constraint)

    def uniform(self) -> float:
        """The number that picks the next token. Asking again gives the same."""
        while self.random and len(self.uniforms) <= len(self.generated):
            self.uniforms.append(self.random.random())
        return self.uniforms[len(self.generated)] if self.random else 0.0


@dataclass(eq=False)
class Request:
    """Once submitted, only the engine's thread changes this, except for `cancelled`."""

    task: int
    prompt: list[int]
    options: GenerationOptions
    sequences: list[Sequence]  # those still running; at first one, which computes the prompt for all
    emit: Callable[[Event], None]  # called on the engine's thread, so it must not block
    seq2seq: bool = False
    adapter: int = 0
    adapter_serial: int = 0  # tells it from the other adapters that have had its number
    stream: bool = False
    warnings: tuple[str, ...] = ()
    format: ReplyFormat = field(default_factory=ReplyFormat)
    prompt_text: Detokenizer | None = None  # set when the prompt is to be scored
    prefill: list[Token] = field(default_factory=list)  # its first token, and those scored so far
    cancelled: bool = False
    caller: int = field(default_factory=new_id)  # the requests of one call have the same

    # On time.monotonic's clock.
    submitted: float = 0.0
    deadline: float = float("inf")
    admitted: float | None = None
    first_token: float | None = None

    encoder_table: list[int] = field(default_factory=list)  # the block table of its encoder's output
    encoder_hashes: list[bytes] = field(default_factory=list)
    encoded: bool = False
    finished_beams: list[Sequence] = field(default_factory=list)

    @property
    def started(self) -> bool:
        return self.first_token is not None

    @property
    def unscored(self) -> int:
        """How many of the prompt's last tokens still need a log-probability."""
        return len(self.prompt) - len(self.prefill) if self.prompt_text else 0

    def prefill_length(self, sequence: Sequence) -> int:
        """The prompt. After a preemption, all but the last token, which is decoded as usual."""
        return len(sequence.tokens) - self.started

    def prefill_left(self) -> int:
        """The tokens that a running request has to compute before it decodes."""
        encoder = len(self.prompt) if self.seq2seq and not self.encoded else 0
        return encoder + sum(max(self.prefill_length(one) - one.computed, 0) for one in self.sequences)

    def is_late(self, now: float) -> bool:
        limit = self.options.max_time
        return now >= self.deadline or (
            limit is not None and self.admitted is not None and now >= self.admitted + limit
        )
