"""The admin calls for topics, which may lie in several broker groups."""

from collections import defaultdict
from contextlib import suppress
from operator import itemgetter

from mqcluster.client.admin.base import AdminBase, on_all
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.routes import Survey, survey
from mqcluster.protocol.errors import Conflict, InvalidRequest, NotFound
from mqcluster.protocol.layouts import Layout, check_layout, no_such_topic, read_whereabouts
from mqcluster.protocol.limits import DEFAULT_QUEUES, check_name, check_queue_count
from mqcluster.protocol.reports import TopicInfo, TopicShare
from mqcluster.protocol.requests import Op


class TopicAdmin(AdminBase):
    async def create_topic(
        self,
        name: str,
        queues: int | None = None,
        *,
        write_queues: int | None = None,
        read_queues: int | None = None,
        broker_group: str | None = None,
    ) -> TopicInfo:
        """Create a topic in every broker group or in one, by default with 4 queues in each.

        It succeeds if the topic exists, unless a count differs. Repeating it finishes a creation that was cut short.
        """
        write, read = _counts(queues, write_queues, read_queues, least=1)
        found = await survey(self._cluster, name, self._deadline(), certain=False)
        wanted, layout = self._chosen(found, broker_group), found.layout
        if layout is None:
            layout = found.new_layout(dict.fromkeys(wanted, write or min(read or DEFAULT_QUEUES, DEFAULT_QUEUES)))
        elif broker_group is not None and broker_group not in dict(layout.shares):
            if (await self.topic(name)).messages:
                raise Conflict(
                    f"topic {name!r} exists in other broker groups, and adding one moves its shard keys. To do so, "
                    f"run: mqcluster topic update '{name}' --broker-group '{broker_group}' --queues N"
                )
            count = write or read or DEFAULT_QUEUES
            # Its queues are read before they are written, and meanwhile it learns the topic's consumer groups.
            await self._place(found, name, layout, {broker_group: read or count})
            layout = found.new_layout({**dict(layout.shares), broker_group: count})
        holders = [group for group, _ in layout.shares if broker_group in (None, group)]
        _check_same(found, name, layout, holders, (write, read))
        await self._place(found, name, layout, dict.fromkeys(holders, read))
        return await self.topic(name)

    async def update_topic(
        self,
        name: str,
        queues: int | None = None,
        *,
        write_queues: int | None = None,
        read_queues: int | None = None,
        broker_group: str | None = None,
    ) -> TopicInfo:
        """Change a topic's counts in each broker group that it is written in, or in one, which may be new to it.

        Changing the write count moves shard keys between queues. Lowering the read count is refused
        while the queues that would go have unread or scheduled messages.
        """
        write, read = _counts(queues, write_queues, read_queues, least=0)
        if write is None and read is None:
            raise InvalidRequest("there is nothing to change. Give queues, write_queues or read_queues.")
        found, layout = await self._existing(name)
        shares = dict(layout.shares)
        holders = [group.name for group in self._holders(found, layout)]
        # A group that is being left, or has been, takes writes again only by name.
        everywhere = holders if write is None else [group for group in holders if shares.get(group)]
        chosen = everywhere if broker_group is None else self._chosen(found, broker_group)
        if not (write or read or broker_group in (None, *holders, *shares)):
            raise NotFound(f"topic {name!r} is not in broker group {broker_group!r}, so there is nothing to lower.")
        shares |= {group: shares.get(group, read or 0) if write is None else write for group in chosen}
        if read is not None and (most := max(shares[group] for group in chosen)) > read:
            raise Conflict(f"topic {name!r} writes to {most} queues, so it must read as many. Lower -w first.")
        changed = check_layout(tuple(found.new_layout(shares))) if shares != dict(layout.shares) else layout

        async def shrink(*, only_check: bool) -> None:
            for group in map(self._cluster.group, chosen if read is not None else ()):
                with suppress(NotFound):
                    if only_check:
                        await self._call(group, Op.SHRINK_TOPIC, name, read, True, "")
                    else:
                        await self._change(group, Op.SHRINK_TOPIC, name, read, False)

        # In this order, every queue that a producer has heard of is read.
        await shrink(only_check=True)
        await self._place(found, name, layout, {group: max(shares[group], read or 0) for group in chosen})
        if changed != layout:
            await self._place(found, name, changed, dict.fromkeys(chosen))
        await shrink(only_check=False)
        return await self.topic(name)

    async def topic(self, name: str) -> TopicInfo:
        found, layout = await self._existing(name)
        shares = await on_all(self._holders(found, layout), lambda group: self._call(group, Op.SHOW_TOPIC, name))
        return TopicInfo(name, tuple(map(TopicShare._make, shares)))

    async def topics(self) -> list[TopicInfo]:
        shares: defaultdict[str, list[TopicShare]] = defaultdict(list)
        for rows in await on_all(await self._groups(), lambda group: self._pages(group, Op.LIST_TOPICS, itemgetter(0))):
            for name, share in rows:
                shares[name].append(TopicShare(*share))
        return [TopicInfo(name, tuple(shares[name])) for name in sorted(shares)]

    async def delete_topic(self, name: str) -> None:
        """Delete a topic with its offsets, timers, retries and dead letters."""
        found, layout = await self._existing(name)

        async def delete(group: BrokerGroup) -> None:
            topic_id, *_ = found.answers.get(group.name) or await self._call(group, Op.LOCATE, name)
            with suppress(NotFound):  # an earlier attempt deleted it
                await self._call(group, Op.DELETE_TOPIC, name, topic_id, writes=True)

        await on_all({*self._holders(found, layout), *map(self._cluster.group, found.answers)}, delete, writes=True)

    async def _existing(self, name: str) -> tuple[Survey, Layout]:
        found = await survey(self._cluster, name, self._deadline(), certain=True)
        if found.layout is None:
            raise no_such_topic(name)
        return found, found.layout

    def _holders(self, found: Survey, layout: Layout) -> list[BrokerGroup]:
        written = {group for group, count in layout.shares if count}
        return list(map(self._cluster.group, sorted(written | {g for g, a in found.answers.items() if a.queues})))

    def _chosen(self, found: Survey, broker_group: str | None) -> list[str]:
        names = [group.name for group in found.groups]
        if broker_group is not None:
            check_name("broker group", broker_group)
            if broker_group not in names:
                raise NotFound(
                    f"there is no broker group {broker_group!r}: the cluster has {', '.join(map(repr, names))}. "
                    "Correct the name, or the servers."
                )
        return names if broker_group is None else [broker_group]

    async def _place(self, found: Survey, name: str, layout: Layout, reads: dict[str, int | None]) -> None:
        """Give the layout to its groups and to the others that are up, which then know where the topic is."""

        async def place(group: BrokerGroup) -> None:
            reply = await self._change(group, Op.PLACE_TOPIC, name, layout, reads.get(group.name))
            if read_whereabouts(reply).layout != layout:
                raise Conflict(f"someone else changed topic {name!r} meanwhile. Look at it, and try again.")

        names = {*reads, *found.answers, *(group for group, count in layout.shares if count)}
        await on_all(map(self._cluster.group, sorted(names)), place, writes=True)


def _counts(queues: int | None, write: int | None, read: int | None, *, least: int) -> tuple[int | None, int | None]:
    for count in (queues, write, read):
        if count is not None:
            check_queue_count(count, least)
    write, read = (queues if count is None else count for count in (write, read))
    if write is not None and read is not None and write > read:
        raise InvalidRequest(f"{write} queues would be written, but only {read} read. Read at least as many.")
    return write, read


def _check_same(
    found: Survey, name: str, layout: Layout, groups: list[str], asked: tuple[int | None, int | None]
) -> None:
    for group in groups:
        write, answer = dict(layout.shares)[group], found.answers.get(group)
        read = answer.queues if answer is not None and answer.topic_id else asked[1]
        for count, wanted, kind in zip((write, read), asked, ("", "read "), strict=True):
            if wanted not in (None, count):
                raise Conflict(
                    f"topic {name!r} already exists with {count} {kind}queues, not {wanted}. "
                    f"Use it as it is, or change it with: mqcluster topic update '{name}'"
                )
