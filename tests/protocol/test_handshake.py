"""The handshake, with a real broker on one side or the other."""

from contextlib import asynccontextmanager, suppress

import pytest
import trio
from support import relay_to, serving

import mqcluster
from mqcluster.protocol.auth.credentials import local_credentials
from mqcluster.protocol.errors import AccessDenied, ConnectionLost, ProtocolError, Redirect
from mqcluster.protocol.feature_levels import FEATURE_LEVEL
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.net import handshake
from mqcluster.protocol.net.connection import Connection, dial, open_connection
from mqcluster.protocol.net.frames import PREAMBLE, frame_prefix
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.brokers import ShowStatus
from mqcluster.protocol.requests.topics import EnsureTopic
from mqcluster.protocol.schema import to_plain


async def shake_hands(address):
    async with connect_to(address, local_credentials()) as (_, introduction):
        return introduction


async def create_topic_unchecked(connection):
    """Send a request without the client's own check of the handshake, and wait for the reply."""
    connection.send((1, *to_plain(EnsureTopic("t", Layout(1, (("default", 4),))))))
    await connection.reply()


def stranger(*heads):
    """Listen, and say `heads` to whoever calls, without knowing the secret."""

    async def answer(stream):
        with suppress(trio.BrokenResourceError):
            await stream.send_all(PREAMBLE + b"".join(frame_prefix(head, 0) for head in heads))
            async for _ in stream:
                pass

    return serving(answer)


@asynccontextmanager
async def unproven(address):
    async with open_connection(Connection(await dial(address))) as connection:
        yield connection


async def test_another_secret_is_refused_at_once_and_logged(broker, tmp_path, monkeypatch, caplog):
    assert (await shake_hands(broker.address)).address == broker.address
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    with pytest.raises(AccessDenied, match=r"different secrets.*XDG_CONFIG_HOME"):
        async with mqcluster.connect(broker.address):
            pass
    assert "different secrets" in caplog.text


async def test_no_request_is_read_before_the_proof(broker):
    async with unproven(broker.address) as connection:
        with pytest.raises(ProtocolError):
            await create_topic_unchecked(connection)
    async with unproven(broker.address) as connection:
        connection.send((bytes(16), broker.address))
        await connection.receive()
        connection.send(((b"",), "", True, "", "", FEATURE_LEVEL))
        with pytest.raises(AccessDenied):
            await create_topic_unchecked(connection)
    assert await broker.client.admin.topics() == []


async def test_a_caller_that_says_nothing_is_dropped(broker, client, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 0.05)
    async with unproven(broker.address) as connection:
        with pytest.raises(ProtocolError, match="did not finish"):
            await connection.reply()


async def test_a_listener_that_says_nothing_is_given_up(monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT_S", 0.05)
    async with stranger() as address:
        with pytest.raises(ConnectionLost, match="no answer"):
            await shake_hands(address)


async def test_a_relayed_handshake_opens_no_session_and_the_client_goes_to_the_broker_itself(broker):
    async with relay_to(broker.address) as relay:
        with pytest.raises(Redirect, match=broker.address):
            await shake_hands(relay.address)
        async with mqcluster.connect(relay.address) as client:
            relay.lose_requests = True
            assert (await client.send("t", b"")).offset == 0


@pytest.mark.parametrize(
    ("redirect", "introduction"), [("127.0.0.1:1", None), (None, ("a", "m", "default", "g", (), (), 1))]
)
async def test_a_listener_without_the_secret_is_not_believed(redirect, introduction):
    async with stranger((bytes(16),), (bytes(32), FEATURE_LEVEL, redirect, introduction)) as address:
        with pytest.raises(AccessDenied, match="does not hold the secret"):
            await shake_hands(address)


@pytest.mark.parametrize("kind", ["Damaged", "BrokerFailed", "UnknownOutcome", "Redirect", "Unheard"])
async def test_a_listener_without_the_secret_cannot_choose_the_callers_error(kind):
    """A broker that dialled it would take `Damaged` for damage to its own data."""
    async with stranger((0, (kind, "\x1b[2Jtext"), None)) as address:
        with pytest.raises(ProtocolError, match="text") as refusal:
            await shake_hands(address)
    assert str(refusal.value).isprintable()


async def test_the_handshake_and_the_replies_can_gain_fields(broker, monkeypatch):
    def send_with_more(connection, head, blob=b"", send=Connection.send):
        send(connection, head and (*head, "new"), blob)

    def send_request_as_it_is(connection, request_id, request, send=Connection.send):
        send(connection, (request_id, *to_plain(request)))

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "send", send_with_more)
        patch.setattr(Connection, "send_request", send_request_as_it_is)
        async with connect_to(broker.address, local_credentials()) as (connection, _):
            assert (await connection.ask(ShowStatus())).members[0].address == broker.address
