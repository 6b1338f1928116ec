"""Connections that stop carrying bytes without closing, and those that only seem to."""

import os
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import pytest
import trio
from support import PATIENCE_S, find_leader, read_bodies, take, until, until_all_follow
from wires import DOWN, UP, open_wires

import mqcluster
from mqcluster.cluster.handlers import request_reply
from mqcluster.cluster.server import session
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.net import connection, heartbeats
from mqcluster.protocol.requests.sessions import Ping
from mqcluster.replication.proposer import Proposer
from mqcluster.replication.raft.timeouts import Timeouts
from mqcluster.testing.clock import MovableClock
from tests.cluster.auth.secured import Operator

CHECK_S = 0.1
LONGER_THAN_SILENCE_S = 20 * CHECK_S
each_way = pytest.mark.parametrize("lost", [(UP,), (DOWN,), (UP, DOWN)], ids=["up", "down", "both"])


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(heartbeats, "CHECK_PERIOD_S", CHECK_S)


@asynccontextmanager
async def wired(tmp_path, credentials=None):
    """Give a client of a group of one, the wires between them, and the broker."""
    async with (
        open_wires() as wires,
        mqcluster.embed(
            tmp_path / "b", listen=wires.target, advertise=wires.address, credentials=credentials
        ) as broker,
        mqcluster.connect(wires.address, credentials=credentials, timeout=PATIENCE_S) as client,
    ):
        await client.admin.create_topic("t", 1)
        yield client, wires, broker


@asynccontextmanager
async def wired_group(tmp_path):
    """Give a client of a group of three, and each broker's wires by its address."""
    async with AsyncExitStack() as stack:
        all_wires = [await stack.enter_async_context(open_wires()) for _ in range(3)]
        peers = [wires.address for wires in all_wires]
        for number, wires in enumerate(all_wires):
            broker = mqcluster.embed(tmp_path / str(number), listen=wires.target, advertise=wires.address, peers=peers)
            await stack.enter_async_context(broker)
        client = await stack.enter_async_context(mqcluster.connect(peers))
        await until_all_follow(client)
        yield client, dict(zip(peers, all_wires, strict=True))


def connection_of(client):
    return client._cluster.groups["default"].leader.connection


async def test_by_default_a_sender_and_a_consumer_are_back_within_ten_seconds(tmp_path, caplog):
    async with wired(tmp_path) as (client, wires, _), client.subscribe("t", group="g") as messages:
        wires.silence()
        await client.send("t", b"after", timeout=10)
        assert [message.body for message in await take(messages, 1)] == [b"after"]
    assert f"connecting to {wires.address} again, since the connection fell silent" in caplog.text
    assert f"connected to {wires.address} again" in caplog.text


@each_way
async def test_waiting_calls_go_on_and_a_send_is_stored_once(hurried, tmp_path, lost):
    async with wired(tmp_path) as (client, wires, _), client.subscribe("t") as messages:
        await client.send("t", b"before")
        wires.silence(*lost)
        await client.send("t", b"after")
        assert [message.body for message in await take(messages, 2)] == [b"before", b"after"]
        wires.silence(*lost)
        assert (await client.admin.topic("t")).messages == 2


@each_way
async def test_a_responder_and_a_checker_go_on(hurried, tmp_path, lost):
    async with wired(tmp_path) as (client, wires, _), trio.open_nursery() as nursery:
        nursery.start_soon(partial(client.respond, "t", lambda message: message.body.upper(), group="g"))
        nursery.start_soon(client.answer_checks, "shop", lambda message: mqcluster.Decision.COMMIT)
        assert await client.request("t", b"before") == b"BEFORE"
        with pytest.raises(KeyError):
            async with client.transaction("paid", b"undecided", producer_group="shop"):
                raise KeyError
        wires.silence(*lost)
        assert await client.request("t", b"after") == b"AFTER"
        assert await until(lambda: read_bodies(client, "paid")) == [b"undecided"]
        nursery.cancel_scope.cancel()


async def test_the_broker_drops_a_connection_whose_client_has_dialled_again(hurried, tmp_path):
    async with wired(tmp_path) as (client, wires, broker):
        listener = broker._broker._listener
        await broker.client.admin.topics()
        await until(lambda: all(link.view for link in broker.client._cluster.links.values()))
        before = listener.clients
        wires.silence()
        await client.admin.topics()
        await until(lambda: all(link.view for link in broker.client._cluster.links.values()))
        await until(lambda: listener.clients == before)


async def test_a_backup_starts_again(hurried, tmp_path):
    async with wired(tmp_path) as (client, wires, _):
        await client.send("t", bytes(MIB))
        wires.silent_after_bytes = MIB / 2
        with trio.fail_after(PATIENCE_S / 2):
            assert (await client.admin.backup(tmp_path / "backup")).size_bytes > MIB


