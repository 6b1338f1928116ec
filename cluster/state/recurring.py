"""Recurring messages: what each one sends, and which of its times is next.

One entry both stores a time's message and moves on to the next time. It names the time that it was built for, so a
repeated or stale entry does nothing.
"""

import struct
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from mqcluster.cluster.state.commands_recurring import AddSchedule, FireSchedules, Firing, RemoveSchedule
from mqcluster.cluster.state.sends import MessagesStored
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.errors import Conflict, LimitExceeded, NotFound
from mqcluster.protocol.layouts import no_such_topic
from mqcluster.protocol.recurrence import Recurrence
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import SCHEDULES_PER_SWEEP
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import Extent, Queues
from mqcluster.storage.state import Store

_TABLES = b"C"
_TIME = struct.Struct(">Q")
_TOPIC_ID = struct.Struct(">I")


class Recurring(NamedTuple):
    """A recurring message's times and progress."""

    name: str
    revision: int  # the address of the command that last added it
    topic_id: int
    recurrence: Recurrence
    next_ms: int | None  # None if it has no more times
    last_ms: int  # the last time that was sent, or 0
    fired: int  # how many were sent
    user: str = ""  # who last added it
    bytes_per_s: int = 0  # what it counts as against that user's send rate


class RecurringPayload(NamedTuple):
    """What it sends, as a batch of one. This is a row of its own, so that a firing does not write it again."""

    columns_bytes: int
    data: bytes


class NextTime(NamedTuple):
    """When a recurring message is next due."""

    next_ms: int
    name: str


class ScheduleAdded(Effect):
    """A recurring message was added or changed."""


def no_such_schedule(name: str) -> NotFound:
    return NotFound(f"there is no schedule {name!r}. To see those that exist, run: mqcluster schedule list")


