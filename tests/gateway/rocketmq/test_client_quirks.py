"""A client that would misread a refusal gets no answer, and the broker logs the cause."""

import pytest
from support import lone_broker, until

from mqcluster.gateway.rocketmq import channel, frames
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from tests.gateway.rocketmq.remoting import Record, address_of, binary_frame, remote_at, send_back_fields
from tests.gateway.rocketmq.test_backpressure import fill_the_disk

PLACE = {"consumerGroup": "g", "topic": "t", "queueId": 0}
UNKNOWN_RECORD = Record(queue=0, offset=0, position=2**50, retries=0, body=b"", properties={})


async def expect_silence(remote, caplog, cause, code, fields):
    await remote.start(code, fields)
    await until(lambda: not remote.unanswered or "left to time out" in caplog.text)
    await remote.call(RequestCode.GET_BROKER_CLUSTER_INFO)  # an answer would have come before this one's
    assert remote.unanswered == 1
    assert cause in caplog.text


async def test_go_hears_only_of_the_send_backs_that_there_was_room_for(broker, client, remote, caplog):
    remote.language = "GO"
    await client.send("t", b"")
    await remote.join("a", "g", "t")
    (record,) = await remote.take("g", "t")
    await fill_the_disk(broker)
    assert (await remote.send_back("g", record, -1)).code == ResponseCode.SUCCESS
    await expect_silence(
        remote, caplog, "nearly full", RequestCode.CONSUMER_SEND_MSG_BACK, send_back_fields("g", record, -1)
    )


async def test_go_hears_nothing_of_a_send_back_whose_message_is_not_found(client, remote, caplog):
    remote.language = "GO"
    await expect_silence(
        remote, caplog, "no message", RequestCode.CONSUMER_SEND_MSG_BACK, send_back_fields("g", UNKNOWN_RECORD, 1)
    )


@pytest.mark.parametrize(
    ("language", "code"), [("GO", RequestCode.CONSUMER_SEND_MSG_BACK), ("JAVA", RequestCode.QUERY_CONSUMER_OFFSET)]
)
class TestEachKindOfRefusal:
    @pytest.fixture
    async def fields(self, client, remote, language):
        remote.language = language
        await client.send("t", b"")
        (record,) = await remote.take("other", "t")
        return PLACE | send_back_fields("g", record, 1)

    async def test_too_many_requests(self, remote, caplog, monkeypatch, code, fields):
        monkeypatch.setattr(channel, "MAX_OPEN_REQUESTS", 0)
        await expect_silence(remote, caplog, "which is the limit", code, fields)

    async def test_a_group_with_native_members(self, client, remote, caplog, code, fields):
        async with client.subscribe("t", group="g"):
            await expect_silence(remote, caplog, "cannot have both", code, fields)

    async def test_a_wrong_key(self, remote, caplog, code, fields):
        remote.keys = ("local", "an old secret")
        await expect_silence(remote, caplog, "another secret", code, fields)

    async def test_a_first_request_without_keys(self, tmp_path, caplog, language, code, fields):
        async with lone_broker(tmp_path / "closed", rocketmq="127.0.0.1:0") as closed:
            await closed.client.admin.topics()
            async with remote_at(address_of(closed)) as stranger:
                stranger.language = language
                await expect_silence(stranger, caplog, "not signed", code, fields)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (RequestCode.UPDATE_AND_CREATE_TOPIC, "Leave out -p"),
        (RequestCode.DELETE_TOPIC_IN_BROKER, "not supported"),
        (RequestCode.DELETE_TOPIC_IN_NAMESRV, "not supported"),
    ],
)
async def test_go_hears_nothing_of_a_topic_that_was_not_changed(client, remote, caplog, code, cause):
    remote.language = "GO"
    await expect_silence(remote, caplog, cause, code, {"topic": "t", "perm": 4})


async def test_refusals_that_are_understood_are_still_sent(client, remote):
    remote.language = "JAVA"
    assert (
        await remote.call(RequestCode.QUERY_CONSUMER_OFFSET, {**PLACE, "setZeroIfNotFound": "false"})
    ).code == ResponseCode.QUERY_NOT_FOUND
    assert (await remote.send_back("g", UNKNOWN_RECORD, 1)).code == ResponseCode.TOPIC_NOT_EXIST
    remote.language = "GO"
    assert (
        await remote.call(RequestCode.QUERY_CONSUMER_OFFSET, {**PLACE, "topic": "absent"})
    ).code == ResponseCode.TOPIC_NOT_EXIST


@pytest.mark.parametrize(("number", "language"), [(0, "JAVA"), (9, "GO"), (1, None)])
def test_a_binary_header_gives_the_language_by_number(number, language):
    decoder = frames.RequestDecoder()
    decoder.feed(binary_frame(RequestCode.CONSUMER_SEND_MSG_BACK, 1, {}, language=number))
    assert decoder.frames[0].language == language
