"""The options that `subscribe`, `consume` and `respond` share, and starting a reader or a member with them."""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Literal, NamedTuple, TypedDict

import trio

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.handler_loop import Handler, HandlerLoop
from mqcluster.client.consumer.membership import GroupMembership, MemberOptions, open_membership
from mqcluster.client.consumer.reader import Reader
from mqcluster.client.consumer.subscription import Start, read_start
from mqcluster.client.consumer.termination import draining_on_sigterm
from mqcluster.client.producer.records import read_filter
from mqcluster.client.routing.cluster import Cluster, new_client_name
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.groups import (
    DEFAULT_PREFETCH,
    DEFAULT_SILENT_LEASE_S,
    KEYED,
    MAX_PREFETCH,
    ORDERED,
    STAYING,
    TEMPORARY_PREFIX,
    UNORDERED,
    FilterSpec,
    JoinInfo,
)
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.util.times import Duration, to_seconds

DEFAULT_DRAIN_S = 10.0
_MAX_CONCURRENCY = 4096
_MAX_TOPICS = 64

# A topic, or for a group several. It takes from a later one only while the earlier have nothing.
Topics = str | Sequence[str]


class ReadOptions(TypedDict, total=False):
    """The keyword arguments of every call that reads."""

    tags: str | None  # '*', 'paid' or 'paid || refunded'
    where: str | None  # an SQL-92 condition over properties and TAGS
    start: Start | None  # where a reader with no stored position starts. By default, at the earliest
    ordered: bool | Literal["keyed"]  # one message at a time for each shard key. "keyed" frees those that have none
    broadcast: str | bool | None  # to get every message: under this name, or (True) for as long as it is connected
    prefetch: int  # the most messages to hold from each broker group. It holds fewer unless it is fast
    lease: Duration  # for how long it keeps its messages while its process is connected but silent
    idle: Duration | None  # end after this long spent connected and caught up
    timeout: Duration | None  # fail after an outage this long, instead of waiting it out


class DrainLimits(NamedTuple):
    """How long running handlers get to finish."""

    after_sigterm_s: float
    otherwise_s: float


def read_drain_timeout(drain_timeout: Duration | None) -> DrainLimits:
    """Whoever sends SIGTERM can send another signal, so by default it cuts no job short."""
    if drain_timeout is None:
        return DrainLimits(math.inf, DEFAULT_DRAIN_S)
    drain_s = to_seconds("drain_timeout", drain_timeout)
    return DrainLimits(drain_s, drain_s)


class Reading:
    """Topics and their `ReadOptions`, checked once, from which a reader or a group membership is made."""

    def __init__(
        self,
        cluster: Cluster,
        topic: Topics,
        default_timeout_s: float,
        *,
        tags: str | None = None,
        where: str | None = None,
        start: Start | None = None,
        ordered: bool | Literal["keyed"] = False,
        broadcast: str | bool | None = None,
        prefetch: int = DEFAULT_PREFETCH,
        lease: Duration = DEFAULT_SILENT_LEASE_S,
        idle: Duration | None = None,
        timeout: Duration | None = None,
    ) -> None:
        self._topics = _read_topics(topic)
        if broadcast is not None and type(broadcast) is not bool:
            check_name("broadcast member", broadcast)
        _check_count("prefetch", prefetch, MAX_PREFETCH)
        if start is None:
            start = "latest" if broadcast is True else "earliest"
        self._cluster = cluster
        self._broadcast = broadcast
        self._filter = FilterSpec(*read_filter(tags, where))
        self._start_ms = read_start("start", start)
        self._order = KEYED if ordered == "keyed" else ORDERED if ordered else UNORDERED
        self._lease_ms = int(to_seconds("lease", lease) * 1000)
        self._prefetch = prefetch
        self._idle_s = math.inf if idle is None else to_seconds("idle", idle)
        self._outage_s = math.inf if timeout is None else to_seconds("timeout", timeout)
        self.timeout_s = default_timeout_s if timeout is None else self._outage_s

    async def open_reader(self, queues: Collection[int] | None) -> Reader:
        """Start reading without a group."""
        if len(self._topics) > 1:
            raise InvalidRequest("only a consumer group can read several topics. Give the group's name too.")
        if self._broadcast:
            raise InvalidRequest("a broadcast member belongs to a group. Give the group's name too.")
        if queues is not None and not (isinstance(queues, Collection) and queues):
            raise InvalidRequest(f"queues must be a list of one or more queue numbers, not {queues!r:.40}.")
        subscription = Reader(self._cluster, self._topics[0], queues, self._filter, self._idle_s, self._outage_s)
        await subscription.seek(self._start_ms, trio.current_time() + self.timeout_s)
        return subscription

    def membership(self, group: str, *, for_threads: bool = False) -> GroupMembership:
        """Return a membership that has not joined yet. With `for_threads`, any thread may settle its messages."""
        check_name("group", group)
        member_id = new_client_name()
        join_info = JoinInfo(
            group=group,
            topic=self._topics[0],
            broadcast=TEMPORARY_PREFIX + member_id if self._broadcast is True else self._broadcast or "",
            member_id=member_id,
            filter_kind=self._filter.kind,
            filter_text=self._filter.text,
            start_ms=self._start_ms,
            state=STAYING,
            order=self._order,
            lease_ms=self._lease_ms,
        )
        ack_queue = AckQueue(ordered=self._order != UNORDERED) if for_threads else None
        options = MemberOptions(self._topics, self._prefetch, self._idle_s, ack_queue)
        return GroupMembership(self._cluster, join_info, options)

    def joined(self, membership: GroupMembership) -> AbstractAsyncContextManager[GroupMembership]:
        """Be in the group for the length of a block."""
        return open_membership(self._cluster, membership, self.timeout_s, self._outage_s)

    async def consume(
        self, membership: GroupMembership, handler: Handler, concurrency: int, drain_timeout: Duration | None
    ) -> None:
        """Join, run the handler until it is idle, cancelled or sent SIGTERM, and leave."""
        check_handler(handler, concurrency)
        limits = read_drain_timeout(drain_timeout)
        consumer = HandlerLoop(membership, handler, concurrency, limits.otherwise_s)
        run_soon = trio.lowlevel.current_trio_token().run_sync_soon
        with draining_on_sigterm(partial(run_soon, consumer.drain, limits.after_sigterm_s)):
            async with self.joined(membership):
                await consumer.run()


def _read_topics(topic: Topics) -> list[str]:
    topics = list(topic) if isinstance(topic, list | tuple) else [topic]
    for name in topics:
        check_name("topic", name)
    if not 0 < len(topics) <= _MAX_TOPICS:
        raise LimitExceeded(f"a consumer reads 1 to {_MAX_TOPICS} topics, not {len(topics):,}.")
    return list(dict.fromkeys(map(str, topics)))


def check_handler(handler: object, concurrency: int) -> None:
    if not callable(handler):
        raise InvalidRequest(f"the handler must be a function of a message, not {type(handler).__name__}.")
    _check_count("concurrency", concurrency, _MAX_CONCURRENCY)


def check_no_queues(queues: Collection[int] | None) -> None:
    if queues is not None:
        raise InvalidRequest("a group's messages are shared out by the broker. Leave out queues, or group.")


def _check_count(name: str, count: object, limit: int) -> None:
    if type(count) is not int or not 0 < count <= limit:
        raise LimitExceeded(f"{name} must be a whole number from 1 to {limit:,}, not {count!r:.40}.")