class RecurringMessages:
    """The recurring messages by name, by next time and by topic."""

    def __init__(self, store: Store, topics: Topics, queues: Queues, expiry: Expiry, effects: Effects) -> None:
        self._topics = topics
        self._queues = queues
        self._expiry = expiry
        self._effects = effects
        self._rows = store.table(_TABLES + b"r", Recurring)  # by name
        self._payloads = store.table(_TABLES + b"p", RecurringPayload)  # by name
        self._by_time = store.table(_TABLES + b"d", str)  # next time and name -> name
        self._by_topic = store.table(_TABLES + b"t", str)  # topic id and name -> name
        self._rates = store.table(_TABLES + b"u", int)  # user -> bytes a second of all its schedules
        self._count = store.cell(_TABLES + b"n", int, 0)
        expiry.register(_TABLES, self._sweep_topic, is_long=True)

    # Questions

    def find(self, name: str) -> Recurring | None:
        """One whose topic is deleted is gone at once, though its rows go later."""
        row = self._rows.get(name.encode())
        return row if row is not None and self._queues.exists(row.topic_id) else None

    def topic_of(self, name: str) -> str:
        """Return its topic, or nothing if there is no such recurring message."""
        row = self.find(name)
        return "" if row is None else self._topics.name_of(row.topic_id) or ""

    def payload_of(self, name: str) -> RecurringPayload:
        return self._payloads[name.encode()]

    def names_after(self, name: str) -> Iterator[str]:
        return (row.name for _, row in self._rows.scan(name.encode() + b"\0"))

    def next_times(self, after: NextTime | None) -> Iterator[NextTime]:
        """Yield the soonest first."""
        low = b"" if after is None else _TIME.pack(after.next_ms) + after.name.encode() + b"\0"
        return (NextTime(_TIME.unpack_from(key)[0], name) for key, name in self._by_time.scan(low))

    def due_at(self, time: NextTime) -> Recurring | None:
        """Return the recurring message, if that is still its next time."""
        row = self._rows.get(time.name.encode())
        return row if row is not None and row.next_ms == time.next_ms else None

    def names_in(self, topic_id: int) -> Iterator[str]:
        return (name for _, name in self._by_topic.scan(_TOPIC_ID.pack(topic_id), _TOPIC_ID.pack(topic_id) + b"\xff"))

    # Changes

    @applies
    def add(self, context: Context, command: AddSchedule) -> None:
        name = command.name
        topic = self._topics.get(command.topic)
        if not topic.queues:
            raise no_such_topic(command.topic)
        self._check_topic(name, command.checked_topic, command.topic)
        stored = self._rows.get(name.encode())
        if stored is None and self._count.get() >= command.most_schedules:
            raise LimitExceeded(
                f"this broker group is at its limit of {command.most_schedules:,} schedules. Remove some."
            )
        self._check_rate(command, stored)
        row = Recurring(
            name,
            context.blob_address,
            topic.id,
            command.recurrence,
            command.first_ms,
            command.sent_until_ms,
            fired=0,
            user=command.user,
            bytes_per_s=command.bytes_per_s,
        )
        if (before := self.find(name)) is not None:
            row = row._replace(last_ms=max(before.last_ms, row.last_ms), fired=before.fired)
            if before.recurrence == row.recurrence:  # a program that adds it at each start must not put it off
                row = row._replace(next_ms=before.next_ms)
        if stored is not None:
            self._delete(stored)
        self._count.set(self._count.get() + 1)
        self._change_rate(row.user, row.bytes_per_s)
        self._payloads.put(name.encode(), RecurringPayload(command.columns_bytes, command.payload))
        self._by_topic.put(_topic_key(row), name)
        self._save(row)
        self._effects.append(ScheduleAdded())

    def _check_rate(self, command: AddSchedule, replaced: Recurring | None) -> None:
        """A change that adds nothing always passes, so a program can still add its schedules under a lowered rate."""
        freed = replaced.bytes_per_s if replaced is not None and replaced.user == command.user else 0
        total = self._rate_of(command.user) - freed + command.bytes_per_s
        if command.send_rate is not None and total > command.send_rate and command.bytes_per_s > freed:
            raise LimitExceeded(
                f"the schedules of user {command.user!r} would send {total:,} bytes a second, over its send rate of "
                f"{command.send_rate:,}. Send less or less often, remove a schedule, or have an operator run: "
                f"mqcluster user quota {command.user} --send-rate SIZE"
            )

    @applies
    def remove(self, context: Context, command: RemoveSchedule) -> int:
        if (row := self.find(command.name)) is None:
            raise no_such_schedule(command.name)
        self._check_topic(command.name, command.checked_topic)
        self._delete(row)
        return row.last_ms

    def _check_topic(self, name: str, *allowed_topics: str) -> None:
        if self.topic_of(name) not in ("", *allowed_topics):
            raise Conflict(f"someone else changed schedule {name!r} meanwhile. Look at it, and try again.")

    @applies
    def fire(self, context: Context, command: FireSchedules) -> None:
        start = 0
        for firing in command.firings:
            row = self._rows.get(firing.name.encode())
            if row is not None and (row.revision, row.next_ms) == (firing.revision, firing.expected_ms):
                self._fire(context, row, firing, context.extent(start, firing.size_bytes, firing.crc))
            start += firing.size_bytes

    def _fire(self, context: Context, row: Recurring, firing: Firing, extent: Extent) -> None:
        if (topic_name := self._topics.name_of(row.topic_id)) is None:
            self._delete(row)
            return
        if firing.queue >= self._topics.get(topic_name).queues:  # it has just shrunk, and the leader will choose again
            return
        self._by_time.delete(_time_key(row))
        if firing.due_ms > row.last_ms:  # or else it was sent under the recurrence that this one replaced
            self._queues.append(
                row.topic_id,
                firing.queue,
                extent,
                1,
                firing.columns_bytes,
                extent.address,
                context.latest_ms,
                firing.due_ms,
            )
            self._effects.append(MessagesStored(1, firing.size_bytes))
            row = row._replace(last_ms=firing.due_ms, fired=row.fired + 1)
        self._save(row._replace(next_ms=firing.next_ms))

    def note_topic_deleted(self, topic_id: int, now_ms: int) -> None:
        """Have the expiry delete its recurring messages, some at a time."""
        if next(self.names_in(topic_id), None) is not None:
            self._expiry.add(_TABLES, _TOPIC_ID.pack(topic_id), now_ms - 1)  # which is due at once

    def _sweep_topic(self, key: bytes, now_ms: int) -> None:
        (topic_id,) = _TOPIC_ID.unpack(key)
        for name in list(islice(self.names_in(topic_id), SCHEDULES_PER_SWEEP)):
            self._delete(row := self._rows[name.encode()])
            self._by_topic.clear(key, _topic_key(row) + b"\0")  # unlike deleted rows, this costs the next scan nothing
        self.note_topic_deleted(topic_id, now_ms)

    def _save(self, row: Recurring) -> None:
        self._rows.put(row.name.encode(), row)
        if row.next_ms is not None:
            self._by_time.put(_time_key(row), row.name)

    def _delete(self, row: Recurring) -> None:
        self._rows.delete(row.name.encode())
        self._payloads.delete(row.name.encode())
        self._by_topic.delete(_topic_key(row))
        if row.next_ms is not None:
            self._by_time.delete(_time_key(row))
        self._count.set(self._count.get() - 1)
        self._change_rate(row.user, -row.bytes_per_s)

    def _rate_of(self, user: str) -> int:
        return self._rates.get(user.encode()) or 0

    def _change_rate(self, user: str, change_bytes_per_s: int) -> None:
        if bytes_per_s := self._rate_of(user) + change_bytes_per_s:
            self._rates.put(user.encode(), bytes_per_s)
        elif change_bytes_per_s:
            self._rates.delete(user.encode())


def _time_key(row: Recurring) -> bytes:
    return _TIME.pack(row.next_ms) + row.name.encode()


def _topic_key(row: Recurring) -> bytes:
    return _TOPIC_ID.pack(row.topic_id) + row.name.encode()
