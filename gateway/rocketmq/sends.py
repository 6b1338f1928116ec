"""Sends. Each joins the request that is being filled for the leader, and a callback writes its receipt."""

import math
from functools import partial

import trio

from mqcluster.client.producer.batches import Batch, Rule
from mqcluster.client.producer.batches import SendRequest as NativeRequest
from mqcluster.gateway.rocketmq import replies, retries
from mqcluster.gateway.rocketmq.bodies import split_batch
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import RequestCode
from mqcluster.gateway.rocketmq.frames import ONE_WAY, Request, pack_receipt
from mqcluster.gateway.rocketmq.native_client import TIMEOUT_S, NativeClient, deadline
from mqcluster.gateway.rocketmq.properties import delay_rule, immunity_ms, to_attributes
from mqcluster.gateway.rocketmq.repeats import batch_dedup_key, dedup_key_of
from mqcluster.gateway.rocketmq.send_request import SendRequest, read_send
from mqcluster.gateway.rocketmq.transactions import TransactionChecks
from mqcluster.protocol import delays
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.batch import Attributes
from mqcluster.protocol.errors import Error, InvalidRequest, LimitExceeded
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, check_name
from mqcluster.protocol.requests.produce import BatchStored, SplitOutcome
from mqcluster.protocol.rocketmq_groups import RETRY_PREFIX, rocketmq_id

# What a message counts as, besides its body and its properties' text.
_STAMP_BYTES = 128
_MESSAGES_PER_TIME_SLICE = 256
_REPEATED = (
    "a send to %r repeated the id and the content of an earlier one, so it was not stored again. If it was no retry, "
    "make a new message object for each send."
)


