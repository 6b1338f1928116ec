"""Heartbeats, and what follows from them: a group's list of members, notices of its changes, and queue locks."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import trio

from mqcluster.client.routing.broker_group import Call
from mqcluster.cluster.auth.users import PRODUCE
from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.gateway.rocketmq.caller import Caller
from mqcluster.gateway.rocketmq.codes import Ask, Result
from mqcluster.gateway.rocketmq.frames import Document, Request
from mqcluster.gateway.rocketmq.selectors import to_filter
from mqcluster.gateway.rocketmq.transactions import Checks
from mqcluster.gateway.rocketmq.upstream import Upstream, deadline
from mqcluster.protocol.errors import Error, LimitExceeded, NotFound, Refused
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.requests import Op

MAX_GROUPS = 1024

# Every Java client has this producer, which begins no transactions.
_INNER_PRODUCER = "CLIENT_INNER_PRODUCER"
_ways = count(1)


@dataclass
class Membership:
    upstream: Upstream
    name: str
    filters: dict[str, tuple[str, str]]  # by topic
    broadcast: bool
    pushed: bool  # the client pulls by itself, all the time
    way: int = field(default=0, compare=False)  # tells it from the gateway's other members, at the leader
    scope: trio.CancelScope = field(default_factory=trio.CancelScope, compare=False)

    async def attend(self, group: str, known: tuple[str, ...], until: float) -> tuple[str, ...]:
        subscriptions = [(topic, *filter_) for topic, filter_ in self.filters.items()]
        head = (Op.ATTEND, group, self.way, self.name, subscriptions, self.broadcast, known)
        return tuple(await self.upstream.group.call(*head, deadline=until))


def _filter_in(subscription: Document) -> tuple[str, str]:
    return to_filter(subscription.text("expressionType", "TAG"), subscription.text("subString", "*"))


async def heartbeat(checks: Checks, caller: Caller, upstream: Upstream, request: Request) -> None:
    document, refusal = request.document(), None
    caller.binary = request.binary
    for producer in document.parts("producerDataSet") if upstream.user.patterns(PRODUCE) else ():
        if (group := producer.text("groupName")) != _INNER_PRODUCER:
            check_name("producer group", group)
            checks.add_producer(caller, upstream, group)
    async with caller.enrolling:
        for consumer in document.parts("consumerDataSet"):
            group = consumer.text("groupName")
            broadcast = consumer.text("messageModel", "").upper() == "BROADCASTING"
            pushed = consumer.text("consumeType", "") == "CONSUME_PASSIVELY"
            try:
                filters = {part.text("topic"): _filter_in(part) for part in consumer.parts("subscriptionDataSet")}
                await _join(caller, group, Membership(upstream, document.text("clientID"), filters, broadcast, pushed))
            except Refused as error:  # its other groups go on
                caller.warn(f"it cannot join group {group!r:.140}: {error}")
                refusal = error
    if refusal is not None:
        raise refusal
    caller.answer(request)


async def _join(caller: Caller, group: str, membership: Membership) -> None:
    before = caller.memberships.get(group)
    if before == membership:
        return
    if before is None and len(caller.memberships) >= MAX_GROUPS:
        raise LimitExceeded(f"a connection can be in {MAX_GROUPS:,} groups. Use more clients.")
    if before is not None and before.upstream is membership.upstream:
        before.scope.cancel()
        membership.way = before.way
    else:
        leave(caller, group)
        membership.way = next(_ways)
    caller.memberships[group] = membership
    try:
        names = await membership.attend(group, (), deadline())
    except Error:
        leave(caller, group)
        raise
    caller.nursery.start_soon(_stay, caller, group, membership, names)


async def _stay(caller: Caller, group: str, membership: Membership, names: tuple[str, ...]) -> None:
    told = None
    with membership.scope:
        try:
            while True:
                if names != told:
                    caller.tell(Ask.MEMBERS_CHANGED, {"consumerGroup": group})
                told, names = names, await membership.attend(group, names, math.inf)
        except Error as error:
            caller.warn(f"it is out of group {group!r}: {error}")
            if caller.memberships.get(group) is membership:
                leave(caller, group)


def leave(caller: Caller, group: str) -> None:
    if (membership := caller.memberships.pop(group, None)) is not None:
        membership.scope.cancel()
        membership.upstream.nursery.start_soon(_depart, membership, group)


async def _depart(membership: Membership, group: str) -> None:
    await trio.lowlevel.checkpoint()  # its open heartbeat is withdrawn first
    with suppress(Error):
        head = (Op.DEPART, group, membership.way)
        membership.upstream.group.submit(Call(head, b"", deadline(), lambda *_: None, writes=False))


async def unregister(checks: Checks, caller: Caller, upstream: Upstream, request: Request) -> None:
    checks.remove_producer(caller, upstream, request.fields.get("producerGroup", ""))
    await upstream.commits.flush(group := request.fields.get("consumerGroup", ""))
    async with caller.enrolling:
        leave(caller, group)
    caller.answer(request)


async def list_members(caller: Caller, upstream: Upstream, request: Request) -> None:
    group = request.text("consumerGroup")
    if not (names := await upstream.read(Op.LIST_MEMBERS, group)):
        caller.refuse(request, Result.NO_MEMBERS, f"group {group!r} has no RocketMQ consumers now.")
    elif request.code == Ask.LIST_MEMBERS:
        caller.answer_json(request, {"consumerIdList": names})
    else:
        connections = [{"clientId": name, "clientAddr": "", "language": "OTHER", "version": 0} for name in names]
        caller.answer_json(request, {"connectionSet": connections, "subscriptionTable": {}})


async def check_filter(caller: Caller, upstream: Upstream, request: Request) -> None:
    compile_filter(*_filter_in(request.document().part("subscriptionData")))
    caller.answer(request)


async def lock(caller: Caller, upstream: Upstream, request: Request) -> None:
    """Take queues' locks or give them back."""
    document, held = request.document(), []
    group, name = document.text("consumerGroup"), document.text("clientId")
    queues: dict[tuple[str, str], list[int]] = {}
    for queue in document.parts("mqSet"):
        queues.setdefault((queue.text("topic"), queue.text("brokerName")), []).append(queue.natural("queueId"))
    await upstream.commits.flush(group)
    for (topic, broker), wanted in queues.items():
        with suppress(NotFound):
            granted = await upstream.write(Op.LOCK_QUEUES, group, topic, name, wanted, request.code == Ask.LOCK)
            held += [{"topic": topic, "brokerName": broker, "queueId": queue} for queue in granted]
    caller.answer_json(request, {"lockOKMQSet": held})
