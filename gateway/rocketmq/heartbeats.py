"""Heartbeats, and what follows from them: a group's list of members, notices of its changes, and queue locks."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import trio

from mqcluster.client.routing.broker_group import Call
from mqcluster.cluster.auth.users import PRODUCE
from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.frames import Document, Request
from mqcluster.gateway.rocketmq.native_client import NativeClient, deadline
from mqcluster.gateway.rocketmq.selectors import to_filter
from mqcluster.gateway.rocketmq.transactions import TransactionChecks
from mqcluster.protocol.errors import Error, LimitExceeded, NotFound, Refused
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.requests import Op

MAX_GROUPS = 1024

# Every Java client has this producer, which begins no transactions.
_INNER_PRODUCER = "CLIENT_INNER_PRODUCER"
_channel_ids = count(1)


@dataclass
class ConsumerRegistration:
    native: NativeClient
    name: str
    filters: dict[str, tuple[str, str]]  # by topic
    broadcast: bool
    pushed: bool  # the client pulls by itself, all the time
    channel_id: int = field(default=0, compare=False)  # tells it from the gateway's other members, at the leader
    scope: trio.CancelScope = field(default_factory=trio.CancelScope, compare=False)

    async def heartbeat(self, group: str, known: tuple[str, ...], until: float) -> tuple[str, ...]:
        subscriptions = [(topic, *filter_) for topic, filter_ in self.filters.items()]
        head = (Op.ATTEND, group, self.channel_id, self.name, subscriptions, self.broadcast, known)
        return tuple(await self.native.group.call(*head, deadline=until))


def _filter_in(subscription: Document) -> tuple[str, str]:
    return to_filter(subscription.text("expressionType", "TAG"), subscription.text("subString", "*"))


async def heartbeat(checks: TransactionChecks, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    document, refusal = request.document(), None
    channel.binary = request.binary
    for producer in document.parts("producerDataSet") if native.user.patterns(PRODUCE) else ():
        if (group := producer.text("groupName")) != _INNER_PRODUCER:
            check_name("producer group", group)
            checks.add_producer(channel, native, group)
    async with channel.registration_lock:
        for consumer in document.parts("consumerDataSet"):
            group = consumer.text("groupName")
            broadcast = consumer.text("messageModel", "").upper() == "BROADCASTING"
            pushed = consumer.text("consumeType", "") == "CONSUME_PASSIVELY"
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
        registration.channel_id = before.channel_id
    else:
        leave(channel, group)
        registration.channel_id = next(_channel_ids)
    channel.consumers[group] = registration
    try:
        names = await registration.heartbeat(group, (), deadline())
    except Error:
        leave(channel, group)
        raise
    channel.nursery.start_soon(_keep_alive, channel, group, registration, names)


async def _keep_alive(
    channel: ClientChannel, group: str, registration: ConsumerRegistration, names: tuple[str, ...]
) -> None:
    told = None
    with registration.scope:
        try:
            while True:
                if names != told:
                    channel.send_oneway(RequestCode.NOTIFY_CONSUMER_IDS_CHANGED, {"consumerGroup": group})
                told, names = names, await registration.heartbeat(group, names, math.inf)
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
        head = (Op.DEPART, group, registration.channel_id)
        registration.native.group.submit(Call(head, b"", deadline(), lambda *_: None, writes=False))


async def unregister(checks: TransactionChecks, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    checks.remove_producer(channel, native, request.fields.get("producerGroup", ""))
    await native.commits.flush(group := request.fields.get("consumerGroup", ""))
    async with channel.registration_lock:
        leave(channel, group)
    channel.respond(request)


async def list_members(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    group = request.text("consumerGroup")
    if not (names := await native.read(Op.LIST_MEMBERS, group)):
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
    document, held = request.document(), []
    group, name = document.text("consumerGroup"), document.text("clientId")
    queues: dict[tuple[str, str], list[int]] = {}
    for queue in document.parts("mqSet"):
        queues.setdefault((queue.text("topic"), queue.text("brokerName")), []).append(queue.natural("queueId"))
    await native.commits.flush(group)
    for (topic, broker), wanted in queues.items():
        with suppress(NotFound):
            granted = await native.write(
                Op.LOCK_QUEUES, group, topic, name, wanted, request.code == RequestCode.LOCK_BATCH_MQ
            )
            held += [{"topic": topic, "brokerName": broker, "queueId": queue} for queue in granted]
    channel.respond_json(request, {"lockOKMQSet": held})
