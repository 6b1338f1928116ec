"""A client that can reach brokers only through ports with other numbers."""

from contextlib import AsyncExitStack

import pytest
import trio
from support import PATIENCE_S, embedded_group, find_leader, lone_broker, read_bodies, relay_to, until

import mqcluster
from mqcluster.protocol.errors import ConnectionLost
from mqcluster.protocol.net import connection, forwards
from mqcluster.protocol.net.address import Server, free_addresses, join_address, parse_servers
from tests.cluster.auth.secured import Operator


class Firewall:
    """Keeps clients, but not the brokers' own links, from dialling some addresses."""

    def __init__(self):
        self.refused, self.dropped = set(), set()
        self.aliases = {}

    async def dial(self, address):
        if address in self.dropped:
            await trio.sleep_forever()
        if address in self.refused:
            raise ConnectionLost("connection refused")
        return await connection.dial(self.aliases.get(address, address))


@pytest.fixture
def firewall(monkeypatch):
    monkeypatch.setattr(forwards, "connections", firewall := Firewall())
    return firewall


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path / "access")


async def test_with_tls_the_forwards_are_found_and_a_failover_goes_through_them(tmp_path, operator, firewall):
    async with embedded_group(tmp_path / "group", credentials=operator.server) as group, AsyncExitStack() as stack:
        relays = [await stack.enter_async_context(relay_to(address)) for address in group.addresses]
        firewall.dropped.update(group.addresses)
        servers = [relay.address for relay in relays]
        async with mqcluster.connect(servers, credentials=operator.file_of("admin"), timeout=PATIENCE_S) as client:
            await client.send("t", b"before", shard_key="k")
            await client.admin.backup(tmp_path / "backup")  # on a connection of its own
            await group.stop(await find_leader(client), abruptly=True)
            await client.send("t", b"after", shard_key="k")
            assert await read_bodies(client, "t") == [b"before", b"after"]


@pytest.mark.parametrize("blocked", [None, "refused", "dropped"])
async def test_a_port_on_another_host_is_used_only_if_the_broker_cannot_be_reached(
    blocked, tmp_path, operator, firewall, monkeypatch
):
    if blocked is None:
        monkeypatch.setattr(forwards, "_HEAD_START_S", PATIENCE_S)
    async with (
        lone_broker(tmp_path / "broker", credentials=operator.server) as broker,
        relay_to(broker.address) as relay,
    ):
        firewall.aliases["broker.test:1"] = relay.address
        if blocked:
            getattr(firewall, blocked).add(broker.address)
        async with mqcluster.connect("broker.test:1", credentials=operator.file_of("admin")) as client:
            await client.send("t", b"")
            peer = client._cluster.links[broker.address].connection._sock.getpeername()
            assert join_address(*peer) == (relay.address if blocked else broker.address)


async def test_without_tls_a_forward_is_used_only_when_the_program_names_it(broker, firewall):
    firewall.refused.add(broker.address)
    async with relay_to(broker.address) as relay:
        named = f"{relay.address}={broker.address}"
        async with mqcluster.connect(named) as client:
            assert (await client.send("t", b"")).offset == 0
        with pytest.raises(mqcluster.Unavailable, match=f"give the server as {named}"):
            async with mqcluster.connect(relay.address, timeout=1):
                pass


async def test_a_forward_to_another_broker_opens_no_session(broker, firewall):
    (meant,) = free_addresses(1)
    firewall.refused.add(broker.address)
    async with relay_to(broker.address) as relay:
        with pytest.raises(mqcluster.Unavailable, match=f"forward {relay.address} leads to {broker.address}"):
            async with mqcluster.connect(f"{relay.address}={meant}", timeout=1):
                pass


async def test_the_certificate_must_name_the_broker_behind_a_forward(tmp_path, operator):
    async with lone_broker(tmp_path / "broker", credentials=operator.server) as broker:
        with pytest.raises(mqcluster.AccessDenied, match="certificate was refused"):
            async with mqcluster.connect(f"{broker.address}=other.test:1", credentials=operator.file_of("admin")):
                pass


async def test_without_tls_a_forward_must_be_on_loopback(firewall):
    firewall.refused.add("other.test:1")
    with pytest.raises(mqcluster.AccessDenied, match=r"other\.test:1 is not a loopback address"):
        async with mqcluster.connect("other.test:1=127.0.0.1:1", timeout=1):
            pass


async def test_a_broker_without_a_forward_is_named(group, firewall):
    firewall.refused.update(group.addresses)
    first, second, _ = group.addresses
    async with relay_to(first) as relay, mqcluster.connect(f"{relay.address}={first}") as client:
        (known,) = client._cluster.groups.values()
        await until(lambda: f"{second} (connection refused; it has no port forward)" in known.diagnosis())


def test_a_server_is_written_with_or_without_a_forward():
    assert parse_servers("a:1, localhost:2 = [::1]:3") == (Server("a:1"), Server("[::1]:3", "127.0.0.1:2"))
    with pytest.raises(mqcluster.InvalidRequest, match="not an address"):
        parse_servers("a:1=")
