"""A user's quota, on every port. The clock is moved on, so the tests count its seconds and wait for none."""

import json
import math
import tomllib
from contextlib import asynccontextmanager

import pytest
import trio
from support import PATIENCE_S, fast_forward, lone_broker, read_bodies, take, until

import mqcluster
from mqcluster.client.client import open_client
from mqcluster.client.routing.calls import Call
from mqcluster.cluster.auth.users import read_users
from mqcluster.cluster.leader import claims
from mqcluster.cluster.server import admission
from mqcluster.gateway.http.metrics import Metrics
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.errors import AccessDenied
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.requests.produce import Send
from mqcluster.protocol.requests.request_reply import SendReply
from mqcluster.protocol.util.tasks import background
from tests.cluster.auth.secured import session
from tests.gateway.rocketmq.remoting import address_of, heartbeat_body, remote_at

BODY = bytes(20 * KIB)
RATE = "20KiB"  # one body a second


@pytest.fixture
async def broker(tmp_path, operator, clock):
    async with lone_broker(tmp_path / "broker", credentials=operator.server, rocketmq="127.0.0.1:0") as broker:
        await broker.client.admin.create_topic("t", 1)
        yield broker


async def add(broker, operator, name, options):
    operator.add(name, options)
    await until(lambda: broker._broker.access.user(name))


def connect(broker, operator, name, timeout=30):
    return mqcluster.connect(broker.address, credentials=operator.file_of(name), timeout=timeout)


def remote_of(broker, operator, name):
    return remote_at(address_of(broker), (name, tomllib.loads(operator.file_of(name).read_text())["secret"]))


def meter(broker, name, traffic):
    return broker._broker.usage.by_user[name].meters[traffic]


def unanswered(client, declaration):
    """Count the client's open requests of one kind."""
    calls = [call for group in client._cluster.groups.values() for call in group._calls.values()]
    return sum(isinstance(call.request, declaration) for call in calls)


@asynccontextmanager
async def taking_at_least(clock, seconds):
    """Run the block while the clock races."""
    start = clock.monotonic()
    async with background() as nursery:
        nursery.start_soon(fast_forward, clock, 1000)
        yield
    assert clock.monotonic() - start >= seconds


async def test_a_sender_is_slowed_far_past_its_timeout_and_loses_nothing(broker, operator, clock, monkeypatch):
    monkeypatch.setattr("mqcluster.client.producer.send_pipeline.BUFFER_BYTES", 2 * len(BODY))
    monkeypatch.setattr("mqcluster.client.producer.batches.REQUEST_BYTES", len(BODY))
    await add(broker, operator, "shop", f"--produce t --send-rate {RATE}")
    bodies = [b"%d" % number + BODY * 3 for number in range(5)]
    async with connect(broker, operator, "shop", timeout=2) as client:
        await client.send("t", b"first")
        async with taking_at_least(clock, 11), client.producer() as producer:
            for body in bodies:
                await producer.put("t", body)
    assert await read_bodies(broker.client, "t") == [b"first", *bodies]


@pytest.mark.parametrize("way", ["put", "put_many", "put_many with keys"])
async def test_a_slowed_producer_makes_small_requests(broker, operator, clock, way):
    await add(broker, operator, "shop", f"--produce t --send-rate {RATE}")
    async with connect(broker, operator, "shop") as client, client.producer() as producer:
        await producer.put("t", BODY * 20)
        await producer.flush()
        await producer.put("t", b"waits")
        await until(lambda: meter(broker, "shop", Traffic.SEND).waiting)
        await client.admin.topic("t")  # its reply comes after the notice of the wait
        if way == "put":
            for _ in range(12):
                await producer.put("t", BODY)
        else:
            await producer.put_many("t", [BODY] * 12, shard_keys=["key"] * 12 if way.endswith("keys") else None)
        async with taking_at_least(clock, 12):
            await producer.flush()
    machine = broker._broker.service.machine
    counts = [batch.messages for batch in machine.queues.batches(machine.topics.get("t").id, 0, 2)]
    assert (sum(counts), max(counts)) == (12, 3)


