"""The replicated state machine. Applying depends only on the entry and the state, and never waits for the network."""

from collections.abc import Callable, Generator
from operator import itemgetter
from typing import Any

from mqcluster.cluster.lookup.indexed_ranges import TRACED_COMMANDS, IndexedRanges
from mqcluster.cluster.state.dead_letters import LETTERS
from mqcluster.cluster.state.dedup import DedupKeys
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.levels import Levels
from mqcluster.cluster.state.producers import Producers, earlier_result
from mqcluster.cluster.state.redrives import Redrives
from mqcluster.cluster.state.relocation import Relocation
from mqcluster.cluster.state.retention import LogStart
from mqcluster.cluster.state.rocketmq_groups import RocketMQGroups
from mqcluster.cluster.state.shared_settings import SharedSettings
from mqcluster.cluster.state.stamps import Stamps
from mqcluster.cluster.state.tokens import Tokens
from mqcluster.cluster.state.topic_changes import TopicChanges
from mqcluster.cluster.state.topic_tombstones import TopicTombstones
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.errors import Conflict, Refused, pack_error
from mqcluster.protocol.limits import check_queue
from mqcluster.replication.commands import Command, Context, unpack_commands
from mqcluster.replication.raft.membership import use_feature_level
from mqcluster.scheduler.leader.timers import schedule_batch
from mqcluster.scheduler.state.delays import RUNS, Schedule
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.transactions import OPEN, HalfBatch, Transactions
from mqcluster.storage.queues import Queues
from mqcluster.storage.records import Entry
from mqcluster.storage.state import Store

_COLUMNS_BYTES = itemgetter(3)  # of a batch's header
_BATCHES_PER_PULSE = 64
_AFTER_A_REFUSAL = Refused("an earlier send of this producer was refused, so this one was not stored.")


