"""The leader's check that a topic's last queues are drained. `state.shrinking` says how it fits in."""

from collections.abc import AsyncIterator
from functools import partial
from operator import attrgetter, itemgetter

from mqcluster.cluster.server.time_slices import PAGE_ROWS, TimeSlices
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topic_changes import changed_meanwhile, not_drained


class DrainCheck:
    """One check, made in short slices while consumers and timers go on."""

    def __init__(self, machine: Machine, slices: TimeSlices, name: str, queues: int) -> None:
        self._slices = slices
        self._name = name
        self._topic = machine.topics.get(name)
        self._going = range(queues, self._topic.queues)
        self._queues = machine.queues
        self._groups = machine.consumer_groups
        self._topic_changes = machine.topic_changes

    async def check_all(self) -> None:
        """Raise `Conflict` unless nothing is unread, scheduled or undecided in the queues that are to go.

        A retry goes back and forth between its queue and the schedule, and could slip past both counts. But then its
        queue has grown.
        """
        if not self._going:
            return
        if not self._going.start:
            self._topic_changes.check_no_schedules(self._name, self._topic)
        retries_before = await self._retries_ever()
        unread = await self._unread()
        waiting = await self._waiting(0)
        if unread or waiting:
            raise not_drained(self._name, self._going.start, unread, waiting)
        if await self._retries_ever() != retries_before:
            raise changed_meanwhile(self._name)

    async def check_sent_since(self, address: int) -> None:
        if waiting := await self._waiting(address):
            raise not_drained(self._name, self._going.start, 0, waiting)

    def _subscriptions(self) -> AsyncIterator[Subscription]:
        page_after = partial(self._groups.subscriptions.subscriptions_after, topic_id=self._topic.id, limit=PAGE_ROWS)
        return self._slices.paged(page_after, b"", attrgetter("topic_key"))

    async def _retries_ever(self) -> int:
        return sum([self._queues.messages_ever(each.id, self._going) async for each in self._subscriptions()])

    async def _unread(self) -> int:
        """Count in each queue for the group that is furthest behind. Without a group, all that is stored is unread."""
        spans = {queue: self._queues.span(self._topic.id, queue) for queue in self._going}
        stored = {queue: end - start for queue, (start, end) in spans.items() if start < end}
        most: dict[int, int] = {}
        subscriptions = [each async for each in self._subscriptions()]
        for subscription in subscriptions:
            await self._slices.yield_if_over()
            has_retries = self._queues.messages_ever(subscription.id, self._going) > 0
            for queue in self._going if has_retries else stored:
                most[queue] = max(most.get(queue, 0), self._groups.unread(subscription, queue))
                await self._slices.yield_if_over()
        return sum((most if subscriptions else stored).values())

    async def _waiting(self, from_id: int) -> int:
        waiting = 0
        for rows_from in self._topic_changes.waiting_beyond(self._topic, self._going.start):
            async for _, count in self._slices.paged(rows_from, from_id, itemgetter(0)):
                waiting += count
        return waiting
