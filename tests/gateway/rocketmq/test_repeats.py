"""What a client repeats is stored once, and what only looks alike is never taken for a repeat."""

import zlib

import pytest
from support import read_bodies, until

from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from tests.gateway.rocketmq.remoting import batch_of, send_fields

ID = {"UNIQ_KEY": "AB"}
ONE_WAY = 2


async def released(client, topic):
    """Return a topic's bodies, once no timer is left."""

    async def none_waits():
        return not any(lane.waiting for lane in await client.admin.schedule_status())

    await until(none_waits)
    return await read_bodies(client, topic)


@pytest.mark.parametrize("delay", [{}, {"DELAY": 1}, {"TIMER_DELAY_MS": 5}], ids=str)
async def test_a_retry_to_another_queue_gets_the_first_receipt(client, remote, caplog, delay):
    await client.admin.create_topic("wide", 2)
    properties = {**ID, "TAGS": "paid", **delay}
    first = await remote.send("wide", b"order", properties, e=1)
    assert "repeated" not in caplog.text
    as_go_lists_them = reversed(properties.items())
    assert await remote.send("wide", zlib.compress(b"order"), as_go_lists_them, e=0, f=1, g=2) == first
    assert await released(client, "wide") == [b"order"]
    assert "repeated the id and the content" in caplog.text


async def test_repeats_among_new_messages_each_get_their_own_receipt(client, remote):
    """They arrive together, so they share a batch."""
    await remote.send("t", b"a", {"UNIQ_KEY": "a"})
    answers = await remote.call_together(
        [(RequestCode.SEND_MESSAGE_V2, send_fields("t", {"UNIQ_KEY": name}), name.encode()) for name in "bacbd"]
    )
    assert [int(answer.fields["queueOffset"]) for answer in answers] == [1, 0, 2, 1, 3]
    assert [answer.fields["msgId"][16:] for answer in answers] == [
        f"{record.position:016X}"
        for name in b"bacbd"
        for record in await remote.take("g", "t")
        if record.body[0] == name
    ]
    assert await read_bodies(client, "t") == [b"a", b"b", b"c", b"d"]


async def test_a_message_object_that_is_filled_anew_is_a_new_message(client, remote):
    await remote.send("t", b"first", ID)
    await remote.send("t", b"second", ID)
    await remote.send("t", b"first", {**ID, "TAGS": "paid"})
    await remote.send("t", b"first", {**ID, "region": "eu"})
    await remote.send("t", b"first", ID, h=7)
    await remote.send("t", b"first", {"UNIQ_KEY": "CD"})
    await remote.send("other", b"first", ID)
    assert [len(await read_bodies(client, topic)) for topic in ("t", "other")] == [6, 1]


async def test_a_consumer_can_put_a_message_back_in_its_topic_again_and_again(client, remote):
    await remote.send("t", b"later", ID)
    for offset in range(3):
        (record,) = await remote.take("g", "t", offset)
        assert (await remote.send("t", record.body, record.all_properties)).fields["queueOffset"] == str(offset + 1)
    assert (await remote.take("g", "t", 3))[0].properties == ID


async def test_what_has_no_id_or_is_never_retried_is_stored_each_time(client, remote):
    """Go gives a batch's messages no ids."""
    for _ in range(2):
        await remote.start(RequestCode.SEND_MESSAGE_V2, send_fields("t", ID), b"one-way", flag=ONE_WAY)
        await remote.send("t", b"no id", {"MY_UNIQ_KEY": "AB", "UNIQ_KEY": ""})
        await remote.send("t", batch_of(b"batch"), m="true")
    assert await read_bodies(client, "t") == [b"one-way", b"no id", b"batch"] * 2


