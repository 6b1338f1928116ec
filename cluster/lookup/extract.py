"""What a log record says of messages: the copies that it carries, and the events that it notes.

A record does not tell whether its commands took effect. A send may be a repeat, and a release may be stale. So these
are only candidates, which `trace` checks against the state.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeVar, TypeVarTuple
from zlib import crc32

import trio

from mqcluster.cluster.state.commands import DeleteTopic, Once, Relocate, Send
from mqcluster.cluster.state.commands_groups import (
    FailMessages,
    MessageCopy,
    PurgeDeadLetters,
    Redrive,
    RedriveToTopic,
    SendBack,
)
from mqcluster.cluster.state.commands_recurring import FireSchedules
from mqcluster.cluster.state.dead_letters import LETTERS, subscription_of_letter
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.batch import Attributes, Columns, to_columns
from mqcluster.protocol.codec import Buffer, encode
from mqcluster.protocol.groups import Failure, queue_of
from mqcluster.protocol.rocketmq_groups import ROCKETMQ_PROPERTY, dead_letter_topic, retry_topic, rocketmq_id
from mqcluster.protocol.schema import tag_of
from mqcluster.protocol.unpacking import Unpacked, is_large
from mqcluster.scheduler.sorted_batches import has_attributes, unpack_sorted_batch
from mqcluster.scheduler.state.applying import Command, decode_command
from mqcluster.scheduler.state.commands import Cancel, Decide, Release
from mqcluster.scheduler.state.delays import DELAYED_BATCHES
from mqcluster.storage.command_framing import Context, unpack_commands
from mqcluster.storage.queues import QUEUED_BATCHES, topic_of_batch
from mqcluster.storage.records import COMMANDS, Entry

_HASH_MASK = 2**32 - 1

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Copy(NamedTuple):
    """A batch in a record."""

    kind: type[Command[Any]]  # of its command
    time_ms: int
    address: int
    size_bytes: int
    messages: int
    columns_bytes: int
    first_id: int  # unless it lists its ids
    owner: str | int | None  # a topic's name, or the id of a topic or a subscription. A commit names none
    queue: int = 0
    queued: bool = False  # it is meant for a queue
    schedule_id: int | None = None  # its first id in the schedule, if it may wait there
    is_sorted: bool = False
    due_ms: int | None = None
    producer_group: str | None = None
    failure: Failure | None = None
    sent_back: tuple[str, str] | None = None  # by this RocketMQ group, from this topic
    moved_from: int | None = None  # the address at which a relocated batch entered its queue
    key_hashes: bytes | None = None  # what `pack_key_hashes` gave, if the leader asked


class EventName(NamedTuple):
    """What an event is found by."""

    kind: type[Command[Any]]
    subject: tuple[int | str | None, ...]


class Event(NamedTuple):
    """A rollback, failure in place, cancel, purge or deletion in a record. It carries no copy of a message."""

    name: EventName
    time_ms: int
    address: int
    value: Any  # in that order: the indexes, the `Failure`, the due time, None, or the topic's id


class Contents:
    """A copy, decoded as far as it is asked for."""

    def __init__(self, entry: Entry, copy: Copy) -> None:
        self._copy = copy
        self._data = _bytes_of(entry, copy)
        self._unpacked: Unpacked | None = None
        self.ids: Sequence[int] = range(copy.first_id, copy.first_id + copy.messages)
        if copy.is_sorted:  # a moved one has only the messages that were left
            places, dues_ms, self._sorted_bodies, attributes = unpack_sorted_batch(self._data, copy.messages)
            self.columns = to_columns(attributes, dues_ms, [copy.first_id + place for place in places])
        else:
            self._unpacked = Unpacked(self._data, copy.columns_bytes, copy.first_id)
            self.columns = self._unpacked.columns
        self.ids = self.columns.ids or self.ids
        self._rocketmq_ids = self._find_rocketmq_ids()  # now, since a large copy is on a thread

    def keys(self) -> Iterator[str]:
        shard_keys = (key for key, _ in groupby(self.columns.shard_keys or ()) if key is not None)  # they often repeat
        keys = chain.from_iterable(filter(None, self.columns.keys or ()))
        return chain(shard_keys, keys, filter(None, self._rocketmq_ids))

    def _find_rocketmq_ids(self) -> Sequence[str | None]:
        properties = self.columns.properties
        if properties and _may_have(self._data, self._copy, ROCKETMQ_PROPERTY.encode()):
            return list(map(rocketmq_id, properties))
        return ()

    async def with_key(self, key: str) -> list[int]:
        return await _on_a_thread_if_large(self._copy, self._with_key, key)

    def _with_key(self, key: str) -> list[int]:
        indexes = {index for index, keys in enumerate(self.columns.keys or ()) if keys and key in keys}
        for column in (self.columns.shard_keys or (), self._rocketmq_ids):
            indexes.update(index for index, value in enumerate(column) if value == key)
        return sorted(indexes)

    def message(self, index: int) -> tuple[bytes, Columns]:
        """Return a message's body, and the columns that its producer gave it."""
        bodies = self._sorted_bodies if self._unpacked is None else self._unpacked.bodies
        attributes: Attributes = tuple(column and column[index] for column in self.columns[:4])  # type: ignore[assignment]
        return bodies[index], to_columns([attributes])


