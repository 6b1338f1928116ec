"""The results as Markdown."""

from benchmarks.report import format_number, format_table
from benchmarks.rivals.rows import GATEWAY, GUARANTEES, LEFT_OUT, MACHINE, SYSTEMS
from benchmarks.rivals.verdicts import cells_of, describe, judge, judge_gateway

_REASON_CHARACTERS = 200


def markdown(rows, results, versions):
    systems = [system for system in (*SYSTEMS, MACHINE) if system in results]
    headings = ["Machine's limit" if system == MACHINE else system for system in systems]
    lines = []
    for row in rows:
        best, lead, verdict = judge(row, results)
        cells = [_cell(results, system, row) for system in systems]
        lead = f"{format_number(lead)}x {best}" if lead else ""
        lines.append((row.name, f"{row.title} ({row.unit})", *cells, lead, verdict))
    acks = [(system, versions.get(system, ""), GUARANTEES[system]) for system in systems if system != MACHINE]
    parts = (
        format_table(("Row", "What", *headings, "Lead over the best rival", "Verdict"), lines),
        format_table(("Broker", "Version", "An acknowledged message is"), acks),
        _gateway(rows, results),
        "\n".join(_failures(rows, results, [*systems, GATEWAY])),
    )
    return "\n\n".join(filter(None, parts))


def _gateway(rows, results):
    lines = []
    for row in rows:
        if judged := judge_gateway(row, results):
            ours, theirs, lead, verdict = judged
            figures = _figure(row, ours), _figure(row, theirs), f"{format_number(lead)}x"
            lines.append((row.name, f"{row.title} ({row.unit})", *figures, verdict))
    headings = ("Row", "From RocketMQ's Java client", "mqcluster", "RocketMQ", "Lead", "Verdict")
    return format_table(headings, lines) if lines else ""


def _cell(results, system, row):
    if not (cells := cells_of(results, system, row)):
        return LEFT_OUT.get(system, {}).get(row.job, "not measured")
    return "<br>".join(f"{client}{': ' if client else ''}{_figure(row, cell)}" for client, cell in cells.items())


def _figure(row, cell):
    if isinstance(cell, str):
        return "failed"
    spread = f" ({describe(row, cell.low)} to {describe(row, cell.high)})" if cell.low < cell.high else ""
    return describe(row, cell.median) + spread


def _failures(rows, results, systems):
    for system in systems:
        places = {}
        for row in rows:
            for client, cell in cells_of(results, system, row).items():
                if isinstance(cell, str):
                    reason = cell.removeprefix("failed: ").splitlines()[0][:_REASON_CHARACTERS].replace("`", "'")
                    places.setdefault(reason, []).append(f"{row.name} from {client}" if client else row.name)
        for reason, names in places.items():
            yield f"- {system} failed {', '.join(names)}: `{reason}`"
