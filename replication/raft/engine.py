"""pysyncobj, the Raft engine. This is the only module that touches its private names.

The library keeps the term, grants votes, appends to and truncates a follower's log, decides what has committed, and
steps down without a majority. Log matching (`follower`) and the count of votes (`election`) are ours. Everything here
either turns off a part of the library that is unsafe, or translates our messages into its own.

The library reads the monotonic clock itself, to see how long ago each follower answered. The simulation patches that.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pysyncobj import SyncObj, SyncObjConf
from pysyncobj.node import Node
from pysyncobj.syncobj import _RAFT_STATE
from pysyncobj.transport import Transport

from mqcluster.replication.raft.journal import Journal
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import Entry

# The library's private names that this module relies on. If a release renamed one, an override of it or an assignment
# to it would silently do nothing, and turn an unsafe part back on. So `check_private_names` runs at import.
PRIVATE_METHODS = (
    "_checkCommandsToApply",
    "_onTick",
    "_SyncObj__applyLogEntries",
    "_SyncObj__connectedToAnyone",
    "_SyncObj__doChangeCluster",
    "_SyncObj__generateRaftTimeout",
    "_SyncObj__getEntries",
    "_SyncObj__onMessageReceived",
    "_SyncObj__sendAppendEntries",
    "_SyncObj__tryLogCompaction",
)
PRIVATE_ATTRIBUTES = (
    "_poller",
    "_SyncObj__raftCommitIndex",
    "_SyncObj__raftCurrentTerm",
    "_SyncObj__raftElectionDeadline",
    "_SyncObj__raftLastApplied",
    "_SyncObj__raftLog",
    "_SyncObj__raftState",
    "_SyncObj__votedForNodeId",
)

Outlet = Callable[[str, dict[str, Any]], None]


def check_private_names() -> None:
    """Refuse a pysyncobj that lacks a private name which this module overrides, calls, reads or sets."""
    # An instance would open a poller, so the attributes are looked for among the names that the constructor uses.
    constructor_names = SyncObj.__init__.__code__.co_names
    missing = [name for name in PRIVATE_METHODS if not hasattr(SyncObj, name)]
    missing += [name for name in PRIVATE_ATTRIBUTES if name not in constructor_names]
    if missing:
        raise ImportError(
            f"the installed pysyncobj lacks {', '.join(missing)}, so mqcluster cannot replicate safely with it. "
            "Install the version of pysyncobj that mqcluster requires."
        )


check_private_names()


class _Member(str, Node):  # type: ignore[misc]
    """A member, as the library knows it. It hashes and compares as its id, in C, which every message asks for."""


class _Outbox(Transport):  # type: ignore[misc]
    """The library's transport, which passes each message on to a function."""

    outlet: Outlet

    def send(self, node: Any, message: dict[str, Any]) -> bool:
        self.outlet(node.id, message)
        return True


class _NoPoller:
    """Stands in for the library's poller."""

    def poll(self, timeout: float) -> None:
        """Trio owns the sockets."""


class _Guarded(SyncObj):  # type: ignore[misc]
    """The library's class, over our log and with its unsafe parts overridden."""

    def __init__(self, log: CommitLog, outbox: _Outbox, quorum_timeout_s: float) -> None:
        self._log = log
        conf = SyncObjConf(autoTick=False, useFork=False, leaderFallbackTimeout=quorum_timeout_s)
        super().__init__(_Member(log.identity.member_id), [], conf, transport=outbox)
        # The journal is swapped in afterwards, since the library's own hook for a journal is a process-wide global.
        self._SyncObj__raftLog = Journal(log)
        self._SyncObj__raftCurrentTerm = max(log.identity.term, log.last.term)
        self._SyncObj__votedForNodeId = log.identity.voted_for
        self._SyncObj__raftCommitIndex = log.applied.index
        self._SyncObj__raftLastApplied = 0
        self._poller = _NoPoller()

    def _SyncObj__generateRaftTimeout(self) -> float:
        """It never campaigns on its own timer: only after a pre-vote, or when the leader hands over."""
        return math.inf

    def _SyncObj__connectedToAnyone(self) -> bool:
        return True

    def _SyncObj__getEntries(self, index: int, count: int | None = None) -> Sequence[Entry]:
        position = index - self._log.entries[0].index
        if count is None:  # a follower asks for the previous entry, and whether any comes after it
            return self._log.entries[position : position + 2]
        # The library's commit loop takes it that the leader has every entry. So it is shown only the synced ones.
        return self._log.entries[position : position + 1] if index <= self._log.durable.index else ()

    def _SyncObj__sendAppendEntries(self) -> None:
        """`Leader` sends, with flow control and without pickle."""

    def _SyncObj__applyLogEntries(self) -> bool:
        """`Replica` applies: once, without pickle, and only what is durable here."""
        return False

    def _checkCommandsToApply(self) -> None:
        """Nothing is queued or forwarded: the leader appends to the journal itself."""

    def _SyncObj__tryLogCompaction(self) -> None:
        """There are no snapshots by the library: a new replica gets ours, outside Raft."""


