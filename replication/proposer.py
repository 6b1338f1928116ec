"""Gathers the leader's commands into entries, and gives each its result."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import Deposed, LimitExceeded, NotLeader
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.replication.raft.replica import Replica
from mqcluster.storage.command_framing import pack_applied_end, pack_command, pack_times
from mqcluster.storage.records import HEADER, MAX_RECORD_BYTES

Result = TypeVar("Result", covariant=True)


class Proposal(Protocol[Result]):
    """A command, as replication sees it: some bytes, what applying them costs, and the type of the result."""

    def encode(self) -> bytes: ...

    def checked_cost(self) -> int: ...

    @classmethod
    def result_type(cls) -> type[Result]: ...


# Called with the command's result, which is an Error if it was refused or its fate is unknown.
OnResult = Callable[[Any], None]

# While a small entry is in flight, small commands wait and share the next one. That is the group commit. They do not
# wait for large entries. Where the majority is far away, there may be one more for each this much of the round trip.
_ROUND_TRIP_FOR_AN_ENTRY_S = 0.01
_SMALL_BYTES = 64 * KIB
_ENTRY_BYTES = MIB
# An entry is applied in one go, in a time that follows the size of its commands and not of their blobs.
_ENTRY_COMMAND_BYTES = 8 * KIB
# An entry's commands cost no more than this together, unless it has only one. See `Command.bound`.
ENTRY_COST = 1024
# These bound the work that a new command waits behind, as the next two bound the bytes.
_IN_FLIGHT_COST = 2 * ENTRY_COST
_CONGESTED_COST = 2 * ENTRY_COST
_IN_FLIGHT_BYTES = 12 * MIB
_CONGESTED_BYTES = 2 * MIB
# A command may be added to an entry that is nearly full.
MAX_COMMAND_BYTES = MAX_RECORD_BYTES - _ENTRY_BYTES - KIB


class Waiting(NamedTuple):
    """A command that is in no entry yet."""

    head: bytes  # all that comes before the blob
    blob: Buffer
    size_bytes: int
    cost: int
    done: OnResult
    on_placed: Callable[[int], None] | None = None  # is told the blob's address in the log


def prepare(command: Proposal[object], blob: Buffer, done: OnResult) -> Waiting:
    """Every command passes here, so this is where its bounds are enforced."""
    cost = command.checked_cost()
    head, blob = pack_command(command.encode(), blob)
    size_bytes = len(head) + len(blob)
    if size_bytes > MAX_COMMAND_BYTES:
        raise LimitExceeded(f"a request is over the limit of {MAX_COMMAND_BYTES:,} bytes. Send less at a time.")
    return Waiting(head, blob, size_bytes, cost, done)


class _InFlight(NamedTuple):
    """An entry that waits to be applied."""

    callbacks: list[OnResult]
    cost: int


class Proposer:
    """The commands that wait for an entry, and those whose entry waits to be applied."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._small_entries_in_flight = 1  # at most
        self._waiting: deque[Waiting] = deque()
        self._waiting_bytes = 0
        self._waiting_cost = 0
        self._in_flight: dict[int, _InFlight] = {}  # by index
        self._in_flight_cost = 0
        self._small_indexes: deque[int] = deque()  # of the entries in flight that were proposed while little waited

    @property
    def waiting_bytes(self) -> int:
        return self._waiting_bytes

    @property
    def congested(self) -> bool:
        return self._waiting_bytes > _CONGESTED_BYTES or self._waiting_cost > _CONGESTED_COST

    @property
    def due(self) -> bool:
        """Whether `propose` should be called now.

        `commit_proof.py` works out from the bytes in flight how far a stored log is committed. So that limit may become
        stricter, but never more lenient.
        """
        if not self._waiting or self._replica.successor is not None or self._in_flight_cost >= _IN_FLIGHT_COST:
            return False
        if self._waiting_bytes < _SMALL_BYTES:
            small = self._small_indexes
            most = self._small_entries_in_flight
            # One that has committed, and is about to be applied, does not count.
            return len(small) < most or (len(small) == most and small[0] <= self._replica.engine.commit_index)
        log = self._replica.log
        return log.last.end - log.applied.end < _IN_FLIGHT_BYTES

    def set_round_trip(self, seconds: float) -> None:
        """Note how far away a majority is."""
        self._small_entries_in_flight = 1 + int(seconds / _ROUND_TRIP_FOR_AN_ENTRY_S)

    def add(self, command: Proposal[object], blob: Buffer, done: OnResult) -> None:
        self.enqueue(prepare(command, blob, done))

    def enqueue(self, waiting: Waiting) -> None:
        self._waiting.append(waiting)
        self._waiting_bytes += waiting.size_bytes
        self._waiting_cost += waiting.cost

    def propose(self, earliest_ms: int, latest_ms: int) -> None:
        """Put as many waiting commands as fit into one entry, and append it."""
        parts: list[Buffer] = [pack_times(earliest_ms, latest_ms)]
        callbacks: list[OnResult] = []
        size_bytes = 0
        command_bytes = 0
        cost = 0
        while self._waiting and size_bytes < _ENTRY_BYTES and command_bytes < _ENTRY_COMMAND_BYTES:
            if callbacks and cost + self._waiting[0].cost > ENTRY_COST:
                break
            waiting = self._waiting.popleft()
            cost += waiting.cost
            parts += (waiting.head, waiting.blob)
            if waiting.on_placed is not None:
                waiting.on_placed(self._replica.log.last.end + HEADER.size + sum(map(len, parts[:-1])))
            callbacks.append(waiting.done)
            size_bytes += waiting.size_bytes
            command_bytes += len(waiting.head)
        if self._in_flight and size_bytes < _SMALL_BYTES:  # or `commit_proof.py` would take all before it as committed
            parts += pack_applied_end(self._replica.log.applied.end)
        index = self._replica.propose(parts)
        if self._waiting_bytes < _SMALL_BYTES:
            self._small_indexes.append(index)
        self._waiting_bytes -= size_bytes
        self._waiting_cost -= cost
        self._in_flight_cost += cost
        self._in_flight[index] = _InFlight(callbacks, cost)

    def applied(self, index: int, term: int, results: Sequence[Any]) -> None:
        leader = self._replica.leader
        # Without the lead of that term, the entry at this index may be another leader's.
        if leader is not None and leader.term == term:
            entry = self._in_flight.pop(index)
            self._in_flight_cost -= entry.cost
            if self._small_indexes and self._small_indexes[0] == index:
                self._small_indexes.popleft()
            for done, result in zip(entry.callbacks, results, strict=True):
                done(result)

    def abandon(self) -> None:
        """Answer everything that is open, now that the lead is lost."""
        in_flight = self._in_flight
        waiting = self._waiting
        self._in_flight = {}
        self._small_indexes.clear()
        self._waiting = deque()
        self._waiting_bytes = 0
        self._waiting_cost = 0
        self._in_flight_cost = 0
        for entry in in_flight.values():
            for done in entry.callbacks:
                done(Deposed("the broker lost the lead while it replicated the request"))
        for command in waiting:
            command.done(NotLeader("the broker no longer leads"))
