"""One step of every beam search in the batch, with the same results as transformers'."""

from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sagegen.engine.logits_processors import only_bans, process_logits
from sagegen.engine.outputs import OutputProcessor, Ranked, download_logprobs, no_token_left, not_finite
from sagegen.engine.sampler import TopScores, kept_probabilities
from sagegen.engine.sequence import GenerationOptions, Request, Sampling, Sequence
from sagegen.kernels.transfer import Download, upload


class BeamStep:
    """Finds each beam's best tokens on the device. Once they are downloaded, `advance` makes new beams."""

    def __init__(self, requests: list[Request], scores: Tensor, download: Download, top: TopScores) -> None:
        """`scores` has the log-probabilities of each of their sequences in turn, and is changed."""
        self.requests = requests
        ends = accumulate(len(request.sequences) for request in requests)
        self._rows = {
            one: slice(end - len(one.sequences), end) for one, end in zip(requests, ends, strict=True)
        }
        self._spoiled = cache(download.add(scores[:, 0].isnan()))
        shown = {one: scores[rows].clone() for one, rows in self._rows.items() if _needs_raw_scores(one)}
        self._dead_ends = process_logits(
            scores, [(one.options, beam) for one in requests for beam in one.sequences]
        )

        keys = scores.clone() if any(one.options.sampling for one in requests) else scores
        for request, rows in self._rows.items():
            if (
                sampling := request.options.sampling
            ):  # the largest after Gumbel noise are a sample, none twice
                scores[rows] = _filtered(scores[rows], sampling, _spares(request.options))
                keys[rows] = scores[rows] + upload(_gumbel_noise(request, scores.shape[1]), scores.device)
        # Enough candidates to fill the beams beside every end token.
        self._wanted = np.array([[_spares(one.options) * one.options.beams] for one in requests])
        best, tokens = top(keys, min(int(self._wanted.max()), keys.shape[1]))
        self._columns = [download.add(column) for column in (best, scores.gather(1, tokens), tokens)]
        self._ranked = {}
        for request, logprobs in shown.items():
            own = tokens[self._rows[request]]
            places = torch.arange(own.numel(), device=own.device) // own.shape[1]
            count = request.options.top_tokens
            self._ranked[request] = download_logprobs(download, logprobs, places, own.flatten(), count)

    @cached_property
    def _winners(self) -> dict[Request, list[list[Any]]]:
        """Ranks all the requests' candidates at once. Each request's that go on or finish, the best first."""
        requests, options = self.requests, [request.options for request in self.requests]
        counts = np.array([[len(request.sequences)] for request in requests])
        before = np.array([[beam.score] for request in requests for beam in request.sequences], np.float32)
        keys, scores, tokens = (np.array(column(), np.float32) for column in self._columns)
        table = np.full((4, len(requests), counts.max(), keys.shape[1]), -np.inf, np.float32)
        table[:, np.arange(counts.max()) < counts] = keys + before, scores + before, scores, tokens
        table, each = table.reshape(4, len(requests), -1), np.arange(len(requests))[:, None]

        places = np.argsort(-table[0], kind="stable")[:, : self._wanted.max()]
        ranks = np.arange(places.shape[1])
        # Sampled beams are drawn by their keys, and then ranked by their totals.
        totals = np.where(ranks < self._wanted, table[1, each, places], -np.inf)
        places = places[each, np.argsort(-totals, kind="stable")]
        _, totals, scores, tokens = table[:, each, places]

        enders = zip_longest(*((-1, *one.end_tokens, *one.stop_tokens) for one in options), fillvalue=-1)
        ends = (tokens == np.array([*enders])[:, :, None]).any(0)
        beams, has_stops = np.array([(one.beams, bool(one.stops)) for one in options]).T[:, :, None]
        # Only its text shows that a beam has met a stop string, so such a search keeps its spares.
        wins = np.where(ends, ranks < beams, ((~ends).cumsum(1) <= beams) | (has_stops > 0))
        wins &= (ranks < self._wanted) & (totals > -np.inf)
        columns = np.broadcast_arrays(ranks, places, places // keys.shape[1], tokens, totals, scores)
        found = np.stack(columns, 2)
        return {request: found[n, wins[n]].tolist() for n, request in enumerate(requests)}

    def advance(
        self, request: Request, outputs: OutputProcessor, now: float
    ) -> list[tuple[Sequence, Sequence]]:
        """Returns the next beams, each after its parent or itself; none when the search has ended."""
        # The winners are read first, while no request of the step has failed and lost its sequences.
        winners, rows, options = self._winners[request], self._rows[request], request.options
        if any(self._spoiled()[rows]):
            raise not_finite()
        ranked = self._ranked[request]() if request in self._ranked else None

        following: list[tuple[Sequence, Sequence]] = []
        last_children = {row: rank for rank, _, row, *_ in winners}
        for rank, place, row, token, total, score in winners:
            parent = request.sequences[int(row)]
            beam = parent if rank == last_children[row] else parent.branch()
            beam.score = total
            own: Ranked = ranked[int(place)] if ranked else (score, [], [])
            outputs.append(request, beam, int(token), own if options.logprobs else None, now)
            if beam.finish_reason and rank < options.beams:
                request.finished_beams.append(beam)
            elif not beam.finish_reason:
                following.append((parent, beam))
                if len(following) == options.beams:
                    break

        finished = request.finished_beams = _ranked(options, request.finished_beams)
        if following and not _is_settled(options, finished, following[0][1]):
            return following
        if not finished:
            dead_ends = (self._dead_ends.get(row) for row in range(rows.start, rows.stop))
            raise next(filter(None, dead_ends), no_token_left())
        return []


def best_beams(request: Request, cut: list[Sequence], outputs: OutputProcessor) -> list[Sequence]:
    """The sequences to return, from the finished beams and those that were `cut` short."""
    best = _ranked(request.options, request.finished_beams + cut)
    best = [outputs.spelled(request, beam) for beam in best[: request.options.sequences]]
    return [replace(best[min(n, len(best) - 1)], index=n) for n in range(request.options.sequences)]


def _ranked(options: GenerationOptions, beams: list[Sequence]) -> list[Sequence]:
    ranked = sorted(beams, key=lambda beam: -beam.score / len(beam.generated) ** options.length_penalty)
    return ranked[: options.beams]


def _needs_raw_scores(request: Request) -> bool:
    """Copying them is costly, and as a rule a chosen token's score is still its log-probability."""
    options = request.options
    changed = options.sampling or not only_bans(options, request.sequences[0])
    return options.logprobs and bool(options.top_tokens or changed)


def _spares(options: GenerationOptions) -> int:
    """The candidates for each beam."""
    return max(2, 1 + len(options.end_tokens))


def _gumbel_noise(request: Request, width: int) -> Tensor:
    chance = request.sequences[0].random
    assert chance is not None
    generator = torch.Generator().manual_seed(chance.getrandbits(63))
    return -torch.empty(len(request.sequences), width).exponential_(generator=generator).log_()


def _filtered(scores: Tensor, sampling: Sampling, min_kept: int) -> Tensor:
    best, tokens = scores.sort(dim=1, descending=True)
    kept = kept_probabilities(best, [sampling] * len(scores), min_kept) > 0
    kept[:, :min_kept] |= sampling.typical_p == 1  # a low temperature rounds their probability to 0
    return torch.empty_like(best).scatter_(
        1, tokens, torch.where(kept, best / sampling.temperature, -torch.inf)
    )


def _is_settled(options: GenerationOptions, finished: list[Sequence], best: Sequence) -> bool:
    if len(finished) < options.beams:
        return False
    if options.early_stopping is True:
        return True
    hopeful = options.early_stopping == "never" and options.length_penalty > 0
    length = options.max_new_tokens if hopeful else len(best.generated)
    worst = finished[-1].score / len(finished[-1].generated) ** options.length_penalty
    return bool(best.score / length**options.length_penalty <= worst)
