"""Which commands were applied, and which of them changed the state."""

from types import GeneratorType

from simulation.checker import require

from mqcluster.cluster.state import queue_owners
from mqcluster.cluster.state.commands import Barrier
from mqcluster.protocol.errors import Refused
from mqcluster.scheduler.state.applying import declared_commands

# The commands that are meant to change nothing.
_WITHOUT_EFFECT = {Barrier}


def never_seen(totals):
    """Describe each declared command that these totals lack, or that never took effect in them."""
    declared = [kind for kind in declared_commands() if kind.__module__.startswith("mqcluster.")]
    # No leader proposes these. `tests/released` replays the logs that have them.
    declared = [kind for kind in declared if kind.__module__ != queue_owners.__name__]
    wanted = [f"{kind.__name__} applied" for kind in declared]
    wanted += [f"{kind.__name__} took effect" for kind in declared if kind not in _WITHOUT_EFFECT]
    return [event for event in wanted if not totals[event]]


class CommandWatch(dict):
    """For the length of a `with` block, it stands in for a machine's table of apply functions.

    It counts the commands, and checks that one that is refused has changed no row.
    """

    def __init__(self, machine, store, totals):
        self._machine = machine
        self._store = store
        self._totals = totals
        self._functions = machine.apply_functions
        self._put = store.put
        self._clear = store.clear
        self._changes = 0

    def __enter__(self):
        self._machine.apply_functions = self
        self._store.put = self._counted_put
        self._store.clear = self._counted_clear

    def __exit__(self, *failure):
        self._machine.apply_functions = self._functions
        del self._store.put, self._store.clear

    def __missing__(self, kind):
        return self._apply

    def _counted_put(self, key, value):
        self._changes += self._store.get(key) != value
        self._put(key, value)

    def _counted_clear(self, low, high):
        self._changes += next(self._store.scan(low, high), None) is not None
        self._clear(low, high)

    def _apply(self, context, command):
        name = type(command).__name__
        before = self._changes
        self._totals[f"{name} applied"] += 1
        try:
            result = self._functions[type(command)](context, command)
            if isinstance(result, GeneratorType):
                result = _finish(result)
        except Refused as refusal:
            require(self._changes == before, "a refusal changes nothing", f"{command}: {refusal!r}")
            raise
        self._totals[f"{name} took effect"] += self._changes > before
        return result


def _finish(pieces):
    while True:
        try:
            next(pieces)
        except StopIteration as finished:
            return finished.value
