"""The admin calls for consumer groups and their dead letters."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from mqcluster.client.admin.base import AdminBase, on_all
from mqcluster.client.admin.dead_letters import DeadLetter, read_dead_letters
from mqcluster.client.consumer.subscription import Start, read_start
from mqcluster.client.producer.records import read_filter
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.routes import survey
from mqcluster.protocol.errors import InvalidRequest, NotFound
from mqcluster.protocol.layouts import no_such_topic
from mqcluster.protocol.limits import check_name, text_size
from mqcluster.protocol.reports import ConsumerGroupInfo, FeedInfo, QueueProgress
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.times import Duration, to_delays_ms


class GroupAdmin(AdminBase):
    async def groups(self) -> list[ConsumerGroupInfo]:
        listings = await on_all(await self._groups(), lambda group: self._pages(group, Op.LIST_GROUPS, str))
        groups = []
        for name in sorted(set().union(*listings)):
            with suppress(NotFound):
                groups.append(await self.group(name))
        return groups

    async def group(self, name: str) -> ConsumerGroupInfo:
        check_name("group", name)
        infos = list(map(ConsumerGroupInfo._make, await self._everywhere(Op.SHOW_GROUP, name)))
        parts: defaultdict[tuple[str, str], list[FeedInfo]] = defaultdict(list)
        for feed in (FeedInfo(*fields) for info in infos for fields in info.feeds):
            parts[feed.topic, feed.broadcast or ""].append(feed)
        return infos[0]._replace(feeds=tuple(_merged(parts[key]) for key in sorted(parts)))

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
                await self._change(group, Op.UPDATE_GROUP, name, max_retries, delays_ms, topic, filter_)
            except NotFound:  # the topic is in other broker groups
                await self._change(group, Op.UPDATE_GROUP, name, max_retries, delays_ms, None, None)

        await on_all(await self._groups(), update, writes=True)

    async def reset_group(self, name: str, topic: str, to: Start) -> None:
        """Move a group, with its broadcast members, to `earliest`, `latest` or a time. It may be running."""
        check_name("group", name)
        check_name("topic", topic)
        await self._change_with_holders([topic], Op.RESET_GROUP, name, topic, read_start("to", to))

    async def delete_group(self, name: str) -> None:
        """Delete a group that has no live members, with its offsets, retries and dead letters."""
        topics = {feed.topic for feed in (await self.group(name)).feeds}
        with suppress(NotFound):
            await self._change_with_holders(topics, Op.DELETE_GROUP, name)

    async def _change_with_holders(self, topics: Iterable[str], op: int, *arguments: Any) -> None:
        """Make a change in every broker group, and fail if one that has these topics is down, even if none lists it."""
        groups = await self._groups()
        for topic in topics:
            layout = (await survey(self._cluster, topic, self._deadline(), certain=False)).layout
            written = [self._cluster.group(name) for name, count in (layout.shares if layout else ()) if count]
            groups += [group for group in written if group not in groups]
        await on_all(groups, lambda group: self._change(group, op, *arguments), writes=True)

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

        async def first_page(brokers: BrokerGroup) -> tuple[BrokerGroup, tuple[Any, memoryview]]:
            return brokers, await self._call_in_full(brokers, Op.DEAD_LETTERS, group, 0, 0)

        for brokers, reply in await on_all(await self._groups(), first_page):
            while reply[0] is not None:
                feed_id, topic, broadcast, headers = reply[0]
                yield read_dead_letters(brokers, topic, broadcast, headers, reply[1])
                reply = await self._call_in_full(brokers, Op.DEAD_LETTERS, group, feed_id, headers[-1][0] + 1)

    async def redrive(self, group: str, message_id: str | None = None) -> int:
        """Deliver dead letters again, to this group alone, from attempt 1. Return how many."""
        return await self._settle_letters(Op.REDRIVE, group, message_id)

    async def purge(self, group: str, message_id: str | None = None) -> int:
        """Delete dead letters, and return how many."""
        return await self._settle_letters(Op.PURGE, group, message_id)

    async def _settle_letters(self, op: int, group: str, message_id: str | None) -> int:
        check_name("group", group)
        if message_id is None:
            return sum(await self._change_everywhere(op, group, None))
        text_size("a message id", message_id)
        brokers = await self._cluster.group_of(message_id, self._deadline())
        return int(await self._change(brokers, op, group, message_id))


def _merged(parts: list[FeedInfo]) -> FeedInfo:
    """Join what the broker groups say of one feed."""
    ages_ms = [part.oldest_unread_age_ms for part in parts if part.oldest_unread_age_ms is not None]
    return parts[0]._replace(
        members=tuple(sorted({member for part in parts for member in part.members})),
        queues=tuple(QueueProgress(*queue) for part in parts for queue in part.queues),
        retrying=sum(part.retrying for part in parts),
        dead_letters=sum(part.dead_letters for part in parts),
        oldest_unread_age_ms=max(ages_ms, default=None),
    )
