"""Prints what `benchmarks.gpu` found, and holds it against the targets."""

from benchmarks import report

LOADS = {
    "single": "one request, tokens/s (share of measured bandwidth)",
    "mixed": "mixed load, tokens/s",
    "long": "long prompt, prompt tokens/s",
}
OURS = "Llama-2-7B:sagegen"
RATIO_TARGETS = [
    ("nf4 / 16-bit, one request", "single", "Llama-2-7B-nf4:sagegen", OURS, 2),
    ("sagegen / a generate() handler, mixed load", "mixed", OURS, "Llama-2-7B:generate", 20),
    ("sagegen / the torch back end, mixed load", "mixed", OURS, "Llama-2-7B:torch", 2),
]


def show(findings, bandwidth):
    """`findings` maps MODEL:CONTENDER to what its job yielded, and to why it `ended` if that was early."""

    def speed(job, load):
        found = findings.get(job, {}).get(load)
        return found if isinstance(found, float) else None

    def share(job, kind):
        return speed(job, "single") and speed(job, "single") * findings[job]["step bytes"] / bandwidth[kind]

    def cell(job, load):
        if not speed(job, load):
            return "-" if job in findings else ""
        return f"{speed(job, load):,.1f}" + (f" ({share(job, 'measured'):.0%})" if load == "single" else "")

    print(
        "Memory bandwidth:", ", ".join(f"{rate / 1e9:,.0f} GB/s {kind}" for kind, rate in bandwidth.items())
    )
    models, contenders = (dict.fromkeys(job.split(":")[part] for job in findings) for part in (0, 1))
    for load, title in LOADS.items():
        rows = [[name, *(cell(f"{model}:{name}", load) for model in models)] for name in contenders]
        report.table([title, *models], rows)

    rows = [_verdict(f"one request / {kind} bandwidth", share(OURS, kind), 0.8, ".1%") for kind in bandwidth]
    for title, load, over, under, target in RATIO_TARGETS:
        top, bottom = speed(over, load), speed(under, load)
        rows.append(_verdict(title, top and bottom and top / bottom, target, ".2f"))
    report.table(["targets for Llama-2-7B", "target", "found", ""], rows)

    print()
    for job, found in findings.items():
        notes = [found[key] for key in ("about", "ended") if key in found]
        notes += [f"{load}: {found[load]}" for load in LOADS if isinstance(found.get(load), str)]
        if notes:
            print(f"- {job}: {'; '.join(notes)}")
        for key in filter(lambda key: key.startswith("profile"), found):
            print(f"\n{job}, {key}\n{found[key]}")


def _verdict(title, found, target, form):
    if found is None:
        return [title, format(target, form), "", "not measured"]
    return [title, format(target, form), format(found, form), "met" if found >= target else "missed"]
