"""What happened in a run: operations, faults and incidents. Times are seconds since 1970, by the true clock."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import mqcluster

OK, FAILED, UNKNOWN = OUTCOMES = "ok", "failed", "unknown"


class Placed(NamedTuple):
    """A message and its place, as a receipt or a reader gives them."""

    value: str
    queue: str  # with its broker group
    offset: int | None
    id: str = ""
    due_ms: int | None = None
    duplicate: bool = False


@dataclass
class Op:
    """One call. It is unknown until it ends, so one that is cut short stays unknown."""

    workload: str
    process: str  # one sequential caller, pipelined producer or subscription
    kind: str
    values: list[str] = field(default_factory=list)
    details: dict = field(default_factory=dict)
    start: float = field(default_factory=time.time)
    end: float | None = None
    outcome: str = UNKNOWN
    placed: list[Placed] = field(default_factory=list)
    error: str | None = None

    def finish(self, error=None):
        self.end = time.time()
        self.outcome = OK if error is None else FAILED if isinstance(error, mqcluster.Refused) else UNKNOWN
        self.error = error and f"{type(error).__name__}: {error}"


@dataclass
class Fault:
    """One fault: when it was injected, when it was healed, and when the cluster had recovered."""

    kind: str
    start: float
    description: str = ""
    healed: float | None = None
    recovered: float | None = None  # when the first send made after the heal was acknowledged


@dataclass
class Incident:
    """Something that went wrong outside any operation. `kind` is the name of the checker that reports it."""

    kind: str
    description: str
    start: float = field(default_factory=time.time)


@dataclass
class History:
    """The whole record of a run, which the checkers judge."""

    ops: list[Op] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)

    def begin(self, workload, process, kind, values=(), **details):
        self.ops.append(Op(workload, process, kind, list(values), details))
        return self.ops[-1]

    @contextmanager
    def attempt(self, *what, **details):
        """Record the block as an operation. A refusal or an unknown outcome ends the block quietly."""
        op = self.begin(*what, **details)
        try:
            yield op
        except (mqcluster.Refused, mqcluster.UnknownOutcome) as error:
            op.finish(error)
        else:
            op.finish()

    def of(self, workload):
        return [op for op in self.ops if op.workload == workload]

    def save(self, path):
        with path.open("w") as file:
            for event in sorted([*self.ops, *self.faults, *self.incidents], key=lambda event: event.start):
                print(json.dumps({"event": type(event).__name__.lower(), **vars(event)}), file=file)