async def read_contents(entry: Entry, copy: Copy) -> Contents:
    return await _on_a_thread_if_large(copy, Contents, entry, copy)


async def _on_a_thread_if_large(copy: Copy, work: Callable[[*Args], T], *args: *Args) -> T:
    if is_large(copy.size_bytes, copy.size_bytes if copy.is_sorted else copy.columns_bytes):
        return await trio.to_thread.run_sync(work, *args)
    return work(*args)


def _bytes_of(entry: Entry, copy: Copy) -> memoryview:
    assert entry.record is not None
    start = copy.address - entry.address
    return memoryview(entry.record)[start : start + copy.size_bytes]


def may_have_keys(entry: Entry, copy: Copy) -> bool:
    return has_attributes(_bytes_of(entry, copy), copy.messages) if copy.is_sorted else bool(copy.columns_bytes)


def may_hold(entry: Entry, copy: Copy, text: bytes) -> bool:
    """Tell, without decoding a copy, whether some attribute of it could be this text."""
    return _may_have(_bytes_of(entry, copy), copy, text)


def _may_have(data: memoryview, copy: Copy, text: bytes) -> bool:
    return text in bytes(data[: None if copy.is_sorted else copy.columns_bytes])


def hash_keys(keys: Iterable[str]) -> Iterator[int]:
    return map(crc32, map(str.encode, keys))


def pack_key_hashes(columns: Columns, packed_columns: Buffer) -> bytes | None:
    """Hash a batch's keys while the leader has them decoded, which spares every broker's index the decoding.

    Return None for a batch that is left to the index: a large one, or one that may have RocketMQ's ids.
    """
    if is_large(0, len(packed_columns)) or (columns.properties and ROCKETMQ_PROPERTY.encode() in bytes(packed_columns)):
        return None
    shard_keys = dict.fromkeys(columns.shard_keys or ())  # they often repeat
    shard_keys.pop(None, None)
    keys = [*shard_keys, *chain.from_iterable(filter(None, columns.keys or ()))]
    return struct.pack(f"<{len(keys)}I", *hash_keys(keys))


