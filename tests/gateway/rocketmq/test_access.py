import tomllib
from contextlib import AsyncExitStack, suppress

import pytest
import trio
from support import PATIENCE_S, lone_broker, read_bodies, until

import mqcluster
from mqcluster.gateway.rocketmq import acceptor, server
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.auth.secret import load_secret
from tests.cluster.auth.secured import Operator
from tests.gateway.rocketmq.remoting import (
    address_of,
    heartbeat_body,
    json_frame,
    pull_fields,
    remote_at,
    send_fields,
    signed,
)

COUNTS = {"topic": "t", "writeQueueNums": 2, "readQueueNums": 2}


@pytest.fixture
def operator(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "REVIEW_INTERVAL_S", 0.02)
    return Operator(tmp_path / "access")


def secured(tmp_path, operator, **options):
    return lone_broker(tmp_path / "broker", credentials=operator.server, rocketmq="127.0.0.1:0", **options)


@pytest.fixture
async def broker(tmp_path, operator):
    async with secured(tmp_path, operator, delay_levels="10ms") as broker:
        await broker.client.admin.create_topic("t", 1)
        yield broker


def keys_of(operator, name, rights):
    return name, tomllib.loads(operator.add(name, rights).read_text())["secret"]


async def test_only_a_users_own_signature_over_the_whole_request_is_taken(broker, operator):
    name, secret = keys_of(operator, "shop", "--produce '*'")
    fields = {key: str(value) for key, value in send_fields("t").items()}
    good = signed(fields, b"body", name, secret)
    forgeries = [
        (fields, b"body"),
        ({**fields, "AccessKey": name}, b"body"),
        (signed(fields, b"body", name, secret[1:]), b"body"),
        (signed(fields, b"body", "nobody", ""), b"body"),
        (signed(fields, b"body", "(anonymous)", ""), b"body"),
        ({**good, "i": "TAGS\x01other"}, b"body"),
        (good, b"other"),
    ]
    async with remote_at(address_of(broker)) as remote:
        for _ in ("before a good request on this connection", "and after"):
            assert {(await remote.call(RequestCode.SEND_MESSAGE_V2, *forged)).code for forged in forgeries} == {
                ResponseCode.NO_PERMISSION
            }
            assert (await remote.call(RequestCode.SEND_MESSAGE_V2, good, b"body")).code == ResponseCode.SUCCESS
    assert await read_bodies(broker.client, "t") == [b"body"] * 2


async def test_without_a_servers_folder_the_key_is_the_local_secret(tmp_path):
    async with lone_broker(tmp_path / "broker", rocketmq="127.0.0.1:0") as broker:
        await broker.client.admin.topics()
        async with remote_at(address_of(broker)) as remote:
            assert "--rocketmq-anonymous" in (await remote.send("t", b"")).remark
            remote.keys = ("local", load_secret().decode())
            assert (await remote.send("t", b"")).code == ResponseCode.SUCCESS


@pytest.mark.parametrize("anonymous", [True, False])
async def test_an_empty_access_key_is_no_key(tmp_path, anonymous):
    """The C++ client signs with one when it has been given none."""
    async with lone_broker(tmp_path / "broker", rocketmq="127.0.0.1:0", rocketmq_anonymous=anonymous) as broker:
        await broker.client.admin.topics()
        async with remote_at(address_of(broker), keys=("", "")) as remote:
            answer = await remote.send("t", b"")
    assert answer.code == (ResponseCode.SUCCESS if anonymous else ResponseCode.NO_PERMISSION)
    assert anonymous or "not signed" in answer.remark


@pytest.mark.parametrize(
    ("code", "fields", "body", "cause"),
    [
        (RequestCode.SEND_MESSAGE_V2, send_fields("secret"), b"", "secret"),
        (RequestCode.PULL_MESSAGE, pull_fields("g", "t"), b"", "consume"),
        (RequestCode.HEART_BEAT, {}, heartbeat_body("a", "g", "t", messageModel=[]), "messageModel"),
        (31999, {}, b"", "not supported"),
    ],
)
async def test_a_refusal_is_logged_after_a_client_has_been_let_in(broker, operator, caplog, code, fields, body, cause):
    async with remote_at(address_of(broker), keys_of(operator, "shop", "--produce t")) as remote:
        refusal = await remote.call(code, fields, body)
    assert cause in refusal.remark
    assert refusal.remark in caplog.text


