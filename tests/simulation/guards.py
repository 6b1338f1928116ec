"""The guards of replication, the state and leases, each with the edit that takes it away for one test."""

import inspect
import sys
import textwrap
from unittest.mock import patch

from mqcluster.client.consumer.key_order import ShardKeyOrder
from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.cluster.handlers.rocketmq_reads import RocketMQReadHandlers
from mqcluster.cluster.leader.sharing import offer_reader
from mqcluster.cluster.leader.sharing.key_order import KeyOrder
from mqcluster.cluster.leader.sharing.share import Share
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.retention import LogStart
from mqcluster.replication.proposer import Proposer
from mqcluster.replication.raft import membership_changes
from mqcluster.replication.raft.election import Tally
from mqcluster.replication.raft.engine import _Guarded
from mqcluster.replication.raft.follower import Follower
from mqcluster.replication.raft.leader import FollowerProgress, Leader
from mqcluster.replication.raft.membership import Membership
from mqcluster.replication.raft.promises import Promises
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.raft.voting import Voting
from mqcluster.scheduler.state import transactions
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.storage import rewriting
from mqcluster.storage.log import CommitLog

# name: (class or module, function, text in it, replacement)
GUARDS = {
    "log is synced": (CommitLog, "perform", "self.segments.sync()", "pass"),
    "term is synced": (CommitLog, "perform", "save_identity(self.segments.disk, work.identity)", "pass"),
    "truncated tail is erased": (CommitLog, "perform", "if work.erase", "if False"),
    "tail is written again": (rewriting, "rewrite_unsynced", "_rewrite_tail(segments)", "pass"),
    "vote waits for sync": (Promises, "reply", "self._log.identity is self._log.durable_identity", "True"),
    "candidate waits for sync": (Promises, "release", " and self._log.identity is self._log.durable_identity", ""),
    "ack waits for sync": (Follower, "acknowledge", "min(self._matched, self._log.durable.index)", "self._matched"),
    "leader counts itself when synced": (_Guarded, "_SyncObj__getEntries", "index <= self._log.durable.index", "True"),
    "ack never rewinds": (
        Leader,
        "acknowledged",
        "progress.heard_at = now",
        "progress.heard_at, progress.sent = now, Mark(ack.index, self.term, ack.end)",
    ),
    "only a conflict truncates": (
        Follower,
        "append",
        "not log.holds(entry.index, entry.term)",
        "entry.index > log.applied.index",
    ),
    "commit stops at the match": (
        Follower,
        "append",
        "min(message.commit_index, self._matched)",
        "message.commit_index",
    ),
    "acks carry a term": (Replica, "_on_ack", " and ack.term == self.leader.term", ""),
    "stale leader is told": (Voting, "refuses_stale", "if term < self._engine.term:", "if False:"),
    "rejection names the match": (Leader, "rejected", "else reject.matched", "else progress.sent"),
    "pre-vote": (Replica, "_stand", "seek_pre_votes()", "campaign()"),
    "leader needs a quorum": (_Guarded, "__init__", ", leaderFallbackTimeout=quorum_timeout_s", ""),
    "a long frame is a heartbeat": (Replica, "still_receiving", "not self._behind", "False"),
    "only the leader's frames count": (Replica, "still_receiving", " and self.follower.leader == peer", ""),
    "one vote each": (
        Voting,
        "on_vote",
        "self._votes.unsure_by_member[peer] = message.unsure",
        "self._engine.count_vote(peer)",
    ),
    "byte window": (Leader, "send", "< WINDOW_BYTES", "< math.inf"),
    "one long record passes the window": (FollowerProgress, "note_sent", "excess_bytes > 0", "False"),
    "the majority's head start": (Leader, "_next_records", "now < deferred.until", "False"),
    "a head start ends": (Leader, "_next_records", "now < deferred.until", "True"),
    "capped slices": (_Guarded, "_SyncObj__getEntries", "position : position + 2", "position:"),
    "no snapshots": (
        _Guarded,
        "_SyncObj__tryLogCompaction",
        '"""There',
        'super()._SyncObj__tryLogCompaction()\n    """',
    ),
    "one change at a time": (Replica, "can_change_configuration", " and not self.membership.changing", ""),
    "configuration is read from the log": (Membership, "__init__", "self.review(unapplied)", "pass"),
    "truncation undoes a configuration": (Follower, "append", "return truncating or", "return"),
    "learners first": (membership_changes, "with_learner", "voter=False", "voter=True"),
    "learners chase what is applied": (Replica, "_promote", "log.applied.end", "log.last.end"),
    "superseded promotion is dropped": (Replica, "_on_superseded", "change is not None", "False"),
    "leader hands over to leave": (Replica, "remove", "leaving.id == self.id", "False"),
    "open commands are answered": (Proposer, "abandon", "in in_flight.values()", "in ()"),
    "refusal is a result": (Machine, "apply_in_pieces", "except Refused", "except ()"),
    "entries go at once": (Leader, "send", "if peer not in linked", "if now < progress.sent_at + HEARTBEAT_S"),
    "unsure votes need everyone": (Tally, "wins", "doubts.count(False)", "len(doubts)"),
    "everyone is enough": (Tally, "wins", "return len(doubts) >= needed", "return False"),
    "replaced members are not awaited": (Tally, "wins", " or v in replaced", ""),
    "unsure until caught up": (Replica, "advance", " and self.follower.caught_up", ""),
    "a snapshot only behind the log start": (
        Replica,
        "_on_log_start",
        "not self.log.holds(oldest.index, oldest.term)",
        "True",
    ),
    "a snapshot reaches the configuration": (Replica, "_on_log_start", "self.membership.current.log_index", "1"),
    "no promise before a snapshot": (Replica, "receive", "if self._behind", "if False"),
    "a deposed leader's log start is ignored": (
        Replica,
        "_on_log_start",
        "self._voting.refuses_stale(peer, message.term)",
        "False",
    ),
    "a lacked entry is committed": (Replica, "learn_committed", "self.engine.commit(entry.log_index)", "pass"),
    "only the lacked entry is committed": (
        Replica,
        "learn_committed",
        " or not log.holds(entry.log_index, entry.term)",
        "",
    ),
    "a lacked entry waits for its leader's term": (
        Replica,
        "learn_committed",
        "max(log.durable_identity.term, log.durable.term)",
        "self.engine.term",
    ),
    "a lacked entry moves the match": (Replica, "learn_committed", "self.follower = None", "pass"),
    "a send-back's queue is checked": (
        RocketMQReadHandlers,
        "send_back",
        "check_queue(name, message.queue, MAX_QUEUES)",
        "pass",
    ),
    "a stale release does nothing": (Schedule, "release", "command.built_from.releases != releases", "False"),
    "the first decision stands": (transactions, "_decided", "states[index] in (UNDECIDED, PARKED)", "True"),
    "retention keeps what is owed": (LogStart, "readers", "if queue < subscription.queues", "if False"),
    "a new leader asks what members hold": (Share, "_free", "self._new_from.get(stream, 0)", "0"),
    "a member claims what it has in hand": (PrefetchBuffer, "claims", "in self.batches:", "in ():"),
    "a member handles a key one at a time": (ShardKeyOrder, "admit", "if key not in self._waiting", "if True"),
    "a key has one holder": (KeyOrder, "note_leased", "self._holders.update(dict.fromkeys(counts, member_id))", "pass"),
    "a key is the same in every queue": (
        offer_reader,
        "_keys_of",
        "return keys",
        "return [(batch.queue, key) for key in keys]",
    ),
}


def without(guard):
    """Return a context in which the guard's function runs as edited."""
    owner, name, text, replacement = GUARDS[guard]
    function = getattr(owner, name)
    function = getattr(function, "fget", function)
    source = textwrap.dedent(inspect.getsource(function))
    if source.count(text) != 1:
        raise LookupError(f"{function.__qualname__} has changed. Update the guard {guard!r} in {__file__}.")
    source = source.replace(text, replacement).replace("super()", f"super({owner.__name__}, self)")
    defined = {}
    exec(source, vars(sys.modules[function.__module__]), defined)
    return patch.object(owner, name, defined[name])
