"""Noticing a connection that has stopped carrying bytes, in either direction, without closing.

About once a second, a server sends a heartbeat to each caller that it has heard from or is not reading on purpose.
So a heartbeat shows that both directions work, even while the caller's request is still on its way or held back. A
caller that has had none for a while sends a ping to be heard, and gives the connection up if that brings none.

The caller counts its checks, not seconds, so the time for which its own process stood still is not held against
the server. The server does not judge silence: it cannot tell a lost caller from one that is paused.
"""

import trio

from mqcluster.protocol.net.connection import HEARTBEAT, Connection
from mqcluster.protocol.requests.sessions import Ping
from mqcluster.protocol.util.clock import current_clock

CHECK_PERIOD_S = 1.0
_PING_AFTER_CHECKS = 4
_GIVE_UP_AFTER_CHECKS = 7


def send_heartbeat_if_due(connection: Connection) -> None:
    """The server's side. Call it every `CHECK_PERIOD_S`, and on a ping."""
    arrived_bytes = connection.arrived_bytes()
    if arrived_bytes != connection.acknowledged_bytes or not connection.reading:
        connection.acknowledged_bytes = arrived_bytes
        connection.send(HEARTBEAT)


def is_doubtful(connection: Connection) -> bool:
    """Tell whether a ping has gone unanswered."""
    return connection.missed_checks > _PING_AFTER_CHECKS


async def close_when_silent(connection: Connection) -> None:
    """The caller's side. It runs for as long as the connection is open."""
    while True:
        heartbeats_before = connection.heartbeats
        bytes_before = connection.arrived_bytes()
        # By the wall clock, so that a server hears many callers in one wake-up.
        await trio.sleep(CHECK_PERIOD_S - current_clock().wall() % CHECK_PERIOD_S)
        if connection.closed:
            return
        bytes_came = connection.arrived_bytes() != bytes_before
        # A heartbeat may be waiting behind a frame that comes slowly, or that the caller has not asked for yet.
        held_up = (bytes_came and connection.decoder.inside_frame) or not connection.reading
        if held_up or connection.heartbeats != heartbeats_before:
            connection.missed_checks = 0
        elif connection.is_spare():
            connection.missed_checks = _PING_AFTER_CHECKS - 1  # it is tried as soon as it is needed
        else:
            _note_miss(connection, bytes_came=bytes_came)


def _note_miss(connection: Connection, *, bytes_came: bool) -> None:
    connection.missed_checks += 1
    if connection.missed_checks >= _GIVE_UP_AFTER_CHECKS and not bytes_came:
        connection.on_silence()
        connection.close("the connection fell silent")
    elif connection.missed_checks >= _PING_AFTER_CHECKS:
        connection.send_request(0, Ping())
