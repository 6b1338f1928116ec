"""The HTML report: one file, with no script and nothing to fetch."""

from html import escape

from faultsuite.plot import COLOURS, plot
from faultsuite.summary import SHOWN_VIOLATIONS

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2329; max-width: 1140px; margin: 2em auto; padding: 0 1em }
h1 { color: white; padding: .5em .7em; border-radius: 6px; font-size: 1.5em }
h1.valid { background: #23743b } h1.invalid { background: #b3261e }
.plot { overflow-x: auto } .tables { display: flex; flex-wrap: wrap; gap: 0 3em; align-items: start }
table { border-collapse: collapse; margin: 1em 0 } li { overflow-wrap: anywhere }
th, td { padding: .15em .6em; border-bottom: 1px solid #dde1e5; text-align: left }
.tables :is(th, td):not(:first-child) { text-align: right; font-variant-numeric: tabular-nums }
svg text { font-size: 11px; fill: #444c55 } .grid { stroke: #d3d8dd } .fault { fill: #6b5b95; opacity: .13 }
.dots { stroke-width: 2.5; stroke-linecap: round; opacity: .7 }
"""


def _table(rows):
    head, *body = rows
    lines = [_row("th", head), *(_row("td", row) for row in body)]
    return f"<table>{''.join(lines)}</table>"


def _row(tag, cells):
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _violations(summary):
    for checker, found in summary.violations.items():
        if found:
            items = "".join(f"<li>{escape(violation)}</li>" for violation in found[:SHOWN_VIOLATIONS])
            yield f"<h2>{escape(checker)} ({len(found):,})</h2><ul>{items}</ul>"


def write_report(path, summary, history):
    plan = summary.plan
    origin = history.ops[0].start
    settings = f"Seed {plan['seed']}, workloads {', '.join(plan['workloads'])}, nemesis {', '.join(plan['nemeses'])}"
    broken = f", broken on purpose by {plan['breakage']}" if plan["breakage"] else ""
    legend = " ".join(f'<span style="color: {colour}">● {outcome}</span>' for outcome, colour in COLOURS.items())
    checkers = [(name, f"{len(found):,}") for name, found in summary.violations.items()]
    faults = [(f"{fault.start - origin:.1f}", fault.kind, fault.description) for fault in history.faults]
    path.write_text(
        f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(summary.headline)}</title><style>{_STYLE}</style>
<h1 class="{"valid" if summary.valid else "invalid"}">{escape(summary.headline)}</h1>
<p>{escape(settings + broken)}; {summary.seconds:.0f} s.
Beside this page are <a href="summary.json">summary.json</a>, with every violation, and
<a href="history.jsonl">history.jsonl</a>.</p>
{"".join(_violations(summary))}
<h2>Latency and throughput</h2>
<p>Writes: {legend}. Faults are shaded, darker where they overlap; point at one for its details.</p>
<div class="plot">{plot(history)}</div>
<h2>Figures</h2>
<div class="tables">{_table([("Checker", "Violations"), *checkers])}
{"".join(map(_table, summary.tables()))}</div>
<h2>Faults in order</h2>{_table([("At (s)", "Fault", "Details"), *faults])}
</html>
""",
        encoding="utf-8",
    )
