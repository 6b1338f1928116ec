"""TLS on the wire, the addresses that need it, and callers who never log in."""

import os
import ssl
from contextlib import AsyncExitStack

import pytest
import trio
from support import PATIENCE_S, Relay, lone_broker, read_bodies, serving, until

import mqcluster
from mqcluster.cluster.auth.authentication import Access, check_addresses
from mqcluster.cluster.auth.certificates import Authority
from mqcluster.cluster.server import accept, listener
from mqcluster.cluster.server.accept import UnauthenticatedConnections
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.errors import AccessDenied, ConnectionLost, InvalidRequest, LimitExceeded
from mqcluster.protocol.net import connection as connections
from mqcluster.protocol.net import handshake
from mqcluster.protocol.net.address import free_addresses, split_address
from mqcluster.protocol.net.frames import frame_prefix
from mqcluster.protocol.requests.brokers import ShowStatus
from mqcluster.protocol.schema import tag_of
from tests.cluster.auth.secured import Operator, session


async def refusal(address, credentials=None):
    with pytest.raises(AccessDenied) as caught:
        async with mqcluster.connect(address, credentials=credentials):
            pass
    return str(caught.value)


async def test_bodies_of_every_size_arrive_and_nothing_is_readable_on_the_wire(operator, tmp_path):
    seen = []

    class Recorder(Relay):
        async def _pump(self, source, sink, losing, scope):
            async for data in source:
                seen.append(data)
                await sink.send_all(data[:7])  # which cuts records in their headers
                await sink.send_all(data[7:])

    relay = Recorder(None, *free_addresses(1))
    bodies = [b"", b"telltale", *(os.urandom(size) for size in (16_383, 16_385, 262_145, 4 * 1024 * 1024))]
    async with (
        serving(relay.serve) as address,
        mqcluster.embed(tmp_path / "b", listen=relay.target, advertise=address, credentials=operator.server) as broker,
        operator.connect(broker, "admin") as client,
    ):
        for body in bodies:
            await client.send("telltale", body, queue=0)
        assert await read_bodies(client, "telltale") == bodies
    wire = b"".join(seen)
    assert len(wire) > 2 * sum(map(len, bodies))
    assert not any(word in wire for word in (b"telltale", b"MQCL", b"admin"))


async def test_a_large_frame_is_read_when_its_last_byte_comes_alone(broker, operator):
    async with session(broker, operator.file_of("admin")) as connection:
        connection._encrypt(frame_prefix((1, tag_of(ShowStatus)), 100_000) + bytes(100_000))
        sealed = connection._outgoing.read()
        for piece in (sealed[:40_000], sealed[40_000:-1], sealed[-1:]):
            connections.Connection.write(connection, piece)
            await trio.sleep(0.02)
        with trio.fail_after(PATIENCE_S):
            assert (await connection.reply())[0][0] == "default"


async def test_each_mismatch_is_refused_at_once_with_its_cause(broker, operator, tmp_path):
    assert "takes only TLS" in await refusal(broker.address)
    assert "certificate was refused" in await refusal(broker.address, Operator(tmp_path / "other").file_of("admin"))
    async with lone_broker(tmp_path / "plain") as plain:
        assert "has no TLS" in await refusal(plain.address, operator.file_of("admin"))
    authority = Authority.read(operator.path / "authority.pem")
    (operator.server / "certificate.pem").write_text(authority.issue(["elsewhere.test"], 1))
    assert "mismatch" in await refusal(broker.address, operator.file_of("admin"))
    (operator.server / "certificate.pem").write_text(authority.issue(["127.0.0.1"], -0.5))
    assert "expired" in await refusal(broker.address, operator.file_of("admin"))


async def test_a_certificate_near_its_end_is_reported(broker, operator, caplog):
    assert "expires" not in caplog.text
    operator.run("access renew --days 7")
    async with session(broker, operator.file_of("admin")):
        assert "expires within 7 days" in caplog.text


async def test_a_damaged_record_ends_its_connection(broker, operator, caplog):
    async with session(broker, operator.file_of("admin")) as connection:
        connections.Connection.write(connection, b"\x17\x03\x03\x00\x20" + bytes(32))
        with pytest.raises(ConnectionLost):
            await connection.ask(ShowStatus())
    await until(lambda: "TLS failed" in caplog.text)


async def test_a_write_that_tls_refuses_closes_the_connection_and_raises_nothing(broker, operator):
    async with session(broker, operator.file_of("admin")) as connection:
        with pytest.raises(ssl.SSLWantReadError):
            connection._tls.unwrap()
        connection.send_request(1, ShowStatus())
        assert connection.closed


