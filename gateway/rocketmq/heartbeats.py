"""Heartbeats, and what follows from them: a group's list of members, notices of its changes, and queue locks."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import trio

from mqcluster.client.routing.calls import Call
from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.frames import Document, Request
from mqcluster.gateway.rocketmq.native_client import NativeClient, deadline
from mqcluster.gateway.rocketmq.selectors import to_filter
from mqcluster.gateway.rocketmq.transactions import TransactionChecks
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.errors import Error, LimitExceeded, NotFound, Refused
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.requests.rocketmq import (
    LeaveRocketMQGroup,
    ListRocketMQMembers,
    LockQueues,
    RocketMQHeartbeat,
    TopicFilter,
)

MAX_GROUPS = 1024

# Every Java client has this producer, which begins no transactions.
_INNER_PRODUCER = "CLIENT_INNER_PRODUCER"
_member_numbers = count(1)


@dataclass
class ConsumerRegistration:
    """One client's place in one consumer group, as its heartbeats describe it (RocketMQ's `ConsumerData`)."""

    native: NativeClient
    name: str
    filters: dict[str, FilterSpec]  # by topic
    broadcast: bool
    pushed: bool  # it is a push consumer, whose library pulls all the time
    member_number: int = field(default=0, compare=False)  # tells it from the gateway's other members, at the leader
    scope: trio.CancelScope = field(default_factory=trio.CancelScope, compare=False)

    async def heartbeat(self, group: str, known_digest: int | None, until: float) -> int:
        """Tell the leader of this member, and return the digest of the members' names once it is not the known one."""
        subscriptions = tuple(TopicFilter(topic, spec.kind, spec.text) for topic, spec in self.filters.items())
        request = RocketMQHeartbeat(
            group, self.member_number, self.name, subscriptions, self.broadcast, known_digest, self.pushed
        )
        return (await self.native.group.call(request, deadline=until)).digest


def _filter_in(subscription: Document) -> FilterSpec:
    return to_filter(subscription.text("expressionType", "TAG"), subscription.text("subString", "*"))


async def heartbeat(checks: TransactionChecks, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    document = request.document()
    refusal = None
    channel.binary = request.binary
    producers = document.parts("producerDataSet") if native.user.patterns(Right.PRODUCE) else []
    for producer in producers:
        if (group := producer.text("groupName")) != _INNER_PRODUCER:
            check_name("producer group", group)
            checks.add_producer(channel, native, group)
    async with channel.registration_lock:
        for consumer in document.parts("consumerDataSet"):
            group = consumer.text("groupName")
            broadcast = consumer.is_choice("messageModel", "BROADCASTING", 0)
            pushed = consumer.is_choice("consumeType", "CONSUME_PASSIVELY", 1)
            try:
                filters = {part.text("topic"): _filter_in(part) for part in consumer.parts("subscriptionDataSet")}
                await _join(
                    channel, group, ConsumerRegistration(native, document.text("clientID"), filters, broadcast, pushed)
                )
            except Refused as error:  # its other groups go on
                channel.warn(f"it cannot join group {group!r:.140}: {error}")
                refusal = error
    if refusal is not None:
        raise refusal
    channel.respond(request)


async def _join(channel: ClientChannel, group: str, registration: ConsumerRegistration) -> None:
    before = channel.consumers.get(group)
    if before == registration:
        return
    if before is None and len(channel.consumers) >= MAX_GROUPS:
        raise LimitExceeded(f"a connection can be in {MAX_GROUPS:,} groups. Use more clients.")
    if before is not None and before.native is registration.native:
        before.scope.cancel()
        registration.member_number = before.member_number
    else:
        leave(channel, group)
        registration.member_number = next(_member_numbers)
    channel.consumers[group] = registration
    try:
        digest = await registration.heartbeat(group, None, deadline())
    except Error:
        leave(channel, group)
        raise
    channel.nursery.start_soon(_watch_members, channel, group, registration, digest)


async def _watch_members(channel: ClientChannel, group: str, registration: ConsumerRegistration, digest: int) -> None:
    """Keep the member in its group, and notify the client whenever the list of members changes."""
    notified_of = None
    with registration.scope:
        try:
            while True:
                if digest != notified_of:
                    channel.send_oneway(RequestCode.NOTIFY_CONSUMER_IDS_CHANGED, {"consumerGroup": group})
                notified_of = digest
                digest = await registration.heartbeat(group, digest, math.inf)
        except Error as error:
            channel.warn(f"it is out of group {group!r}: {error}")
            if channel.consumers.get(group) is registration:
                leave(channel, group)


def leave(channel: ClientChannel, group: str) -> None:
    if (registration := channel.consumers.pop(group, None)) is not None:
        registration.scope.cancel()
        registration.native.nursery.start_soon(_tell_leader_of_leaving, registration, group)


async def _tell_leader_of_leaving(registration: ConsumerRegistration, group: str) -> None:
    await trio.lowlevel.checkpoint()  # its open heartbeat is withdrawn first
    with suppress(Error):
        request = LeaveRocketMQGroup(group, registration.member_number)
        registration.native.group.submit(Call(request, b"", deadline(), lambda reply, blob: None))


async def unregister(checks: TransactionChecks, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    checks.remove_producer(channel, native, request.fields.get("producerGroup", ""))
    group = request.fields.get("consumerGroup", "")
    await native.commits.flush(group)
    async with channel.registration_lock:
        leave(channel, group)
    channel.respond(request)


async def list_members(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    group = request.text("consumerGroup")
    if not (names := (await native.call(ListRocketMQMembers(group))).rows):
        channel.refuse(request, ResponseCode.CONSUMER_NOT_ONLINE, f"group {group!r} has no RocketMQ consumers now.")
    elif request.code == RequestCode.GET_CONSUMER_LIST_BY_GROUP:
        channel.respond_json(request, {"consumerIdList": names})
    else:
        connections = [{"clientId": name, "clientAddr": "", "language": "OTHER", "version": 0} for name in names]
        channel.respond_json(request, {"connectionSet": connections, "subscriptionTable": {}})


async def check_filter(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    compile_filter(*_filter_in(request.document().part("subscriptionData")))
    channel.respond(request)


async def lock(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """Take queues' locks or give them back."""
    document = request.document()
    held = []
    group = document.text("consumerGroup")
    name = document.text("clientId")
    queues: dict[tuple[str, str], list[int]] = {}
    for queue in document.parts("mqSet"):
        queues.setdefault((queue.text("topic"), queue.text("brokerName")), []).append(queue.natural("queueId"))
    is_locking = request.code == RequestCode.LOCK_BATCH_MQ
    await native.commits.flush(group)
    for (topic, broker), wanted in queues.items():
        with suppress(NotFound):
            granted = await native.call(LockQueues(group, topic, name, tuple(wanted), is_locking))
            held += [{"topic": topic, "brokerName": broker, "queueId": queue} for queue in granted.rows]
    channel.respond_json(request, {"lockOKMQSet": held})
