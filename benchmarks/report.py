"""The results, as a Markdown table and as JSON."""

import os
import platform

from benchmarks.bench import GB
from benchmarks.figures import summarise, verdict

_HEADINGS = ("Row", "What", "mqcluster", "Reference", "Ratio", "Floor", "Goal", "Verdict")


def describe_machine():
    memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (
        f"{os.cpu_count()} cores, {memory_bytes / GB:.0f} GB, {platform.system()} {platform.release()}, "
        f"Python {platform.python_version()}"
    )


def describe_run(runs, scale):
    warning = "" if scale == 1 else f" At scale {scale:g}, the figures and verdicts are not those of a full run."
    return f"{describe_machine()}. Medians (lowest to highest); runs: {runs}.{warning}"


def markdown(rows, samples):
    lines = []
    for row in rows:
        ours, reference, ratio, judged = _judge(row, samples)
        figures = format_figure(row, row.ours, ours), format_figure(row, row.reference, reference)
        targets = _target(row, row.floor), _target(row, row.goal)
        lines.append(
            (row.name, row.title, *figures, "" if ratio is None else f"{format_number(ratio)}x", *targets, judged)
        )
    return format_table(_HEADINGS, lines)


def format_table(headings, lines):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *lines))


def document(rows, samples):
    """Return the rows, and every sample of every measurement, the slower ways included."""
    results = []
    for row in rows:
        ours, reference, ratio, judged = _judge(row, samples)
        parts = {"ours": ours, "reference": reference, "floor": row.floor, "goal": row.goal}
        fields = {name: part and part._asdict() for name, part in parts.items()}
        results.append({"name": row.name, "unit": row.unit, **fields, "ratio": ratio, "verdict": judged})
    return {"rows": results, "samples": {str(measurement): by_key for measurement, by_key in samples.items()}}


def _judge(row, samples):
    ours = summarise(row, row.ours, samples)
    reference = summarise(row, row.reference, samples)
    ratio = ours.median / reference.median if ours and reference else None
    return ours, reference, ratio, verdict(row, ours, reference)


def format_number(value):
    return f"{float(f'{value:.3g}'):,.10g}"


def format_figure(row, figure, summary):
    if summary is None:
        return "not measured" if figure else ""
    label = ", ".join(filter(None, (figure.label, None if figure.key else summary.key)))
    spread = f" ({format_number(summary.low)} to {format_number(summary.high)})" if summary.low < summary.high else ""
    return f"{label}{': ' if label else ''}{format_number(summary.median)} {row.unit}{spread}"


def _target(row, target):
    if target is None:
        return ""
    terms = (target.times and f"{target.times:g}x", target.plus and f"{target.plus:,g} {row.unit}")
    return ("≥ " if row.more_is_better else "≤ ") + (" + ".join(filter(None, terms)) or "0")