async def test_brokers_and_clients_find_their_name_server_again(hurried, tmp_path):
    async with (
        open_wires() as wires,
        mqcluster.embed_name_server(listen=wires.target, advertise=wires.address),
        mqcluster.embed(tmp_path / "a", listen="127.0.0.1:0", broker_group="a", namesrv=[wires.address]) as first,
        mqcluster.connect(wires.address) as client,
    ):
        await client.admin.topics()
        wires.silence()
        async with mqcluster.embed(tmp_path / "b", listen="127.0.0.1:0", broker_group="b", namesrv=[wires.address]):
            with trio.fail_after(8):  # a broker's own wait for an answer is longer
                await until(lambda: "b" in first.client._cluster.groups)
            await until(lambda: "b" in client._cluster.groups)


async def test_a_failover_to_a_broker_whose_connection_is_silent(hurried, tmp_path):
    async with wired_group(tmp_path) as (client, all_wires):
        leader = await find_leader(client)
        follower = min(all_wires.keys() - {leader})
        connections = len(all_wires[follower].connections)
        all_wires[follower].silence()
        await until(lambda: len(all_wires[follower].connections) >= connections + 2)  # both peers have dialled again
        async with mqcluster.connect(leader) as operator:

            async def transferred():
                with trio.move_on_after(1):
                    await operator.admin.transfer(follower)
                return await find_leader(operator) == follower

            await until_all_follow(operator)
            await until(transferred)
        await client.send("t", b"after")


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
async def test_a_large_frame_on_a_slow_link_is_not_cut_off(hurried, tmp_path, tls):
    credentials = Operator(tmp_path / "access").server if tls else None
    async with wired(tmp_path, credentials) as (client, wires, _):
        before = connection_of(client)
        body = os.urandom(200_000)
        wires.bytes_per_s = len(body) / LONGER_THAN_SILENCE_S
        await client.send("t", body)
        assert await read_bodies(client, "t") == [body]
        assert connection_of(client) is before


async def test_a_large_entry_on_slow_links_between_brokers_is_replicated(hurried, tmp_path, monkeypatch):
    monkeypatch.setattr(Timeouts, "silent_link_s", 1.0)
    async with wired_group(tmp_path) as (client, all_wires):
        await client.send("t", b"first")
        leader = await find_leader(client)
        slow = all_wires[min(all_wires.keys() - {leader})]
        connections = len(slow.connections)
        body = os.urandom(300_000)
        slow.bytes_per_s = len(body) / 3
        await client.send("t", body)

        async def level():
            (status,) = await client.admin.status()
            return all(member.role in ("leader", "follower") and member.lag == 0 for member in status.members)

        await until(level)
        assert len(slow.connections) == connections


async def test_a_sender_with_little_unanswered_is_not_held_back(client, monkeypatch):
    monkeypatch.setattr(Proposer, "congested", True)
    with trio.fail_after(PATIENCE_S):
        for _ in range(50):
            await client.send("t", bytes(1000))


async def test_a_sender_that_the_leader_holds_back_is_not_cut_off(hurried, tmp_path, monkeypatch):
    async with wired(tmp_path) as (client, _, broker):
        await client.send("t", b"first")
        before = connection_of(client)
        monkeypatch.setattr(connection, "STALL_TIMEOUT_S", 5 * CHECK_S)
        with monkeypatch.context() as congestion:
            congestion.setattr(Proposer, "congested", True)
            # A quick disk answers a send at once, and the sender would then count as a light one.
            congestion.setattr(session, "_LIGHT_SENDER_BYTES", -1)
            await client.send("t", b"the last that is read")
            for _ in range(32):  # more than the sockets hold
                before.send_request(0, Ping(), bytes(MIB))
            await trio.sleep(LONGER_THAN_SILENCE_S)
            assert before.congested
        await broker.client.send("t", b"progress")
        await client.send("t", b"last")
        assert connection_of(client) is before


def test_a_client_that_is_idle_or_stands_still_keeps_its_connection(hurried, mqcluster_broker):
    clock = MovableClock()  # the client's alone

    async def main():
        async with mqcluster.connect() as client:
            await client.send("t", b"before")
            before = connection_of(client)
            await trio.sleep(LONGER_THAN_SILENCE_S)
            clock.jump(LONGER_THAN_SILENCE_S)
            await trio.sleep(2 * CHECK_S)
            await client.send("t", b"after")
            assert connection_of(client) is before

    clock.run(main)


@each_way
async def test_a_reply_waits_for_a_caller_whose_connection_is_silent(monkeypatch, hurried, tmp_path, lost):
    monkeypatch.setattr(request_reply, "_HOLD_S", CHECK_S)
    async with wired(tmp_path) as (client, wires, broker), trio.open_nursery() as nursery:
        port = connection_of(client)._sock.getsockname()[1]

        def answer(message):
            wires.silence(*lost, only_port=port)
            return b"reply"

        nursery.start_soon(partial(broker.client.respond, "t", answer, group="g"))
        assert await client.request("t", b"", timeout=10) == b"reply"
        nursery.cancel_scope.cancel()


async def test_a_backup_over_a_slow_link_is_not_cut_off(hurried, tmp_path):
    async with wired(tmp_path) as (client, wires, _):
        await client.send("t", bytes(300_000))
        async with mqcluster.connect(wires.address, timeout=1) as impatient:
            wires.bytes_per_s = 100_000
            assert (await impatient.admin.backup(tmp_path / "backup")).size_bytes > 300_000
