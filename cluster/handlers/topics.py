"""The requests that find, create, resize, list and delete topics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import itemgetter

import trio

from mqcluster.cluster.auth.acl import first_visible_page
from mqcluster.cluster.leader.drain_check import DrainCheck
from mqcluster.cluster.leader.retention.usage import Usage
from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.leader.settings_sync import SettingsSync
from mqcluster.cluster.leader.throttle import Throttle
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.server.time_slices import UNHURRIED_REST_FACTOR, TimeSlices
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import BeginShrink, CreateTopic, DeleteTopic, ShrinkTopic, once
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.topics import HERE, Topic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.layouts import Layout, Whereabouts, check_layout, no_such_topic
from mqcluster.protocol.limits import check_name, check_queue_count
from mqcluster.protocol.reports import TopicShare
from mqcluster.protocol.requests import topics as requests
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.requests.shared_settings import SettingsScope
from mqcluster.protocol.requests.topics import ListedTopic
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Proposals
from mqcluster.storage.log import CommitLog

_QUEUES_PER_PAGE = 400
_LEAST_COST_QUEUES = 4  # listing a topic costs as much as this many queues, even if it has fewer


class TopicHandlers:
    """Answers for this broker group's part of each topic. The client puts the groups' answers together."""

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        log: CommitLog,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        settings_sync: SettingsSync,
        room: Room,
        usage: Usage,
        throttle: Throttle,
        settings: Settings,
    ) -> None:
        self._proposals = proposals
        self._time = time
        self._log = log
        self._heartbeats = heartbeats
        self._settings_sync = settings_sync
        self._room = room
        self._usage = usage
        self._throttle = throttle
        self._auto_create = settings.auto_create_topics
        self._group_name = log.identity.group_name
        self._topics = machine.topics
        self._queues = machine.queues
        self._machine = machine
        self._tokens = machine.tokens
        self._layouts_written = 0
        self._written_groups: tuple[str, ...] = ()
        self._written_groups_as_of = -1  # a value of `_layouts_written`
        self._reading_layouts = trio.Lock()

    def note_layout_written(self) -> None:
        self._layouts_written += 1

    @handles(requests.LocateTopic)
    async def locate(self, request: requests.LocateTopic, exchange: Exchange) -> Whereabouts:
        return self._whereabouts(request.topic)

    @handles(requests.EnsureTopic)
    async def ensure(self, request: requests.EnsureTopic, exchange: Exchange) -> Whereabouts:
        """A producer's way to create a topic, or to finish creating it. It changes none that is here."""
        name = request.topic
        known = self._whereabouts(name)
        layout = check_layout(request.layout)
        if not known.topic_id and (known.layout != layout or self._group_name in layout.written_groups()):
            # A retention decides what is deleted, so a producer can neither bring one nor replace one.
            sets_retention = any(each and each.has_own_retention for each in (layout, known.layout))
            if not self._auto_create or (sets_retention and not exchange.user.may(Right.ADMIN, name)):
                raise no_such_topic(name)
            self._room.check()
            layout = layout.renamed(self._group_name, HERE)
            async with self._adopting_settings(name, layout, 0):
                await self._proposals.execute(CreateTopic(name, None, layout, only_if_new=True, by_restarts=True))
        return self._whereabouts(name)

    @handles(requests.PlaceTopic)
    async def place(self, request: requests.PlaceTopic, exchange: Exchange) -> Whereabouts:
        name = request.topic
        check_name("topic", name)
        check_queue_count(request.read_queues or 0, least=0)
        layout = check_layout(request.layout).renamed(self._group_name, HERE)
        async with self._adopting_settings(name, layout, request.read_queues or 0):
            await self._proposals.execute(
                once(request.token, CreateTopic(name, request.read_queues, layout, by_restarts=True))
            )
        return self._whereabouts(name)

    @asynccontextmanager
    async def _adopting_settings(self, name: str, layout: Layout, read_queues: int) -> AsyncIterator[None]:
        """Around giving this group a topic, adopt the cluster's settings.

        The levels must come before the topic, which can take messages at once. Subscriptions must follow it.
        """
        written = layout.written_groups()
        topic = self._topics.find(name)

        async def catch_up() -> None:
            if HERE in written and topic is None:
                await self._settings_sync.catch_up(SettingsScope(name))
            elif HERE not in written and read_queues >= max(1, 0 if topic is None else topic.queues):
                # The topic is being extended to this group, and the next layout will have it written here.
                await self._settings_sync.catch_up_with(written, name)

        await catch_up()
        yield
        await catch_up()

    @handles(requests.ShrinkTopic)
    async def shrink(self, request: requests.ShrinkTopic, exchange: Exchange) -> Done:
        name = request.topic
        check_name("topic", name)
        if self._tokens.is_used(ShrinkTopic, request.token):
            return Done()
        queues = request.read_queues
        begun_at = 0 if request.only_check else await self._proposals.execute(BeginShrink(name, queues))
        check = DrainCheck(self._machine, TimeSlices(self._heartbeats), name, queues)
        began_to_check_at = self._log.applied.end
        await check.check_all()
        if not request.only_check:
            # The command looks at the timers and transactions that are newer than this, so they must be few.
            checked_to = self._log.applied.end
            await check.check_sent_since(began_to_check_at)
            await self._proposals.execute(once(request.token, ShrinkTopic(name, queues, checked_to, begun_at)))
        return Done()

    @handles(requests.DeleteTopic)
    async def delete(self, request: requests.DeleteTopic, exchange: Exchange) -> Done:
        check_name("topic", request.topic)
        await self._proposals.execute(
            DeleteTopic(request.topic, request.topic_id, self._time.latest_ms(), in_steps=True)
        )
        return Done()

    @handles(requests.ShowTopic)
    async def show(self, request: requests.ShowTopic, exchange: Exchange) -> TopicShare:
        check_name("topic", request.topic)
        return self._describe(request.topic, self._topics.get(request.topic))

    @handles(requests.ListTopics)
    async def list_topics(self, request: requests.ListTopics, exchange: Exchange) -> Rows[ListedTopic]:
        visible = await first_visible_page(
            await self._page_after(request.after),
            lambda last: self._page_after(last.name),
            lambda row: exchange.user.may(Right.ANY, row.name),
        )
        return Rows(visible)

    async def _page_after(self, after: str) -> list[ListedTopic]:
        page = []
        queues = 0
        for name, topic in self._topics.after(after):
            page.append((name, topic))
            queues += max(topic.queues, _LEAST_COST_QUEUES)
            if queues >= _QUEUES_PER_PAGE:
                break
        listed = []
        slices = TimeSlices(self._heartbeats)
        if self._throttle.has_small_senders:  # a client may list again and again
            slices.rest_factor = UNHURRIED_REST_FACTOR
        for name, topic in page:
            listed.append(ListedTopic(name, self._describe(name, topic)))
            await slices.yield_if_over()
        return listed

    @handles(requests.ListWrittenGroups)
    async def list_written_groups(self, request: requests.ListWrittenGroups, exchange: Exchange) -> Rows[str]:
        async with self._reading_layouts:
            as_of = self._layouts_written
            if as_of != self._written_groups_as_of:
                layouts = TimeSlices(self._heartbeats).paged(self._topics.layouts_after, "", itemgetter(0))
                names = {name async for _, layout in layouts for name in layout.written_groups()}
                self._written_groups = tuple(sorted(names - {HERE}))
                self._written_groups_as_of = as_of
            return Rows(self._written_groups)

    def _whereabouts(self, name: str) -> Whereabouts:
        check_name("topic", name)
        topic = self._topics.find(name) or Topic(0, 0)
        layout = self._topics.layout(name)
        return Whereabouts(topic.id, topic.queues, layout and layout.renamed(HERE, self._group_name))

    def _describe(self, name: str, topic: Topic) -> TopicShare:
        spans = [self._queues.span(topic.id, queue) for queue in range(topic.queues)]
        starts = tuple(start for start, _ in spans)
        ends = tuple(end for _, end in spans)
        return TopicShare(self._group_name, self._topics.write_queues(name), ends, starts, self._usage.of(name))
