"""A run's verdict and figures, as data and as text."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass

from faultsuite.checkers.stalls import pauses
from faultsuite.history import OUTCOMES

SHOWN_VIOLATIONS = 5


@dataclass
class Summary:
    """Whether a run was valid, what was violated, and its figures."""

    valid: bool
    plan: dict
    seconds: float
    violations: dict[str, list[str]]  # for each checker that ran
    faults: dict[str, int]
    operations: dict[str, dict[str, int]]  # for each workload and kind, by outcome
    recovery_s: dict[str, dict[str, float]]  # for each kind of fault, and for "all"
    pause_s: dict[str, dict[str, float]]  # for each kind of client, when its connections stalled

    @property
    def headline(self):
        count = sum(map(len, self.violations.values()))
        verdict = "Valid: no violation" if self.valid else f"Invalid: {count:,} violation(s)"
        groups = f"{self.plan['groups']} groups of " * (self.plan["groups"] > 1)
        return f"{verdict} in {sum(self.faults.values()):,} faults on {groups}{self.plan['brokers']} brokers"

    def fault_rows(self):
        yield "Fault", "Count", "Median recovery (s)", "Longest (s)"
        for kind, count in [*self.faults.items(), ("all", sum(self.faults.values()))]:
            times = self.recovery_s.get(kind)
            yield kind, f"{count:,}", *(f"{times[name]:.2f}" if times else "-" for name in ("median", "max"))

    def pause_rows(self):
        yield "Client in a stall", "Median pause (s)", "Longest (s)"
        for client, times in self.pause_s.items():
            yield client, f"{times['median']:.2f}", f"{times['max']:.2f}"

    def tables(self):
        return [self.fault_rows(), *([self.pause_rows()] if self.pause_s else []), self.operation_rows()]

    def operation_rows(self):
        yield "Operation", *map(str.capitalize, OUTCOMES)
        for kind, counts in self.operations.items():
            yield kind, *(f"{counts[outcome]:,}" for outcome in OUTCOMES)

    def save(self, path):
        path.write_text(json.dumps(asdict(self), indent=2, default=str) + "\n")

    def __str__(self):
        lines = []
        for rows in self.tables():
            lines += [f"{name:<40}" + "".join(f"{cell:>21}" for cell in cells) for name, *cells in rows] + [""]
        for checker, found in self.violations.items():
            lines.append(f"{checker:<40}{f'{len(found):,} violation(s)' if found else 'ok':>21}")
            lines += [f"    {violation}" for violation in found[:SHOWN_VIOLATIONS]]
        return "\n".join([*lines, "", f"{self.headline}, over {self.seconds:.0f} s."])


def summarize(plan, history, violations):
    operations = defaultdict(lambda: dict.fromkeys(OUTCOMES, 0))
    recoveries = defaultdict(list)
    for op in history.ops:
        if op.kind != "end":
            operations[f"{op.workload}: {op.kind}"][op.outcome] += 1
    for fault in history.faults:
        for kind in (fault.kind, "all") if fault.recovered else ():
            recoveries[kind].append(round(fault.recovered - fault.healed, 3))
    pauses_s = defaultdict(list)
    for pause in pauses(history.of("steady")):
        if pause.seconds is not None:
            pauses_s[pause.client].append(round(pause.seconds, 3))
    return Summary(
        valid=not any(violations.values()),
        plan=asdict(plan),
        seconds=round(history.ops[-1].start - history.ops[0].start, 1),
        violations=violations,
        faults=dict(sorted(Counter(fault.kind for fault in history.faults).items())),
        operations=dict(sorted(operations.items())),
        recovery_s={kind: _spread(sorted(times)) for kind, times in sorted(recoveries.items())},
        pause_s={client: _spread(sorted(times)) for client, times in pauses_s.items()},
    )


def _spread(times):
    return {"median": times[len(times) // 2], "p99": times[len(times) * 99 // 100], "max": times[-1]}
