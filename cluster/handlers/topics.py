"""The requests that find, place, resize, list and delete topics."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import islice
from operator import itemgetter
from typing import Any

import trio

from mqcluster.cluster.leader.settings_sync import Scope, SettingsSync
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands import CreateTopic, DeleteTopic, ShrinkTopic, once
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.topics import HERE, Topic
from mqcluster.protocol.layouts import Layout, Whereabouts, check_layout, no_such_topic
from mqcluster.protocol.limits import check_name, check_queue_count
from mqcluster.protocol.reports import TopicShare
from mqcluster.replication.node import Node

# A turn takes a fraction of a millisecond, so a long listing holds up nobody.
_QUEUES_PER_PAGE = 400
_TOPICS_PER_TURN = 5
_ROWS_PER_TURN = 200


class TopicHandlers:
    def __init__(
        self,
        node: Node,
        machine: Machine,
        settings_sync: SettingsSync,
        check_room: Callable[[], None],
        *,
        auto_create: bool,
    ) -> None:
        self._node, self._check_room, self._auto_create = node, check_room, auto_create
        self._topics, self._queues, self._topic_changes = machine.topics, machine.queues, machine.topic_changes
        self._settings_sync = settings_sync
        self._tokens = machine.tokens
        self._group_name = node.log.identity.group_name
        self._written_groups: tuple[int, list[str]] = (-1, [])  # with the `_layouts_written` that it is from
        self._reading_layouts = trio.Lock()
        self._layouts_written = 0

    def note_layout_written(self) -> None:
        self._layouts_written += 1

    async def locate(self, name: str) -> Whereabouts:
        check_name("topic", name)
        layout = self._topics.layout(name)
        return Whereabouts(*self._topics.find(name) or (0, 0), layout and layout.renamed(HERE, self._group_name))

    async def route(self, name: str, fields: Any) -> Whereabouts:
        """A producer's way to create a topic, or to finish creating it. It changes none that is here."""
        known, layout = await self.locate(name), check_layout(fields)
        if not known.topic_id and (known.layout != layout or dict(layout.shares).get(self._group_name)):
            if not self._auto_create:
                raise no_such_topic(name)
            self._check_room()
            layout = layout.renamed(self._group_name, HERE)
            async with self._adopting_settings(name, layout, 0):
                await self._node.execute(CreateTopic(name, None, layout, True))
        return await self.locate(name)

    async def place(self, name: str, fields: Any, queues: int | None, token: str) -> Whereabouts:
        check_name("topic", name)
        check_queue_count(queues or 0, least=0)
        layout = check_layout(fields).renamed(self._group_name, HERE)
        async with self._adopting_settings(name, layout, queues or 0):
            await self._node.execute(once(token, CreateTopic(name, queues, layout)))
        return await self.locate(name)

    @asynccontextmanager
    async def _adopting_settings(self, name: str, layout: Layout, read_queues: int) -> AsyncIterator[None]:
        """Around giving this group a topic, adopt the cluster's settings.

        The levels must come before the topic, which can take messages at once. Subscriptions must follow it.
        """
        written = {group for group, count in layout.shares if count}
        topic = self._topics.find(name)

        async def catch_up() -> None:
            if HERE in written and topic is None:
                await self._settings_sync.catch_up(Scope(name))
            elif HERE not in written and read_queues >= max(1, 0 if topic is None else topic.queues):
                # The topic is being extended to this group, and the next layout will have it written here.
                await self._settings_sync.catch_up_with(sorted(written), name)

        await catch_up()
        yield
        await catch_up()

    async def shrink(self, name: str, queues: int, only_check: bool, token: str) -> None:
        check_name("topic", name)
        if self._tokens.is_used(ShrinkTopic, token):
            return
        checked_to, waiting = self._node.log.applied.end, 0
        for rows_from in self._topic_changes.waiting_beyond(self._topics.get(name), queues):
            from_id = 0
            while page := list(islice(rows_from(from_id), _ROWS_PER_TURN)):
                waiting, from_id = waiting + sum(count for _, count in page), page[-1][0]
                await trio.lowlevel.checkpoint()
        self._topic_changes.check_drained(name, queues, waiting)
        if not only_check:
            await self._node.execute(once(token, ShrinkTopic(name, queues, checked_to)))

    async def delete(self, name: str, topic_id: int) -> None:
        check_name("topic", name)
        await self._node.execute(DeleteTopic(name, topic_id, self._node.latest_ms()))

    async def show(self, name: str) -> TopicShare:
        check_name("topic", name)
        return self._describe(name, self._topics.get(name))

    async def list_topics(self, after: str) -> list[tuple[str, TopicShare]]:
        page, queues = [], 0
        for name, topic in self._topics.after(after):
            page.append((name, topic))
            if (queues := queues + max(topic.queues, 4)) >= _QUEUES_PER_PAGE:
                break
        described = []
        for number, (name, topic) in enumerate(page, 1):
            described.append((name, self._describe(name, topic)))
            if number % _TOPICS_PER_TURN == 0:
                await trio.lowlevel.checkpoint()
        return described

    async def written_groups(self) -> list[str]:
        """Name the other broker groups that some topic is written in."""
        async with self._reading_layouts:
            if (written := self._layouts_written) != self._written_groups[0]:
                layouts = TimeSlices(self._node).paged(self._topics.layouts_after, "", itemgetter(0))
                names = {name async for _, layout in layouts for name, count in layout.shares if count}
                self._written_groups = written, sorted(names - {HERE})
            return self._written_groups[1]

    def _describe(self, name: str, topic: Topic) -> TopicShare:
        spans = [self._queues.span(topic.id, queue) for queue in range(topic.queues)]
        starts, ends = (tuple(span[side] for span in spans) for side in (0, 1))
        return TopicShare(self._group_name, self._topics.write_queues(name), ends, starts)