class Engine:
    """What the rest of Raft may ask of the library, under plain names and with types."""

    def __init__(self, log: CommitLog, quorum_timeout_s: float) -> None:
        self._outbox = _Outbox(None, None, None)
        self._raft: Any = _Guarded(log, self._outbox, quorum_timeout_s)
        self._deliver = self._raft._SyncObj__onMessageReceived
        self._voters: dict[str, Any] = {}

    @property
    def term(self) -> int:
        return self._raft._SyncObj__raftCurrentTerm  # type: ignore[no-any-return]

    @property
    def commit_index(self) -> int:
        return self._raft._SyncObj__raftCommitIndex  # type: ignore[no-any-return]

    @property
    def is_leader(self) -> bool:
        return self._raft._SyncObj__raftState == _RAFT_STATE.LEADER  # type: ignore[no-any-return]

    @property
    def is_candidate(self) -> bool:
        return self._raft._SyncObj__raftState == _RAFT_STATE.CANDIDATE  # type: ignore[no-any-return]

    def listen(self, outlet: Outlet) -> None:
        """Have every message that the library sends passed to `outlet`."""
        self._outbox.outlet = outlet

    def tick(self) -> None:
        """Have the library commit what a majority has, and step down if no majority answers."""
        self._raft._onTick()

    def campaign(self) -> None:
        """Raise the term and ask for votes."""
        self._raft._SyncObj__raftElectionDeadline = -math.inf
        self.tick()

    def set_other_voters(self, voters: Collection[str]) -> None:
        for peer in self._voters.keys() - voters:
            self._raft._SyncObj__doChangeCluster(["rem", peer, self._voters.pop(peer)])
        for peer in voters:
            if peer not in self._voters:
                self._voters[peer] = _Member(peer)
                self._raft._SyncObj__doChangeCluster(["add", peer, self._voters[peer]])

    def adopt_term(self, peer: str, term: int) -> None:
        """Move to a later term, by way of a vote request that cannot be granted."""
        self.request_vote(peer, term, -1, -1)

    def commit(self, index: int) -> None:
        """Raise the commit index to an entry of this log that is known to have committed."""
        self._raft._SyncObj__raftCommitIndex = index

    def request_vote(self, peer: str, term: int, last_term: int, last_index: int) -> None:
        message = {"type": "request_vote", "term": term, "last_log_term": last_term, "last_log_index": last_index}
        self._deliver(self._node(peer), message)

    def count_vote(self, peer: str) -> None:
        self._deliver(self._node(peer), {"type": "response_vote", "term": self.term})

    def heartbeat(self, peer: str, term: int, commit_index: int) -> None:
        self._deliver(self._node(peer), {"type": "append_entries", "term": term, "commit_index": commit_index})

    def append(self, peer: str, term: int, commit_index: int, previous_term: int, entries: list[Entry]) -> None:
        message = {
            "type": "append_entries",
            "term": term,
            "commit_index": commit_index,
            "prevLogIdx": entries[0].index - 1,
            "prevLogTerm": previous_term,
            "entries": entries,
        }
        self._deliver(self._node(peer), message)

    def count_replica(self, peer: str, index: int) -> None:
        """Note that a peer answered in this term, and has synced up to `index`. Learners do not count."""
        if (node := self._voters.get(peer)) is not None:
            message = {"type": "next_node_idx", "next_node_idx": index + 1, "reset": False, "success": True}
            self._deliver(node, message)

    def _node(self, peer: str) -> Any:
        return self._voters.get(peer) or _Member(peer)
