"""The limits of the port for RocketMQ 5's clients."""

from contextlib import asynccontextmanager
from functools import partial

import grpc
import trio

from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.cases.rocketmq import leaders_gateway, with_gateways
from benchmarks.stress.tools import GROUP, TOPIC, for_each, lag_of
from mqcluster.gateway.rocketmq_grpc.client_state import MAX_MEMBERS
from mqcluster.gateway.rocketmq_grpc.codes import Code
from mqcluster.gateway.rocketmq_grpc.member import MAX_HELD
from mqcluster.gateway.rocketmq_grpc.receives import MAX_BATCH_SIZE
from mqcluster.gateway.rocketmq_grpc.sends import MAX_MESSAGES
from mqcluster.gateway.rocketmq_grpc.shapes import from_ms, shapes
from mqcluster.protocol.limits import MAX_ATTRIBUTE_BYTES, MAX_BODY_BYTES

_WITH_GATEWAYS = partial(with_gateways, option="--rocketmq-grpc")
_WAIT_MS = 60_000


class Caller:
    """Makes calls on one connection, each on a thread of its own."""

    def __init__(self, channel):
        self._channel = channel
        self._threads = trio.CapacityLimiter(MAX_MEMBERS)

    async def call(self, method, request, shape):
        """Return the responses."""
        stream = self._channel.unary_stream(f"/apache.rocketmq.v2.MessagingService/{method}")
        responses = await trio.to_thread.run_sync(
            lambda: list(stream(request.SerializeToString())), limiter=self._threads
        )
        expect(f"the status of {method}", shape.FromString(responses[0]).status.code, Code.OK)
        return [shape.FromString(response) for response in responses]

    async def send(self, bodies, first_id=0):
        messages = [
            shapes.Message(
                topic=shapes.Resource(name=TOPIC),
                body=body,
                system_properties=shapes.SystemProperties(message_id=str(number)),
            )
            for number, body in enumerate(bodies, first_id)
        ]
        await self.call("SendMessage", shapes.SendMessageRequest(messages=messages), shapes.SendMessageResponse)

    async def receive(self, count, group=GROUP):
        messages = []
        while len(messages) < count:
            request = shapes.ReceiveMessageRequest(
                group=shapes.Resource(name=group),
                message_queue=shapes.MessageQueue(topic=shapes.Resource(name=TOPIC)),
                batch_size=MAX_BATCH_SIZE,
                invisible_duration=from_ms(10 * _WAIT_MS),
                long_polling_timeout=from_ms(_WAIT_MS),
            )
            responses = await self.call("ReceiveMessage", request, shapes.ReceiveMessageResponse)
            messages += [response.message for response in responses if response.HasField("message")]
        return messages

    async def acknowledge(self, messages):
        entries = [shapes.AckMessageEntry(receipt_handle=each.system_properties.receipt_handle) for each in messages]
        await self.call("AckMessage", shapes.AckMessageRequest(entries=entries), shapes.AckMessageResponse)


@asynccontextmanager
async def caller_at_leader(scene):
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(await leaders_gateway(scene), options) as channel:
        yield Caller(channel)


@case("gRPC: a full batch with 2,048 properties each, and 8 bodies of 4 MiB, are received", brokers=_WITH_GATEWAYS)
async def grpc_largest_messages(scene):
    count = scene.bench.count(370)
    properties = {f"{number:08}": f"{number:08}" for number in range(MAX_ATTRIBUTE_BYTES // 16)}
    async with caller_at_leader(scene) as caller:
        await scene.client.send_batch(TOPIC, [b""] * count, properties=properties)
        messages = await caller.receive(count)
        expect("the last message's properties", len(messages[-1].user_properties), len(properties))
        await caller.acknowledge(messages)
        await for_each(range(8), lambda number: caller.send([bytes(MAX_BODY_BYTES)], number))
        large = await caller.receive(8)
        expect("the bodies' sizes", {len(message.body) for message in large}, {MAX_BODY_BYTES})
        await caller.acknowledge(large)
    expect("the lag", await lag_of(scene.client), 0)


@case("gRPC: 4,096 messages are sent 1,024 at a time, held together and acknowledged at once", brokers=_WITH_GATEWAYS)
async def grpc_most_messages(scene):
    each = scene.bench.count(MAX_MESSAGES)
    count = each * MAX_HELD // MAX_MESSAGES
    async with caller_at_leader(scene) as caller:
        await for_each(range(0, count, each), lambda first_id: caller.send([b"job"] * each, first_id))
        await caller.acknowledge(await caller.receive(count))
    expect("the lag", await lag_of(scene.client), 0)


@case("gRPC: one connection has 1,024 calls open, each for a subscription of its own", brokers=_WITH_GATEWAYS)
async def grpc_most_calls(scene):
    count = scene.bench.count(MAX_MEMBERS)
    async with caller_at_leader(scene) as caller, trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(caller.receive, 1, f"group-{number}")
        while len(await scene.client.admin.groups()) < count:  # noqa: ASYNC110 - no event says so
            await trio.sleep(0.5)
        await scene.client.send(TOPIC, b"for all")
