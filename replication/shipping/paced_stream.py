"""Pacing a long answer, such as a snapshot, so that it does not fill the queues of a slow link."""

from collections.abc import Callable

import trio

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.net.connection import STALL_TIMEOUT_S, Connection
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.shipping.pacer import Pacer

_CHECK_S = 0.25


class PacedStream:
    """Sends data in pieces, which the other side confirms, until the link has proved to be fast."""

    def __init__(self, connection: Connection, send_piece: Callable[[Buffer], None]) -> None:
        self._connection = connection
        self._send_piece = send_piece
        self._clock = current_clock()
        self._pacer = Pacer()
        self._alarm = Alarm()
        self._moved_at = self._clock.monotonic()  # when a piece last went, or was confirmed
        connection.on_confirmation = self._confirmed

    async def send_ahead(self, data: Buffer) -> Buffer:
        """Send as much as needs pacing, and return the rest, which may go at once."""
        rest = memoryview(data)
        while rest and not self._pacer.is_fast and not self._connection.closed:
            now = self._clock.monotonic()
            if piece := rest[: self._pacer.room_bytes(now)]:
                rest = rest[len(piece) :]
                self._pacer.sent(len(piece), now)
                self._moved_at = now
                self._send_piece(piece)
            elif now > self._moved_at + STALL_TIMEOUT_S:
                self._connection.close(f"the other side read nothing for {STALL_TIMEOUT_S:g} s, so it was cut off")
            else:
                wait_s = self._pacer.next_piece_at - now
                await self._alarm.sleep_until(trio.current_time() + (wait_s if wait_s > 0 else _CHECK_S))
        return rest

    def _confirmed(self) -> None:
        self._moved_at = self._clock.monotonic()
        self._pacer.confirmed(self._moved_at, is_only_measure=True)
        self._alarm.ring_by(0)
