"""A topic is deleted and created again under consumers that know nothing of it."""

import pytest
from support import read_all, read_bodies, until

import mqcluster
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from tests.gateway.rocketmq.remoting import address_of, records, remote_at

PLACE = {"consumerGroup": "g", "topic": "t", "queueId": 0}


async def recreate(client, queues=1):
    await client.admin.delete_topic("t")
    await client.admin.create_topic("t", queues)


async def drain(remote, topic, offset=0):
    """Pull as a client does, and return the bodies."""
    bodies = []
    while (answer := await remote.pull("g", topic, offset)).code != ResponseCode.PULL_NOT_FOUND:
        assert answer.code in (ResponseCode.SUCCESS, ResponseCode.PULL_RETRY_IMMEDIATELY), answer
        bodies += [record.body for record in records(answer.body)]
        offset = int(answer.fields["nextBeginOffset"])
    return bodies


@pytest.mark.parametrize("held", [0, 2, 3])
@pytest.mark.parametrize("count", [1, 5])
async def test_an_old_offset_skips_nothing_in_the_new_topic(broker, client, remote, held, count):
    await client.send_batch("t", [b"old"] * 3)
    await remote.take("g", "t")
    await recreate(client)
    await recreate(client)
    await client.send_batch("t", bodies := [b"%d" % n for n in range(count)])
    async with remote_at(address_of(broker)) as other:
        assert await drain(other, "t", held) == bodies
        assert (
            await drain(other, "t", int((await other.call(RequestCode.QUERY_CONSUMER_OFFSET, PLACE)).fields["offset"]))
            == bodies
        )
    await remote.call(RequestCode.UPDATE_CONSUMER_OFFSET, {**PLACE, "commitOffset": held})
    assert (await client.admin.topic("t")).messages == count
    assert await read_bodies(client, "t", group="g") == bodies


async def test_a_queue_that_comes_back_later_goes_on_from_its_old_end(client, remote):
    await client.admin.update_topic("t", write_queues=2, read_queues=2)
    await client.send("t", b"old", queue=1)
    await remote.pull("g", "t")
    await recreate(client)
    await client.admin.update_topic("t", write_queues=2, read_queues=2)
    await client.send("t", b"new", queue=1)
    assert [record.body for record in records((await remote.pull("g", "t", 1, queueId=1)).body)] == [b"new"]


async def test_a_topic_that_no_such_consumer_has_read_starts_at_zero_again(client):
    await client.send("t", b"")
    await recreate(client)
    assert (await client.send("t", b"")).offset == 0


async def test_what_was_read_ahead_goes_with_its_topic(client, remote):
    await client.send_batch("t", [b"old"] * 3)
    await remote.pull("g", "t", maxMsgNums=1)
    await recreate(client)
    await remote.send("t", b"new")
    assert await drain(remote, "t", 1) == [b"new"]


async def test_a_deleted_topic_takes_its_retries_and_dead_letters_and_leaves_the_others(client, remote):
    await client.admin.create_topic("u", 1)
    receipts = {}
    for topic in "tu":
        for fate, level in (("redriven", -1), ("retried", 1), ("dead", -1)):
            receipts[topic, fate] = receipt = await client.send(topic, f"{topic} {fate}".encode(), keys=["k"])
            await remote.send_back("g", (await remote.take("g", topic, receipt.offset))[0], level, topic=topic)
        await remote.send("%RETRY%g", f"{topic} given up".encode(), {"RETRY_TOPIC": topic}, j=1, l=1)

    async def holds(count):
        return len(await drain(remote, "%RETRY%g")) == count

    await until(lambda: holds(2))
    for topic in "tu":
        assert await client.admin.redrive("g", receipts[topic, "redriven"].id) == 1
    await recreate(client)
    await remote.join("a", "g", "t")
    dead = [b"u redriven", b"u dead", b"u given up"]
    assert await drain(remote, "%RETRY%g") == await read_bodies(client, "%RETRY%g") == [b"u retried", b"u redriven"]
    assert await drain(remote, "%DLQ%g") == await read_bodies(client, "%DLQ%g") == dead
    assert await read_bodies(client, "%DLQ%g", group="undertaker") == dead
    assert await read_bodies(client, "%DLQ%g", tags="other") == []
    for fate in ("redriven", "retried", "dead"):
        await client.admin.show_message(receipts["u", fate].id)
        with pytest.raises(mqcluster.NotFound):
            await client.admin.show_message(receipts["t", fate].id)
    for topic in ("t", "%RETRY%g", "%DLQ%g"):
        found = await client.admin.find_messages(topic, key="k")
        assert {story.message.body[:1] for story in found} == (set() if topic == "t" else {b"u"})


async def test_a_waiting_retry_never_comes_and_a_late_send_back_is_dropped(client, remote):
    await client.admin.set_levels("10ms 300ms")
    await client.send_batch("t", [b"waits", b"retried", b"held"])
    waits, retried, held = await remote.take("g", "t")
    await remote.send_back("g", retried, 1)
    (retry,) = await remote.take("g", "%RETRY%g")
    await remote.send_back("g", waits, 2)
    await client.admin.delete_topic("t")
    # After an error, a client would send the message to the retry topic by itself.
    assert (await remote.send_back("g", held, -1)).code == ResponseCode.SUCCESS
    await client.send("t", b"new", queue=0)
    (new,) = await remote.take("g", "t")
    for record in (held, retry, new):
        assert (await remote.send_back("g", record, -1)).code == ResponseCode.SUCCESS

    async def both_are_released():
        return (await client.admin.topic("%RETRY%g")).messages == 2

    await until(both_are_released)
    assert await drain(remote, "%RETRY%g") == []
    assert [message.body for message in await read_all(client, "%DLQ%g")] == [b"new"]


async def test_a_send_back_that_omits_its_namespace_is_kept_though_a_topic_of_that_name_has_gone(client, remote):
    await client.send("shop%t", b"payment", queue=0)
    (record,) = await remote.take("g", "shop%t")
    await remote.pull("g", "t")
    await recreate(client)
    assert (await remote.send_back("g", record, -1, topic="t")).code == ResponseCode.SUCCESS
    assert await read_bodies(client, "%DLQ%g") == [b"payment"]
