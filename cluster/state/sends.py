"""Applying a send: each batch goes to its queue, to the schedule, or among the open transactions."""

from collections.abc import Generator, Sequence

from mqcluster.cluster.state.commands import HalfRule, Send, SendBatch
from mqcluster.cluster.state.dedup import DedupKeys
from mqcluster.cluster.state.key_journal import FirstSend
from mqcluster.cluster.state.producers import Producers, earlier_result
from mqcluster.cluster.state.repeats import CheckedKeys, find_repeats
from mqcluster.cluster.state.send_results import BatchRefusal, BatchResult, RefusalCode, SendResult, SplitResult
from mqcluster.cluster.state.topics import Topic, Topics
from mqcluster.protocol.batch import Outcome
from mqcluster.protocol.errors import OutOfSequence
from mqcluster.protocol.transactions import UNDECIDED
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.scheduler.state.transactions import HalfBatch, Transactions
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import Extent, Queues
from mqcluster.storage.rows import build_row

# Each batch may cost a read of the disk, and a send may have thousands. So applying yields after this many.
_BATCHES_PER_PIECE = 64


class MessagesStored(Effect):
    """A batch was stored, whether plain, delayed or half."""

    messages: int
    size_bytes: int


class Sends:
    """Stores each of a producer's requests once."""

    def __init__(
        self,
        topics: Topics,
        queues: Queues,
        producers: Producers,
        dedup_keys: DedupKeys,
        schedule: Schedule,
        transactions: Transactions,
        effects: Effects,
    ) -> None:
        self._topics = topics
        self._queues = queues
        self._producers = producers
        self._dedup_keys = dedup_keys
        self._schedule = schedule
        self._transactions = transactions
        self._effects = effects

    @applies
    def send(self, context: Context, command: Send) -> Generator[None, None, SendResult]:
        producer = self._producers.get(command.producer_id)
        if (result := earlier_result(producer, command.sequence, command.floor)) is not None:
            return result
        batches = command.batches
        checked_keys = yield from find_repeats(self._topics, self._dedup_keys, batches, context.earliest_ms)
        refusal = BatchRefusal(RefusalCode.AFTER_REFUSAL) if producer.broken else None
        if command.chained and refusal is None:  # all of it or none, so that what is stored is a prefix of what was put
            refusal = yield from self._first_refusal(batches, checked_keys)
        if refusal is None and checked_keys:
            _check_left_out(batches, checked_keys)
        results: list[BatchResult] = []
        start = 0
        for number, batch in enumerate(batches):
            if refusal is not None:
                results.append(refusal)
            elif batch.no_room:
                results.append(BatchRefusal(RefusalCode.NO_ROOM, (batch.topic,)))
            elif (topic := self._topics.find(batch.topic)) is None or batch.queue >= topic.queues:
                results.append(_no_such_queue(batch, topic))
            elif number in checked_keys:
                results.append(self._store_new(context, batch, start, topic, command, checked_keys[number]))
            else:
                results.append(self._store(context, batch, start, topic))
            start += batch.size_bytes
            if len(results) % _BATCHES_PER_PIECE == 0 or batch.key_column is not None:
                yield
        result = tuple(results)
        self._producers.record(command, producer, result, refusal is not None, context.latest_ms)
        return result

    def _first_refusal(
        self, batches: Sequence[SendBatch], checked_keys: dict[int, CheckedKeys]
    ) -> Generator[None, None, BatchRefusal | None]:
        """Find out, without storing anything, whether some batch would be refused."""
        for number, batch in enumerate(batches):
            topic = self._topics.find(batch.topic)
            if topic is None or batch.queue >= topic.queues:
                return _no_such_queue(batch, topic)
            if number in checked_keys:
                for index, repeat in sorted(checked_keys[number].repeats.items()):
                    if repeat.messages != batch.messages_per_key():
                        return _different_count(batch, index, repeat.messages)
            if (number + 1) % _BATCHES_PER_PIECE == 0:
                yield
        return None

    def _store_new(
        self, context: Context, batch: SendBatch, start: int, topic: Topic, command: Send, checked: CheckedKeys
    ) -> BatchResult:
        """Store a batch that has deduplication keys, unless they are all repeats."""
        hashes, repeats = checked
        new_hashes = [hashed for index, hashed in enumerate(hashes) if index not in repeats] if repeats else hashes
        stored = None
        if new_hashes:
            outcome = self._store(context, batch, start, topic)
            first_id, _, queue, offset, received_ms, due_ms, _ = outcome
            stored = build_row(FirstSend, (first_id, batch.messages_per_key(), queue, offset, received_ms, due_ms))
            until_ms = context.latest_ms + command.dedup_ms
            if command.hashes_keys:
                self._dedup_keys.journal.remember(new_hashes, stored, until_ms)
            else:
                (key,) = batch.all_dedup_keys()
                self._dedup_keys.remember_in_row(topic.id, key, stored, until_ms)
            if not repeats:
                return outcome
        parts: list[Outcome | BatchRefusal] = []
        new_count = 0
        for index, key in enumerate(batch.all_dedup_keys()):
            if (repeat := repeats.get(index)) is None:
                assert stored is not None
                _add_part(parts, Outcome(*stored.later(new_count), duplicate=False))
                new_count += 1
            elif repeat.messages != batch.messages_per_key():
                parts.append(_different_count(batch, index, repeat.messages))
            else:
                first = repeat.first or self._dedup_keys.find(topic.id, [key], [hashes[index]], 0)[0]
                _add_part(parts, Outcome(*first, duplicate=True))
        return parts[0] if len(parts) == 1 else SplitResult(tuple(parts))

    def _store(self, context: Context, batch: SendBatch, start: int, topic: Topic) -> Outcome:
        # A message's id is its batch's address plus its index in the batch, which has a byte or more for each.
        extent = context.extent(start, batch.size_bytes, batch.crc)
        offset = received_ms = due_ms = None
        if batch.half is not None:
            self._transactions.begin(context, _half_batch(context, batch, batch.half, topic, extent))
        elif batch.timing is not None:
            received_ms = batch.timing.received_ms
            due_ms = self._schedule.add(
                context, batch.timing, topic.id, batch.queue, extent, batch.messages, batch.columns_bytes
            )
        else:
            offset = self._queues.append(
                topic.id, batch.queue, extent, batch.messages, batch.columns_bytes, extent.address, context.latest_ms
            )
        self._effects.append(MessagesStored(batch.messages, batch.size_bytes))
        return build_row(Outcome, (extent.address, batch.messages, batch.queue, offset, received_ms, due_ms, False))


