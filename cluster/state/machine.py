"""The replicated state machine. Applying depends only on the entry and the state, and never waits for the network."""

from collections.abc import Generator
from types import GeneratorType
from typing import Any

from mqcluster.cluster.state.commands import Barrier, Once, UseFeatureLevel
from mqcluster.cluster.state.dedup import DedupKeys
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.owners import Owners
from mqcluster.cluster.state.producers import Producers
from mqcluster.cluster.state.recurring import RecurringMessages
from mqcluster.cluster.state.redrives import Redrives
from mqcluster.cluster.state.relocation import Relocation
from mqcluster.cluster.state.retention import LogStart
from mqcluster.cluster.state.rocketmq_groups import RocketMQGroups
from mqcluster.cluster.state.sends import Sends
from mqcluster.cluster.state.shared_settings import SharedSettings
from mqcluster.cluster.state.stamps import Stamps
from mqcluster.cluster.state.tokens import Tokens
from mqcluster.cluster.state.topic_changes import TopicChanges
from mqcluster.cluster.state.topic_tombstones import TopicTombstones
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.errors import Refused
from mqcluster.protocol.schema import Struct
from mqcluster.replication.raft.membership import use_feature_level
from mqcluster.scheduler.state.applying import applies, apply_functions, decode_command
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.levels import Levels
from mqcluster.scheduler.state.transactions import Transactions
from mqcluster.storage.command_framing import Context, unpack_commands
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import Queues
from mqcluster.storage.records import Entry
from mqcluster.storage.state import Store


class EntryNeedsIndexing(Effect):
    """The entry between these addresses has something for the look-up index."""

    address: int
    end: int


class Applied(Struct):
    """What came of an entry."""

    results: list[object]  # for each command, its result or the error that refused it
    effects: Effects


class Machine:
    """All the parts of the replicated state, and the one way to change them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._effects: Effects = []
        effects = self._effects
        self.expiry = Expiry(store)
        self.queues = Queues(store, effects)
        self.owners = Owners(store, self.expiry)
        self.topics = Topics(store, self.queues, self.owners, effects)
        self.producers = Producers(store, self.expiry)
        self.dedup_keys = DedupKeys(store, self.expiry)
        self.schedule = Schedule(store, self.queues, self.expiry, effects)
        self.levels = Levels(store, self.schedule, effects)
        self.transactions = Transactions(store, self.queues, self.schedule, self.expiry, effects)
        self.sends = Sends(
            self.topics, self.queues, self.producers, self.dedup_keys, self.schedule, self.transactions, effects
        )
        stamps = self.stamps = Stamps(store, self.expiry)
        self.consumer_groups = ConsumerGroups(store, self.topics, self.queues, self.schedule, stamps, effects)
        self.log_start = LogStart(store, self.topics, self.queues, self.consumer_groups)
        self.queue_owners = self.consumer_groups.queue_owners
        self.relocation = Relocation(
            store, self.queues, self.schedule, self.transactions, self.consumer_groups.dead_letters, effects
        )
        self.recurring = RecurringMessages(store, self.topics, self.queues, self.expiry, effects)
        self.tombstones = TopicTombstones(store, self.queues)
        self.shared_settings = SharedSettings(
            self.topics, self.queues, self.consumer_groups, self.levels, self.tombstones, stamps
        )
        self.topic_changes = TopicChanges(
            self.topics,
            self.queues,
            self.schedule,
            self.transactions,
            self.consumer_groups,
            self.recurring,
            self.tombstones,
            stamps,
            self.expiry,
            effects,
        )
        self.rocketmq_groups = RocketMQGroups(
            self.topics,
            self.queues,
            self.schedule,
            self.consumer_groups,
            self.topic_changes,
            self.tombstones,
            self.dedup_keys,
            effects,
        )
        self.tokens = Tokens(store, self.expiry)
        self.redrives = Redrives(self.queues, self.consumer_groups, self.rocketmq_groups, self.tokens)
        self.apply_functions = apply_functions([self, *vars(self).values()])

    def apply(self, entry: Entry) -> Applied:
        """Apply an entry in one go."""
        pieces = self.apply_in_pieces(entry)
        while True:
            try:
                next(pieces)
            except StopIteration as finished:
                applied: Applied = finished.value
                return applied

    def apply_in_pieces(self, entry: Entry) -> Generator[None, None, Applied]:
        """Apply an entry, and yield between bounded pieces of the work. Nobody may use the state meanwhile."""
        results: list[object] = []
        needs_indexing = False
        for context, encoded in unpack_commands(entry):
            if not results:
                self.log_start.date(context)
            command = decode_command(encoded)
            needs_indexing = needs_indexing or command.needs_indexing()
            try:
                result = self.apply_functions[type(command)](context, command)
                if isinstance(result, GeneratorType):
                    result = yield from result
            except Refused as refusal:
                result = refusal
            results.append(result)
        if needs_indexing:
            self._effects.append(EntryNeedsIndexing(entry.address, entry.end))
        effects = self._effects.copy()
        self._effects.clear()
        return Applied(results, effects)

    @applies
    def _once(self, context: Context, command: Once[Any]) -> Any:
        inner = command.unwrap()
        if self.tokens.is_used(type(inner), command.token):
            return self.tokens.result(type(inner), command.token)
        result = self.apply_functions[type(inner)](context, inner)
        self.tokens.remember(type(inner), command.token, result, context.latest_ms)
        return result

    @applies
    def _barrier(self, context: Context, command: Barrier) -> None:
        pass

    @applies
    def _use_feature_level(self, context: Context, command: UseFeatureLevel) -> None:
        use_feature_level(self._store, command.level)
