"""Judges what a group's members are handed, by what their programs see.

P5: a message whose acknowledgement has committed never comes again.
P6: a message, and with `ordered` its key, is with one member at a time, and a key's messages come in order.
"""

from dataclasses import dataclass
from typing import Any

from simulation.checker import require


@dataclass(eq=False)
class Holding:
    """A message in a program's hands, from when it is handed out until the program settles it."""

    worker: Any
    message: Any
    key: Any
    since: float
    elections: int  # how many there had been by then
    is_overtaken: bool = False  # another member got it, or its key, meanwhile
    is_acked: bool = False


class Holdings:
    """Only a member that was cut off may be overtaken, and its next `commit` must then say so."""

    def __init__(self, world, feed, *, is_ordered):
        self.handled = set()  # the bodies that a program has acknowledged
        self.dead = set()  # and those that have been dead letters
        self._world = world
        self._feed = feed
        self._is_ordered = is_ordered
        self._open = []
        self._committed = set()

    def begin(self, worker, message):
        world = self._world
        body = message.body
        key = self._feed.key_of(message) if self._is_ordered else body
        require(self._feed.is_wanted(message), "a filter holds", body)
        require(body not in self._committed, "an acknowledgement holds", body)
        if self._is_ordered and (before := self._feed.before(message)) is not None:
            require(before in self.handled or before in self.dead, "a key stays in order", f"{body} before {before}")
        for other in self._open:
            if other.key == key and not other.worker.is_dead and not self._is_spare_copy(other, body):
                require(other.worker.was_cut_off(other.since), "one holder at a time", f"{body}, {other.message.body}")
                other.is_overtaken = True
        self._open.append(Holding(worker, message, key, world.now, world.totals["elections"]))
        return self._open[-1]

    def end(self, holding, *, is_acked):
        self._open.remove(holding)
        holding.is_acked = is_acked
        if is_acked:
            self.handled.add(holding.message.body)
            self._world.totals["consumed messages"] += 1
            self._world.totals["messages held through an election"] += self._saw_election(holding)

    def note_committed(self, holdings):
        """A member has been told that it settled these in time."""
        for holding in holdings:
            # What one leader took from a silent member, the next may let it claim again.
            if not (holding.worker.was_cut_off(holding.since) and self._saw_election(holding)):
                require(not holding.is_overtaken, "a member that has lost a message is told", holding.message.body)
                if holding.is_acked:
                    self._committed.add(holding.message.body)

    def _is_spare_copy(self, holding, next_body):
        """Once a former holder's late acknowledgement has committed, a new leader goes on with the key."""
        body = holding.message.body
        return body != next_body and body in self.handled and self._saw_election(holding)

    def _saw_election(self, holding):
        return holding.elections != self._world.totals["elections"]
