"""Comparing mqcluster with the best of its rivals."""

import statistics
from typing import NamedTuple

from benchmarks.figures import Summary
from benchmarks.report import format_number
from benchmarks.rivals.rows import FAILOVER_LIMIT_S, GATEWAY, JOBS, LEFT_OUT, MACHINE, OURS, RIVALS

_GOAL = 2
_NEAR_LIMIT = 0.2
_GATEWAY_FLOOR = 0.5


class Verdict(NamedTuple):
    """How mqcluster compares with the best rival in one row."""

    best: str  # the best rival and its client, of those that were measured
    lead: float | None  # how many times better mqcluster is
    text: str


def cells_of(results, system, row):
    """Return {client: a Summary, or the reason that there is none}."""

    def summarise(client, samples):
        return Summary(client, statistics.median(samples), min(samples), max(samples))

    cells = results.get(system, {}).get(row.job, {})
    return {
        client: cell if isinstance(cell, str) else summarise(client, cell[row.key]) for client, cell in cells.items()
    }


def measured(results, system, row):
    return [cell for cell in cells_of(results, system, row).values() if isinstance(cell, Summary)]


def _lead(row, ours, other):
    return ours.median / other.median if row.more_is_better else other.median / ours.median


def judge_gateway(row, results):
    """Return the gateway's figure, RocketMQ's from the same client, the lead and the verdict, if both were measured."""
    ours, theirs = (cells_of(results, system, row).get("Java") for system in (GATEWAY, "RocketMQ"))
    if not (isinstance(ours, Summary) and isinstance(theirs, Summary)):
        return None
    lead = _lead(row, ours, theirs)
    return (
        ours,
        theirs,
        lead,
        "meets goal" if lead >= _GOAL else "meets floor" if lead >= _GATEWAY_FLOOR else "MISSES FLOOR",
    )


def judge(row, results):
    """A target is met only if every rival that it concerns was measured, with each of its clients."""
    if not (ours := measured(results, OURS, row)):
        return Verdict("", None, "not measured")

    def lead_over(other):
        return _lead(row, ours[0], other)

    def complete(systems):
        return all(0 < len(measured(results, each, row)) == len(cells_of(results, each, row)) for each in systems)

    rivals = [system for system in RIVALS if row.job not in LEFT_OUT.get(system, ())]
    leads = sorted((lead_over(cell), system, cell.key) for system in rivals for cell in measured(results, system, row))
    lead, *best = leads[0] if leads else (None,)
    verdicts = []
    if row.floor:
        behind = any(each <= 1 for each, system, _ in leads if system in row.floor)
        verdicts.append("MISSES FLOOR" if behind else "meets floor" if complete(row.floor) else "floor not measured")
    if row.has_goal:
        bound = 1 - _NEAR_LIMIT if row.more_is_better else 1 / (1 + _NEAR_LIMIT)
        if complete(rivals) and lead >= _GOAL:
            verdicts.append("meets goal")
        elif any(lead_over(limit) >= bound for limit in measured(results, MACHINE, row)):
            verdicts.append("meets goal: at the machine's limit")
        else:
            verdicts.append("short of goal" if leads and lead < _GOAL else "goal not measured")
    return Verdict(", ".join(filter(None, best)), lead, "; ".join(verdicts))


def describe(row, value):
    """Format a figure of the row."""
    gave_up = JOBS[row.job].verb == "failover" and value == FAILOVER_LIMIT_S * 1000
    return f"{'over ' if gave_up else ''}{format_number(value)}"
