"""What a follower does with its leader's entries, for one term."""

from collections.abc import Callable

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import ProtocolError
from mqcluster.replication.raft.engine import Engine
from mqcluster.replication.raft.messages import Ack, Append, RaftMessage, Reject
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import MEMBERS, parse_entries


class Follower:
    """Matches the leader's entries against the log, gives the engine the new ones, and acknowledges what is synced."""

    def __init__(
        self,
        log: CommitLog,
        engine: Engine,
        leader: str,
        leader_last_index: int,
        reply: Callable[[str, RaftMessage], None],
    ) -> None:
        self.leader = leader
        self.term = engine.term
        self._log = log
        self._engine = engine
        self._reply = reply
        # The highest index known to match the leader's log.
        self._matched = engine.commit_index
        self._acked = 0
        # Whatever this broker acknowledged before it started is at or below this.
        self._catch_up_index = leader_last_index

    @property
    def caught_up(self) -> bool:
        return self._acked >= self._catch_up_index

    def append(self, message: Append, records: Buffer) -> bool:
        """Take the leader's entries. Return whether the configuration may have changed."""
        log = self._log
        previous = message.previous
        if not log.holds(previous.index, previous.term):
            matched = log.entry(self._matched)
            self._reply(self.leader, Reject(self.term, message.epoch, log.last.mark, matched.mark))
            return False
        entries = list(parse_entries(records, previous.end))
        last = entries[-1].mark if entries else previous
        if last.end != previous.end + len(records):
            raise ProtocolError("a replicated entry does not match its checksum")
        self._matched = max(self._matched, last.index)
        # The engine truncates whatever follows the previous entry, so it must see only entries that are
        # new or in conflict. And it must not commit past the match, where a stale tail may lie.
        fresh = [entry for entry in entries if not log.holds(entry.index, entry.term)]
        commit_index = min(message.commit_index, self._matched)
        if not fresh:
            self._engine.heartbeat(self.leader, self.term, commit_index)
            self.acknowledge(always=True)
            return False
        truncating = fresh[0].index <= log.last.index
        self._engine.append(self.leader, self.term, commit_index, log.entry(fresh[0].index - 1).term, fresh)
        return truncating or any(entry.kind == MEMBERS for entry in fresh)

    def acknowledge(self, *, always: bool = False) -> None:
        """Tell the leader how much of its log is synced here."""
        index = min(self._matched, self._log.durable.index)
        if always or index > self._acked:
            self._acked = index
            self._reply(self.leader, Ack(self.term, index, self._log.entry(index).end))