async def test_a_users_clients_share_its_rate_and_others_pass_them(broker, operator):
    await add(broker, operator, "shop", "--admin t --send-rate 1KiB")
    await add(broker, operator, "bank", "--produce t")
    async with (
        connect(broker, operator, "shop") as first,
        connect(broker, operator, "shop") as second,
        connect(broker, operator, "bank") as bank,
        trio.open_nursery() as nursery,
    ):
        await first.send("t", BODY * 10)
        nursery.start_soon(second.send, "t", b"held")
        (slowed,) = await until(lambda: broker._broker.status().slowed)
        assert slowed == ("shop", "send", KIB, 1)
        await bank.send("t", b"free")
        async with second.subscribe("t", group="g", start="earliest") as messages:  # over the connection that waits
            for message in await take(messages, 2):
                message.ack()
        assert (await broker.client.admin.group("g")).lag == 0
        assert [(await each.admin.status())[0].slowed for each in (broker.client, first, bank)] == [(slowed,)] * 2 + [
            ()
        ]
        assert b'user_slowed_seconds_total{broker_group="default",direction="send",user="shop"}' in (
            await Metrics(broker._broker).render()
        )
        operator.run("user quota shop --send-rate unlimited")
    assert (await read_bodies(broker.client, "t"))[1:] == [b"free", b"held"]


async def test_what_waits_takes_bounded_memory_and_is_dropped_with_its_connection(broker, operator, monkeypatch):
    monkeypatch.setattr(admission, "_HELD_BYTES", 2 * len(BODY))
    await add(broker, operator, "shop", "--admin t --send-rate 1KiB")
    usage = broker._broker.usage.by_user["shop"]
    async with connect(broker, operator, "shop") as client, background() as nursery:
        await client.send("t", BODY * 10)
        for _ in range(10):
            nursery.start_soon(client.send_batch, "t", [BODY])
        await until(lambda: unanswered(client, Send) == 10)
        await client.admin.topic("t")  # the broker has read the sends before it
        assert len(BODY) < usage.held_bytes <= 2 * len(BODY)
        await trio.to_thread.run_sync(operator.run, "user remove shop --yes")
        await until(lambda: not usage.held_bytes and not usage.connections)
        nursery.cancel_scope.cancel()


async def test_sends_past_the_memory_limit_keep_their_order_and_hold_nothing_else_up(
    broker, operator, clock, monkeypatch
):
    monkeypatch.setattr(admission, "_HELD_BYTES", 2 * len(BODY))
    await add(broker, operator, "shop", "--admin t --send-rate 1KiB")
    bodies = [BODY, BODY + b"dropped", b"kept", BODY + b"dropped too", b"last"]
    async with connect(broker, operator, "shop") as client, trio.open_nursery() as nursery:
        await client.send("t", BODY * 30)
        for count, body in enumerate(bodies, 1):
            nursery.start_soon(client.send_batch, "t", [body])
            await until(lambda count=count: unanswered(client, Send) == count)
        with trio.fail_after(PATIENCE_S):
            async with client.subscribe("t", group="g", start="earliest") as messages:
                (await take(messages, 1))[0].ack()
            assert (await client.admin.group("g")).lag == 0
        assert unanswered(client, Send) == len(bodies)
        operator.run("user quota shop --send-rate 10MiB")
    assert (await read_bodies(broker.client, "t"))[1:] == bodies
    assert 33 * len(BODY) < meter(broker, "shop", Traffic.SEND).total_bytes < 34 * len(BODY)  # each counted once


@pytest.mark.parametrize("broker_is_told", [True, False])
async def test_a_dropped_send_that_was_given_up_does_not_block_the_next(broker, operator, monkeypatch, broker_is_told):
    monkeypatch.setattr(admission, "_HELD_BYTES", 0)
    await add(broker, operator, "shop", "--admin t --send-rate 1KiB")
    async with connect(broker, operator, "shop") as client:
        await client.send("t", BODY * 30)
        (group,) = client._cluster.groups.values()
        call = Call(SendReply("nobody", 1, None), BODY, math.inf, lambda *_: None)
        group.submit(call)
        call.sent = broker_is_told  # it is not told when the client turns to another leader
        group.withdraw(call)
        await client.admin.topic("t")
        operator.run("user quota shop --send-rate 10MiB")
        with trio.fail_after(PATIENCE_S):
            await client.send("t", b"next")


