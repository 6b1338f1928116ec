"""Raft's safety properties, checked after every event."""

from typing import NamedTuple

from mqcluster.replication.raft.membership import majority, unpack_configuration
from mqcluster.storage.identity import Standing, load_identity
from mqcluster.storage.records import COMMANDS, MEMBERS, Mark


class Violation(AssertionError):
    pass


def require(holds, name, detail=""):
    if not holds:
        raise Violation(f"{name}: {detail}")


class Committed(NamedTuple):
    mark: Mark
    record: bytes
    in_term: int


class Checker:
    def __init__(self, world):
        self.committed = {}  # by index
        self.configuration = None  # the newest that is committed
        self.wounded = set()  # the ids of members that have lost synced data, and not yet got it back
        self._world = world
        self._leaders, self._entries, self._results = {}, {}, {}
        self._seen = {}
        self._committed_by = {}  # by index, for entries that were committed but not applied when the members changed

    def started(self, broker):
        log, mark_applied = broker.log, broker.log.mark_applied

        def checked():
            self._applied(broker, log.entries[1])
            mark_applied()

        replica, propose = broker.replica, broker.replica.propose

        def noting_voters(parts, kind=COMMANDS):
            if kind == MEMBERS:
                for index in range(log.applied.index + 1, replica.engine.commit_index + 1):
                    self._committed_by.setdefault(index, replica.membership.current)
            return propose(parts, kind)

        log.mark_applied = checked
        replica.propose = noting_voters
        self.configuration = self.configuration or broker.replica.membership.applied
        self._seen[broker] = (None, None)
        self._world.totals["unsure starts"] += log.identity.standing is Standing.UNSURE

    def observe(self, broker):
        log, leader = broker.log, broker.replica.leader
        if leader is not None and leader.alone and log.durable_identity.term < leader.term:
            leader = None  # an only voter takes the lead at once, and after a crash may take that term again
        former_leader, former_last = self._seen[broker]
        self._seen[broker] = (leader, log.last)
        if log.last is not former_last:
            self._check_matching(log)
        if leader is not None and leader is former_leader:
            require(log.holds(former_last.index, former_last.term), "leader append-only", broker.address)
        elif leader is not None:
            self._elected(broker, leader.term)
        if broker.id in self.wounded and log.durable_identity.standing is Standing.SOUND:
            self.wounded.remove(broker.id)

    def _check_matching(self, log):
        """Equal index and term mean an equal record after an equal term, and so by induction equal logs."""
        for previous, entry in zip(log.entries, log.entries[1:], strict=False):
            if entry.record is not None:
                facts = (previous.term, entry.address, entry.record)
                require(self._entries.setdefault(entry[1:3], facts) == facts, "log matching", entry[1:3])

    def _elected(self, broker, term):
        require(term not in self._leaders, "election safety", f"a second leader in term {term}")
        self._leaders[term] = broker.id
        self._world.totals["elections"] += 1
        newest = next((c.mark for c in reversed(self.committed.values()) if c.in_term <= term), None)
        complete = newest is None or broker.log.holds(newest.index, newest.term)
        require(complete, "leader completeness", f"{broker.address} leads term {term} without {newest}")

    def _applied(self, broker, entry):
        if entry.index not in self.committed:
            self._check_synced(broker, entry)
            self.committed[entry.index] = Committed(entry.mark, bytes(entry.record), broker.replica.engine.term)
            if entry.kind == MEMBERS:
                self.configuration = unpack_configuration(entry.index, entry.payload)
                self._world.totals["configuration changes"] += 1
        require(self.committed[entry.index].record == entry.record, "state machine safety", entry.mark)

    def _check_synced(self, broker, entry):
        """Judge by the bytes on the disks, and not by what any replica believes."""
        world = self._world
        configuration = self._committed_by.get(entry.index, broker.replica.membership.current)
        voters = [member for member in configuration.members if member.voter]
        holders = [
            member.address
            for member in voters
            if member.id in self.wounded
            or world.brokers[member.address].disk.synced_log(entry.address, entry.end, world.segment_bytes)
            == entry.record
        ]
        require(len(holders) >= majority(len(voters)), "synced on a majority", f"{entry.mark} is on {holders}")

    def voted(self, broker, candidate, term):
        saved = load_identity(broker.disk)
        require(saved.term > term or (saved.term, saved.voted_for) == (term, candidate), "vote is synced", saved)

    def computed(self, entry, results):
        text = repr(results)
        require(self._results.setdefault(entry.index, text) == text, "equal results", entry.mark)
