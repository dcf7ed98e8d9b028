"""A load test's figures, with what a reader must know to trust them."""

from dataclasses import dataclass

from rich import box
from rich.table import Table

from sagegen_deploy.bench.sweep import Level, Percentiles

_MAX_MESSAGES = 3


@dataclass(frozen=True)
class Report:
    """The result of a load test: one Level for each number of clients."""

    target: str
    workload: str
    streams: bool
    hourly_price: float | None
    levels: list[Level]

    def table(self) -> Table:
        """Returns the figures as a table, with a row for each number of clients."""
        first_token = "first token" if self.streams else "first token*"
        headers = ["clients", "ok", "failed", "tokens/s"]
        headers += [f"{first_token}\np50", "\np99", "latency\np50", "\np99"]
        if self.hourly_price is not None:
            headers.append("cost per\n1M tokens")
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for header in headers:
            table.add_column(header, justify="right", no_wrap=True)
        for level in self.levels:
            cells = [
                f"{level.concurrency}",
                f"{level.requests:,}",
                f"{level.num_failures:,}",
                f"{level.tokens_per_second:,.1f}",
                *_time_cells(level.first_token_seconds),
                *_time_cells(level.latency_seconds),
            ]
            if self.hourly_price is not None:
                cells.append(_cost_cell(level.cost_per_million_tokens))
            table.add_row(*cells)
        return table

    def notes(self) -> list[str]:
        """Returns the sentences that qualify the figures, and each level's commonest failures."""
        notes = []
        if not self.streams:
            notes.append(
                "* Each answer's tokens arrived together, so the time to the first token is the time to "
                "the whole answer. The toolkit cannot stream; `sagegen deploy --server sagegen` can."
            )
        if any(0 < level.requests < 100 for level in self.levels):
            notes.append("Where fewer than 100 requests were answered, p99 is the slowest of them.")
        for level in self.levels:
            for message, count in list(level.failures.items())[:_MAX_MESSAGES]:
                notes.append(f"With {level.concurrency} clients, {count:,} failed: {message}")
        return notes


def _time_cells(times: Percentiles | None) -> list[str]:
    """Returns the cells for p50 and p99 in milliseconds, or dashes if no request was answered."""
    if times is None:
        return ["-", "-"]
    return [f"{seconds * 1000:,.0f} ms" for seconds in (times.p50, times.p99)]


def _cost_cell(cost: float | None) -> str:
    """Returns the cell for the cost of a million tokens, or a dash if no token was generated."""
    if cost is None:
        return "-"
    if cost >= 1:
        return f"{cost:,.2f}"
    return f"{cost:,.3f}"
