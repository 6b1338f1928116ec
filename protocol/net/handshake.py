"""How the two ends of a connection prove that they share a secret, and introduce themselves.

    caller:  nonce, the address that it dialled
    server:  nonce
    caller:  a proof for each of its secrets, who it claims to be, its role, its feature level
    server:  proof, its introduction and feature level (or only its own address, if another was dialled)

With credentials, all of it travels inside TLS, after the caller has checked the server's certificate.
The proofs cover the dialled address, so another account's process cannot relay a handshake
from a port of its own to a real broker. Until the server's proof, nothing that it says is believed.
"""

import hmac
import secrets
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio

from mqcluster.protocol import feature_levels
from mqcluster.protocol.auth.credentials import MAX_SECRETS, Claim, Credentials
from mqcluster.protocol.codec import encode
from mqcluster.protocol.errors import AccessDenied, ConnectionLost, ProtocolError, Redirect
from mqcluster.protocol.net import connection as connections
from mqcluster.protocol.net.address import is_loopback, split_address
from mqcluster.protocol.net.connection import Connection, open_connection
from mqcluster.protocol.net.frames import MAX_FRAME_BYTES
from mqcluster.protocol.net.heartbeats import close_when_silent
from mqcluster.protocol.net.tls import TlsConnection
from mqcluster.protocol.requests import check_fields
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
    founders: tuple[tuple[str, str], ...]  # (member id, address)
    applied_index: int  # 0 while the broker has no data to offer


@dataclass(frozen=True)
class Proven:
    claim: Claim
    secret: bytes = field(repr=False)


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


def _send_last(connection: Connection, head: tuple[Any, ...]) -> None:
    """Each side's last frame has its feature level as the blob."""
    connection.send(head, bytes([feature_levels.FEATURE_LEVEL]))


async def _receive(connection: Connection) -> tuple[Any, ...]:
    head, blob = await connection.receive()
    connection.feature_level = blob[0] if blob else 0
    return head


async def _reply(connection: Connection, *types: type) -> tuple[Any, ...]:
    head = await _receive(connection)
    if len(head) == 3 and type(head[1]) is tuple and head[0] == 0:
        # Anyone may be listening there, so it picks neither the caller's error nor what a terminal does.
        name, text = check_fields(head[1], (str, str))
        kind = AccessDenied if name == AccessDenied.__name__ else ProtocolError
        raise kind(text if text.isprintable() else repr(text))
    return check_fields(head, types)


@asynccontextmanager
async def connect_to(
    address: str, credentials: Credentials, caller: Caller = CLIENT
) -> AsyncIterator[tuple[Connection, Introduction]]:
    login = credentials.current()
    if login.tls is None and not is_loopback(address):
        raise AccessDenied(
            f"{address} is not a loopback address, so nothing is sent there without TLS. "
            "Give a user's file with --credentials or MQCLUSTER_CREDENTIALS."
        )
    deadline = trio.current_time() + HANDSHAKE_TIMEOUT_S
    silent = ConnectionLost(f"no answer within {HANDSHAKE_TIMEOUT_S:g} s")
    with trio.move_on_at(deadline) as dialling:
        sock = await connections.dial(address)
    if dialling.cancelled_caught:
        raise silent
    host = split_address(address)[0]
    async with open_connection(TlsConnection(sock, login.tls, host) if login.tls else Connection(sock)) as connection:
        with trio.move_on_at(deadline) as greeting:
            mine = secrets.token_bytes(_NONCE_BYTES)
            connection.send((mine, address))
            (theirs,) = await _reply(connection, bytes)
            transcript = (mine, theirs, address, *login.claim, *caller)
            proofs = [_proof(key, "caller", *transcript) for key in login.secrets]
            _send_last(connection, (proofs, *login.claim, *caller))
            proof, introduction = await _reply(connection, bytes, tuple)
        if greeting.cancelled_caught:
            raise silent
        elsewhere = check_fields(introduction, (str,)) if len(introduction) == 1 else ()
        if _secret_behind([proof], login.secrets, "server", *transcript, *elsewhere) is None:
            raise AccessDenied(f"{address} does not hold the secret in {credentials.source}. Check the address.")
        if elsewhere:
            raise Redirect(*elsewhere)
        connection.decoder.limit_bytes = MAX_FRAME_BYTES
        connection.takes_heartbeats = True
        async with background() as nursery:
            if caller == CLIENT:  # Raft links are watched more closely, by their owner
                nursery.start_soon(close_when_silent, connection)
            yield connection, Introduction(*introduction)


async def admit_caller(
    connection: Connection,
    secrets_of: Callable[[Claim], Collection[bytes]],
    own_addresses: Collection[str],
    introduce: Callable[[], Introduction],
) -> tuple[Caller, Proven]:
    with trio.move_on_after(HANDSHAKE_TIMEOUT_S):
        theirs, address = check_fields((await connection.receive())[0], (bytes, str))
        mine = secrets.token_bytes(_NONCE_BYTES)
        connection.send((mine,))
        proofs, *fields = check_fields(await _receive(connection), (tuple, str, bool, str, str))
        check_fields(proofs, (bytes,) * min(len(proofs), MAX_SECRETS))
        claim, caller, transcript = Claim(*fields[:2]), Caller(*fields[2:]), (theirs, mine, address, *fields)
        if (secret := _secret_behind(proofs, secrets_of(claim), "caller", *transcript)) is None:
            raise _denied(connection, claim)
        if claim.user and caller != CLIENT:
            raise AccessDenied(f"{claim.user!r} is a user, not a broker. Give brokers the servers' folder.")
        introduction = introduce()
        if address not in own_addresses:
            elsewhere = (introduction.address,)
            connection.send((_proof(secret, "server", *transcript, *elsewhere), elsewhere))
            raise Redirect(*elsewhere)
        _send_last(connection, (_proof(secret, "server", *transcript), tuple(introduction)))
        connection.decoder.limit_bytes = MAX_FRAME_BYTES
        connection.dialled_address = address
        return caller, Proven(claim, secret)
    raise ProtocolError(f"the handshake did not finish within {HANDSHAKE_TIMEOUT_S:g} s")
