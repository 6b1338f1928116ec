"""An operator's requests about consumer groups and their dead letters."""

import shlex
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import trio
from msgspec.structs import replace

from mqcluster.cluster.auth.acl import ImpliedRights, first_visible_page
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.handlers.acks import copy_of
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.leader.starts import find_starts
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.server.group_listing import FIRST, name_of, subscriptions_in_slices
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands import once
from mqcluster.cluster.state.commands_groups import (
    SUBSCRIPTIONS_PER_COMMAND,
    BeginRedrive,
    DeleteGroup,
    DeleteSubscriptions,
    PurgeDeadLetters,
    Redrive,
    RedrivenLetter,
    RedriveToTopic,
    RemoveMember,
    ResetGroup,
    UpdateGroup,
)
from mqcluster.cluster.state.dead_letters import DeadLetter
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription, no_such_group
from mqcluster.cluster.state.tokens import step_token
from mqcluster.cluster.stats.progress import SubscriptionProgress
from mqcluster.protocol.auth.rights import EVERY_TOPIC, Right
from mqcluster.protocol.delays import check_delay_list
from mqcluster.protocol.errors import Conflict, LimitExceeded, NotFound, ProtocolError
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import MAX_QUEUES, MIB, check_name, check_token
from mqcluster.protocol.reports import ConsumerGroupInfo
from mqcluster.protocol.requests import groups as requests
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.requests.groups import (
    DeadLetterCount,
    DeadLetterHeader,
    DeadLetterPage,
    GroupPage,
    SubscriptionChoice,
    SubscriptionName,
)
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.queues import read_extents

_GROUPS_PER_PAGE = 1000
_QUEUES_PER_PAGE = 1024  # of a group's subscriptions. A member counts as a queue
_LEAST_COST_QUEUES = 8  # describing or moving a subscription costs as much as this many queues, even if it has fewer
_LETTERS_PER_PAGE = 256
_PAGE_BYTES = MIB
_MAX_RETRIES = 1_000_000


