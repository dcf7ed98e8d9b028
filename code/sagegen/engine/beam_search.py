"""One step of every beam search in the batch, with the same results as transformers'.

The device ranks the candidates and gives each winner its place among the search's sequences. So the next step
can be queued before the host knows which beams go on. Tensors here are [searches, beams] or
[searches, candidates], padded to the widest search.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sagegen.engine.logits_processors import forced_tokens, process_logits
from sagegen.engine.outputs import OutputProcessor, download_logprobs, no_token_left_error, not_finite_error
from sagegen.engine.sampler import SAMPLING, TopScores, kept_probabilities, sampling_record
from sagegen.engine.sequence import GenerationOptions, Request, Sampling, Sequence, TokenLogprobs
from sagegen.kernels.transfer import Download, upload

Fork = Callable[[Sequence, Sequence], None]  # gives the second what the first has in the KV cache


class BeamStep:
    """Chooses the next beams on the device. Once they are downloaded, `advance` makes them."""

    def __init__(self, requests: list[Request], scores: Tensor, download: Download, top: TopScores) -> None:
        """Queues the choice of the next beams, and adds its results to the download.

        `scores` has a row of log-probabilities for each of the requests' sequences in turn, and is changed.
        """
        self.requests = requests
        self._device = scores.device
        self._counts = np.array([len(request.sequences) for request in requests])  # each search's rows
        self._first_rows = self._counts.cumsum() - self._counts
        self._widths = np.array([request.options.beams for request in requests])
        self._width = int(self._widths.max())
        sequences = [beam for request in requests for beam in request.sequences]

        self._read_not_finite = download.add(scores[:, 0].isnan())
        logprobs = scores
        if any(map(_needs_raw_scores, requests)):
            logprobs = scores.clone()
        self._dead_ends = process_logits(scores, sequences)
        parents, tokens, totals = self._rank_candidates(scores, sequences, top)

        # The candidates that matter: the best, which finish if they end, and the winners, which are the best
        # that do not end and so become the next beams.
        is_real = totals > -torch.inf
        ends = self._find_ends(parents, tokens, is_real)
        goes_on = is_real & ~ends
        winners = goes_on.byte().argsort(dim=1, descending=True, stable=True)[:, : self._width]
        self._is_beam = np.arange(self._width) < self._widths[:, None]  # False where a search is padded
        is_beam = upload(self._is_beam, self._device)
        finishes = (is_real & ends)[:, : self._width] & is_beam
        self._wins = goes_on.gather(1, winners) & is_beam  # False where a search has too few winners
        self._parents = parents.gather(1, winners)
        self._tokens = tokens.gather(1, winners)
        self._places = _place_winners(self._parents, self._wins)

        # The host gets the best candidates, and then the winners.
        parents = torch.cat([parents[:, : self._width], self._parents], 1)
        tokens = torch.cat([tokens[:, : self._width], self._tokens], 1)
        totals = torch.cat([totals[:, : self._width], totals.gather(1, winners)], 1)
        columns = finishes, self._wins, self._places, parents, tokens, totals  # `advance` unpacks these
        self._read_columns = [download.add(column) for column in columns]
        self._read_logprobs = None
        if any(request.options.logprobs for request in requests):
            self._read_logprobs = self._download_logprobs(download, logprobs, parents, tokens)

    def pending(self) -> tuple[Tensor, Tensor]:
        """Returns each beam's next token and the offset to its parent, on the device, for a `Pending`."""
        tokens = torch.empty_like(self._tokens).scatter_(1, self._places, self._tokens)
        distances = (self._parents - self._places) * self._wins
        parents = torch.empty_like(distances).scatter_(1, self._places, distances)
        real = upload(self._is_beam.ravel().nonzero()[0], self._device)
        return tokens.take(real), parents.take(real)

    def advance(self, number: int, outputs: OutputProcessor, fork: Fork, now: float) -> list[Sequence]:
        """Appends a token to each beam of search `number`. Returns those that go on, best first, if any.

        The request has as many sequences as beams by now, and the first are those that were scored.
        """
        request = self.requests[number]
        beams = request.sequences
        is_not_finite, logprobs, results = self._results
        rows, finishes, wins, places, parents, tokens, totals = results[number]
        if any(is_not_finite[rows.start : rows.stop]):
            raise not_finite_error()

        # `parents`, `tokens` and `totals` list the best candidates, and then from `_width` on the winners.
        # Every copy of a parent is made before the parent gets its own token.
        chosen: list[tuple[int, Sequence]] = []
        if any(finishes):
            chosen += [(rank, beams[parents[rank]].branch()) for rank, ends in enumerate(finishes) if ends]
        for candidate, place in enumerate(places[: sum(wins)], self._width):
            beam = beams[place]
            if place != parents[candidate]:
                beam.copy_history(beams[parents[candidate]])
                fork(beams[parents[candidate]], beam)
            chosen.append((candidate, beam))

        continuing: list[Sequence] = []
        finished: list[Sequence] = []
        for candidate, beam in chosen:
            beam.score = totals[candidate]
            outputs.append(beam, tokens[candidate], logprobs[number * len(tokens) + candidate], now)
            if beam.finish_reason:
                finished.append(beam)
            else:
                continuing.append(beam)
        if finished:
            request.finished_beams = _rank_beams(request.options, request.finished_beams + finished)
        if continuing and not _is_settled(request.options, request.finished_beams, continuing[0]):
            return continuing
        if not request.finished_beams:
            errors = [self._dead_ends[row] for row in rows if row in self._dead_ends]
            if errors:
                raise errors[0]
            raise no_token_left_error()
        return []

    @cached_property
    def _results(self) -> tuple[list[bool], list[TokenLogprobs | None], list[tuple[Any, ...]]]:
        """Waits for the download, and returns it as lists.

        They are: whether each row is not finite, the candidates' log-probabilities, and each search's rows
        and columns.
        """
        rows = map(range, self._first_rows.tolist(), (self._first_rows + self._counts).tolist())
        results = list(zip(rows, *(read() for read in self._read_columns), strict=True))
        logprobs: list[TokenLogprobs | None] = [None] * (2 * self._width * len(self.requests))
        if self._read_logprobs:
            logprobs = [*self._read_logprobs()]
        return self._read_not_finite(), logprobs, results

    def _rank_candidates(
        self, scores: Tensor, sequences: list[Sequence], top: TopScores
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each search's candidates, best first: their parents' places, tokens and total scores."""
        sampled = [number for number, request in enumerate(self.requests) if request.options.sampling]
        self._filter_and_renormalize(scores)
        keys = scores.clone() if sampled else scores
        for number in sampled:  # the largest after Gumbel noise are a sample, none twice
            noise = _gumbel_noise(self.requests[number], scores.shape[1])
            keys[self._rows_of(number)] += upload(noise, self._device)

        # Enough candidates to fill the beams beside every end token.
        num_wanted = self._widths * [_candidates_per_beam(request.options) for request in self.requests]
        max_wanted = int(num_wanted.max())
        best, tokens = top(keys, min(max_wanted, keys.shape[1]))

        # A place with no beam repeats its search's last row, with a score that no candidate of it survives.
        places = np.arange(self._width)
        row_numbers = self._first_rows[:, None] + np.minimum(places, self._counts[:, None] - 1)
        beam_scores = np.array([beam.score for beam in sequences], np.float32)[row_numbers]
        beam_scores[places >= self._counts[:, None]] = -np.inf
        rows = upload(row_numbers, self._device)
        parent_scores = upload(beam_scores[:, :, None], self._device)

        totals, order = (best[rows] + parent_scores).flatten(1).sort(dim=1, descending=True, stable=True)
        totals = totals[:, :max_wanted]
        order = order[:, :max_wanted]
        if sampled:
            totals = (scores.gather(1, tokens)[rows] + parent_scores).flatten(1).gather(1, order)
        if num_wanted.min() < max_wanted:
            unwanted = np.arange(order.shape[1]) >= num_wanted[:, None]
            totals = totals.masked_fill(upload(unwanted, self._device), -torch.inf)
        if sampled:  # they are drawn by their keys, and then ranked by their totals
            totals, by_total = totals.sort(dim=1, descending=True, stable=True)
            order = order.gather(1, by_total)
        return order // tokens.shape[1], tokens[rows].flatten(1).gather(1, order), totals

    def _download_logprobs(
        self, download: Download, logprobs: Tensor, parents: Tensor, tokens: Tensor
    ) -> Callable[[], list[TokenLogprobs]]:
        """Adds these candidates' log-probabilities to the download. Returns a function that reads them."""
        last_rows = upload(self._first_rows + self._counts - 1, self._device)
        rows = (upload(self._first_rows, self._device)[:, None] + parents).minimum(last_rows[:, None])
        num_top = max(request.options.top_tokens for request in self.requests)
        return download_logprobs(download, logprobs, rows.flatten(), tokens.flatten(), num_top)

    def _filter_and_renormalize(self, scores: Tensor) -> None:
        """Applies each search's sampling filters and `renormalize` to its rows of the scores, in place."""
        for number, request in enumerate(self.requests):
            options = request.options
            if options.sampling:
                rows = scores[self._rows_of(number)]
                rows.copy_(_filter_scores(rows, options.sampling, _candidates_per_beam(options)))
            if options.renormalize:
                rows = scores[self._rows_of(number)]
                rows -= rows.logsumexp(1, keepdim=True).nan_to_num(neginf=0.0)  # a row may have no token left

    def _rows_of(self, number: int) -> slice:
        """Returns the rows of the scores that belong to search `number`."""
        return slice(self._first_rows[number], self._first_rows[number] + self._counts[number])

    def _find_ends(self, parents: Tensor, tokens: Tensor, is_real: Tensor) -> Tensor:
        """Returns a mask of the candidates that end their sequence, with a token or with a stop string."""
        sorted_ends = [sorted(request.options.last_tokens) for request in self.requests]
        width = 1 + max(map(len, sorted_ends))
        padding = np.iinfo(np.int64).max  # above every token, so each search stays inside its row
        padded_ends = [row + [padding] * (width - len(row)) for row in sorted_ends]
        last_tokens = upload(np.array(padded_ends), self._device)
        ends = last_tokens.gather(1, torch.searchsorted(last_tokens, tokens)) == tokens
        if not any(request.options.stops for request in self.requests):
            return ends

        # Only the host can read text, so such a step waits for its candidates.
        download = Download()
        read = download.add(torch.stack([parents, tokens, is_real & ~ends], 2))
        download.start()
        stopped = np.zeros(ends.shape, bool)
        for number, (request, candidates) in enumerate(zip(self.requests, read(), strict=True)):
            if request.options.stops:
                stopped[number, _ranks_meeting_stop_strings(request, candidates)] = True
        return ends | upload(stopped, self._device)


def _place_winners(parents: Tensor, wins: Tensor) -> Tensor:
    """Returns each winner's place among the beams: its parent's if it is the best child, or a vacant one.

    So most beams stay where their KV cache is. Winners come first, and the losers take the places left over.
    """
    are_siblings = parents[:, :, None] == parents[:, None, :]
    stays = wins & ~are_siblings.tril(-1).any(2)
    num_heirs = torch.zeros_like(parents).scatter_add_(1, parents, stays.long())
    vacant = num_heirs.argsort(dim=1, stable=True)
    num_moved = (~stays).cumsum(1)
    return torch.where(stays, parents, vacant.gather(1, (num_moved - 1).clamp_min(0)))


def _ranks_meeting_stop_strings(request: Request, candidates: list[list[int]]) -> list[int]:
    """Returns the ranks of the candidates that complete a stop string.

    Each candidate is a parent, a token, and whether it could go on. It stops looking once enough others have
    been found to fill the beams.
    """
    ranks = []
    num_going_on = 0
    for rank, (parent, token, is_open) in enumerate(candidates):
        if num_going_on == request.options.beams:
            break
        if not is_open:
            continue
        detokenizer = request.sequences[parent].detokenizer
        assert detokenizer
        trial = detokenizer.fork()
        trial.add(token, last=False)
        if trial.stopped:
            ranks.append(rank)
        else:
            num_going_on += 1
    return ranks


def best_beams(request: Request, cut: list[Sequence]) -> list[Sequence]:
    """Returns a search's answers: the best of its finished beams and of those that were `cut` short.

    It empties `request.finished_beams`, and repeats the last beam if there are too few.
    """
    best = _rank_beams(request.options, request.finished_beams + cut)
    request.finished_beams = []
    return [best[min(index, len(best) - 1)] for index in range(request.options.sequences)]


def _rank_beams(options: GenerationOptions, beams: list[Sequence]) -> list[Sequence]:
    """Returns the best `options.beams` of these beams, by their score under the length penalty."""
    ranked = sorted(beams, key=lambda beam: -beam.score / beam.num_generated**options.length_penalty)
    return ranked[: options.beams]


def _needs_raw_scores(request: Request) -> bool:
    """Returns whether the request's log-probabilities need a copy of the scores from before the processors.

    As a rule they do not, since a token that is chosen has kept its score.
    """
    options = request.options
    if not options.logprobs:
        return False
    if options.top_tokens or options.sampling or options.penalizes or options.renormalize:
        return True
    return bool(forced_tokens(options, request.sequences[0]))


def _candidates_per_beam(options: GenerationOptions) -> int:
    """Returns how many candidates a beam needs, to go on even if every end token is among them."""
    return max(2, 1 + len(options.end_tokens))


def _gumbel_noise(request: Request, vocabulary_size: int) -> Tensor:
    """Returns Gumbel noise [beams, vocabulary], drawn with the request's own random numbers."""
    rng = request.sequences[0].random
    assert rng is not None
    generator = torch.Generator().manual_seed(rng.getrandbits(63))
    return -torch.empty(len(request.sequences), vocabulary_size).exponential_(generator=generator).log_()


def _filter_scores(scores: Tensor, sampling: Sampling, min_kept: int) -> Tensor:
    """Returns the scores divided by the temperature, with -inf for the tokens that the filters drop."""
    best, tokens = scores.sort(dim=1, descending=True)
    samplings = np.array([sampling_record(sampling)] * len(scores), SAMPLING)
    kept = kept_probabilities(best, samplings, min_kept) > 0
    kept[:, :min_kept] |= sampling.typical_p == 1  # a low temperature rounds their probability to 0
    return torch.empty_like(best).scatter_(
        1, tokens, torch.where(kept, best / sampling.temperature, -torch.inf)
    )


def _is_settled(options: GenerationOptions, finished: list[Sequence], best: Sequence) -> bool:
    """Returns whether early stopping ends the search, although its `best` running beam could go on."""
    if len(finished) < options.beams:
        return False
    if options.early_stopping is True:
        return True
    length = best.num_generated
    if options.early_stopping == "never" and options.length_penalty > 0:
        length = options.max_new_tokens  # at which its score would be highest
    worst_score = finished[-1].score / finished[-1].num_generated ** options.length_penalty
    return bool(best.score / length**options.length_penalty <= worst_score)
