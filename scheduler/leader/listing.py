"""Listing delayed messages, soonest first.

The state orders batches by their next messages, and only the log has the due times behind those. So this walks the
batches in that order, until the next one starts after the page's end.
"""

import heapq
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Collection
from itertools import count, islice
from typing import NamedTuple

import trio

from mqcluster.protocol.batch import Payload, pack_payload, to_columns
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests.schedules import DelayedMessage
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.sorted_batches import decode_rows, read_all_dues, read_sorted_batch
from mqcluster.scheduler.state.delays import DelayedBatch, Schedule
from mqcluster.storage.segments import Segments

_ROWS_PER_SLICE = 256
_PAGE_BYTES = 4 * MIB
_MESSAGE_WORK_BYTES = 256  # handling one message costs about as much as copying this


class Timer(NamedTuple):
    """A message's place in the schedule."""

    due_ms: int
    id: int


class DelayedListing:
    """Makes one page. Releases and cancels go on meanwhile, so a batch is looked up again after each wait."""

    def __init__(
        self, reader: LogReader, schedule: Schedule, wanted_topic: Callable[[int], str | None], after: Timer, limit: int
    ) -> None:
        """`wanted_topic` gives the name for a topic's id, or None if that one is not to be listed."""
        self._reader = reader
        self._schedule = schedule
        self._wanted_topic = wanted_topic
        self._after = after
        self._limit = limit
        self._soonest: list[Timer] = []

    async def page(self) -> tuple[list[DelayedMessage], bytes]:
        """Return the messages and their blob. It is empty only if no more wait."""
        while True:
            await self._find_soonest()
            rows, payloads = await self._read_soonest()
            if rows or not self._soonest:
                return rows, b"".join(payloads)
            self._after = self._soonest[-1]  # all have just been released

    async def _find_soonest(self) -> None:
        self._soonest = []
        async for head in self._heads():
            delayed = self._schedule.batch_of(head.id)
            if delayed is not None and (delayed.cursor is not None or head.due_ms >= self._after.due_ms):
                for timer in (await self._waiting_in(delayed))[: self._limit]:
                    self._keep_if_soon(timer)

    def _keep_if_soon(self, timer: Timer) -> None:
        index = bisect_left(self._soonest, timer)
        if self._soonest[index : index + 1] != [timer]:  # a release can bring a batch up a second time
            self._soonest.insert(index, timer)
            del self._soonest[self._limit :]

    async def _heads(self) -> AsyncIterator[Timer]:
        """Yield the next message of each wanted batch that may have one for the page."""
        last = Timer(0, 0)
        while batches := list(islice(self._schedule.batches_by_due(after=last), _ROWS_PER_SLICE)):
            for delayed in batches:
                last = Timer(delayed.head_due_ms, delayed.head_id)
                if len(self._soonest) == self._limit and last > self._soonest[-1]:
                    return
                if self._wanted_topic(delayed.topic_id) is not None:
                    yield last
            await trio.lowlevel.checkpoint()

    async def _waiting_in(self, delayed: DelayedBatch) -> list[Timer]:
        """Return as many of a batch's messages as the page could take."""
        most = self._limit + delayed.cancels
        work_bytes = delayed.messages * _MESSAGE_WORK_BYTES
        if delayed.messages == 1:
            timers = [timer] if (timer := Timer(delayed.head_due_ms, delayed.head_id)) > self._after else []
        else:
            timers = await self._reader.read(delayed.address, work_bytes, _first_timers, delayed, self._after, most)
            await trio.lowlevel.checkpoint()
        waiting = []
        for number, timer in enumerate(timers, 1):
            if not delayed.cancels or self._schedule.due_if_cancelled(timer.id) is None:
                waiting.append(timer)
            if number % _ROWS_PER_SLICE == 0:
                await trio.lowlevel.checkpoint()
        return waiting

    async def _read_soonest(self) -> tuple[list[DelayedMessage], list[bytes]]:
        """Each batch is read once, for all that the page takes from it. The page ends early if they are large."""
        read: dict[int, Payload] = {}  # by id
        read_bytes = 0
        rows: list[DelayedMessage] = []
        payloads = []
        for timer in self._soonest:
            delayed = self._schedule.batch_of(timer.id)
            if delayed is None or (topic := self._wanted_topic(delayed.topic_id)) is None:
                continue
            if timer.id not in read:
                if rows and read_bytes >= _PAGE_BYTES:
                    break
                ids = {each.id for each in self._soonest if delayed.first_id <= each.id <= delayed.last_id}
                messages = await self._read_messages(delayed, ids)
                read_bytes += sum(len(message.data) for message in messages.values())
                read |= messages
            if (payload := read.get(timer.id)) is not None:
                rows.append(
                    DelayedMessage(
                        timer.due_ms, len(payload.data), payload.columns_bytes, topic, delayed.queue, timer.id
                    )
                )
                payloads.append(payload.data)
        return rows, payloads

    async def _read_messages(self, delayed: DelayedBatch, ids: Collection[int]) -> dict[int, Payload]:
        """Return each as a batch of one."""
        if delayed.cursor is None:
            batch = await self._reader.unpack(delayed.extent, delayed.columns_bytes, delayed.first_id)
            messages = {}
            for message_id in sorted(ids):
                messages[message_id] = batch.select([message_id - delayed.first_id])
                await trio.lowlevel.checkpoint()
            return messages
        work_bytes = max(delayed.size_bytes, delayed.messages * _MESSAGE_WORK_BYTES)
        messages = await self._reader.read(delayed.address, work_bytes, _sorted_messages, delayed, ids)
        await trio.lowlevel.checkpoint()
        return messages


def _first_timers(segments: Segments, delayed: DelayedBatch, after: Timer, most: int) -> list[Timer]:
    """Return the first of a batch's messages that come after `after` and have not been released."""
    dues_ms = [delayed.head_due_ms] * delayed.messages if delayed.cursor is None else read_all_dues(segments, delayed)
    last_passed = max(after, Timer(delayed.head_due_ms, delayed.head_id - 1))
    later = (pair for pair in zip(dues_ms, count(delayed.first_id)) if pair > last_passed)
    return [Timer(*pair) for pair in heapq.nsmallest(most, later)]


def _sorted_messages(segments: Segments, delayed: DelayedBatch, ids: Collection[int]) -> dict[int, Payload]:
    payloads = {}
    for message in islice((each for each in read_sorted_batch(segments, delayed) if each.id in ids), len(ids)):
        bodies, attributes = decode_rows([message.encoded])
        payloads[message.id] = pack_payload(bodies, to_columns(attributes, ids=[message.id]))
    return payloads
