"""Writes up what `benchmarks.gpu` found, and holds it against the targets.

Findings map each job, MODEL:KIND, to what it yielded. Under a load's name that is tokens a second, a
`Served`, or the reason why there is no figure. Under "ended" is the reason why the job ended early.
"""

from dataclasses import dataclass

from benchmarks.report import markdown

LOADS = {
    "single": "one request, tokens/s (share of measured bandwidth)",
    "mixed": "mixed load, tokens/s",
    "long": "long prompt, prompt tokens/s",
}
SERVER_LOADS = ("streamed", "whole", "top_p")
LLAMA = "Llama-2-7B:sagegen"


@dataclass(frozen=True)
class Machine:
    name: str
    device: str
    dtype: str
    bandwidth: dict  # bytes a second: "measured" and, where torch knows it, "rated"


@dataclass(frozen=True)
class Served:
    """The figures of one load through the server."""

    clients: int
    tokens_per_second: float
    busy: float | None  # the share of the time in which the GPU ran a kernel
    server_seconds: float  # of CPU, for each token
    clients_share: float  # of one core; near 1, the clients are the limit


@dataclass(frozen=True)
class Section:
    """Text for the report, under the key of its finding as a title."""

    text: str


def errors(found):
    """A line for each of a job's loads that failed."""
    return [f"{load}: {found[load]}" for load in (*LOADS, *SERVER_LOADS) if isinstance(found.get(load), str)]


def render(findings, machine):
    """The report in Markdown. Figures and targets come last, where the end of a log shows them."""
    parts = []
    notes = []
    for job, found in findings.items():
        for title, section in found.items():
            if isinstance(section, Section):
                parts.append(f"## {job}, {title}\n\n{section.text}")
        remarks = [found[key] for key in ("about", "ended") if key in found] + errors(found)
        if remarks:
            notes.append(f"- {job}: {'; '.join(remarks)}")

    heading = f"## {machine.name}"
    if machine.device == "cpu":
        heading += "; tiny shapes, so the figures mean nothing"
    rates = ", ".join(f"{rate / 1e9:,.0f} GB/s {kind}" for kind, rate in machine.bandwidth.items())
    parts += [heading, f"Memory bandwidth: {rates}", "\n".join(notes)]
    if not all(job.endswith(":profile") for job in findings):
        parts += [_load_table(findings, load, machine) for load in LOADS]
        parts += [_server_table(findings), _targets_table(findings, machine)]
    return "\n\n".join(filter(None, parts))


def _speed(findings, job, load):
    found = findings.get(job, {}).get(load)
    return found if isinstance(found, float) else None


def _share_of_bandwidth(findings, job, bandwidth):
    speed = _speed(findings, job, "single")
    return speed and speed * findings[job]["step bytes"] / bandwidth


def _load_table(findings, load, machine):
    """Contenders by models, for the jobs that reached this load."""
    cells = {}
    for job, found in findings.items():
        if load not in found:
            continue
        speed = _speed(findings, job, load)
        if speed is None:
            cells[job] = "failed"
        elif load == "single":
            share = _share_of_bandwidth(findings, job, machine.bandwidth["measured"])
            cells[job] = f"{speed:,.1f} ({share:.0%})"
        else:
            cells[job] = f"{speed:,.1f}"
    if not cells:
        return None
    models = dict.fromkeys(job.split(":")[0] for job in cells)
    contenders = dict.fromkeys(job.split(":")[1] for job in cells)
    rows = [[name, *(cells.get(f"{model}:{name}", "") for model in models)] for name in contenders]
    return markdown([LOADS[load], *models], rows)


def _server_table(findings):
    rows = []
    for job, found in findings.items():
        for load, served in found.items():
            if isinstance(served, Served):
                busy = "" if served.busy is None else f"{served.busy:.0%}"
                speed = f"{served.tokens_per_second:,.0f}"
                costs = [f"{served.server_seconds * 1e6:,.0f} µs", f"{served.clients_share:.0%}"]
                rows.append([job.split(":")[0], load, served.clients, speed, busy, *costs])
    if not rows:
        return None
    header = ["through the server", "load", "clients", "tokens/s", "GPU busy"]
    return markdown([*header, "server's CPU a token", "clients' share of a core"], rows)


def _targets_table(findings, machine):
    def ratio(load, job, other_job):
        speed = _speed(findings, job, load)
        other_speed = _speed(findings, other_job, load)
        return speed and other_speed and speed / other_speed

    streamed = findings.get("flan-t5-base:server", {}).get("streamed")
    busy = streamed.busy if isinstance(streamed, Served) else None
    nf4 = ratio("single", "Llama-2-7B-nf4:sagegen", LLAMA)
    mixed = ratio("mixed", LLAMA, "Llama-2-7B:generate")
    rows = []
    for kind, bandwidth in machine.bandwidth.items():
        share = _share_of_bandwidth(findings, LLAMA, bandwidth)
        rows.append(_verdict(f"Llama-2-7B, one request / {kind} bandwidth", share, 0.85, ".1%"))
    rows.append(_verdict("Llama-2-7B, one request, nf4 / 16-bit", nf4, 2, ".2f"))
    rows.append(_verdict("flan-t5-base, 256 streaming clients, GPU busy", busy, 0.85, ".1%"))
    rows.append(_verdict("Llama-2-7B, mixed load, sagegen / a generate() handler", mixed, 30, ".2f"))
    return markdown(["targets", "target", "found", ""], rows)


def _verdict(title, found, target, form):
    if found is None:
        return [title, format(target, form), "", "not measured"]
    return [title, format(target, form), format(found, form), "met" if found >= target else "missed"]
