import zlib
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import lz4.frame
import pytest
import trio
import zstandard
from support import lone_broker, read_all, read_bodies, until

from mqcluster.client.admin.lookup import LookupAdmin
from mqcluster.gateway.rocketmq import channel
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from tests.gateway.rocketmq.remoting import address_of, batch_of, records, remote_at, send_fields

MIB = 2**20
CODECS = {0x001: zlib.compress, 0x101: lz4.frame.compress, 0x201: zstandard.compress, 0x301: zlib.compress}


async def test_attributes_cross_both_ways(client, remote):
    sent = {"TAGS": "paid", "KEYS": "o-1 c-7", "__SHARDINGKEY": "o-1", "UNIQ_KEY": "AB", "größe": "大"}
    assert (await remote.send("t", b"theirs", {**sent, "WAIT": "true"})).code == ResponseCode.SUCCESS
    await client.send("t", b"ours", tag="paid", keys=["o-1", "c-7"], shard_key="o-1", properties={"größe": "大"})
    for message in await read_all(client, "t"):
        assert (message.tag, message.keys, message.shard_key) == ("paid", ["o-1", "c-7"], "o-1")
        assert message.properties == {"größe": "大"}
    theirs, ours = await remote.take("g", "t")
    assert theirs.properties == sent
    assert ours.properties | {"UNIQ_KEY": "AB"} == sent


async def test_native_attributes_cannot_break_a_record(client, remote):
    await client.send("t", b"", properties={"note": "a\x02RETRY_TOPIC\x01other", "mqcluster.rocketmq": "junk"})
    await client.send("t", b"", tag="kept", properties={"long": "x" * 32_750, "short": "y"})
    forged, full = await remote.take("g", "t")
    assert forged.properties.keys() == {"note", "UNIQ_KEY"}
    assert full.properties.keys() == {"short", "TAGS", "UNIQ_KEY"}


async def test_a_crowd_of_short_properties_does_not_push_out_the_tag_or_the_id(client, remote):
    """A client drops a message without the tag that it asked for."""
    await client.send("t", b"", tag="paid-by-card", properties={f"{n:04}": "xx" for n in range(5000)})
    (record,) = await remote.take("g", "t")
    assert record.properties.keys() >= {"TAGS", "UNIQ_KEY"}
    assert 4000 < len(record.properties) < 5000


async def test_sends_that_do_not_wait_keep_their_order_and_get_their_own_offsets(client, remote):
    answers = [await remote.start(RequestCode.SEND_MESSAGE_V2, send_fields("new"), b"%d" % n * 500) for n in range(600)]
    assert [int((await answer()).fields["queueOffset"]) for answer in answers] == list(range(600))
    assert await read_bodies(client, "new") == [b"%d" % n * 500 for n in range(600)]


async def test_compressed_bodies_are_stored_plain_and_held_to_the_limit(client, remote):
    for flags, compress in CODECS.items():
        assert (await remote.send("t", compress(bytes(MIB)), f=flags)).code == ResponseCode.SUCCESS
        assert "over the limit" in (await remote.send("t", compress(bytes(8 * MIB)), f=flags)).remark
        assert "cut off" in (await remote.send("t", compress(b"body" * 99)[:-3], f=flags)).remark
    assert await read_bodies(client, "t") == [bytes(MIB)] * len(CODECS)


async def test_a_bad_send_is_refused_with_its_cause_and_takes_no_other_with_it(client, remote):
    decade_ms = 3700 * 86_400_000
    half = {"TRAN_MSG": "true", "PGROUP": "shop"}
    bad = {
        "over the limit of 1,048,576": (send_fields("t"), bytes(MIB + 1)),
        "over the limit of 32 KiB": (send_fields("t", {"a": "x" * 33_000}), b""),
        "a shard key has": (send_fields("t", {"__SHARDINGKEY": "x" * 1025}), b""),
        "not a valid topic name": (send_fields("a b"), b""),
        "has no queue 9": (send_fields("t", e=9), b""),
        "mqcluster's own": (send_fields("t", {"mqcluster.request": "x 1 2"}), b""),
        "10 years": (send_fields("t", {"TIMER_DELAY_MS": decade_ms}), b""),
        "DELAY must be a whole number": (send_fields("t", {"DELAY": "soon"}), b""),
        "IN_SECONDS must be a whole number": (send_fields("t", {**half, "CHECK_IMMUNITY_TIME_IN_SECONDS": "1m"}), b""),
        "TIMER_DEL_UNIQKEY is not supported": (send_fields("t", {"TIMER_DEL_UNIQKEY": "AB", "TIMER_DELAY_MS": 9}), b""),
        "batch is malformed": (send_fields("t", m="true"), batch_of(b"a", b"b")[:-1]),
    }
    answers = {}
    for cause, request in bad.items():
        answers[cause] = await remote.start(RequestCode.SEND_MESSAGE_V2, *request)
        await remote.start(RequestCode.SEND_MESSAGE_V2, send_fields("t"), b"good", flag=2)
    for cause, answer in answers.items():
        assert (refusal := await answer()).code == ResponseCode.MESSAGE_ILLEGAL
        assert cause in refusal.remark
    await remote.send("t", b"good")
    assert await read_bodies(client, "t") == [b"good"] * (len(bad) + 1)


