"""A load test as a picture: throughput, time to first token and latency against the number of clients."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sagegen import disk
from sagegen_deploy.bench import BenchError
from sagegen_deploy.bench.report import Report
from sagegen_deploy.bench.sweep import Percentiles

_FORMATS = (".png", ".svg", ".pdf")
_BLUE = "#1f6fb4"
_ORANGE = "#d9730d"
_RED = "#b3261e"


def check_destination(path: Path) -> None:
    """Refuses a path that `draw` cannot write, before the test takes minutes and perhaps money."""
    if path.suffix.lower() not in _FORMATS:
        raise BenchError(f"--plot takes a file that ends in {', '.join(_FORMATS)}; got {path}.")
    if not path.parent.is_dir():
        raise BenchError(f"--plot cannot write {path}: the folder {path.parent} does not exist.")


def draw(report: Report, path: Path) -> None:
    """Writes the report's three plots to `path`, in the format that its suffix names."""
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    figure.suptitle(f"{report.target}: {report.workload}", parse_math=False)
    panels = figure.subplots(1, 3)
    throughput, first_token, latency = panels
    clients = [level.concurrency for level in report.levels]

    _plot_throughput(throughput, report)
    _plot_times(first_token, clients, [level.first_token_seconds for level in report.levels])
    if report.streams:
        first_token.set_title("Time to first token")
    else:
        first_token.set_title("Time to first token\n(not streamed: the whole answer)")
    _plot_times(latency, clients, [level.latency_seconds for level in report.levels])
    latency.set_title("Latency of a whole request")
    for panel in panels:
        panel.set_xscale("log", base=2)
        panel.set_xticks(clients, labels=map(str, clients))
        panel.minorticks_off()
        panel.set_xlim(clients[0] / 1.4, clients[-1] * 1.4)
        panel.set_ylim(0, panel.get_ylim()[1] * 1.15)
        panel.set_xlabel("concurrent clients")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    with disk.replacing(path) as draft:
        figure.savefig(draft, dpi=130)


def _plot_throughput(panel: Axes, report: Report) -> None:
    """Plots tokens a second against the clients, and labels each point with its cost and its failures."""
    clients = [level.concurrency for level in report.levels]
    panel.plot(clients, [level.tokens_per_second for level in report.levels], "o-", color=_BLUE)
    panel.set_ylabel("generated tokens a second")
    if report.hourly_price is None:
        panel.set_title("Throughput")
    else:
        panel.set_title("Throughput, with the cost of 1M tokens")
    for level in report.levels:
        point = (level.concurrency, level.tokens_per_second)
        if level.cost_per_million_tokens is not None:
            _label_point(panel, _format_cost(level.cost_per_million_tokens), point, rise=8, color=_BLUE)
        if level.failures:
            _label_point(panel, f"{level.num_failures:,} failed", point, rise=-16, color=_RED)


def _format_cost(cost: float) -> str:
    """Returns a cost to three significant digits, or as a whole number from 1,000 on."""
    if cost < 1000:
        return f"{cost:#.3g}".rstrip(".")
    return f"{cost:,.0f}"


def _label_point(panel: Axes, text: str, point: tuple[int, float], *, rise: int, color: str) -> None:
    """Writes `text` above a point, by `rise` typographic points. A negative rise puts it below."""
    label = panel.annotate(text, point, (0, rise), textcoords="offset points", ha="center", color=color)
    label.set(fontsize=9, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})  # over the line


def _plot_times(panel: Axes, clients: list[int], times: list[Percentiles | None]) -> None:
    """Plots the median and the 99th percentile against the clients. A level with no answer is a gap."""
    for name, style, color in (("p99", "s--", _ORANGE), ("p50", "o-", _BLUE)):
        seconds = [getattr(percentiles, name, math.nan) for percentiles in times]
        panel.plot(clients, seconds, style, color=color, label=name)
    panel.set_ylabel("seconds")
    panel.legend(frameon=False, loc="upper left")
