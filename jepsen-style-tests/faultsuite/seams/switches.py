"""The faults that are on just now, shared by every process of a run.

A counter in shared memory says when to read the file again. So a look-up is cheap enough for every read
and write, and a switch is in force as soon as it has been thrown.
"""

import json
import mmap
from collections import ChainMap
from contextlib import contextmanager

POLL_S = 0.01
_COUNTER_BYTES = 8


class Switches:
    """The suite throws a switch to turn a fault on, and the other processes read it."""

    def __init__(self, folder):
        self._file = folder / "switches.json"
        self._thrown = {}
        self._seen = bytes(_COUNTER_BYTES), {}
        with (folder / "switches.count").open("a+b") as file:
            file.truncate(_COUNTER_BYTES)
            self._counter = mmap.mmap(file.fileno(), _COUNTER_BYTES)

    def get(self, *key):
        count = self._counter[:]
        seen = self._seen
        if count != seen[0]:
            seen = self._seen = count, {tuple(key): value for key, value in json.loads(self._file.read_bytes())}
        return seen[1].get(key)

    @contextmanager
    def throw(self, values):
        """Set switches, each keyed by a tuple, for the length of the block. Only one process may do so."""
        self._thrown[id(values)] = values
        self._publish()
        try:
            yield
        finally:
            del self._thrown[id(values)]
            self._publish()

    def _publish(self):
        temporary = self._file.with_suffix(".draft")
        temporary.write_text(json.dumps(list(ChainMap(*self._thrown.values()).items())))
        temporary.replace(self._file)
        self._counter[:] = (int.from_bytes(self._counter[:]) + 1).to_bytes(_COUNTER_BYTES)