async def test_a_batch_is_stored_once_whatever_id_its_wrapper_has(client, remote):
    """A program that sends its list again has Java wrap the same messages anew."""
    first = await remote.send("t", batch_of(b"a", b"b", properties=ID), {"UNIQ_KEY": "01"}, m="true")
    assert await remote.send("t", batch_of(b"a", b"b", properties=ID), {"UNIQ_KEY": "02"}, m="true") == first
    await remote.send("t", batch_of(b"a", b"c", properties=ID), m="true")
    assert await read_bodies(client, "t") == [b"a", b"b", b"a", b"c"]


async def test_a_repeated_request_is_stored_again_so_that_it_gets_a_reply(client, remote):
    for _ in range(2):
        await remote.send("t", b"?", {**ID, "CORRELATION_ID": "c", "REPLY_TO_CLIENT": "me", "TTL": 30_000})
    assert await read_bodies(client, "t") == [b"?"] * 2


# Send-backs


@pytest.fixture
async def record(client, remote):
    """A message that group `g` has received. The group has not committed an offset yet."""
    await client.send("t", b"poison")
    (record,) = await remote.take("g", "t")
    return record


async def send_as_message(remote, record, limit=16):
    """Java does this when a send-back gets no answer, and its orderly consumers do it to give a message up."""
    properties = {**record.all_properties, "RETRY_TOPIC": "t", "DELAY": 1}
    answer = await remote.send("%RETRY%g", record.body, properties, j=record.retries + 1, l=limit)
    assert answer.code == ResponseCode.SUCCESS, answer.remark


async def test_each_attempt_is_retried_once_in_whichever_way_it_is_sent_back(client, remote, record):
    for attempt in (1, 2):
        assert (await remote.send_back("g", record, 1)).code == ResponseCode.SUCCESS
        commit = {"consumerGroup": "g", "topic": "t", "queueId": 0, "commitOffset": 0}
        await remote.call(RequestCode.UPDATE_CONSUMER_OFFSET, commit)
        assert (await remote.send_back("g", record, 1)).code == ResponseCode.SUCCESS
        await send_as_message(remote, record)
        assert await released(client, "%RETRY%g") == [b"poison"] * attempt
        (record,) = await remote.take("g", "%RETRY%g", attempt - 1)


async def test_messages_that_are_alike_are_each_retried_for_each_group(client, remote):
    await client.send_batch("t", [b"alike"] * 2)
    for group in ("g", "other"):
        for record in await remote.take(group, "t"):
            await remote.send_back(group, record, 1)
        assert await released(client, f"%RETRY%{group}") == [b"alike"] * 2


async def test_a_copy_with_another_body_or_from_another_broker_group_is_no_repeat(client, remote, record):
    await remote.send_back("g", record, 1)
    await send_as_message(remote, record._replace(body=b"mended"))
    await send_as_message(remote, record._replace(label=record.label.replace("default", "west")))
    assert await released(client, "%RETRY%g") == [b"poison", b"mended", b"poison"]


async def test_a_dead_letter_that_is_redriven_can_die_again(client, remote, record):
    await remote.join("a", "g", "t")
    for redriven in range(3):
        for _ in range(2):
            await send_as_message(remote, record, limit=1)
        assert await client.admin.redrive("g") == 1
        (record,) = await remote.take("g", "%RETRY%g", redriven)


@pytest.mark.parametrize("restart", ["reset", "delete"])
async def test_a_group_that_starts_again_can_fail_a_message_again(client, remote, record, restart):
    await remote.send_back("g", record, -1)
    await (client.admin.reset_group("g", "t", "earliest") if restart == "reset" else client.admin.delete_group("g"))
    for _ in range(2):
        await remote.send_back("g", record, -1)
    assert await read_bodies(client, "%DLQ%g") == [b"poison"] * 2


async def test_a_retry_that_comes_again_after_a_reset_can_fail_again(client, remote, record):
    await remote.send_back("g", record, 1)
    (retry,) = await remote.take("g", "%RETRY%g")
    await remote.send_back("g", retry, -1)
    await client.admin.reset_group("g", "%RETRY%g", "earliest")
    await remote.send_back("g", retry, -1)
    assert await read_bodies(client, "%DLQ%g") == [b"poison"] * 2