class Machine:
    def __init__(self, store: Store) -> None:
        self.stored_messages = self.stored_bytes = 0  # since it was opened, for the metrics
        self.traced = IndexedRanges()
        self.expiry = Expiry(store)
        self.queues = Queues(store)
        self.topics = Topics(store, self.queues)
        self.producers = Producers(store, self.expiry)
        self.dedup_keys = DedupKeys(store, self.expiry)
        self.schedule = Schedule(store, self.queues, self.expiry)
        stamps = Stamps(store, self.expiry)
        self.levels = Levels(store, self.schedule, stamps)
        self.transactions = Transactions(store, self.queues, self.schedule, self.expiry)
        self.consumer_groups = ConsumerGroups(store, self.topics, self.queues, self.schedule, stamps)
        self.shared_settings = SharedSettings(self.topics, self.queues, self.consumer_groups, self.levels, stamps)
        self.log_start = LogStart(store, self.queues, self.consumer_groups)
        self.moving = Relocation(
            store, {RUNS: self.schedule, OPEN: self.transactions}, {LETTERS: self.consumer_groups.dead_letters}
        )
        self.tombstones = TopicTombstones(store, self.queues)
        self.topic_changes = TopicChanges(
            self.topics, self.queues, self.schedule, self.transactions, self.consumer_groups, self.tombstones
        )
        self.rocketmq_groups = RocketMQGroups(
            self.topics,
            self.queues,
            self.schedule,
            self.consumer_groups,
            self.topic_changes,
            self.tombstones,
            self.dedup_keys,
        )
        self.tokens = Tokens(store, self.expiry)
        self.redrives = Redrives(self.queues, self.consumer_groups, self.rocketmq_groups, self.tokens)
        self._handlers: dict[int, Callable[..., Any]] = {
            Command.OPEN_PRODUCER: self.producers.open,
            Command.SEND: self._send,
            Command.CREATE_TOPIC: self.topic_changes.place,
            Command.SHRINK_TOPIC: self.topic_changes.shrink,
            Command.EXPIRE: self.expiry.sweep,
            Command.RELEASE: self.schedule.release,
            Command.CANCEL: self.schedule.cancel,
            Command.SET_LEVELS: self.levels.set,
            Command.REPORT_LEVELS: self.levels.report,
            Command.JOIN: self.consumer_groups.join,
            Command.ASSIGN: self.consumer_groups.assign,
            Command.NOTE_ABSENCE: self.consumer_groups.note_absence,
            Command.ACKNOWLEDGE: self.consumer_groups.acknowledge,
            Command.FAIL: self.consumer_groups.fail,
            Command.UPDATE_GROUP: self.consumer_groups.update_group,
            Command.RESET_GROUP: self.consumer_groups.reset,
            Command.ADOPT: self.shared_settings.adopt,
            Command.ONCE: self._once,
            Command.BEGIN_REDRIVE: self.redrives.begin,
            Command.REDRIVE: self.redrives.to_feed,
            Command.PURGE: self.consumer_groups.purge,
            Command.DELETE_GROUP: self.rocketmq_groups.delete_group,
            Command.DELETE_TOPIC: self.topic_changes.delete,
            Command.DECIDE: self.transactions.decide,
            Command.SKIP: self.log_start.skip,
            Command.TRIM: self.log_start.trim,
            Command.MOVE: self.moving.move,
            Command.CUT: self.log_start.cut,
            Command.BARRIER: lambda context: None,
            Command.USE_FEATURE_LEVEL: lambda context, level: use_feature_level(store, level),
            Command.GIVE_UP: self.moving.give_up,
            Command.ENROL: self.rocketmq_groups.enrol,
            Command.SET_OFFSETS: self.rocketmq_groups.set_offsets,
            Command.LOCK: self.rocketmq_groups.lock,
            Command.SEND_BACK: self.rocketmq_groups.send_back,
            Command.REDRIVE_TO_TOPIC: self.redrives.to_retry_topic,
            Command.MARK_PULLED: self.tombstones.mark,
        }

    def apply(self, entry: Entry) -> list[Any]:
        pieces = self.apply_in_pieces(entry)
        while True:
            try:
                next(pieces)
            except StopIteration as finished:
                return list(finished.value)

    def apply_in_pieces(self, entry: Entry) -> Generator[None, None, list[Any]]:
        """Return each command's result. A handler refuses by raising before it changes anything."""
        results: list[Any] = []
        for context, command in unpack_commands(entry):
            if not results:
                self.log_start.date(context)
            if command[0] in TRACED_COMMANDS or (command[0] == Command.SEND and any(map(_COLUMNS_BYTES, command[-1]))):
                self.traced.add(entry.address, entry.end)
            try:
                result = self._handlers[command[0]](context, *command[1:])
                results.append((yield from result) if command[0] == Command.SEND else result)
            except Refused as refusal:
                results.append(refusal)
        return results

    def _once(self, context: Context, token: str, command: tuple[Any, ...]) -> Any:
        """Apply a command, unless one with this token has been applied."""
        kind, *arguments = command
        if (remembered := self.tokens.find(kind, token)) is not None:
            return remembered.result
        result = self._handlers[kind](context, *arguments)
        self.tokens.remember(kind, token, result, context.latest_ms)
        return result

    def _send(
        self, context: Context, producer_id: int, sequence: int, floor: int, chained: bool, dedup_ms: int, batches: Any
    ) -> Any:
        """Return for each batch an `Outcome`, or a packed error."""
        producer = self.producers.get(producer_id)
        if (result := earlier_result(producer, sequence, floor)) is not None:
            return result
        refusal = _AFTER_A_REFUSAL if producer.broken else None
        if chained and refusal is None:  # all of it or none, so that what is stored is a prefix of what was put
            refusal = yield from self._first_refusal(context, batches)
        outcomes, start = [], 0
        for number, batch in enumerate(batches, 1):
            if number % _BATCHES_PER_PULSE == 0:
                yield
            try:
                outcomes.append(pack_error(refusal) if refusal else self._store(context, start, dedup_ms, *batch))
            except Refused as error:
                outcomes.append(pack_error(error))
            start += batch[4]
        result = tuple(outcomes)
        self.producers.record(producer_id, producer, sequence, floor, result, refusal is not None, context.latest_ms)
        return result

    def _first_refusal(self, context: Context, batches: Any) -> Generator[None, None, Refused | None]:
        counts: dict[tuple[str, str], int] = {}
        try:
            for number, (name, queue, count, _, _, _, dedup_key, *_) in enumerate(batches, 1):
                if number % _BATCHES_PER_PULSE == 0:
                    yield
                topic_id = self._topic_id(name, queue)
                if dedup_key is not None and self._first_send(context, topic_id, dedup_key, count) is None:
                    _check_repeat(dedup_key, counts.setdefault((name, dedup_key), count), count)
        except Refused as refusal:
            return refusal
        return None

    def _first_send(self, context: Context, topic_id: int, dedup_key: str, count: int) -> Any:
        """Return the outcome of an earlier send with this key, if there was one."""
        first = self.dedup_keys.find(topic_id, dedup_key, context.earliest_ms)
        if first is not None:
            _check_repeat(dedup_key, first[1], count)
        return first

    def _topic_id(self, name: str, queue: int) -> int:
        topic = self.topics.get(name)
        check_queue(name, queue, topic.queues)
        return topic.id

    def _store(
        self,
        context: Context,
        start: int,
        dedup_ms: int,
        name: str,
        queue: int,
        count: int,
        columns_bytes: int,
        size_bytes: int,
        crc: int,
        dedup_key: str | None,
        timing: Any,
        half: Any = None,
    ) -> tuple[Any, ...]:
        topic_id = self._topic_id(name, queue)
        if dedup_key is not None and (first := self._first_send(context, topic_id, dedup_key, count)):
            return (*first, True)
        # A message's id is its batch's address plus its place in the batch, which has a byte or more for each.
        extent = context.extent(start, size_bytes, crc)
        offset = base_ms = due_ms = None
        if half is not None:
            producer_group, rule, first_check_ms = half
            # A check does no harm by being early, and one clock that is ahead must not put it off.
            times_ms = (context.latest_ms, context.earliest_ms + first_check_ms)
            place, blank = (producer_group, name, topic_id, queue), bytes(count)
            halves = HalfBatch(*place, rule, *times_ms, blank, blank, columns_bytes, *extent)
            self.transactions.begin(context, halves)
        elif timing is None:
            offset = self.queues.append(
                topic_id, queue, extent, count, columns_bytes, extent.address, context.latest_ms
            )
        else:
            base_ms, due_ms = schedule_batch(
                self.schedule, context, timing, (topic_id, queue), extent, count, columns_bytes
            )
        self.stored_messages += count
        self.stored_bytes += size_bytes
        outcome = (extent.address, count, queue, offset, base_ms, due_ms)
        if dedup_key is not None:
            self.dedup_keys.remember(topic_id, dedup_key, outcome, context.latest_ms + dedup_ms)
        return (*outcome, False)


def _check_repeat(dedup_key: str, first_count: int, count: int) -> None:
    if count != first_count:
        raise Conflict(
            f"the dedup_key {dedup_key!r} was used for a send of {first_count} messages, so this one of "
            f"{count} was not stored. Give each different send its own key."
        )
