"""The admin calls for consumer groups and their dead letters."""

from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress

from mqcluster.client.admin.base import AdminBase, on_all
from mqcluster.client.admin.dead_letters import DeadLetter, read_dead_letters
from mqcluster.client.consumer.subscription import Start, read_start
from mqcluster.client.producer.records import read_filter
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.routes import survey
from mqcluster.protocol.errors import InvalidRequest, NotFound
from mqcluster.protocol.layouts import no_such_topic
from mqcluster.protocol.limits import check_name, text_size
from mqcluster.protocol.reports import ConsumerGroupInfo, FeedInfo, HeldMessage
from mqcluster.protocol.requests.base import Done, OperatorRequest
from mqcluster.protocol.requests.groups import (
    MAX_HELD_LISTED,
    DeadLetterPage,
    DeleteGroup,
    ListDeadLetters,
    ListGroups,
    ListHeldMessages,
    PurgeDeadLetters,
    RedriveDeadLetters,
    RemoveMember,
    ResetGroup,
    ShowGroup,
    SubscriptionChoice,
    UpdateGroup,
)
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import Duration, to_delays_ms

_ALL = SubscriptionChoice()


class GroupAdmin(AdminBase):
    """The part of `Admin` that looks after consumer groups."""

    async def groups(self) -> list[ConsumerGroupInfo]:
        broker_groups = await self._groups_with_missing()
        listings = await on_all(broker_groups, lambda group: self._pages(group, ListGroups, "", str))
        groups = []
        for name in sorted(set().union(*listings)):
            with suppress(NotFound):
                groups.append(await self._group_among(broker_groups, name))
        return groups

    async def group(self, name: str) -> ConsumerGroupInfo:
        """Describe a consumer group. It fails while a broker group is down, since the lag would be too low."""
        check_name("group", name)
        return await self._group_among(await self._groups_with_missing(), name)

    async def _group_among(
        self, broker_groups: list[BrokerGroup], name: str, only: SubscriptionChoice = _ALL
    ) -> ConsumerGroupInfo:
        check_name("group", name)
        infos = await on_all(broker_groups, lambda brokers: self._group_in(brokers, name, only))
        parts: defaultdict[tuple[str, str], list[FeedInfo]] = defaultdict(list)
        for info in infos:
            for subscription in info.feeds:
                parts[subscription.topic, subscription.broadcast or ""].append(subscription)
        return infos[0]._replace(feeds=tuple(_merged(parts[key]) for key in sorted(parts)))

    async def _group_in(self, brokers: BrokerGroup, name: str, only: SubscriptionChoice) -> ConsumerGroupInfo:
        """Return what one broker group has of a consumer group, from all its pages."""
        page = await self._call(brokers, ShowGroup(name, only=only))
        subscriptions = list(page.info.feeds)
        while page.more_after is not None:
            page = await self._call(brokers, ShowGroup(name, page.more_after, only))
            subscriptions += page.info.feeds
        return page.info._replace(feeds=tuple(subscriptions))

    async def held_messages(self, group: str, *, limit: int = 100) -> list[HeldMessage]:
        """List which member holds which message, the longest held first."""
        check_name("group", group)
        if type(limit) is not int or not 0 < limit <= MAX_HELD_LISTED:
            raise InvalidRequest(f"limit must be a whole number from 1 to {MAX_HELD_LISTED:,}, not {limit!r:.40}.")
        pages = await on_all(await self._groups(), lambda brokers: self._call(brokers, ListHeldMessages(group, limit)))
        return sorted((row for page in pages for row in page.rows), key=lambda row: -row.held_ms)[:limit]

    async def update_group(
        self,
        name: str,
        *,
        max_retries: int | None = None,
        retry_delays: str | Sequence[Duration] | None = None,
        topic: str | None = None,
        tags: str | None = None,
        where: str | None = None,
    ) -> None:
        """Change what is given, creating the group if it is new. A filter needs its `topic`."""
        check_name("group", name)
        if max_retries is not None and (type(max_retries) is not int or not 0 <= max_retries < 2**32):
            raise InvalidRequest(f"max_retries must be a whole number, 0 or more, not {max_retries!r:.40}.")
        if (topic is None) != (tags is None and where is None):
            raise InvalidRequest("a group has a filter for each topic. Give the topic together with tags or where.")
        if topic is not None:
            check_name("topic", topic)
        delays_ms = None if retry_delays is None else to_delays_ms("a retry delay", retry_delays)
        filter_ = None if topic is None else read_filter(tags, where)
        if topic is not None and (await survey(self._cluster, topic, self._deadline(), certain=True)).layout is None:
            raise no_such_topic(topic)

        async def update(group: BrokerGroup) -> None:
            try:
                await self._call(group, UpdateGroup(name, max_retries, delays_ms, topic, filter_))
            except NotFound:  # the topic is in other broker groups
                await self._call(group, UpdateGroup(name, max_retries, delays_ms, topic=None, filter=None))

        await on_all(await self._groups(), update, writes=True)

    async def reset_group(self, name: str, topic: str, to: Start) -> None:
        """Move a group, with its broadcast members, to `earliest`, `latest` or a time. It may be running."""
        check_name("group", name)
        check_name("topic", topic)
        time_ms = read_start("to", to)
        remedy = "Repeating it finishes it, and delivers again what the group has read meanwhile."
        if time_ms is None:
            now = current_clock().now().isoformat(timespec="milliseconds")
            remedy = f"To finish it without skipping what is sent meanwhile, reset the group to the time {now}."
        await self._change_with_holders([topic], ResetGroup(name, topic, time_ms), remedy)

    async def delete_group(self, name: str) -> None:
        """Delete a group that has no live members, with its offsets, retries and dead letters."""
        topics = {subscription.topic for subscription in (await self._group_among(await self._groups(), name)).feeds}
        with suppress(NotFound):
            await self._change_with_holders(topics, DeleteGroup(name), "Repeating it finishes it.")

    async def remove_member(self, group: str, broadcast: str) -> None:
        """Delete the offsets, retries and dead letters of a broadcast member that is not running."""
        check_name("broadcast member", broadcast)
        info = await self._group_among(await self._groups(), group, SubscriptionChoice(broadcast=broadcast))
        topics = {subscription.topic for subscription in info.feeds}
        await self._change_with_holders(topics, RemoveMember(group, broadcast), "Repeating it finishes it.")

    async def _change_with_holders(self, topics: Iterable[str], request: OperatorRequest[Done], remedy: str) -> None:
        """Make a change in every broker group, and fail if one that has these topics is down, even if none lists it."""
        groups = await self._groups()
        for topic in topics:
            layout = (await survey(self._cluster, topic, self._deadline(), certain=False)).layout
            written = map(self._cluster.group, layout.written_groups() if layout else ())
            groups += [group for group in written if group not in groups]
        await on_all(groups, lambda group: self._call(group, request), writes=True, remedy=remedy)

    async def dead_letters(self, group: str, *, limit: int | None = None) -> list[DeadLetter]:
        """List a group's dead letters. `dead_letter_pages` does so in bounded memory."""
        letters: list[DeadLetter] = []
        async with aclosing(self.dead_letter_pages(group)) as pages:
            async for page in pages:
                letters += page
                if limit is not None and len(letters) >= limit:
                    break
        return letters[:limit]

    async def dead_letter_pages(self, group: str) -> AsyncGenerator[list[DeadLetter], None]:
        check_name("group", group)

        async def first_page(brokers: BrokerGroup) -> tuple[BrokerGroup, DeadLetterPage, memoryview]:
            page, blob = await self._call_in_full(brokers, ListDeadLetters(group, 0, 0))
            return brokers, page, blob

        for brokers, page, blob in await on_all(await self._groups_with_missing(), first_page):
            while page.letters:
                yield read_dead_letters(brokers, page, blob)
                next_page = ListDeadLetters(group, page.subscription_id, page.letters[-1].id + 1)
                page, blob = await self._call_in_full(brokers, next_page)

    async def redrive(
        self, group: str, message_id: str | None = None, *, topic: str | None = None, broadcast: str | None = None
    ) -> int:
        """Deliver dead letters again, to this group alone, from attempt 1. Return how many.

        `topic` and `broadcast` keep it to one topic's letters and one broadcast member's. "" names the shared ones.
        """
        if topic is not None:
            check_name("topic", topic)
        if broadcast:
            check_name("broadcast member", broadcast)
        return await self._change_dead_letters(
            RedriveDeadLetters(group, message_id, only=SubscriptionChoice(topic, broadcast))
        )

    async def purge(self, group: str, message_id: str | None = None) -> int:
        """Delete dead letters, and return how many."""
        return await self._change_dead_letters(PurgeDeadLetters(group, message_id))

    async def _change_dead_letters(self, request: RedriveDeadLetters | PurgeDeadLetters) -> int:
        check_name("group", request.group)
        if request.message_id is None:
            remedy = "Repeating it finishes it, but also takes the letters that have died since."
            groups = await self._groups_with_missing()
            counts = await on_all(groups, lambda group: self._call(group, request), writes=True, remedy=remedy)
            return sum(count.letters for count in counts)
        text_size("a message id", request.message_id)
        brokers = await self._cluster.group_of(request.message_id, self._deadline())
        return (await self._call(brokers, request)).letters


def _merged(parts: list[FeedInfo]) -> FeedInfo:
    """Join what the broker groups say of one subscription."""
    ages_ms = [part.oldest_unread_age_ms for part in parts if part.oldest_unread_age_ms is not None]
    held: Counter[str] = Counter()
    for part in parts:
        held.update(dict(zip(part.members, part.held, strict=True)))
    members = tuple(sorted(held))
    return parts[0]._replace(
        members=members,
        held=tuple([held[member] for member in members]),
        queues=tuple(queue for part in parts for queue in part.queues),
        retrying=sum(part.retrying for part in parts),
        dead_letters=sum(part.dead_letters for part in parts),
        oldest_unread_age_ms=max(ages_ms, default=None),
    )
