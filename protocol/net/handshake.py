"""How the two ends of a connection prove that they share a secret, and introduce themselves.

    caller:  nonce, the address that it dialled
    server:  nonce
    caller:  a proof for each of its secrets, who it claims to be, its role, its feature level
    server:  proof, its introduction and feature level (or only its own address, if another was dialled)

With credentials, all of it travels inside TLS, after the caller has checked the server's certificate.
The proofs cover the feature levels and the dialled address, so another account's process cannot relay a handshake
from a port of its own to a real broker. Until the server's proof, nothing that it says is believed.
Through a port forward that it trusts, the caller gives the address of the server behind it. See `forwards.py`.
"""

import hmac
import secrets
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, TypeVar

import trio
from msgspec import Meta

from mqcluster.protocol import feature_levels
from mqcluster.protocol.auth.credentials import MAX_SECRETS, Claim, Credentials
from mqcluster.protocol.codec import encode
from mqcluster.protocol.errors import AccessDenied, ConnectionLost, PackedError, ProtocolError, Redirect
from mqcluster.protocol.net import connection as connections
from mqcluster.protocol.net.address import is_loopback, split_address
from mqcluster.protocol.net.connection import Connection, open_connection
from mqcluster.protocol.net.frames import MAX_FRAME_BYTES
from mqcluster.protocol.net.heartbeats import close_when_silent
from mqcluster.protocol.net.tls import TlsConnection
from mqcluster.protocol.schema import Struct, UInt63, from_plain, to_plain
from mqcluster.protocol.util.tasks import background

HANDSHAKE_TIMEOUT_S = 5.0
_NONCE_BYTES = 16


class Caller(NamedTuple):
    """Who dials. Only a broker opening its Raft link gives a group and a member."""

    group_id: str = ""
    member_id: str = ""


CLIENT = Caller()


class Introduction(NamedTuple):
    """Who answers."""

    address: str
    member_id: str
    group_name: str
    group_id: str  # empty until the broker belongs to a group
    peers: tuple[str, ...]
    initial_members: tuple[tuple[str, str], ...]  # the (member id, address) of each broker that bootstrapped the group
    applied_index: int  # 0 while the broker has no data to offer


@dataclass(frozen=True)
class Proven:
    """Who a caller has proved to be, and with which secret."""

    claim: Claim
    secret: bytes = field(repr=False)


class Hello(Struct):
    """The caller's first frame."""

    nonce: bytes
    dialled_address: str


class Challenge(Struct):
    """The server's first frame."""

    nonce: bytes


class CallerProof(Struct):
    """The caller's last frame: a proof for each of its secrets, its `Claim`, and its `Caller`."""

    proofs: Annotated[tuple[bytes, ...], Meta(max_length=MAX_SECRETS)]
    user: str
    by_peer: bool
    group_id: str
    member_id: str
    level: UInt63  # its feature level


class ServerProof(Struct):
    """The server's last frame."""

    proof: bytes
    level: UInt63  # its feature level
    redirect: str | None  # the server's own address, if another was dialled
    introduction: Introduction | None  # None with a redirect


_Frame = TypeVar("_Frame", bound=Struct)


def _proof(secret: bytes, side: str, *transcript: Any) -> bytes:
    return hmac.digest(secret, encode((side, *transcript)), "sha256")


def _secret_behind(proofs: Collection[bytes], known: Collection[bytes], side: str, *transcript: Any) -> bytes | None:
    for secret in known:
        expected = _proof(secret, side, *transcript)
        if any(hmac.compare_digest(proof, expected) for proof in proofs):
            return secret
    return None


def _denied(connection: Connection, claim: Claim) -> AccessDenied:
    if claim.user:
        return AccessDenied(
            f"user {claim.user!r:.70} is unknown here, or has another secret. Ask an operator for new credentials."
        )
    if isinstance(connection, TlsConnection):
        return AccessDenied("the two sides hold different peer secrets. Give every server the same folder.")
    return AccessDenied(
        "the two sides hold different secrets. Run both as the same user, with the same XDG_CONFIG_HOME; "
        "the secret is mqcluster/secret in that folder (by default ~/.config)."
    )


def _check_loopback(address: str) -> None:
    if not is_loopback(address):
        raise AccessDenied(
            f"{address} is not a loopback address, so nothing is sent there without TLS. "
            "Give a user's file with --credentials or MQCLUSTER_CREDENTIALS."
        )


def _send(connection: Connection, frame: Struct) -> None:
    connection.send(tuple(to_plain(frame)))


async def _receive(connection: Connection) -> tuple[Any, ...]:
    head, _ = await connection.receive()
    return head


