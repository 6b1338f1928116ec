"""What the real clients' scenarios cannot stage."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio
from support import PATIENCE_S, fast_forward, read_all, read_bodies, until

import mqcluster
from mqcluster.client.routing.broker_group import client_closed
from mqcluster.gateway.rocketmq_grpc.codes import Code, MessageType
from mqcluster.gateway.rocketmq_grpc.member import Member, MemberKey
from mqcluster.gateway.rocketmq_grpc.messages import to_shape
from mqcluster.gateway.rocketmq_grpc.shapes import shapes
from mqcluster.protocol.groups import TAGS, FilterSpec
from tests.gateway.rocketmq_grpc.grpc_client import grpc_at


async def receive_one(remote, **options):
    (message,) = (await remote.receive("g", "t", wait_s=PATIENCE_S, batch_size=1, **options)).messages
    return message


async def test_a_repeated_send_is_stored_once_with_all_its_attributes(broker, remote):
    for _ in range(2):
        answer = await remote.send("t", b"once", {"a": "1"}, message_id="ID", tag="x", keys=["k"], message_group="o")
        assert (answer.status.code, answer.entries[0].message_id) == (Code.OK, "ID")
    (message,) = await read_all(broker.client, "t")
    assert (message.tag, message.keys, message.shard_key, message.properties) == ("x", ["k"], "o", {"a": "1"})
    assert [story.message.id for story in await broker.client.admin.find_messages("t", "ID")] == [message.id]


async def test_the_largest_body_passes_both_ways(remote):
    body = bytes(range(256)) * 2**14
    assert (await remote.send("t", body)).status.code == Code.OK
    assert (await receive_one(remote)).body == body


async def test_native_and_grpc_consumers_share_a_group(broker, remote):
    await broker.client.send_batch("t", [b"first", b"second"])
    first = await receive_one(remote)
    async with broker.client.subscribe("t", group="g", ordered="keyed") as messages:
        second = await anext(messages)
        second.ack()
    assert (await remote.ack(first)).status.code == Code.OK
    assert (first.body, second.body) == (b"first", b"second")
    assert (await broker.client.admin.group("g")).lag == 0


async def test_only_messages_of_one_message_group_wait_for_each_other(broker, remote):
    for body, key in [(b"a1", "a"), (b"a2", "a"), (b"free", None), (b"free too", None)]:
        await broker.client.send("t", body, shard_key=key, queue=0)
    got = {(message := await receive_one(remote)).body: message for _ in range(3)}
    assert got.keys() == {b"a1", b"free", b"free too"}
    assert (await remote.receive("g", "t")).status.code == Code.MESSAGE_NOT_FOUND
    await remote.ack(got[b"a1"])
    assert (await receive_one(remote)).body == b"a2"


async def test_an_acknowledgement_after_the_invisible_time_is_refused(clock, remote):
    await remote.send("t", b"slow")
    first = await receive_one(remote, invisible_s=2)
    await fast_forward(clock, 2.5)
    second = await receive_one(remote)
    assert second.system_properties.delivery_attempt == 2
    assert (await remote.ack(first)).status.code == Code.INVALID_RECEIPT_HANDLE
    assert (await remote.ack(second)).status.code == Code.OK


@pytest.mark.parametrize("message_group", ["", "a"])
async def test_a_shortened_invisible_time_frees_the_message_for_another_consumer(remote, address, message_group):
    await remote.send("t", b"stuck", message_group=message_group)
    handle = (await receive_one(remote)).system_properties.receipt_handle
    await remote.call("ChangeInvisibleDuration", shapes.ChangeInvisibleDurationRequest(receipt_handle=handle))
    async with grpc_at(address) as other:
        assert (await receive_one(other)).system_properties.delivery_attempt == 2


async def test_a_client_that_ends_takes_no_message_from_another_on_its_connection(remote):
    await remote.send("t", b"in hand")
    message = await receive_one(remote)
    remote.client_id = "second"
    await remote.terminate()
    assert (await remote.ack(message)).status.code == Code.OK


async def test_a_producer_still_gets_checks_after_another_client_has_joined_its_connection(clock, remote):
    telemetry = await remote.start_telemetry("t")
    await remote.send("t", b"left open", message_type=MessageType.TRANSACTION)
    remote.client_id = "second"
    await remote.start_telemetry()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fast_forward, clock, 10)
        assert (await telemetry.read(shapes.TelemetryCommand)).transaction_check.message.body == b"left open"


async def test_a_push_consumer_that_missed_an_answer_gets_its_messages_again(remote):
    await remote.send("t", b"missed")
    for _ in range(2):
        message = await receive_one(remote, auto_renew=True, attempt_id="the same")
        assert (message.body, message.system_properties.delivery_attempt) == (b"missed", 1)


async def test_a_receive_that_was_given_up_keeps_nothing_from_other_consumers(broker, remote, address):
    stream = await remote.start_receive("g", "t", wait_s=PATIENCE_S)
    await until(lambda: broker.client.admin.groups())
    await stream.cancel()
    await remote.send("t", b"for another")
    async with grpc_at(address) as other:
        assert (await receive_one(other)).body == b"for another"


@pytest.mark.parametrize("says_so", [True, False])
async def test_the_messages_of_a_consumer_that_has_gone_come_again_at_once(remote, address, says_so):
    await remote.send("t", b"dropped")
    async with grpc_at(address) as first:
        await receive_one(first)
        if says_so:
            await first.terminate()
    message = await receive_one(remote)
    assert (message.body, message.system_properties.delivery_attempt) == (b"dropped", 1)


async def test_a_consumer_can_make_a_dead_letter(broker, remote):
    await remote.send("t", b"poison")
    handle = (await receive_one(remote)).system_properties.receipt_handle
    await remote.call("ForwardMessageToDeadLetterQueue", shapes.ForwardToDeadLetterQueueRequest(receipt_handle=handle))
    assert [letter.message.body for letter in await broker.client.admin.dead_letters("g")] == [b"poison"]


async def test_a_checkers_rollback_does_not_beat_the_producers_commit(clock, broker, remote):
    telemetry = await remote.start_telemetry("t")
    (entry,) = (await remote.send("t", b"slow work", message_type=MessageType.TRANSACTION)).entries
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fast_forward, clock, 10)
        check = (await telemetry.read(shapes.TelemetryCommand)).transaction_check
    assert (check.transaction_id, check.message.body) == (entry.transaction_id, b"slow work")
    for resolution, source in [(2, 2), (1, 1)]:
        end = shapes.EndTransactionRequest(transaction_id=entry.transaction_id, resolution=resolution, source=source)
        assert (await remote.call("EndTransaction", end)).status.code == Code.OK
    assert await read_bodies(broker.client, "t") == [b"slow work"]


async def test_a_namespace_is_the_start_of_the_name(broker, remote):
    message = shapes.Message(
        topic=shapes.Resource(namespace="shop", name="t"), system_properties=shapes.SystemProperties(message_id="ID")
    )
    await remote.call("SendMessage", shapes.SendMessageRequest(messages=[message]))
    assert await read_bodies(broker.client, "shop%t") == [b""]


async def test_a_member_whose_commit_and_leaving_are_both_refused_ends_without_a_bug():
    @asynccontextmanager
    async def subscribe(*_, **__):
        yield
        raise ExceptionGroup("as when the broker stops", [client_closed(), client_closed()])

    native = SimpleNamespace(client=SimpleNamespace(subscribe=subscribe))
    member = Member(MemberKey(b"", native, "g", "t", FilterSpec(TAGS, "*")))
    member.leave(died=False)
    await member.run(trio.CapacityLimiter(1))
    with pytest.raises(mqcluster.Refused, match="the client is closed"):
        await member.commit()


async def test_other_tasks_run_while_a_long_answer_is_built(broker, remote, monkeypatch, nursery):
    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    def noting(*arguments):
        built_in_turns.add(turns)
        return to_shape(*arguments)

    turns, built_in_turns = 0, set()
    monkeypatch.setattr("mqcluster.gateway.rocketmq_grpc.receives.SLICE_S", -1)
    monkeypatch.setattr("mqcluster.gateway.rocketmq_grpc.receives.to_shape", noting)
    await broker.client.send_batch("t", [b"body"] * 16)
    nursery.start_soon(count_turns)
    assert len((await remote.receive("g", "t", wait_s=20)).messages) == 16
    assert len(built_in_turns) >= 8
