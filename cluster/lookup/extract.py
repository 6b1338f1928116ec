"""What a log record says of messages: the copies that it carries, and the events that it notes.

A record does not tell whether its commands took effect. A send may be a repeat, and a release may be stale. So these
are only leads, which `stories` checks against the state.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

from mqcluster.cluster.state.dead_letters import LETTERS, feed_of_letter
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.batch import Attributes, Columns, to_columns, unpack_bodies, unpack_columns
from mqcluster.protocol.codec import encode
from mqcluster.protocol.groups import Failure, queue_of
from mqcluster.protocol.rocketmq_groups import ROCKETMQ_PROPERTY, dead_letter_topic, retry_topic, rocketmq_id
from mqcluster.replication.commands import Command, Context, unpack_commands
from mqcluster.scheduler.state.delays import RUNS
from mqcluster.scheduler.state.sorted_batches import has_attributes, unpack_run
from mqcluster.storage.records import COMMANDS, Entry

Name = tuple[Any, ...]  # a kind of command, and what it concerns

_HASH_MASK = 2**32 - 1


class Copy(NamedTuple):
    """A batch in a record."""

    kind: int  # of its command
    time_ms: int
    address: int
    size_bytes: int
    messages: int
    columns_bytes: int
    first_id: int  # unless it lists its ids
    owner: str | int | None  # a topic's name, or the id of a topic or a feed. A commit names none
    queue: int = 0
    queued: bool = False  # it is meant for a queue
    run_id: int | None = None  # its first id in the schedule, if it may wait there
    is_sorted: bool = False
    due_ms: int | None = None
    producer_group: str | None = None
    failure: Failure | None = None
    sent_back: tuple[str, str] | None = None  # by this pulling group, from this topic


class Event(NamedTuple):
    name: Name
    time_ms: int
    address: int
    value: Any


class Contents:
    """A copy, decoded as far as it is asked for."""

    def __init__(self, entry: Entry, copy: Copy) -> None:
        self._copy, self._data = copy, _bytes_of(entry, copy)
        self._bodies: Sequence[bytes] | None = None
        self.ids: Sequence[int] = range(copy.first_id, copy.first_id + copy.messages)
        if copy.is_sorted:  # a moved one has only the messages that were left
            places, dues_ms, self._bodies, attributes = unpack_run(self._data, copy.messages)
            self.columns = to_columns(attributes, dues_ms, [copy.first_id + place for place in places])
        else:
            self.columns = unpack_columns(self._data, copy.columns_bytes)
        self.ids = self.columns.ids or self.ids

    def keys(self) -> Iterator[str]:
        shard_keys = set(self.columns.shard_keys or ())  # which repeat, where keys seldom do
        shard_keys.discard(None)
        keys = chain.from_iterable(filter(None, self.columns.keys or ()))
        return chain(shard_keys, keys, filter(None, self._rocketmq_ids()))

    def _rocketmq_ids(self) -> Iterable[str | None]:
        properties = self.columns.properties
        marked = properties and _may_have(self._data, self._copy, ROCKETMQ_PROPERTY.encode())
        return map(rocketmq_id, properties) if properties and marked else ()

    def with_key(self, key: str) -> list[int]:
        indexes = {index for index, keys in enumerate(self.columns.keys or ()) if keys and key in keys}
        for column in (self.columns.shard_keys or (), self._rocketmq_ids()):
            indexes.update(index for index, value in enumerate(column) if value == key)
        return sorted(indexes)

    def message(self, index: int) -> tuple[bytes, Columns]:
        """Return a message's body, and the columns that its producer gave it."""
        if self._bodies is None:
            self._bodies = unpack_bodies(self._data, self._copy.columns_bytes)
        attributes: Attributes = tuple(column and column[index] for column in self.columns[:4])  # type: ignore[assignment]
        return self._bodies[index], to_columns([attributes])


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


def hash_ids(ids: Sequence[int]) -> Iterator[int]:
    return map(_HASH_MASK.__and__, ids)


def hash_name(name: Name) -> int:
    return crc32(encode(name))


def read_traces(entry: Entry, machine: Machine) -> Iterator[Copy | Event]:
    """Yield them in the order of the log. A moved copy is left out once its row has gone, or has moved on."""
    if entry.kind == COMMANDS:
        for context, (kind, *arguments) in unpack_commands(entry):
            if kind == Command.MOVE:
                yield from _moved(context, machine, *arguments)
            elif kind in _READERS:
                yield from _READERS[kind](context, *arguments)


def _event(context: Context, name: Name, value: Any = None) -> Event:
    return Event(name, context.latest_ms, context.blob_address, value)


def _sent(context: Context, *arguments: Any) -> Iterator[Copy]:
    address = context.blob_address
    for topic, queue, count, columns_bytes, size_bytes, _, _, timing, *half in arguments[-1]:
        copy = Copy(
            Command.SEND, context.latest_ms, address, size_bytes, count, columns_bytes, address, topic, queue, True
        )
        if half:
            copy = copy._replace(queued=False, producer_group=half[0][0])
        elif timing is not None:
            copy = copy._replace(queued=False, run_id=address, is_sorted=timing[3] is not None)
        yield copy
        address += size_bytes


