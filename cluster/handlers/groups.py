"""The admin requests for consumer groups and their dead letters."""

from collections.abc import Iterator
from typing import Any

import trio

from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.handlers.acks import copy_of
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.server.connection_context import ConnectionContext, WithBlob
from mqcluster.cluster.state.commands import once
from mqcluster.cluster.state.commands_groups import (
    BeginRedrive,
    DeleteGroup,
    PurgeDeadLetters,
    Redrive,
    RedrivenLetter,
    RedriveToTopic,
    ResetGroup,
    UpdateGroup,
)
from mqcluster.cluster.state.dead_letters import DeadLetter
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.batch import Unpacked
from mqcluster.protocol.delays import check_delay_list
from mqcluster.protocol.errors import Conflict, InvalidRequest
from mqcluster.protocol.groups import stream_of
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import MIB, check_name
from mqcluster.protocol.reports import ConsumerGroupInfo, FeedInfo, QueueProgress
from mqcluster.protocol.requests import check_fields
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.protocol.util.ranges import first_missing, size
from mqcluster.replication.node import Node
from mqcluster.storage.queues import read_extents
from mqcluster.storage.segments import Segments

_GROUPS_PER_PAGE = 1000
_LETTERS_PER_PAGE = 256
_PAGE_BYTES = MIB
_MAX_RETRIES = 1_000_000