async def test_a_connection_has_only_so_many_dropped_sends(broker, operator, monkeypatch):
    monkeypatch.setattr(admission, "_HELD_BYTES", 0)
    monkeypatch.setattr(admission, "_MAX_WAITING_SENDS", 1)
    await add(broker, operator, "shop", "--produce t --send-rate 1KiB")
    async with connect(broker, operator, "shop") as client, background() as nursery:
        await client.send("t", BODY * 30)
        nursery.start_soon(client.send, "t", b"waits")
        await until(lambda: meter(broker, "shop", Traffic.SEND).waiting)
        with trio.fail_after(PATIENCE_S), pytest.raises(mqcluster.LimitExceeded, match="wait for the send rate"):
            await client.send("t", b"one too many")


async def test_a_gateways_shared_connection_is_read_past_the_memory_limit(broker, operator, monkeypatch):
    monkeypatch.setattr(admission, "_HELD_BYTES", 0)
    await add(broker, operator, "shop", "--admin t --send-rate 1KiB")
    async with (
        remote_of(broker, operator, "shop") as sender,
        remote_of(broker, operator, "shop") as reader,
        trio.open_nursery() as nursery,
    ):
        await sender.send("t", BODY * 30)
        nursery.start_soon(sender.send, "t", b"waits")
        await until(lambda: meter(broker, "shop", Traffic.SEND).waiting)
        assert (await reader.pull("g", "t")).code == ResponseCode.SUCCESS
        operator.run("user quota shop --send-rate unlimited")
    assert (await read_bodies(broker.client, "t"))[1:] == [b"waits"]


@pytest.mark.parametrize("options", [{}, {"group": "g"}])
async def test_a_reader_is_slowed_past_its_timeout_and_not_taken_for_idle(broker, operator, clock, options):
    await add(broker, operator, "shop", "--consume t --read-rate 200KiB")
    for _ in range(3):
        await broker.client.send("t", BODY * 30)  # a reply for each
    async with (
        connect(broker, operator, "shop", timeout=1) as client,
        client.subscribe("t", start="earliest", idle=0.2, **options) as messages,
        taking_at_least(clock, 4.5),
    ):
        assert len([message async for message in messages]) == 3


async def test_rocketmqs_clients_are_slowed_too(broker, operator, clock):
    await add(broker, operator, "shop", f"--admin t --send-rate {RATE} --read-rate {RATE}")
    async with remote_of(broker, operator, "shop") as remote:
        assert (await remote.send("t", BODY * 13)).code == ResponseCode.SUCCESS
        async with taking_at_least(clock, 11):  # which is longer than the gateway waits otherwise
            assert (await remote.send("t", b"")).code == ResponseCode.SUCCESS
        assert (await remote.pull("g", "t")).code == ResponseCode.SUCCESS
    assert meter(broker, "shop", Traffic.READ).total_bytes > 13 * len(BODY)


async def test_a_gateway_that_acts_for_a_user_waits_for_that_users_rate(broker, operator, clock):
    """The dashboard reads messages with these credentials."""
    await add(broker, operator, "shop", f"--consume t --read-rate {RATE} --connections 0")
    receipt = await broker.client.send("t", BODY * 3)
    acting = broker._broker.access.acting_as(broker._broker.access.user("shop"))
    async with open_client([broker.address], acting, 1, wait=True) as client, taking_at_least(clock, 1.9):
        for _ in range(2):
            assert (await client.admin.show_message(receipt.id)).message.body == BODY * 3


async def test_connections_are_counted_over_both_ports(broker, operator):
    await add(broker, operator, "shop", "--produce t --connections 2")
    async with remote_of(broker, operator, "shop") as second, remote_of(broker, operator, "shop") as third:
        async with connect(broker, operator, "shop") as first:
            await first.send("t", b"")
            assert (await second.send("t", b"")).code == ResponseCode.SUCCESS
            assert "quota of connections, which is 2" in (await third.send("t", b"")).remark
            async with session(broker, operator.file_of("shop")) as connection:
                with pytest.raises(mqcluster.LimitExceeded, match="user quota shop --connections"):
                    await connection.reply()
        await until(lambda: broker._broker.usage.by_user["shop"].connections == 1)
        assert (await third.send("t", b"")).code == ResponseCode.SUCCESS
        with pytest.raises(mqcluster.Refused, match="quota of connections"):
            async with connect(broker, operator, "shop", timeout=0.3) as client:
                await client.send("t", b"")