def _released(context: Context, *arguments: Any) -> Iterator[Copy]:
    address = context.blob_address
    for owner, queue, count, columns_bytes, size_bytes, _, first_id, due_ms in arguments[-1]:
        batch = (address, size_bytes, count, columns_bytes, first_id)
        yield Copy(Command.RELEASE, context.latest_ms, *batch, owner, queue, queued=True, due_ms=due_ms)
        address += size_bytes


def _decided(context: Context, *arguments: Any) -> Iterator[Copy | Event]:
    address = context.blob_address
    for last_id, commits, copy, rollbacks, _, _ in arguments[-1]:
        if rollbacks:
            yield _event(context, (Command.DECIDE, last_id), rollbacks)
        if copy:
            columns_bytes, size_bytes, _, timing = copy
            batch = (address, size_bytes, len(commits), columns_bytes, last_id + 1 - len(commits))
            yield Copy(Command.DECIDE, context.latest_ms, *batch, None, queued=not timing, run_id=timing and address)
            address += size_bytes


def _failed(context: Context, feed_id: int, member_id: str, killed: bool, items: Any) -> Iterator[Copy | Event]:
    address = context.blob_address
    for fields, copy in items:
        failure = Failure(*fields)
        if copy is None:
            yield _event(context, (Command.FAIL, feed_id, failure.stream, failure.position), failure)
        else:
            message_id, columns_bytes, size_bytes, _ = copy
            batch = (address, size_bytes, 1, columns_bytes, message_id, feed_id, queue_of(failure.stream))
            yield Copy(Command.FAIL, context.latest_ms, *batch, run_id=address, failure=failure)
            address += size_bytes


def _redriven(kind: int, context: Context, feed_id: int, letters: Any, *token: str) -> Iterator[Copy]:
    address = context.blob_address
    for queue, (message_id, columns_bytes, size_bytes, _) in letters:
        batch = (address, size_bytes, 1, columns_bytes, message_id)
        yield Copy(kind, context.latest_ms, *batch, feed_id, queue, queued=True)
        address += size_bytes


def _sent_back(
    context: Context, group: str, topic: str, _: int, queue: int, level: int, copy: Any, token: str
) -> Iterator[Copy]:
    address, (message_id, columns_bytes, size_bytes, _) = context.blob_address, copy
    batch = (context.latest_ms, address, size_bytes, 1, columns_bytes, message_id or address)
    owner, source = (retry_topic if level else dead_letter_topic)(group), (group, topic) if message_id else None
    yield Copy(Command.SEND_BACK, *batch, owner, queue, not level, address if level else None, sent_back=source)


def _moved(context: Context, machine: Machine, items: Any) -> Iterator[Copy]:
    address = context.blob_address
    for table, key, _, size_bytes in items:
        head = (Command.MOVE, context.latest_ms, address, size_bytes)
        if table == RUNS:
            if (run := machine.schedule.owed(key)) is not None and run.address == address:
                batch = (run.messages, run.columns_bytes, run.first_id, run.topic_id, run.queue)
                yield Copy(*head, *batch, run_id=run.first_id, is_sorted=run.cursor is not None)
        elif table == LETTERS:
            if (
                letter := machine.consumer_groups.dead_letters.owed(key)
            ) is not None and letter.extent.address == address:
                yield Copy(*head, 1, letter.columns_bytes, letter.id, feed_of_letter(key), letter.queue)
        elif (halves := machine.transactions.find(int.from_bytes(key))) is not None and halves.address == address:
            batch = (len(halves.states), halves.columns_bytes, halves.first_id, halves.topic_id, halves.queue)
            yield Copy(*head, *batch, producer_group=halves.producer_group)
        address += size_bytes


def _once(context: Context, token: str, command: tuple[Any, ...]) -> Iterable[Copy | Event]:
    kind, *arguments = command
    return _READERS[kind](context, *arguments) if kind in _READERS else ()


_READERS: dict[int, Any] = {
    Command.ONCE: _once,
    Command.SEND: _sent,
    Command.RELEASE: _released,
    Command.DECIDE: _decided,
    Command.FAIL: _failed,
    Command.REDRIVE: partial(_redriven, Command.REDRIVE),
    Command.REDRIVE_TO_TOPIC: partial(_redriven, Command.REDRIVE_TO_TOPIC),
    Command.SEND_BACK: _sent_back,
    Command.CANCEL: lambda context, message_id, due_ms: [_event(context, (Command.CANCEL, message_id), due_ms)],
    Command.PURGE: lambda context, group, message_id: [_event(context, (Command.PURGE, group, message_id))],
    Command.DELETE_TOPIC: lambda context, name, topic_id: [_event(context, (Command.DELETE_TOPIC, name), topic_id)],
}