async def test_the_variable_names_the_default_credentials(broker, operator, monkeypatch):
    monkeypatch.setenv("MQCLUSTER_CREDENTIALS", str(operator.file_of("admin")))
    async with mqcluster.connect(broker.address) as client:
        assert await client.admin.topics() == []


async def test_nothing_is_dialled_in_plain_beyond_loopback(monkeypatch):
    async def dial(address):
        raise AssertionError(f"{address} was dialled")

    monkeypatch.setattr(connections, "dial", dial)
    assert "nothing is sent there without TLS" in await refusal("broker.test:9400")


@pytest.mark.parametrize(
    ("listen", "advertise", "others", "hosts"),
    [
        ("192.0.2.1:1", None, ["192.0.2.2:1"], "192.0.2.1,192.0.2.2"),
        ("0.0.0.0:1", "a.test:1", [], "a.test"),
        ("127.0.0.1:1", "a.test:1", [], "a.test"),
        ("127.0.0.1:1", None, ["b.test:1"], "b.test"),
    ],
)
def test_an_address_beyond_loopback_needs_tls_and_the_error_gives_the_command(listen, advertise, others, hosts):
    with pytest.raises(InvalidRequest, match=f"mqcluster access init --hosts {hosts} "):
        check_addresses(listen, advertise, others, has_tls=False)
    check_addresses(listen, advertise, others, has_tls=True)


@pytest.mark.parametrize(("listen", "advertise"), [("0.0.0.0:1", None), ("[::]:1", None), ("[::1]:1", "0.0.0.0:1")])
def test_a_wildcard_cannot_be_the_advertised_address(listen, advertise):
    with pytest.raises(InvalidRequest, match="--advertise"):
        check_addresses(listen, advertise, [], has_tls=True)


def test_gateways_get_the_same_check_and_the_present_certificate(operator):
    with pytest.raises(InvalidRequest, match="access init"):
        Access().check_listen("0.0.0.0:1")
    assert Access().tls_context() is None
    access = Access(operator.server)
    access.check_listen("0.0.0.0:1")
    before = access.tls_context()
    assert before is access.tls_context() and before.minimum_version >= ssl.TLSVersion.TLSv1_2
    operator.run("access renew")
    assert access.tls_context() is not before


@pytest.mark.parametrize("limit", ["connections", "strangers"])
async def test_silent_callers_cannot_keep_a_user_out(operator, tmp_path, monkeypatch, caplog, limit):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 10 * PATIENCE_S)
    if limit == "connections":
        monkeypatch.setattr(listener, "MAX_CLIENTS", 2)
        monkeypatch.setattr(listener, "_SPARE_CONNECTIONS", 4)
    else:
        monkeypatch.setattr(accept, "MAX_UNAUTHENTICATED", 4)
    async with lone_broker(tmp_path / "b", credentials=operator.server) as broker, AsyncExitStack() as stack:
        await broker.client.admin.topics()
        streams = [await trio.open_tcp_stream(*split_address(broker.address)) for _ in range(40)]
        for stream in streams:
            await stack.enter_async_context(stream)
        async with session(broker, operator.file_of("admin")) as connection:
            await connection.ask(ShowStatus())
            assert await streams[0].receive_some() == b""
        assert "others wait" in caplog.text and "user '(peer)'" not in caplog.text


async def test_the_host_with_the_most_strangers_loses_one():
    lobby, evicted = UnauthenticatedConnections(), []

    async def wait(origin, task_status):
        with lobby.waiting(origin):
            task_status.started()
            await trio.sleep_forever()
        evicted.append(origin)

    async with trio.open_nursery() as nursery:
        for origin in ("quiet:1", "noisy:1", "noisy:2"):
            await nursery.start(wait, origin)
        lobby.make_room()
        assert await until(lambda: evicted) == ["noisy:1"]
        nursery.cancel_scope.cancel()


async def test_users_at_the_limit_of_clients_leave_room_for_peers(operator, tmp_path, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CLIENTS", 1)
    user = load_credentials(operator.file_of("admin"))
    async with lone_broker(tmp_path / "b", credentials=operator.server) as broker, session(broker, user) as first:
        await first.ask(ShowStatus())
        async with session(broker, user) as second, session(broker, operator.server) as peer:
            with pytest.raises(LimitExceeded):
                await second.reply()
            await peer.ask(ShowStatus())


async def test_bytes_after_the_end_of_tls_inside_a_frame_end_the_connection(broker, operator):
    async with session(broker, operator.server) as connection:
        connection.write(frame_prefix((1, tag_of(ShowStatus)), 1_000_000))
        with pytest.raises(ssl.SSLWantReadError):
            connection._tls.unwrap()
        connections.Connection.write(connection, connection._outgoing.read() + bytes(40_000))
        with pytest.raises(ConnectionLost):
            await connection.reply()
    assert await broker.client.admin.topics() == []
