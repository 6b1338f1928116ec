import ssl
import tomllib

import pytest
import trio
from support import PATIENCE_S, lone_broker, read_bodies, until

from mqcluster.gateway.rocketmq_grpc import http2, server
from mqcluster.gateway.rocketmq_grpc.codes import Code, MessageType
from mqcluster.gateway.rocketmq_grpc.shapes import from_ms, shapes
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.util.clock import current_clock
from tests.cluster.auth.secured import Operator
from tests.gateway.rocketmq_grpc.grpc_client import grpc_at, named


@pytest.fixture
def operator(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "REVIEW_INTERVAL_S", 0.02)
    return Operator(tmp_path / "access")


@pytest.fixture
async def broker(tmp_path, operator, address):
    options = {"credentials": operator.server, "rocketmq_grpc": address, "auto_create_topics": False}
    async with lone_broker(tmp_path / "broker", **options) as broker:
        await broker.client.admin.create_topic("t")
        yield broker


def keys_of(operator, name, rights):
    return name, tomllib.loads(operator.add(name, rights).read_text())["secret"]


async def test_only_a_users_own_signature_is_taken_and_each_refusal_is_logged(broker, operator, address, caplog):
    name, secret = keys_of(operator, "shop", "--produce t")
    async with grpc_at(address) as remote:
        for remote.keys in [None, ("", ""), (name, secret[1:]), ("nobody", secret), ("(anonymous)", "")]:
            assert (await remote.send("t", b"forged")).status.code == Code.UNAUTHORIZED
        remote.keys = name, secret
        assert (await remote.send("t", b"signed")).status.code == Code.OK
    assert await read_bodies(broker.client, "t") == [b"signed"]
    assert caplog.text.count("refused the RocketMQ client") == 5


async def test_rights_apply_over_tls(broker, operator, address):
    keys = keys_of(operator, "shop", "--produce 't*'")
    tls: ssl.SSLContext = load_credentials(operator.file_of("shop")).current().tls
    tls.set_alpn_protocols(["h2"])

    async def route(topic):
        return (await remote.call("QueryRoute", shapes.QueryRouteRequest(topic=named(topic)))).status.code

    async with grpc_at(address, keys, tls) as remote:
        codes = [await route(topic) for topic in ("t", "typo", "other")]
        assert codes == [Code.OK, Code.TOPIC_NOT_FOUND, Code.FORBIDDEN]
        assert (await remote.send("other", b"")).status.code == Code.FORBIDDEN
        assert (await remote.receive("g", "t")).status.code == Code.FORBIDDEN
        assert remote.socket_stream.selected_alpn_protocol() == "h2"


async def test_a_receipt_handle_is_only_its_users(broker, operator, address):
    owner, other = (keys_of(operator, name, "--consume t") for name in ("owner", "other"))
    await broker.client.send("t", b"")
    async with grpc_at(address, owner) as remote:
        (message,) = (await remote.receive("g", "t", wait_s=PATIENCE_S)).messages
        remote.keys = other
        assert (await remote.ack(message)).status.code == Code.INVALID_RECEIPT_HANDLE


async def test_a_recall_or_a_decision_needs_the_right_to_its_messages_topic(broker, operator, address):
    owner = keys_of(operator, "owner", "--produce t")
    other = keys_of(operator, "other", "--produce elsewhere --consume t")
    async with grpc_at(address, owner) as remote:
        tomorrow = from_ms(current_clock().wall_ms() + 86_400_000)
        (delayed,) = (await remote.send("t", b"delayed", delivery_timestamp=tomorrow)).entries
        (half,) = (await remote.send("t", b"half", message_type=MessageType.TRANSACTION)).entries
        recall = ("RecallMessage", shapes.RecallMessageRequest(recall_handle=delayed.recall_handle))
        commit, rollback, checkers_rollback = (
            ("EndTransaction", shapes.EndTransactionRequest(transaction_id=half.transaction_id, **verdict))
            for verdict in ({"resolution": 1}, {"resolution": 2}, {"resolution": 2, "source": 2})
        )
        remote.keys = other
        for call in (recall, commit, rollback, checkers_rollback):
            assert (await remote.call(*call)).status.code == Code.FORBIDDEN
        remote.keys = owner
        for call in (recall, commit):
            assert (await remote.call(*call)).status.code == Code.OK
    assert await read_bodies(broker.client, "t") == [b"half"]


async def test_a_caller_without_keys_cannot_keep_the_broker_busy(broker, address, caplog):
    async with grpc_at(address) as remote:
        for _ in range(4000):
            remote.h2.ping(bytes(8))
        await remote.flush()
        with trio.fail_after(PATIENCE_S):
            await remote.closed.wait()
    assert "no call was admitted" in caplog.text


async def test_a_quota_counts_connections_and_a_removed_user_is_cut_off(broker, operator, address):
    keys = keys_of(operator, "shop", "--produce t --connections 1")
    async with grpc_at(address, keys) as first, grpc_at(address, keys) as second:
        assert (await first.send("t", b"")).status.code == Code.OK
        assert "connections" in (await second.send("t", b"")).status.message
        await trio.to_thread.run_sync(operator.run, "user remove shop --yes")
        with trio.fail_after(PATIENCE_S):
            await first.closed.wait()


async def test_a_sender_is_slowed_and_past_the_open_bytes_only_its_sends_are_told_to_retry(
    broker, operator, address, monkeypatch
):
    monkeypatch.setattr(http2, "MAX_OPEN_BYTES", 100_000)
    keys = keys_of(operator, "shop", "--admin t --send-rate 1KiB")
    await until(lambda: broker._broker.access.user("shop"))
    meter = broker._broker.usage.by_user["shop"].meters[Traffic.SEND]
    first, waiting, refused = bytes(500_000), bytes(100_000), bytes(50_000)

    async def send(body):
        assert (await remote.send("t", body)).status.code == Code.OK

    async with grpc_at(address, keys) as remote:
        async with operator.connect(broker, "shop") as client:
            async with client.subscribe("t", group="g", start="earliest"):
                pass
            await client.send("t", first)
        (message,) = (await remote.receive("g", "t", wait_s=PATIENCE_S)).messages
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send, waiting)
            await until(lambda: meter.waiting)
            status = (await remote.send("t", refused)).status
            assert (status.code, "send rate of user 'shop'" in status.message) == (42900, True)
            assert (await remote.ack(message)).status.code == Code.OK
            assert (await remote.call("Heartbeat")).status.code == Code.OK
            operator.run("user quota shop --send-rate unlimited")
        await send(refused)
    assert sorted(await read_bodies(broker.client, "t")) == [refused, waiting, first]
