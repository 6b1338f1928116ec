"""The admin calls for topics, which may lie in several broker groups."""

from collections import defaultdict
from contextlib import suppress
from operator import attrgetter

from mqcluster.client.admin.base import AdminBase, on_all
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.routes import Survey, survey
from mqcluster.protocol.errors import Conflict, InvalidRequest, NotFound
from mqcluster.protocol.layouts import Layout, check_layout, no_such_topic
from mqcluster.protocol.limits import DEFAULT_QUEUES, check_name, check_queue_count
from mqcluster.protocol.reports import TopicInfo, TopicShare
from mqcluster.protocol.requests.topics import DeleteTopic, ListTopics, LocateTopic, PlaceTopic, ShowTopic, ShrinkTopic
from mqcluster.protocol.topic_retention import describe_retention, read_retention
from mqcluster.protocol.util.sizes import Size
from mqcluster.protocol.util.times import Duration


class TopicAdmin(AdminBase):
    """The part of `Admin` that looks after topics."""

    async def create_topic(
        self,
        name: str,
        queues: int | None = None,
        *,
        write_queues: int | None = None,
        read_queues: int | None = None,
        broker_group: str | None = None,
        retention: Duration | str | None = None,
        retention_size: Size | None = None,
    ) -> TopicInfo:
        """Create a topic in every broker group or in one, by default with 4 queues in each.

        It succeeds if the topic exists, unless a setting differs. Repeating it finishes a creation that was cut short.
        `retention` is a duration or "forever", and `retention_size` limits the topic in each broker group.
        """
        write, read = _counts(queues, write_queues, read_queues, least=1)
        change = read_retention(retention, retention_size)
        known = await survey(self._cluster, name, self._deadline(), certain=False)
        wanted = self._chosen(known, broker_group)
        layout = known.layout
        if layout is None:
            layout = known.new_layout(dict.fromkeys(wanted, write or min(read or DEFAULT_QUEUES, DEFAULT_QUEUES)))
            layout = change.applied_to(layout)
        elif change.applied_to(layout) != layout:
            raise Conflict(
                f"topic {name!r} already exists with {describe_retention(layout)}. "
                f"Use it as it is, or change it with: mqcluster topic update '{name}'"
            )
        elif broker_group is not None and broker_group not in dict(layout.shares):
            if (await self.topic(name)).messages:
                raise Conflict(
                    f"topic {name!r} exists in other broker groups, and adding one moves its shard keys. To do so, "
                    f"run: mqcluster topic update '{name}' --broker-group '{broker_group}' --queues N"
                )
            count = write or read or DEFAULT_QUEUES
            # Its queues are read before they are written, and meanwhile it learns the topic's consumer groups.
            await self._place(known, name, layout, {broker_group: read or count})
            layout = known.new_layout({**dict(layout.shares), broker_group: count})
        holders = [group for group, _ in layout.shares if broker_group in (None, group)]
        _check_same_counts(known, name, layout, holders, write, read)
        await self._place(known, name, layout, dict.fromkeys(holders, read))
        return await self.topic(name)

    async def update_topic(
        self,
        name: str,
        queues: int | None = None,
        *,
        write_queues: int | None = None,
        read_queues: int | None = None,
        broker_group: str | None = None,
        retention: Duration | str | None = None,
        retention_size: Size | None = None,
    ) -> TopicInfo:
        """Change a topic's counts in each broker group that it is written in, or in one, which may be new to it.

        Changing the write count moves shard keys between queues. Lowering the read count is refused
        while the queues that would go have unread or scheduled messages.

        `retention` (a duration, "forever" or "default") and `retention_size` (a size or "none") hold in all its groups.
        """
        write, read = _counts(queues, write_queues, read_queues, least=0)
        change = read_retention(retention, retention_size)
        if write is None and read is None:
            if retention is None and retention_size is None:
                raise InvalidRequest(
                    "there is nothing to change. Give queues, write_queues, read_queues, retention or retention_size."
                )
            if broker_group is not None:
                raise InvalidRequest("a topic has one retention in all its broker groups. Leave the broker group out.")
        known, layout = await self._existing(name)
        shares = dict(layout.shares)
        holders = [group.name for group in self._holders(known, layout)]
        # A group that is being left, or has been, takes writes again only by name.
        everywhere = holders if write is None else [group for group in holders if shares.get(group)]
        chosen = everywhere if broker_group is None else self._chosen(known, broker_group)
        if not (write or read or broker_group in (None, *holders, *shares)):
            raise NotFound(f"topic {name!r} is not in broker group {broker_group!r}, so there is nothing to lower.")
        for group_name in chosen:
            shares[group_name] = shares.get(group_name, read or 0) if write is None else write
        if read is not None and (most := max(shares[group] for group in chosen)) > read:
            raise Conflict(f"topic {name!r} writes to {most} queues, so it must read as many. Lower -w first.")
        is_changed = shares != dict(layout.shares) or change.applied_to(layout) != layout
        changed = change.applied_to(check_layout(known.new_layout(shares))) if is_changed else layout

        async def shrink(*, only_check: bool) -> None:
            if read is None:
                return
            for group in map(self._cluster.group, chosen):
                with suppress(NotFound):
                    await self._call(group, ShrinkTopic(name, read, only_check))

        # In this order, every queue that a producer has heard of is read.
        await shrink(only_check=True)
        await self._place(known, name, layout, {group: max(shares[group], read or 0) for group in chosen})
        if changed != layout:
            await self._place(known, name, changed, dict.fromkeys([*chosen, *holders]))
        await shrink(only_check=False)
        return await self.topic(name)

    async def topic(self, name: str) -> TopicInfo:
        known, layout = await self._existing(name)
        shares = await on_all(self._holders(known, layout), lambda group: self._call(group, ShowTopic(name)))
        return TopicInfo(name, tuple(shares))

    async def topics(self) -> list[TopicInfo]:
        shares: defaultdict[str, list[TopicShare]] = defaultdict(list)
        listings = await on_all(
            await self._groups(), lambda group: self._pages(group, ListTopics, "", attrgetter("name"))
        )
        for listing in listings:
            for topic in listing:
                shares[topic.name].append(topic.share)
        return [TopicInfo(name, tuple(shares[name])) for name in sorted(shares)]

    async def delete_topic(self, name: str) -> None:
        """Delete a topic with its offsets, timers, retries and dead letters."""
        known, layout = await self._existing(name)

        async def delete(group: BrokerGroup) -> None:
            whereabouts = known.answers.get(group.name) or await self._call(group, LocateTopic(name))
            with suppress(NotFound):  # an earlier attempt deleted it
                await self._call(group, DeleteTopic(name, whereabouts.topic_id))

        await on_all({*self._holders(known, layout), *map(self._cluster.group, known.answers)}, delete, writes=True)

    async def _existing(self, name: str) -> tuple[Survey, Layout]:
        known = await survey(self._cluster, name, self._deadline(), certain=True)
        if known.layout is None:
            raise no_such_topic(name)
        return known, known.layout

    def _holders(self, known: Survey, layout: Layout) -> list[BrokerGroup]:
        """Return the broker groups in which the topic is written or read."""
        return list(map(self._cluster.group, sorted(known.holders(layout))))

    def _chosen(self, known: Survey, broker_group: str | None) -> list[str]:
        names = [group.name for group in known.groups]
        if broker_group is not None:
            check_name("broker group", broker_group)
            if broker_group not in names:
                raise NotFound(
                    f"there is no broker group {broker_group!r}: the cluster has {', '.join(map(repr, names))}. "
                    "Correct the name, or the servers."
                )
        return names if broker_group is None else [broker_group]

    async def _place(self, known: Survey, name: str, layout: Layout, reads: dict[str, int | None]) -> None:
        """Give the layout to its groups and to the others that are up, which then know where the topic is."""

        async def place(group: BrokerGroup) -> None:
            reply = await self._call(group, PlaceTopic(name, layout, reads.get(group.name)))
            if reply.layout != layout:
                raise Conflict(f"someone else changed topic {name!r} meanwhile. Look at it, and try again.")

        names = {*reads, *known.answers, *layout.written_groups()}
        await on_all(map(self._cluster.group, sorted(names)), place, writes=True)


def _counts(queues: int | None, write: int | None, read: int | None, *, least: int) -> tuple[int | None, int | None]:
    """Return how many queues are to be written and read. `queues` stands in for either that is not given."""
    for count in (queues, write, read):
        if count is not None:
            check_queue_count(count, least)
    if write is None:
        write = queues
    if read is None:
        read = queues
    if write is not None and read is not None and write > read:
        raise InvalidRequest(f"{write} queues would be written, but only {read} read. Read at least as many.")
    return write, read


def _check_same_counts(
    known: Survey, name: str, layout: Layout, groups: list[str], write: int | None, read: int | None
) -> None:
    """Refuse to create a topic that exists with other counts than those that were given."""

    def check(count: int, wanted: int | None, what: str) -> None:
        if wanted not in (None, count):
            raise Conflict(
                f"topic {name!r} already exists with {count} {what}, not {wanted}. "
                f"Use it as it is, or change it with: mqcluster topic update '{name}'"
            )

    for group in groups:
        check(dict(layout.shares)[group], write, "queues")
        answer = known.answers.get(group)
        if answer is not None and answer.topic_id:
            check(answer.queues, read, "read queues")