async def _receive_from_server(connection: Connection, declaration: type[_Frame]) -> _Frame:
    """Return the server's next frame, or raise its refusal."""
    head = await _receive(connection)
    match head:
        case (0, tuple(packed), _, *_):
            # Anyone may be listening there, so it picks neither the caller's error nor what a terminal does.
            error = from_plain(packed, PackedError)
            kind = AccessDenied if error.name == AccessDenied.__name__ else ProtocolError
            raise kind(error.text if error.text.isprintable() else repr(error.text))
    return from_plain(head, declaration)


@asynccontextmanager
async def connect_to(
    address: str, credentials: Credentials, caller: Caller = CLIENT
) -> AsyncIterator[tuple[Connection, Introduction]]:
    """Dial a server and shake hands with it. The connection lasts for the block."""
    login = credentials.current()
    forwards = credentials.forwards
    if login.tls is None:
        _check_loopback(address)
        if forwards is not None:
            _check_loopback(forwards.to(address) or address)
    deadline = trio.current_time() + HANDSHAKE_TIMEOUT_S
    silent = ConnectionLost(f"no answer within {HANDSHAKE_TIMEOUT_S:g} s")
    with trio.move_on_at(deadline) as dialling:
        sock = await (connections.dial(address) if forwards is None else forwards.dial(address))
    if dialling.cancelled_caught:
        raise silent
    host = split_address(address)[0]
    async with open_connection(TlsConnection(sock, login.tls, host) if login.tls else Connection(sock)) as connection:
        with trio.move_on_at(deadline) as greeting:
            level = feature_levels.FEATURE_LEVEL
            hello = Hello(secrets.token_bytes(_NONCE_BYTES), address)
            _send(connection, hello)
            challenge = await _receive_from_server(connection, Challenge)
            transcript = (hello.nonce, challenge.nonce, address, *login.claim, *caller, level)
            proofs = tuple(_proof(key, "caller", *transcript) for key in login.secrets)
            _send(connection, CallerProof(proofs, *login.claim, *caller, level))
            answer = await _receive_from_server(connection, ServerProof)
        if greeting.cancelled_caught:
            raise silent
        server_transcript = (*transcript, answer.level, answer.redirect)
        if _secret_behind([answer.proof], login.secrets, "server", *server_transcript) is None:
            raise AccessDenied(f"{address} does not hold the secret in {credentials.source}. Check the address.")
        if answer.redirect is not None:
            raise Redirect(answer.redirect)
        if (introduction := answer.introduction) is None:
            raise ProtocolError(f"{address} neither introduced itself nor named another address")
        connection.feature_level = answer.level
        connection.decoder.limit_bytes = MAX_FRAME_BYTES
        connection.takes_heartbeats = True
        async with background() as nursery:
            if caller == CLIENT:  # Raft links are watched more closely, by their owner
                nursery.start_soon(close_when_silent, connection)
            yield connection, introduction


async def admit_caller(
    connection: Connection,
    secrets_of: Callable[[Claim], Collection[bytes]],
    own_addresses: Collection[str],
    introduce: Callable[[], Introduction],
) -> tuple[Caller, Proven]:
    """The server's side of the handshake."""
    with trio.move_on_after(HANDSHAKE_TIMEOUT_S):
        hello = from_plain(await _receive(connection), Hello)
        address = hello.dialled_address
        challenge = Challenge(secrets.token_bytes(_NONCE_BYTES))
        _send(connection, challenge)
        offered = from_plain(await _receive(connection), CallerProof)
        claim = Claim(offered.user, offered.by_peer)
        caller = Caller(offered.group_id, offered.member_id)
        transcript = (hello.nonce, challenge.nonce, address, *claim, *caller, offered.level)
        if (secret := _secret_behind(offered.proofs, secrets_of(claim), "caller", *transcript)) is None:
            raise _denied(connection, claim)
        if claim.user and caller != CLIENT:
            raise AccessDenied(f"{claim.user!r} is a user, not a broker. Give brokers the servers' folder.")
        introduction = introduce()
        level = feature_levels.FEATURE_LEVEL
        redirect = None if address in own_addresses else introduction.address
        proof = _proof(secret, "server", *transcript, level, redirect)
        if redirect is not None:
            _send(connection, ServerProof(proof, level, redirect, introduction=None))
            raise Redirect(redirect)
        _send(connection, ServerProof(proof, level, redirect=None, introduction=introduction))
        connection.feature_level = offered.level
        connection.decoder.limit_bytes = MAX_FRAME_BYTES
        connection.dialled_address = address
        return caller, Proven(claim, secret)
    raise ProtocolError(f"the handshake did not finish within {HANDSHAKE_TIMEOUT_S:g} s")