async def test_a_topic_is_not_created_where_that_is_turned_off(tmp_path):
    options = {"rocketmq": "127.0.0.1:0", "rocketmq_anonymous": True, "auto_create_topics": False}
    async with lone_broker(tmp_path / "b", **options) as broker, remote_at(address_of(broker)) as remote:
        await broker.client.admin.topics()
        assert (
            await remote.call(RequestCode.GET_ROUTEINFO_BY_TOPIC, {"topic": "TBW102"})
        ).code == ResponseCode.TOPIC_NOT_EXIST
        assert (await remote.send("new", b"")).code == ResponseCode.TOPIC_NOT_EXIST


async def test_a_timer_is_one_of_the_cores(client, remote):
    due = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    await remote.send("t", b"", {"TIMER_DELIVER_MS": int(due.timestamp() * 1000), "KEYS": "k"})
    (story,) = await client.admin.find_messages("t", "k")
    assert (story.state, story.message.due_at) == ("scheduled", due)


async def test_a_committed_message_that_is_sent_on_begins_no_transaction(client, remote):
    half = await remote.send("t", b"first", {"TRAN_MSG": "true", "PGROUP": "shop"})
    assert await read_bodies(client, "t") == []
    await remote.call(
        RequestCode.END_TRANSACTION, {"commitOrRollback": 8, "commitLogOffset": int(half.fields["msgId"][16:], 16)}
    )
    (record,) = await remote.take("g", "t")
    await remote.send("t", b"second", record.properties, a="forwarder")
    assert await read_bodies(client, "t") == [b"first", b"second"]


async def test_each_kind_of_client_answers_the_others_requests(client, remote, nursery):
    async def answer_natively():
        await client.respond("t", lambda message: message.body.upper(), group="native")

    async def answer_remotely():
        (request,) = await remote.take("theirs", "asked")
        properties = {name: request.properties[name] for name in ("REPLY_TO_CLIENT", "CORRELATION_ID", "TTL")}
        await remote.call(
            RequestCode.SEND_REPLY_MESSAGE_V2, send_fields("DefaultCluster_REPLY_TOPIC", properties), request.body * 2
        )

    await client.admin.create_topic("asked", 1)
    nursery.start_soon(answer_natively)
    nursery.start_soon(answer_remotely)
    assert await client.request("asked", b"ab") == b"abab"
    await remote.send("t", b"ab", {"CORRELATION_ID": "c-1", "REPLY_TO_CLIENT": "me", "TTL": 30_000})
    (reply,) = await until(lambda: remote.told)
    assert (reply.code, reply.body) == (RequestCode.PUSH_REPLY_MESSAGE_TO_CLIENT, b"AB")
    assert "CORRELATION_ID\x01c-1\x02" in reply.fields["properties"]
    nursery.cancel_scope.cancel()


@pytest.mark.parametrize(("limit", "value"), [("MAX_OPEN_REQUESTS", 3), ("MAX_OPEN_BYTES", 3 * MIB)])
async def test_what_a_connection_has_open_is_bounded(remote, monkeypatch, limit, value):
    monkeypatch.setattr(channel, limit, value)
    asking = {"CORRELATION_ID": "c", "REPLY_TO_CLIENT": "me", "TTL": 600_000}
    codes = [(await remote.send("t", zlib.compress(bytes(MIB)), asking, f=1)).code for _ in range(4)]
    assert codes == [ResponseCode.SUCCESS] * 3 + [ResponseCode.SYSTEM_BUSY]


async def test_a_native_message_is_found_by_the_ids_that_a_consumer_sees(client, remote):
    await client.send("t", b"native")
    (record,) = await remote.take("g", "t")
    query = {"topic": "t", "key": record.properties["UNIQ_KEY"], "maxNum": 1, "_UNIQUE_KEY_QUERY": "true"}
    assert records((await remote.call(RequestCode.QUERY_MESSAGE, query)).body) == [record]
    assert records((await remote.call(RequestCode.VIEW_MESSAGE_BY_ID, {"offset": record.position})).body) == [record]
    with trio.fail_after(10):
        assert (
            await remote.call(RequestCode.VIEW_MESSAGE_BY_ID, {"offset": 2**62})
        ).code == ResponseCode.QUERY_NOT_FOUND


async def test_a_query_gives_the_last_messages_with_a_key_without_going_through_the_others(client, remote):
    await client.send_batch("t", [b"%d" % number for number in range(2000)], keys=["k"])
    query = {"topic": "t", "key": "k", "maxNum": 3}
    with patch.object(LookupAdmin, "_look_up", autospec=True, side_effect=LookupAdmin._look_up) as look_up:
        found = records((await remote.call(RequestCode.QUERY_MESSAGE, query)).body)
    assert [record.body for record in found] == [b"1997", b"1998", b"1999"]
    assert look_up.call_count < 5
    for nothing in ({"endTimestamp": 1, "maxNum": 64}, {"topic": "missing"}):
        assert (await remote.call(RequestCode.QUERY_MESSAGE, query | nothing)).code == ResponseCode.QUERY_NOT_FOUND
