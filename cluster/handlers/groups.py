"""An operator's requests about consumer groups and their dead letters."""

from collections.abc import Iterator

import trio

from mqcluster.cluster.auth.acl import ImpliedRights, first_visible_page
from mqcluster.cluster.auth.users import ADMIN, ANY_RIGHT, EVERY_TOPIC, User
from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.handlers.acks import copy_of
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.server.dispatch import Exchange, handles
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
from mqcluster.cluster.stats.progress import SubscriptionProgress
from mqcluster.protocol.batch import Unpacked
from mqcluster.protocol.delays import check_delay_list
from mqcluster.protocol.errors import Conflict, InvalidRequest, ProtocolError
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import MIB, check_name
from mqcluster.protocol.reports import ConsumerGroupInfo
from mqcluster.protocol.requests import groups as requests
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.requests.groups import DeadLetterCount, DeadLetterHeader, DeadLetterPage
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.queues import read_extents

_GROUPS_PER_PAGE = 1000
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
        group_id: str,
        machine: Machine,
        coordinator: Coordinator,
        progress: SubscriptionProgress,
        rights: ImpliedRights,
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._time = time
        self._group_id = group_id
        self._coordinator = coordinator
        self._progress = progress
        self._rights = rights
        self._subscriptions = machine.consumer_groups.subscriptions
        self._dead_letters = machine.consumer_groups.dead_letters
        self._redrives = machine.redrives
        self._tokens = machine.tokens

    @handles(requests.ListGroups)
    async def list_groups(self, request: requests.ListGroups, exchange: Exchange) -> Rows[str]:
        async def page_after(group: str) -> list[str]:
            return self._subscriptions.groups_after(group, _GROUPS_PER_PAGE)

        page = await page_after(request.after)
        return Rows(await first_visible_page(page, page_after, lambda group: self._is_visible(exchange.user, group)))

    @handles(requests.ShowGroup)
    async def show(self, request: requests.ShowGroup, exchange: Exchange) -> ConsumerGroupInfo:
        group = request.group
        described = []
        for listed in self._subscriptions_of(group):
            subscription = self._subscriptions.get(listed.id)
            if subscription is not None and exchange.user.may(ANY_RIGHT, subscription.topic):
                described.append(self._progress.describe(subscription))
            await trio.lowlevel.checkpoint()
        info = ConsumerGroupInfo(group, *self._subscriptions.settings(group), tuple(described))
        if not self._is_visible(exchange.user, group):
            raise exchange.user.refusal(ANY_RIGHT, "a topic of this group")
        return info

    def _is_visible(self, user: User, group: str) -> bool:
        return user.may(ADMIN, EVERY_TOPIC) or self._rights.shows_group(user, group)

    @handles(requests.UpdateGroup)
    async def update(self, request: requests.UpdateGroup, exchange: Exchange) -> Done:
        check_name("group", request.group)
        if request.max_retries is not None and request.max_retries > _MAX_RETRIES:
            raise InvalidRequest(f"max_retries is over the limit of {_MAX_RETRIES:,}. Give fewer.")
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
        if self._coordinator.rocketmq.members(group) and not self._tokens.is_used(ResetGroup, request.token):
            raise Conflict(
                f"group {group!r} has live RocketMQ consumers, which would commit their own offsets again and so undo "
                "the reset. Stop them first."
            )
        command = ResetGroup(group, request.topic, request.time_ms, self._time.latest_ms())
        await self._proposals.execute(once(request.token, command))
        return Done()

    @handles(requests.DeleteGroup)
    async def delete(self, request: requests.DeleteGroup, exchange: Exchange) -> Done:
        group = request.group
        if self._tokens.is_used(DeleteGroup, request.token):
            return Done()
        members = {member for each in self._subscriptions_of(group) for member in self._coordinator.members(each)}
        if members:
            raise Conflict(f"group {group!r} has {len(members)} live members, such as {min(members)}. Stop them first.")
        await self._proposals.execute(once(request.token, DeleteGroup(group, self._time.latest_ms())))
        return Done()

    @handles(requests.ListDeadLetters)
    async def list_dead_letters(self, request: requests.ListDeadLetters, exchange: Exchange) -> DeadLetterPage:
        async with exchange.connection.reading():
            for subscription in sorted(self._subscriptions_of(request.group)):
                if subscription.id < request.from_subscription_id:
                    continue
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
        for subscription in self._subscriptions.of_group(group):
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
        command = PurgeDeadLetters(request.group, self._parse_id(request.message_id))
        return DeadLetterCount(await self._proposals.execute(once(request.token, command)))

    def _is_rocketmq_group(self, group: str) -> bool:
        reads_retry_topic = self._subscriptions.find(group, retry_topic(group), "") is not None
        return reads_retry_topic and not self._coordinator.has_native_members(group)

    def _parse_id(self, message_id: str | None) -> int | None:
        return None if message_id is None else parse_id(self._group_id, message_id)

    def _subscriptions_of(self, group: str) -> list[Subscription]:
        check_name("group", group)
        self._subscriptions.settings(group)  # it raises `NotFound` if there is no such group
        return self._subscriptions.of_group(group)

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


def _header(letter: DeadLetter) -> DeadLetterHeader:
    return DeadLetterHeader(
        letter.id, letter.extent.size_bytes, letter.columns_bytes, letter.queue, letter.died_ms, letter.error
    )