def unpack_key_hashes(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // 4}I", packed)


def hash_ids(ids: Sequence[int]) -> Iterator[int]:
    return map(_HASH_MASK.__and__, ids)


def hash_name(name: EventName) -> int:
    return crc32(encode((tag_of(name.kind), *name.subject)))


def read_mentions(entry: Entry, machine: Machine) -> Iterator[Copy | Event]:
    """Yield a record's copies and events in order. A relocated copy counts only while its row points to it."""
    if entry.kind == COMMANDS:
        for context, encoded in unpack_commands(entry):
            yield from _mentions(context, decode_command(encoded), machine)


def _mentions(context: Context, command: Command[Any], machine: Machine) -> Iterable[Copy | Event]:
    """Each command here must also say that it `needs_indexing`."""
    match command:
        case Send():
            return _sent(context, command)
        case Release():
            return _released(context, command)
        case FireSchedules():
            return _fired(context, command)
        case Decide():
            return _decided(context, command)
        case FailMessages():
            return _failed(context, command)
        case Redrive() | RedriveToTopic():
            return _redriven(context, command)
        case SendBack():
            return [_sent_back(context, command)]
        case Relocate():
            return _relocated(context, command, machine)
        case Cancel():
            return [_event(context, EventName(Cancel, (command.message_id,)), command.due_ms)]
        case PurgeDeadLetters():
            return [_event(context, EventName(PurgeDeadLetters, (command.group, command.message_id)), None)]
        case DeleteTopic():
            return [_event(context, EventName(DeleteTopic, (command.name,)), command.topic_id)]
        case Once():
            return _mentions(context, command.unwrap(), machine)
    return ()


def _event(context: Context, name: EventName, value: object) -> Event:
    return Event(name, context.latest_ms, context.blob_address, value)


def _sent(context: Context, command: Send) -> Iterator[Copy]:
    address = context.blob_address
    for batch in command.batches:
        copy = Copy(
            Send,
            context.latest_ms,
            address,
            batch.size_bytes,
            batch.messages,
            batch.columns_bytes,
            first_id=address,
            owner=batch.topic,
            queue=batch.queue,
            queued=True,
            key_hashes=batch.key_hashes,
        )
        if batch.half is not None:
            copy = copy._replace(queued=False, producer_group=batch.half.producer_group)
        elif batch.timing is not None:
            copy = copy._replace(queued=False, schedule_id=address, is_sorted=batch.timing.first_index is not None)
        yield copy
        address += batch.size_bytes


def _released(context: Context, command: Release) -> Iterator[Copy]:
    address = context.blob_address
    for batch in command.batches:
        yield Copy(
            Release,
            context.latest_ms,
            address,
            batch.size_bytes,
            batch.messages,
            batch.columns_bytes,
            batch.first_id,
            owner=batch.topic_id,
            queue=batch.queue,
            queued=True,
            due_ms=batch.due_ms,
        )
        address += batch.size_bytes


def _fired(context: Context, command: FireSchedules) -> Iterator[Copy]:
    """Each is a new message, whose id is its address. So it counts as a send."""
    address = context.blob_address
    for firing in command.firings:
        yield Copy(
            Send,
            context.latest_ms,
            address,
            firing.size_bytes,
            1,
            firing.columns_bytes,
            first_id=address,
            owner=firing.topic_id,
            queue=firing.queue,
            queued=True,
            due_ms=firing.due_ms,
        )
        address += firing.size_bytes


def _decided(context: Context, command: Decide) -> Iterator[Copy | Event]:
    address = context.blob_address
    for change in command.changes:
        if change.rollbacks:
            yield _event(context, EventName(Decide, (change.last_id,)), change.rollbacks)
        if (copy := change.copy) is not None:
            count = len(change.commits)
            is_delayed = copy.timing is not None
            yield Copy(
                Decide,
                context.latest_ms,
                address,
                copy.size_bytes,
                count,
                copy.columns_bytes,
                first_id=change.last_id + 1 - count,
                owner=None,
                queued=not is_delayed,
                schedule_id=address if is_delayed else None,
            )
            address += copy.size_bytes


def _failed(context: Context, command: FailMessages) -> Iterator[Copy | Event]:
    address = context.blob_address
    for failed in command.messages:
        failure = failed.failure
        if failed.copy is None:
            name = EventName(FailMessages, (command.subscription_id, failure.stream, failure.position))
            yield _event(context, name, failure)
        else:
            copy = _of_one(
                context, FailMessages, address, failed.copy, command.subscription_id, queue_of(failure.stream)
            )
            yield copy._replace(schedule_id=address, failure=failure)
            address += copy.size_bytes


def _redriven(context: Context, command: Redrive | RedriveToTopic) -> Iterator[Copy]:
    address = context.blob_address
    for letter in command.letters:
        copy = _of_one(context, type(command), address, letter.copy, command.subscription_id, letter.queue)
        yield copy._replace(queued=True)
        address += copy.size_bytes


def _sent_back(context: Context, command: SendBack) -> Copy:
    address = context.blob_address
    topic = retry_topic(command.group) if command.level else dead_letter_topic(command.group)
    copy = _of_one(context, SendBack, address, command.copy, topic, command.queue)
    if command.copy.message_id:
        copy = copy._replace(sent_back=(command.group, command.topic))
    else:
        copy = copy._replace(first_id=address)
    return copy._replace(schedule_id=address) if command.level else copy._replace(queued=True)


def _of_one(
    context: Context, kind: type[Command[Any]], address: int, copy: MessageCopy, owner: str | int, queue: int
) -> Copy:
    return Copy(kind, context.latest_ms, address, copy.size_bytes, 1, copy.columns_bytes, copy.message_id, owner, queue)


def _relocated(context: Context, command: Relocate, machine: Machine) -> Iterator[Copy]:
    address = context.blob_address
    for row in command.rows:
        copy_of = partial(Copy, Relocate, context.latest_ms, address, row.size_bytes)
        if row.table == DELAYED_BATCHES:
            delayed = machine.schedule.owed(row.key)
            if delayed is not None and delayed.address == address:
                yield copy_of(
                    delayed.messages,
                    delayed.columns_bytes,
                    delayed.first_id,
                    delayed.topic_id,
                    delayed.queue,
                    schedule_id=delayed.first_id,
                    is_sorted=delayed.cursor is not None,
                )
        elif row.table == QUEUED_BATCHES:
            batch = machine.queues.owed(row.key)
            if batch is not None and batch.extent.address == address:
                copy = copy_of(
                    batch.messages, batch.columns_bytes, batch.first_id, topic_of_batch(row.key), batch.queue
                )
                yield copy._replace(
                    time_ms=batch.stored_ms, queued=True, due_ms=batch.due_ms, moved_from=batch.first_extent.address
                )
        elif row.table == LETTERS:
            letter = machine.consumer_groups.dead_letters.owed(row.key)
            if letter is not None and letter.extent.address == address:
                yield copy_of(1, letter.columns_bytes, letter.id, subscription_of_letter(row.key), letter.queue)
        else:
            half_batch = machine.transactions.find(int.from_bytes(row.key))
            if half_batch is not None and half_batch.address == address:
                yield copy_of(
                    len(half_batch.states),
                    half_batch.columns_bytes,
                    half_batch.first_id,
                    half_batch.topic_id,
                    half_batch.queue,
                    producer_group=half_batch.producer_group,
                )
        address += row.size_bytes