async def test_strangers_cannot_fill_the_log_by_connecting_again(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(server, "REVIEW_INTERVAL_S", 3600)
    async with lone_broker(tmp_path / "broker", rocketmq="127.0.0.1:0") as broker:
        await broker.client.admin.topics()
        for _ in range(30):
            async with remote_at(address_of(broker)) as stranger:
                assert (await stranger.send("t", b"")).code == ResponseCode.NO_PERMISSION
    assert caplog.text.count("not signed") == 20


async def test_where_there_are_users_an_anonymous_client_is_no_admin(tmp_path, operator):
    operator.add("local", "--admin '*'")
    async with secured(tmp_path, operator, rocketmq_anonymous=True) as broker:
        await broker.client.admin.topics()
        async with remote_at(address_of(broker)) as remote:
            assert (await remote.send("t", b"")).code == ResponseCode.SUCCESS
            assert (await remote.call(RequestCode.UPDATE_AND_CREATE_TOPIC, COUNTS)).code == ResponseCode.NO_PERMISSION
            remote.keys = ("local", "wrong")
            assert (await remote.send("t", b"")).code == ResponseCode.NO_PERMISSION


async def test_each_user_has_only_its_own_rights(broker, operator):
    await broker.client.send("t", b"secret", keys=["k"])
    await broker.client.admin.create_topic("mine", 1)
    async with remote_at(address_of(broker), keys_of(operator, "billing", "--consume t")) as remote:
        assert (await remote.join("a", "g", "t")).code == ResponseCode.SUCCESS
        (record,) = await remote.take("g", "t")
        await remote.send_back("g", record, -1)
        assert (await remote.pull("g", "%RETRY%g")).code == ResponseCode.PULL_NOT_FOUND
        assert (await remote.send("t", b"")).code == ResponseCode.NO_PERMISSION
        assert (await remote.call(RequestCode.UPDATE_AND_CREATE_TOPIC, COUNTS)).code == ResponseCode.NO_PERMISSION
        await broker.client.send_batch("t", [b"secret"] * 2)
        await remote.pull("g", "t", 1, maxMsgNums=1)  # the next one is now in the gateway's memory

        remote.keys = keys_of(operator, "other", "--admin mine")
        refusals = [
            await remote.pull("g", "t", 2),
            await remote.pull("g", "%RETRY%g"),
            await remote.pull("h", "%RETRY%g"),
            await remote.pull("g", "%DLQ%g"),
            await remote.send_back("h", record, 1),
            await remote.send("%RETRY%g", b"forged", {"RETRY_TOPIC": "mine"}),
            await remote.call(RequestCode.UPDATE_CONSUMER_OFFSET, {**pull_fields("g", "t"), "commitOffset": 1}),
            await remote.call(RequestCode.GET_CONSUMER_LIST_BY_GROUP, {"consumerGroup": "g"}),
            await remote.call(RequestCode.VIEW_MESSAGE_BY_ID, {"offset": record.position}),
            await remote.call(RequestCode.QUERY_MESSAGE, {"topic": "t", "key": "k", "maxNum": 1}),
            await remote.call(RequestCode.GET_TOPIC_STATS_INFO, {"topic": "t"}),
            await remote.call(RequestCode.GET_ROUTEINFO_BY_TOPIC, {"topic": "t"}),
            await remote.join("b", "g", "mine"),
        ]
        assert [refusal.code for refusal in refusals] == [ResponseCode.NO_PERMISSION] * len(refusals)
        assert (await remote.call(RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER)).json() == {"topicList": ["mine"]}


async def test_a_consumer_may_start_before_its_topic_exists(broker, operator):
    keys = keys_of(operator, "billing", "--consume later")
    async with remote_at(address_of(broker), keys) as early, remote_at(address_of(broker), keys) as late:
        assert (await early.join("a", "g", "later")).code == ResponseCode.SUCCESS
        await broker.client.admin.create_topic("later", 1)
        assert (await late.join("b", "g", "later")).code == ResponseCode.SUCCESS
        assert (
            await early.call(RequestCode.UPDATE_CONSUMER_OFFSET, {**pull_fields("g", "later"), "commitOffset": 0})
        ).code == ResponseCode.SUCCESS
        assert {feed.topic for feed in (await broker.client.admin.group("g")).feeds} == {"later", "%RETRY%g"}


async def test_a_consumer_goes_on_in_a_new_topic_of_the_same_name_and_gets_no_old_retry(broker, operator):
    await broker.client.send("t", b"secret")
    async with remote_at(address_of(broker), keys_of(operator, "billing", "--consume t")) as remote:
        await remote.join("a", "g", "t")
        await remote.send_back("g", (await remote.take("g", "t"))[0], 1)
        await remote.take("g", "%RETRY%g")
        await broker.client.admin.delete_topic("t")
        await broker.client.admin.create_topic("t", 1)
        assert (await remote.join("b", "g", "t")).code == ResponseCode.SUCCESS
        answer = await remote.pull("g", "%RETRY%g")
        assert (answer.code, answer.body) == (ResponseCode.PULL_RETRY_IMMEDIATELY, b"")


async def test_a_retry_from_no_known_topic_keeps_its_group_closed_to_others(broker, operator):
    async with remote_at(address_of(broker), keys_of(operator, "all", "--consume '*'")) as remote:
        assert (await remote.send("%RETRY%g", b"secret", {"RETRY_TOPIC": "elsewhere"})).code == ResponseCode.SUCCESS
        remote.keys = keys_of(operator, "billing", "--consume t")
        assert (await remote.join("a", "g", "t")).code == ResponseCode.NO_PERMISSION


async def test_a_denied_send_does_not_fail_those_beside_it(broker, operator):
    await broker.client.admin.create_topic("read", 1)
    async with remote_at(address_of(broker), keys_of(operator, "shop", "--produce t --consume read")) as remote:
        answers = [await remote.start(RequestCode.SEND_MESSAGE_V2, send_fields(topic)) for topic in ("t", "read") * 20]
        assert [(await answer()).code for answer in answers] == [ResponseCode.SUCCESS, ResponseCode.NO_PERMISSION] * 20


@pytest.mark.parametrize("commands", [["remove billing --yes"], ["rotate billing", "retire billing"]])
async def test_a_removed_user_or_a_retired_secret_is_cut_off(broker, operator, commands):
    async with remote_at(address_of(broker), keys_of(operator, "billing", "--consume t")) as remote:
        await remote.join("a", "g", "t")
        for command in commands:
            await trio.to_thread.run_sync(operator.run, f"user {command}")
        await until(remote.closed.is_set)


async def test_beyond_loopback_only_tls_is_taken(tmp_path, operator, monkeypatch):
    with pytest.raises(mqcluster.InvalidRequest, match="needs TLS and credentials"):
        async with lone_broker(tmp_path / "open", rocketmq="0.0.0.0:0"):
            pass
    monkeypatch.setattr("mqcluster.gateway.rocketmq.port.is_loopback", lambda address: False)
    keys = keys_of(operator, "shop", "--produce t")
    async with secured(tmp_path, operator) as broker:
        await broker.client.admin.topics()
        async with remote_at(address_of(broker), keys) as plain:
            assert "only TLS" in (await plain.send("t", b"plain")).remark
        async with remote_at(address_of(broker), keys, load_credentials(operator.file_of("shop")).current().tls) as tls:
            assert (await tls.send("t", bytes(300_000))).code == ResponseCode.SUCCESS
        assert await read_bodies(broker.client, "t") == [bytes(300_000)]


async def test_unauthenticated_clients_cannot_make_it_hold_much_nor_stay_long(broker, monkeypatch):
    monkeypatch.setattr(acceptor, "MAX_UNAUTHENTICATED_BYTES", 250_000)
    async with AsyncExitStack() as stack:
        strangers = [await stack.enter_async_context(remote_at(address_of(broker))) for _ in range(3)]
        for stranger in strangers:
            with suppress(trio.BrokenResourceError):
                await stranger.stream.send_all(json_frame(RequestCode.SEND_MESSAGE, 1, {}, bytes(100_000))[:1000])
        with trio.fail_after(PATIENCE_S / 3):
            await until(lambda: sum(stranger.closed.is_set() for stranger in strangers) == 1)
    monkeypatch.setattr(server, "FIRST_REQUEST_S", 0.05)
    async with remote_at(address_of(broker)) as silent:
        await until(silent.closed.is_set)
