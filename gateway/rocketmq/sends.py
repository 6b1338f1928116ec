"""Sends. They join the request that is being filled for the leader, and no task waits for them."""

import math
from functools import partial

import trio

from mqcluster.client.producer.batches import Batch, Rule
from mqcluster.client.producer.batches import Request as Filling
from mqcluster.cluster.auth.acl import check_request
from mqcluster.cluster.auth.users import PRODUCE
from mqcluster.gateway.rocketmq import replies, retries
from mqcluster.gateway.rocketmq.bodies import split_batch
from mqcluster.gateway.rocketmq.caller import Caller
from mqcluster.gateway.rocketmq.codes import Ask
from mqcluster.gateway.rocketmq.frames import ONE_WAY, Request, pack_receipt
from mqcluster.gateway.rocketmq.incoming import Incoming, read_send
from mqcluster.gateway.rocketmq.properties import delay_rule, immunity_ms, to_attributes
from mqcluster.gateway.rocketmq.transactions import Checks
from mqcluster.gateway.rocketmq.upstream import TIMEOUT_S, Upstream, deadline
from mqcluster.protocol import delays
from mqcluster.protocol.batch import Attributes, Outcome
from mqcluster.protocol.errors import Error, InvalidRequest, LimitExceeded
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, check_name
from mqcluster.protocol.requests import Op
from mqcluster.protocol.rocketmq_groups import RETRY_PREFIX

# What a message counts as, besides its body and its properties' text.
_STAMP_BYTES = 128
_MESSAGES_PER_TURN = 256


async def send(checks: Checks, caller: Caller, upstream: Upstream, request: Request) -> None:
    """It waits only for a new topic or for room, and holds the connection up meanwhile, which keeps sends in order."""
    message = read_send(request, upstream.group.max_body_bytes)
    if request.code == Ask.SEND_BATCH or message.is_batch:
        return await _send_batch(caller, upstream, request, message)
    if message.topic.startswith(RETRY_PREFIX):
        return caller.spawn(partial(retries.send_as_message, message), upstream, request, len(message.body))
    attributes, system = to_attributes(message.properties, message.born_ms, message.flag, caller.hosts)
    rule: Rule = None
    if system:
        rule = delay_rule(system)
        if _is_half(message, system):
            check_name("producer group", producer_group := system["PGROUP"])
            *_, own = attributes
            rule = (delays.HALF, (producer_group, rule, immunity_ms(own or {})))
            checks.add_producer(caller, upstream, producer_group)
        elif replies.is_request(system) and not request.flags & ONE_WAY:
            store = partial(_store, caller, upstream, request, message, rule)
            return caller.spawn(partial(replies.ask, store, attributes, system), upstream, request, len(message.body))
    return await _store(caller, upstream, request, message, rule, attributes)


def _is_half(message: Incoming, system: dict[str, str]) -> bool:
    """A committed message keeps these properties. Another producer that sends it on begins no transaction."""
    return system.get("TRAN_MSG") == "true" and system.get("PGROUP") == message.fields.get("a", "")


async def _store(
    caller: Caller, upstream: Upstream, request: Request, message: Incoming, rule: Rule, attributes: Attributes
) -> None:
    size_bytes = len(message.body) + len(message.properties) + _STAMP_BYTES
    filling = await _request_for(upstream, message.topic, size_bytes)
    batch = filling.batch_for(message.topic, message.queue, rule, None)
    _expect_receipt(caller, upstream, request, batch, 1)
    batch.append(message.body, attributes, size_bytes, rule)
    _hand_in(upstream)


async def _send_batch(caller: Caller, upstream: Upstream, request: Request, message: Incoming) -> None:
    bodies, all_attributes = [], []
    for flag, body, properties in split_batch(message.body):
        attributes, system = to_attributes(properties, message.born_ms, flag, caller.hosts)
        if system and (delay_rule(system) or _is_half(message, system)):
            raise InvalidRequest("a batch cannot have delayed or transactional messages. Send those one by one.")
        bodies.append(body)
        all_attributes.append(attributes)
        if len(bodies) > MAX_BATCH_MESSAGES:
            raise LimitExceeded(f"a batch is limited to {MAX_BATCH_MESSAGES:,} messages. Split it.")
        if len(bodies) % _MESSAGES_PER_TURN == 0:
            await trio.lowlevel.checkpoint()
    size_bytes = len(message.body) + len(bodies) * _STAMP_BYTES
    filling = await _request_for(upstream, message.topic, size_bytes)
    batch = filling.open_batch(message.topic, message.queue, None, None, shared=False)
    _expect_receipt(caller, upstream, request, batch, len(bodies))
    batch.bodies, batch.attributes = bodies, all_attributes
    filling.room_bytes -= size_bytes
    _hand_in(upstream)


async def _request_for(upstream: Upstream, topic: str, size_bytes: int) -> Filling:
    """Return a request with room, once the topic exists."""
    group, routes = upstream.group, upstream.routes
    if not upstream.user.may(PRODUCE, topic):  # the leader would refuse the whole request, with others' sends in it
        check_request(upstream.user, Op.ROUTE, (topic, ()))
    if topic not in routes.known or group.name not in routes.known[topic].confirmed:
        route = await routes.find(topic, deadline())
        if group.name not in route.confirmed:
            await routes.confirm(route, group.name, deadline())
    outbox, give_up_at = upstream.sender.outbox(group), math.inf
    while (filling := outbox.open) is None or not filling.takes(b"", size_bytes, TIMEOUT_S):
        if (filling := outbox.new_request(TIMEOUT_S, deadline())) is not None:
            break
        with trio.move_on_at(give_up_at := min(give_up_at, deadline())) as waiting:
            await outbox.wait()
        if waiting.cancelled_caught:
            raise group.unavailable()
    return filling


def _hand_in(upstream: Upstream) -> None:
    upstream.sender.outboxes[upstream.group.name].wake()


def _expect_receipt(caller: Caller, upstream: Upstream, request: Request, batch: Batch, count: int) -> None:
    batch.callbacks.append((_answer, (caller, upstream.sender.owed, request, batch, len(batch.bodies), count)))


def _answer(sent: tuple[Caller, list[Caller], Request, Batch, int, int]) -> None:
    caller, owed, request, batch, index, count = sent
    outcome = batch.outcome
    if isinstance(outcome, Error):
        caller.fail(request, outcome)
    elif isinstance(outcome, Outcome) and not request.flags & ONE_WAY:
        first = outcome.first_id + index
        ids = f"{caller.host}{first:016X}"
        if count > 1:
            ids = ",".join([f"{caller.host}{position:016X}" for position in range(first, first + count)])
        offset = 0 if outcome.offset is None else outcome.offset + index
        if not caller.receipts:
            owed.append(caller)
        caller.receipts.append(pack_receipt(request.opaque, request.binary, ids, outcome.queue, offset))