async def test_a_user_creates_only_so_many_topics_even_all_at_once(broker, operator):
    await add(broker, operator, "shop", "--admin '*' --topics 2")
    created = []

    async def create(name):
        try:
            await client.send(name, b"")
            created.append(name)
        except mqcluster.LimitExceeded as refusal:
            assert "quota of topics, which is 2" in str(refusal)

    async with connect(broker, operator, "shop") as client:
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(create, f"new-{number}")
        assert len(created) == 2
        with pytest.raises(mqcluster.LimitExceeded):
            await client.admin.create_topic("more")
        await client.send("t", b"another's topic")
        await broker.client.admin.delete_topic(created[0])
        await client.admin.create_topic("more")
    assert sorted(topic.name for topic in await broker.client.admin.topics()) == ["more", created[1], "t"]


async def test_a_user_creates_only_so_many_groups_on_either_port(broker, operator):
    await add(broker, operator, "shop", "--admin '*' --groups 1")
    async with connect(broker, operator, "shop") as client, remote_of(broker, operator, "shop") as remote:
        for _ in ("new", "again"):
            async with client.subscribe("t", group="first"):
                pass
        with pytest.raises(mqcluster.LimitExceeded, match="quota of groups"):
            async with client.subscribe("t", group="second"):
                pass
        with pytest.raises(mqcluster.LimitExceeded):
            await client.admin.update_group("second", max_retries=1)
        answer = await remote.call(RequestCode.HEART_BEAT, body=heartbeat_body("me", "second", "t"))
        assert "quota of groups" in answer.remark
        await client.admin.delete_group("first")
        await client.admin.update_group("second", max_retries=1)
    assert [group.name for group in await broker.client.admin.groups()] == ["second"]


async def test_a_creation_that_fails_gives_its_place_back(broker, operator, clock, monkeypatch):
    monkeypatch.setattr(claims, "CLAIM_MS", 0)
    await add(broker, operator, "shop", "--admin '*' --groups 2")
    async with connect(broker, operator, "shop") as client:
        await client.admin.update_group("kept", max_retries=1)
        with pytest.raises(mqcluster.NotFound):
            await client.admin.update_group("never", topic="missing", tags="*")

        async def has_room():
            await fast_forward(clock, 1)
            try:
                await client.admin.update_group("second", max_retries=1)
            except mqcluster.LimitExceeded:
                return False
            return True

        await until(has_room)
        with pytest.raises(mqcluster.LimitExceeded):
            await client.admin.update_group("third", max_retries=1)


def test_the_commands_set_keep_and_lift_limits(operator):
    operator.add("shop", "--produce t --send-rate 10MiB/s --topics 0")
    operator.run("user quota shop --groups 5 --topics Unlimited")
    operator.run("user grant shop --consume t")
    assert "send 10.0 MiB/s, groups 5" in operator.run("user list")
    quota = json.loads(operator.run("user list --json"))["users"][1]["quota"]
    assert quota == {"send_rate": 10 * 2**20, "read_rate": None, "connections": None, "topics": None, "groups": 5}
    for wrong in ("", "--send-rate 0", "--read-rate fast", "--topics -1", "--groups 1KiB"):
        operator.run(f"user quota shop {wrong}", status=2)


@pytest.mark.parametrize("quota", ["5", "{ topic = 1 }", "{ topics = true }", "{ topics = 1.5 }", "{ send_rate = 9 }"])
def test_a_wrong_quota_in_the_file_names_its_user(operator, quota):
    path = operator.server / "users.toml"
    text = path.read_text()
    path.write_text(text + 'Quota = { Send-Rate = "1 mb" }\n')
    assert read_users(path)["admin"].quota.send_rate == 2**20
    path.write_text(text + f"quota = {quota}\n")
    with pytest.raises(AccessDenied, match="the quota of user 'admin'"):
        read_users(path)