def _check_left_out(batches: Sequence[SendBatch], checked_keys: dict[int, CheckedKeys]) -> None:
    """Refuse a send unless the leader left out just the repeats. The client then sends it again."""
    for number, (hashes, repeats) in checked_keys.items():
        column = batches[number].key_column
        if column is not None and len(repeats) < len(hashes) and repeats.keys() != set(column.left_out):
            raise OutOfSequence("a deduplication key was used or forgotten while the request was on its way")


def _add_part(parts: list[Outcome | BatchRefusal], outcome: Outcome) -> None:
    """Add a message's outcome, as part of the last one if it goes on from there."""
    last = parts[-1] if parts else None
    if isinstance(last, Outcome) and last.offset is not None:
        count = last.messages
        if outcome == (last.first_id + count, 1, last.queue, last.offset + count, None, None, last.duplicate):
            parts[-1] = build_row(Outcome, (last.first_id, count + 1, *last[2:]))
            return
    parts.append(outcome)


def _half_batch(context: Context, batch: SendBatch, half: HalfRule, topic: Topic, extent: Extent) -> HalfBatch:
    return HalfBatch(
        half.producer_group,
        batch.topic,
        topic.id,
        batch.queue,
        half.delay,
        stored_ms=context.latest_ms,
        # A check does no harm by being early, and one clock that is ahead must not put it off.
        next_check_ms=context.earliest_ms + half.first_check_ms,
        states=bytes([UNDECIDED]) * batch.messages,
        checks=bytes(batch.messages),
        columns_bytes=batch.columns_bytes,
        address=extent.address,
        size_bytes=extent.size_bytes,
        crc=extent.crc,
        record_address=extent.record_address,
    )


def _no_such_queue(batch: SendBatch, topic: Topic | None) -> BatchRefusal:
    if topic is None:
        return BatchRefusal(RefusalCode.NO_TOPIC, (batch.topic,))
    return BatchRefusal(RefusalCode.NO_QUEUE, (batch.topic, batch.queue, topic.queues))


def _different_count(batch: SendBatch, key_index: int, first_count: int) -> BatchRefusal:
    arguments = (batch.all_dedup_keys()[key_index], first_count, batch.messages_per_key())
    return BatchRefusal(RefusalCode.DEDUP_COUNT, arguments)