class GroupHandlers:
    """Lists, changes and deletes consumer groups, and lists, redrives and purges their dead letters."""

    def __init__(
        self,
        proposals: Proposals,
        reader: LogReader,
        time: GroupTime,
        heartbeats: HeartbeatPriority,
        group_id: str,
        machine: Machine,
        coordinator: Coordinator,
        progress: SubscriptionProgress,
        rights: ImpliedRights,
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._time = time
        self._heartbeats = heartbeats
        self._group_id = group_id
        self._coordinator = coordinator
        self._progress = progress
        self._rights = rights
        self._subscriptions = machine.consumer_groups.subscriptions
        self._dead_letters = machine.consumer_groups.dead_letters
        self._topics = machine.topics
        self._queues = machine.queues
        self._redrives = machine.redrives
        self._tokens = machine.tokens

    @handles(requests.ListGroups)
    async def list_groups(self, request: requests.ListGroups, exchange: Exchange) -> Rows[str]:
        async def page_after(group: str) -> list[str]:
            return self._subscriptions.groups_after(group, _GROUPS_PER_PAGE)

        page = await page_after(request.after)
        return Rows(await first_visible_page(page, page_after, lambda group: self._is_visible(exchange.user, group)))

    @handles(requests.ShowGroup)
    async def show(self, request: requests.ShowGroup, exchange: Exchange) -> GroupPage:
        group = request.group
        check_name("group", group)
        if not self._is_visible(exchange.user, group):
            raise no_such_group(group)
        described = []
        room = _QUEUES_PER_PAGE
        more_after = None
        async with aclosing(self._subscriptions_of(group, request.after)) as subscriptions:
            async for subscription in subscriptions:
                is_wanted = request.only.includes(subscription.topic, subscription.broadcast)
                if is_wanted and exchange.user.may(Right.ANY, subscription.topic):
                    described.append(self._progress.describe(subscription))
                    room -= max(subscription.queues + len(described[-1].members), _LEAST_COST_QUEUES)
                    if room <= 0:
                        more_after = name_of(subscription)
                        break
        info = ConsumerGroupInfo(group, *self._subscriptions.settings(group), tuple(described))
        return GroupPage(info, more_after)

    def _is_visible(self, user: User, group: str) -> bool:
        return user.may(Right.ADMIN, EVERY_TOPIC) or self._rights.shows_group(user, group)

    @handles(requests.UpdateGroup)
    async def update(self, request: requests.UpdateGroup, exchange: Exchange) -> Done:
        check_name("group", request.group)
        if request.max_retries is not None and request.max_retries > _MAX_RETRIES:
            raise LimitExceeded(f"max_retries is over the limit of {_MAX_RETRIES:,}. Give fewer.")
        if request.retry_delays_ms is not None:
            check_delay_list("retry delays", request.retry_delays_ms, shortest_ms=0)
        spelling = None
        if request.topic is not None:
            check_name("topic", request.topic)
            if request.filter is None:
                raise ProtocolError("an update of a group names a topic, but gives no filter for it")
            spelling = compile_filter(*request.filter).spelling
        command = UpdateGroup(
            request.group, request.max_retries, request.retry_delays_ms, request.topic, spelling, self._time.latest_ms()
        )
        await self._proposals.execute(once(request.token, command))
        return Done()

    @handles(requests.ResetGroup)
    async def reset(self, request: requests.ResetGroup, exchange: Exchange) -> Done:
        group = request.group
        check_name("group", group)
        check_name("topic", request.topic)
        check_token(request.token)
        if self._tokens.is_used(ResetGroup, request.token):
            return Done()
        if self._coordinator.rocketmq.members(group) and not self._tokens.steps(ResetGroup, request.token):
            raise Conflict(
                f"group {group!r} has live RocketMQ consumers, which would commit their own offsets again and so undo "
                "the reset. Stop them first."
            )
        starts = await find_starts(self._queues, self._topics.find(request.topic), request.time_ms)
        command = ResetGroup(group, request.topic, request.time_ms, self._time.latest_ms(), starts=starts)
        subscriptions = [each async for each in self._subscriptions_of(group) if each.topic == request.topic]
        if not subscriptions:
            await self._proposals.execute(once(request.token, command))
            return Done()
        queues = subscriptions[0].queues
        per_step = MAX_QUEUES // max(queues, _LEAST_COST_QUEUES)
        await self._execute_in_steps(request.token, replace(command, queues=queues), subscriptions, per_step)
        return Done()

    @handles(requests.DeleteGroup)
    async def delete(self, request: requests.DeleteGroup, exchange: Exchange) -> Done:
        group = request.group
        if self._tokens.is_used(DeleteGroup, request.token):
            return Done()
        members: set[str] = set()
        subscriptions = []
        async for subscription in self._subscriptions_of(group):
            members.update(self._coordinator.members(subscription))
            if subscription.topic != retry_topic(group):  # which `DeleteGroup` finds by its subscription
                subscriptions.append(subscription)
        if members:
            raise Conflict(f"group {group!r} has {len(members)} live members, such as {min(members)}. Stop them first.")
        *earlier_steps, _ = _steps(subscriptions, SUBSCRIPTIONS_PER_COMMAND)
        for ids in earlier_steps:
            await self._proposals.execute(DeleteSubscriptions(ids))
        await self._proposals.execute(once(request.token, DeleteGroup(group, self._time.latest_ms())))
        return Done()

    @handles(requests.RemoveMember)
    async def remove_member(self, request: requests.RemoveMember, exchange: Exchange) -> Done:
        group = request.group
        name = request.broadcast
        check_name("broadcast member", name)
        check_token(request.token)
        if self._tokens.is_used(RemoveMember, request.token):
            return Done()
        subscriptions = [each async for each in self._subscriptions_of(group) if each.broadcast == name]
        if not subscriptions:
            raise NotFound(
                f"group {group!r} has no broadcast member {name!r}. To see those that it has, run: "
                f"mqcluster group show {shlex.quote(group)}"
            )
        if any(map(self._coordinator.members, subscriptions)):
            raise Conflict(f"broadcast member {name!r} of group {group!r} is running. Stop it first.")
        *earlier_steps, last_ids = _steps(subscriptions, SUBSCRIPTIONS_PER_COMMAND)
        for ids in earlier_steps:
            await self._proposals.execute(DeleteSubscriptions(ids))
        await self._proposals.execute(once(request.token, RemoveMember(group, name, last_ids, self._time.latest_ms())))
        return Done()

    @handles(requests.ListDeadLetters)
    async def list_dead_letters(self, request: requests.ListDeadLetters, exchange: Exchange) -> DeadLetterPage:
        subscriptions = await self._with_dead_letters(request.group, request.only)
        async with exchange.connection.reading:
            for subscription in sorted(each for each in subscriptions if each.id >= request.from_subscription_id):
                from_id = request.from_message_id if subscription.id == request.from_subscription_id else 0
                if page := self._page(subscription, from_id):
                    exchange.reply_blob = b"".join(await self._read(page))
                    headers = tuple(map(_header, page))
                    return DeadLetterPage(subscription.id, subscription.topic, subscription.broadcast, headers)
        return DeadLetterPage(0, "", "", letters=())

    @handles(requests.RedriveDeadLetters)
    async def redrive(self, request: requests.RedriveDeadLetters, exchange: Exchange) -> DeadLetterCount:
        """The count is of all that the request has redriven, under this leader and earlier ones."""
        group = request.group
        check_name("group", group)
        only_id = self._parse_id(request.message_id)
        progress = await self._proposals.execute(once(request.token, BeginRedrive(group)))
        kind: type[Redrive | RedriveToTopic] = RedriveToTopic if self._is_rocketmq_group(group) else Redrive
        for subscription in await self._with_dead_letters(group, request.only):
            for page in self._pages(subscription, only_id):
                if letters := list(filter(progress.covers, page)):
                    await self._redrive_letters(kind, subscription, letters, request.token)
                await trio.lowlevel.checkpoint()
        return DeadLetterCount(self._redrives.progress(request.token).redriven)

    async def _redrive_letters(
        self, kind: type[Redrive | RedriveToTopic], subscription: Subscription, letters: list[DeadLetter], token: str
    ) -> None:
        items = []
        payloads = []
        for letter, stored in zip(letters, await self._read(letters), strict=True):
            message = Unpacked(stored, letter.columns_bytes, letter.id)
            assert message.columns.origins is not None
            first_offset, *_ = message.columns.origins[0]
            origin = (first_offset, 1, False)  # a first attempt again, which has killed no worker
            copy, payload = copy_of(message, 0, origin if kind is Redrive else (*origin, subscription.topic_id))
            items.append(RedrivenLetter(letter.queue, copy))
            payloads.append(payload)
        await self._proposals.execute(kind(subscription.id, items, token), b"".join(payloads))

    @handles(requests.PurgeDeadLetters)
    async def purge(self, request: requests.PurgeDeadLetters, exchange: Exchange) -> DeadLetterCount:
        check_name("group", request.group)
        only_id = self._parse_id(request.message_id)
        token = request.token
        check_token(token)
        if not self._tokens.is_used(PurgeDeadLetters, token):
            subscriptions = [each async for each in self._subscriptions_of(request.group)]
            command = PurgeDeadLetters(request.group, only_id)
            await self._execute_in_steps(token, command, subscriptions, SUBSCRIPTIONS_PER_COMMAND)
        in_earlier_steps = sum(self._tokens.steps(PurgeDeadLetters, token).values())
        return DeadLetterCount(in_earlier_steps + self._tokens.result(PurgeDeadLetters, token))

    async def _execute_in_steps(
        self, token: str, command: ResetGroup | PurgeDeadLetters, subscriptions: list[Subscription], per_step: int
    ) -> None:
        """Carry a command out for each of the subscriptions that the request has not reached yet.

        A step's token is marked with its last subscription id, so a repeat goes on from there, whatever has been
        removed or resized meanwhile. The last step uses the request's own token.
        """
        reached_id = max(self._tokens.steps(type(command), token), default=0)
        *earlier_steps, last_ids = _steps([each for each in subscriptions if each.id > reached_id], per_step)
        for ids in earlier_steps:
            await self._proposals.execute(once(step_token(token, ids[-1]), replace(command, subscription_ids=ids)))
        await self._proposals.execute(once(token, replace(command, subscription_ids=last_ids)))

    def _is_rocketmq_group(self, group: str) -> bool:
        reads_retry_topic = self._subscriptions.find(group, retry_topic(group), "") is not None
        return reads_retry_topic and not self._coordinator.has_native_members(group)

    def _parse_id(self, message_id: str | None) -> int | None:
        return None if message_id is None else parse_id(self._group_id, message_id)

    def _subscriptions_of(self, group: str, after: SubscriptionName = FIRST) -> AsyncGenerator[Subscription, None]:
        check_name("group", group)
        self._subscriptions.settings(group)  # it raises `NotFound` if there is no such group
        return subscriptions_in_slices(self._subscriptions, group, TimeSlices(self._heartbeats), after)

    async def _with_dead_letters(self, group: str, only: SubscriptionChoice) -> list[Subscription]:
        return [
            each
            async for each in self._subscriptions_of(group)
            if only.includes(each.topic, each.broadcast) and self._dead_letters.count(each.id)
        ]

    def _pages(self, subscription: Subscription, only_id: int | None) -> Iterator[list[DeadLetter]]:
        """Yield a subscription's letters, or just one. The state may change between pages."""
        if only_id is None:
            next_id = 0
            while page := self._page(subscription, next_id):
                yield page
                next_id = page[-1].id + 1
        elif (letter := self._dead_letters.find(subscription.id, only_id)) is not None:
            yield [letter]

    def _page(self, subscription: Subscription, from_id: int) -> list[DeadLetter]:
        page = []
        size_bytes = 0
        for letter in self._dead_letters.starting_at(subscription.id, from_id):
            page.append(letter)
            size_bytes += letter.extent.size_bytes
            if len(page) == _LETTERS_PER_PAGE or size_bytes >= _PAGE_BYTES:
                break
        return page

    async def _read(self, page: list[DeadLetter]) -> list[memoryview]:
        return await self._reader.read(0, _PAGE_BYTES, read_extents, [letter.extent for letter in page])


def _steps(subscriptions: list[Subscription], per_step: int) -> list[list[int]]:
    """Split the subscriptions' ids, in rising order, into one step or more."""
    ids = sorted(subscription.id for subscription in subscriptions)
    return [ids[start : start + per_step] for start in range(0, len(ids), per_step)] or [[]]


def _header(letter: DeadLetter) -> DeadLetterHeader:
    return DeadLetterHeader(
        letter.id,
        letter.extent.size_bytes,
        letter.columns_bytes,
        letter.queue,
        letter.died_ms,
        letter.error,
        letter.rejected,
    )