class GroupHandlers:
    def __init__(self, node: Node, machine: Machine, coordinator: Coordinator) -> None:
        self._node, self._coordinator, self._queues = node, coordinator, machine.queues
        self._consumer_groups, self._subscriptions = machine.consumer_groups, machine.consumer_groups.subscriptions
        self._redrives = machine.redrives
        self._tokens = machine.tokens

    async def list_groups(self, after: str) -> list[str]:
        return self._subscriptions.groups_after(after, _GROUPS_PER_PAGE)

    async def show(self, group: str) -> ConsumerGroupInfo:
        described = []
        for listed in self._subscriptions_of(group):
            if (subscription := self._subscriptions.get(listed.id)) is not None:
                described.append(self.describe(subscription))
            await trio.lowlevel.checkpoint()
        return ConsumerGroupInfo(group, *self._subscriptions.settings(group), tuple(described))

    def describe(self, subscription: Subscription) -> FeedInfo:
        consumer_groups, members = self._consumer_groups, self._coordinator.members(subscription)
        queues, retrying, oldest_ms = [], consumer_groups.retries_ever(subscription), []
        for queue in range(subscription.queues):
            owner, _, held, *_ = consumer_groups.offsets.ownership(subscription, queue)
            acked = consumer_groups.offsets.get(subscription, stream_of(queue, retries=False)).acked
            offset, end = first_missing(acked), self._queues.end(subscription.topic_id, queue)
            live_owner = owner if held and owner in members else None
            queues.append(
                QueueProgress(queue, live_owner, offset, end - size(acked), self._node.log.identity.group_name)
            )
            retrying -= size(consumer_groups.offsets.get(subscription, stream_of(queue, retries=True)).acked)
            if offset < end:
                oldest_ms.append(next(self._queues.batches(subscription.topic_id, queue, offset)).stored_ms)
        age_ms = max(0, self._node.latest_ms() - min(oldest_ms)) if oldest_ms else None
        dead = consumer_groups.dead_letters.count(subscription.id)
        kind, text = subscription.filter or (None, None)
        return FeedInfo(
            subscription.topic,
            subscription.broadcast or None,
            kind,
            text,
            tuple(members),
            tuple(queues),
            retrying,
            dead,
            age_ms,
        )

    async def update(self, group: str, max_retries: Any, delays_ms: Any, topic: Any, filter_: Any, token: str) -> None:
        check_name("group", group)
        if max_retries is not None and max_retries > _MAX_RETRIES:
            raise InvalidRequest(f"max_retries is over the limit of {_MAX_RETRIES:,}. Give fewer.")
        if delays_ms is not None:
            check_delay_list("retry delays", delays_ms, shortest_ms=0)
        if topic is not None:
            check_name("topic", topic)
            filter_ = compile_filter(*check_fields(filter_, (str, str))).spelling
        command = UpdateGroup(group, max_retries, delays_ms, topic, filter_ if topic else None, self._node.latest_ms())
        await self._node.execute(once(token, command))

    async def reset(self, group: str, topic: str, time_ms: int | None, token: str) -> None:
        check_name("group", group)
        check_name("topic", topic)
        if self._coordinator.roll.pullers(group) and not self._tokens.is_used(ResetGroup, token):
            raise Conflict(
                f"group {group!r} has live RocketMQ consumers, which would commit their own offsets again and so undo "
                "the reset. Stop them first."
            )
        await self._node.execute(once(token, ResetGroup(group, topic, time_ms, self._node.latest_ms())))

    async def delete(self, group: str, token: str) -> None:
        if self._tokens.is_used(DeleteGroup, token):
            return
        if members := sorted(
            {
                member
                for subscription in self._subscriptions_of(group)
                for member in self._coordinator.members(subscription)
            }
        ):
            raise Conflict(f"group {group!r} has {len(members)} live members, such as {members[0]}. Stop them first.")
        await self._node.execute(once(token, DeleteGroup(group, self._node.latest_ms())))

    async def dead_letters(
        self, line: ConnectionContext, group: str, subscription_id: int, message_id: int
    ) -> WithBlob:
        """Return a page from this (subscription, message) on: its id, topic and member, and the letters."""
        async with line.turn_to_read():
            for subscription in sorted(self._subscriptions_of(group)):
                if subscription.id >= subscription_id and (
                    page := self._page(subscription, message_id if subscription.id == subscription_id else 0)
                ):
                    headers = list(map(_header, page))
                    return WithBlob(
                        (subscription.id, subscription.topic, subscription.broadcast, headers),
                        b"".join(await self._read(page)),
                    )
        return WithBlob(None, b"")

    async def redrive(self, group: str, only: str | None, token: str) -> int:
        """Return how many letters the request has redriven, under this leader and earlier ones."""
        check_name("group", group)
        only_id = self._parse_id(only)
        progress = await self._node.execute(once(token, BeginRedrive(group)))
        kind: type[Redrive | RedriveToTopic] = RedriveToTopic if self._is_pulling(group) else Redrive
        for subscription in self._subscriptions.of_group(group):
            for page in self._pages(subscription, only_id):
                if letters := list(filter(progress.covers, page)):
                    await self._redrive_letters(kind, subscription, letters, token)
                await trio.lowlevel.checkpoint()
        return self._redrives.progress(token).redriven

    async def _redrive_letters(
        self, kind: type[Redrive | RedriveToTopic], subscription: Subscription, letters: list[DeadLetter], token: str
    ) -> None:
        items, payloads = [], []
        for letter, stored in zip(letters, await self._read(letters), strict=True):
            message = Unpacked(stored, letter.columns_bytes, letter.id)
            assert message.columns.origins is not None
            origin = (message.columns.origins[0][0], 1, False)
            copy, payload = copy_of(message, 0, origin if kind is Redrive else (*origin, subscription.topic_id))
            items.append(RedrivenLetter(letter.queue, copy))
            payloads.append(payload)
        await self._node.execute(kind(subscription.id, items, token), b"".join(payloads))

    async def purge(self, group: str, only: str | None, token: str) -> int:
        check_name("group", group)
        return await self._node.execute(once(token, PurgeDeadLetters(group, self._parse_id(only))))

    def _is_pulling(self, group: str) -> bool:
        return self._subscriptions.find(group, retry_topic(group), "") is not None and not self._coordinator.has_own(
            group
        )

    def _parse_id(self, message_id: str | None) -> int | None:
        return None if message_id is None else parse_id(self._node.log.identity.group_id, message_id)

    def _subscriptions_of(self, group: str) -> list[Subscription]:
        check_name("group", group)
        self._subscriptions.settings(group)
        return self._subscriptions.of_group(group)

    def _pages(self, subscription: Subscription, only_id: int | None) -> Iterator[list[DeadLetter]]:
        """Yield a subscription's letters, or just one. The state may change between pages."""
        if only_id is None:
            next_id = 0
            while page := self._page(subscription, next_id):
                yield page
                next_id = page[-1].id + 1
        elif (letter := self._consumer_groups.dead_letters.find(subscription.id, only_id)) is not None:
            yield [letter]

    def _page(self, subscription: Subscription, message_id: int) -> list[DeadLetter]:
        page, size_bytes = [], 0
        for letter in self._consumer_groups.dead_letters.starting_at(subscription.id, message_id):
            page.append(letter)
            size_bytes += letter.extent.size_bytes
            if len(page) == _LETTERS_PER_PAGE or size_bytes >= _PAGE_BYTES:
                break
        return page

    async def _read(self, page: list[DeadLetter]) -> list[memoryview]:
        def read(segments: Segments) -> list[memoryview]:
            return read_extents(segments, [letter.extent for letter in page])

        return await self._node.read(0, _PAGE_BYTES, read)


def _header(letter: DeadLetter) -> tuple[Any, ...]:
    return letter.id, letter.extent.size_bytes, letter.columns_bytes, letter.queue, letter.died_ms, letter.error