async def send(checks: TransactionChecks, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """Take a send. This waits only for a new topic or for room, and holds up the connection, to keep sends in order."""
    message = read_send(request, native.group.max_body_bytes)
    if request.code == RequestCode.SEND_BATCH_MESSAGE or message.is_batch:
        return await _send_batch(channel, native, request, message)
    if message.topic.startswith(RETRY_PREFIX):
        return channel.spawn(partial(retries.send_as_message, message), native, request, len(message.body))
    attributes, system = to_attributes(message.properties, message.born_ms, message.flag, channel.hosts)
    own = attributes[-1]
    rule: Rule = None
    if system:
        rule = delay_rule(system)
        if _is_half(message, system):
            producer_group = system["PGROUP"]
            check_name("producer group", producer_group)
            rule = (delays.HALF, (producer_group, rule, immunity_ms(own or {})))
            checks.add_producer(channel, native, producer_group)
            # It has no key. A program may roll back and begin again with the same message, and that commit must count.
            return await _store(channel, native, request, message, rule, None, attributes)
        if replies.is_request(system) and not request.flags & ONE_WAY:
            # Nor has a request, since the reply to its first copy goes to a connection that has failed.
            store = partial(_store, channel, native, request, message, rule, None)
            return channel.spawn(
                partial(replies.send_and_await_reply, store, attributes, system), native, request, len(message.body)
            )
    dedup_key = dedup_key_of(message) if _may_be_repeat(request, attributes) else None
    return await _store(channel, native, request, message, rule, dedup_key, attributes)


def _may_be_repeat(request: Request, attributes: Attributes) -> bool:
    """No client retries a one-way send. Without an id, a repeat cannot be told from a second message that is alike."""
    return not request.flags & ONE_WAY and rocketmq_id(attributes[-1]) is not None


def _is_half(message: SendRequest, system: dict[str, str]) -> bool:
    """A committed message keeps these properties. Another producer that sends it on begins no transaction."""
    return system.get("TRAN_MSG") == "true" and system.get("PGROUP") == message.field("producerGroup", "")


async def _store(
    channel: ClientChannel,
    native: NativeClient,
    request: Request,
    message: SendRequest,
    rule: Rule,
    dedup_key: str | None,
    attributes: Attributes,
) -> None:
    size_bytes = len(message.body) + len(message.properties) + _STAMP_BYTES
    native_request = await _request_for(native, message.topic, size_bytes)
    batch = native_request.batch_for(message.topic, message.queue, rule, dedup_key)
    _expect_receipt(channel, native, request, batch, 1)
    batch.append(message.body, attributes, size_bytes, rule)
    _wake_pipeline(native)


async def _send_batch(channel: ClientChannel, native: NativeClient, request: Request, message: SendRequest) -> None:
    bodies = []
    all_attributes = []
    for flag, body, properties in split_batch(message.body):
        attributes, system = to_attributes(properties, message.born_ms, flag, channel.hosts)
        if system and (delay_rule(system) or _is_half(message, system)):
            raise InvalidRequest("a batch cannot have delayed or transactional messages. Send those one by one.")
        bodies.append(body)
        all_attributes.append(attributes)
        if len(bodies) > MAX_BATCH_MESSAGES:
            raise LimitExceeded(f"a batch is limited to {MAX_BATCH_MESSAGES:,} messages. Split it.")
        if len(bodies) % _MESSAGES_PER_TIME_SLICE == 0:
            await trio.lowlevel.checkpoint()
    size_bytes = len(message.body) + len(bodies) * _STAMP_BYTES
    dedup_key = batch_dedup_key(message.body) if _may_be_repeat(request, all_attributes[0]) else None
    native_request = await _request_for(native, message.topic, size_bytes)
    batch = native_request.open_batch(message.topic, message.queue, None, dedup_key, shared=False)
    _expect_receipt(channel, native, request, batch, len(bodies))
    batch.set_messages(bodies, all_attributes)
    native_request.room_bytes -= size_bytes
    _wake_pipeline(native)


async def _request_for(native: NativeClient, topic: str, size_bytes: int) -> NativeRequest:
    """Return a request with room, once the topic exists."""
    group = native.group
    routes = native.routes
    if not native.user.may(Right.PRODUCE, topic):  # the leader would refuse the whole request, with others' sends in it
        raise native.user.refusal(Right.PRODUCE, f"topic {topic!r:.140}")
    if topic not in routes.known or group.name not in routes.known[topic].confirmed:
        route = await routes.find(topic, deadline())
        if group.name not in route.confirmed:
            await routes.confirm(route, group.name, deadline())
    pipeline = native.sender.pipeline(group)
    give_up_at = math.inf
    while (native_request := pipeline.open) is None or not native_request.takes(b"", size_bytes, TIMEOUT_S):
        if (native_request := pipeline.new_request(TIMEOUT_S, deadline())) is not None:
            break
        give_up_at = min(give_up_at, deadline())
        with trio.move_on_at(group.put_off(give_up_at)) as waiting:
            await pipeline.wait()
        if waiting.cancelled_caught and group.has_passed(give_up_at):
            raise group.unavailable()
    return native_request


def _wake_pipeline(native: NativeClient) -> None:
    native.sender.pipelines[native.group.name].wake()


def _expect_receipt(channel: ClientChannel, native: NativeClient, request: Request, batch: Batch, count: int) -> None:
    """Have the next `count` messages of the batch answered. The callback's argument is a plain tuple, for speed."""
    batch.call_when_done(_write_receipt, (channel, native.sender.owed, request, batch, len(batch.bodies), count))


def _write_receipt(sent: tuple[ClientChannel, list[ClientChannel], Request, Batch, int, int]) -> None:
    channel, owed, request, batch, index, count = sent
    outcome = batch.outcome
    if type(outcome) is SplitOutcome:
        outcome, index = outcome.locate(index)
    if isinstance(outcome, Error):
        channel.fail(request, outcome)
    elif isinstance(outcome, BatchStored) and not request.flags & ONE_WAY:
        if outcome.duplicate:
            channel.warn(_REPEATED % batch.topic)
        first = outcome.first_id + index
        ids = f"{channel.host}{first:016X}"
        if count > 1:
            ids = ",".join([f"{channel.host}{position:016X}" for position in range(first, first + count)])
        offset = 0 if outcome.offset is None else outcome.offset + index
        if not channel.receipts:
            owed.append(channel)
        channel.receipts.append(pack_receipt(request.opaque, request.binary, ids, outcome.queue, offset))
