"""Applying a send: each batch goes to its queue, to the schedule, or among the open transactions."""

from collections.abc import Generator, Sequence

from mqcluster.cluster.state.commands import HalfRule, Send, SendBatch
from mqcluster.cluster.state.dedup import DedupKeys, FirstSend
from mqcluster.cluster.state.producers import Producers, earlier_result
from mqcluster.cluster.state.send_results import BatchRefusal, BatchResult, RefusalCode, SendResult
from mqcluster.cluster.state.topics import Topic, Topics
from mqcluster.protocol.batch import Outcome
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
        refusal = BatchRefusal(RefusalCode.AFTER_REFUSAL) if producer.broken else None
        if command.chained and refusal is None:  # all of it or none, so that what is stored is a prefix of what was put
            refusal = yield from self._first_refusal(context, command.batches)
        results = []
        start = 0
        for number, batch in enumerate(command.batches, 1):
            results.append(refusal or self._store(context, batch, start, command))
            start += batch.size_bytes
            if number % _BATCHES_PER_PIECE == 0:
                yield
        result = tuple(results)
        self._producers.record(command, producer, result, refusal is not None, context.latest_ms)
        return result

    def _first_refusal(
        self, context: Context, batches: Sequence[SendBatch]
    ) -> Generator[None, None, BatchRefusal | None]:
        """Find out, without storing anything, whether some batch would be refused."""
        counts: dict[tuple[str, str], int] = {}  # of the first batch here with each topic and deduplication key
        for number, batch in enumerate(batches, 1):
            topic = self._topics.find(batch.topic)
            if topic is None or batch.queue >= topic.queues:
                return _no_such_queue(batch, topic)
            if batch.dedup_key is not None:
                first = self._dedup_keys.find(topic.id, batch.dedup_key, context.earliest_ms)
                if isinstance(first, FirstSend):
                    first_count = first.messages
                else:
                    first_count = counts.setdefault((batch.topic, batch.dedup_key), batch.messages)
                if first_count != batch.messages:
                    return _different_count(batch, first_count)
            if number % _BATCHES_PER_PIECE == 0:
                yield
        return None

    def _store(self, context: Context, batch: SendBatch, start: int, command: Send) -> BatchResult:
        topic = self._topics.find(batch.topic)
        if topic is None or batch.queue >= topic.queues:
            return _no_such_queue(batch, topic)
        if batch.dedup_key is not None:
            first = self._dedup_keys.find(topic.id, batch.dedup_key, context.earliest_ms)
            if isinstance(first, FirstSend):
                if first.messages != batch.messages:
                    return _different_count(batch, first.messages)
                return Outcome(*first, duplicate=True)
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
        if batch.dedup_key is not None:
            first = FirstSend(extent.address, batch.messages, batch.queue, offset, received_ms, due_ms)
            until_ms = context.latest_ms + command.dedup_ms
            self._dedup_keys.remember(topic.id, batch.dedup_key, first, until_ms, hash_if_long=command.hashes_long_keys)
        return build_row(Outcome, (extent.address, batch.messages, batch.queue, offset, received_ms, due_ms, False))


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


def _different_count(batch: SendBatch, first_count: int) -> BatchRefusal:
    return BatchRefusal(RefusalCode.DEDUP_COUNT, (batch.dedup_key, first_count, batch.messages))
