"""A child's operations, in an append-only file. Each is written as it begins, and again as it ends.

The file has CLOCK_MONOTONIC times, which all processes share.
"""

import json
import time
from contextlib import contextmanager
from itertools import count

import mqcluster
from faultsuite.history import Op, Placed

_TRUE_CLOCK_AHEAD_S = time.time() - time.monotonic()


class Journal:
    """The child's side of the file, which writes its operations."""

    def __init__(self, file, workload, process):
        self._file = file
        self._workload = workload
        self.process = process
        self._numbers = count()

    def begin(self, kind, value, *, placed=(), start=None, **details):
        op = Op(self._workload, self.process, kind, [value], details, start or time.monotonic(), placed=list(placed))
        op.number = next(self._numbers)
        self._write(op)
        return op

    def finish(self, op, error=None):
        op.finish(error)
        op.end = time.monotonic()
        self._write(op)

    @contextmanager
    def attempt(self, *what, **details):
        """As `History.attempt`."""
        op = self.begin(*what, **details)
        try:
            yield op
        except (mqcluster.Refused, mqcluster.UnknownOutcome) as error:
            self.finish(op, error)
        else:
            self.finish(op)

    def _write(self, op):
        self._file.write(json.dumps(vars(op)).encode() + b"\n")


class JournalReader:
    """Copies a journal into the history, as it grows."""

    def __init__(self, path, history):
        self.ops = []
        self._path = path
        self._history = history
        self._read_bytes = 0

    def catch_up(self):
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            self._read_bytes += len(line) + 1
            fields = json.loads(line)
            number = fields.pop("number")
            fields["placed"] = [Placed(*placed) for placed in fields["placed"]]
            fields |= {name: fields[name] and fields[name] + _TRUE_CLOCK_AHEAD_S for name in ("start", "end")}
            if number < len(self.ops):
                vars(self.ops[number]).update(fields)
            else:
                self.ops.append(Op(**fields))
                self._history.ops.append(self.ops[-1])
