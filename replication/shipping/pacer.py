"""How fast pieces may go over one link without making Raft's own messages wait behind them."""

import math
from collections import deque
from typing import NamedTuple

from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import KIB, MIB

# Pieces may make a round trip longer by this much, or by this share of it if that is more.
_QUEUE_S = 0.015
_QUEUE_SHARE = 0.2
# However long the round trips get, pieces go at this rate if the link can. Other traffic must not starve them.
_LEAST_BYTES_PER_S = 1_000_000
_FIRST_WINDOW_BYTES = 32 * KIB
_PIECE_S = 0.004  # how long one piece occupies the link
_SMALLEST_PIECE_BYTES = 8 * KIB
_CATCH_UP_S = 0.008  # a sender that is woken late may make up for this much
_HEADROOM = 1.25  # pieces are spaced for a higher rate than the window's, so that the window is the limit
_ROUND_TRIPS_KEPT = 240  # a minute's pings

# A link is fast once it has carried this much at this rate. The largest request then holds it up for under 250 ms.
_PROOF_BYTES = 256 * KIB
_FAST_BYTES_PER_S = 80_000_000
_PROOF_S = _PROOF_BYTES / _FAST_BYTES_PER_S
_DOUBT_S = 0.25  # a ping that waits this long in a queue undoes the proof
_FIRST_PROBE_BYTES = 32 * KIB
_FIRST_PROBE_PAUSE_S = 0.125
_LONGEST_PROBE_PAUSE_S = 30.0


class _InFlight(NamedTuple):
    """A piece that has not been confirmed."""

    size_bytes: int
    sent_at: float
    confirmed_bytes: int  # how many the link had delivered by then
    is_probe: bool


class Pacer:
    """Keeps a window of pieces in flight, and sizes it by how much their round trips exceed the link's shortest.

    TCP alone would fill every buffer on the way, which holds seconds on a slow link. The pacer also finds out whether
    the link is so fast that nothing needs to be shipped ahead.
    """

    def __init__(self) -> None:
        self.is_fast = False
        self.next_piece_at = -math.inf
        self._window_bytes: float = _FIRST_WINDOW_BYTES
        self._in_flight: deque[_InFlight] = deque()
        self._in_flight_bytes = 0
        self._confirmed_bytes = 0
        self._held_back_at = -math.inf
        self._pings_s: deque[float] = deque(maxlen=_ROUND_TRIPS_KEPT)
        self.shortest_s = 0.0  # of the recent round trips
        self._latest_s = 0.0  # the round trip of the last piece
        self._probe_bytes = 0  # the size of the probe that is due, if one is
        self._next_probe_at = -math.inf
        self._probe_pause_s = _FIRST_PROBE_PAUSE_S

    @property
    def _target_s(self) -> float:
        """The round trip that pieces aim at."""
        return self.shortest_s + max(_QUEUE_S, self.shortest_s * _QUEUE_SHARE)

    @property
    def _allowed_bytes(self) -> float:
        return max(self._window_bytes, _LEAST_BYTES_PER_S * self._latest_s)

    @property
    def _bytes_per_s(self) -> float:
        return self._allowed_bytes / self._target_s

    def room_bytes(self, now: float) -> int:
        """Return how large a piece may go now. If none may, ask again at `next_piece_at` or after a confirmation."""
        if now < self.next_piece_at or self._in_flight_bytes >= self._allowed_bytes:
            self._held_back_at = now
            return 0
        return min(max(round(self._bytes_per_s * _PIECE_S), _SMALLEST_PIECE_BYTES), MIB)

    def take_probe(self) -> int:
        """Return how many bytes to send now only to time them, or 0."""
        size_bytes = 0 if self._in_flight or self.is_fast else self._probe_bytes
        self._probe_bytes = 0
        return size_bytes

    def sent(self, size_bytes: int, now: float, *, is_probe: bool = False) -> None:
        self._in_flight.append(_InFlight(size_bytes, now, self._confirmed_bytes, is_probe))
        self._in_flight_bytes += size_bytes
        if not is_probe:
            spacing_s = size_bytes / (self._bytes_per_s * _HEADROOM)
            self.next_piece_at = max(self.next_piece_at, now - _CATCH_UP_S) + spacing_s

    def confirmed(self, now: float, *, is_only_measure: bool = False) -> None:
        """The oldest piece in flight has arrived. Without pings, pieces are the only measure of the round trip."""
        if not self._in_flight:
            raise ProtocolError("a member confirmed a piece that it was not sent")
        piece = self._in_flight.popleft()
        self._in_flight_bytes -= piece.size_bytes
        self._confirmed_bytes += piece.size_bytes
        round_trip_s = now - piece.sent_at
        if is_only_measure:
            self.shortest_s = min(self.shortest_s or math.inf, round_trip_s)
        delivered_bytes = self._confirmed_bytes - piece.confirmed_bytes
        if delivered_bytes >= max(_PROOF_BYTES, _FAST_BYTES_PER_S * round_trip_s):
            self.is_fast = True
        if not piece.is_probe:
            self._resize_window(piece, round_trip_s)
        elif piece.size_bytes < _PROOF_BYTES and round_trip_s <= _PROOF_S:
            self._probe_bytes = _PROOF_BYTES  # only now, since that much would hold a slow link up

    def _resize_window(self, piece: _InFlight, round_trip_s: float) -> None:
        """Over one round trip, scale the window by the target over what was measured, but by no more than two."""
        self._latest_s = round_trip_s
        factor = self._target_s / min(max(round_trip_s, self._target_s / 2), self._target_s * 2)
        was_the_limit = self._held_back_at >= piece.sent_at
        if factor < 1 or was_the_limit:
            self._window_bytes = max(self._window_bytes + piece.size_bytes * (factor - 1), _SMALLEST_PIECE_BYTES)

    def pinged(self, round_trip_s: float, now: float) -> None:
        """Note a ping's round trip. A probe falls due if that was short enough for one to succeed."""
        self._pings_s.append(round_trip_s)
        self.shortest_s = min(self._pings_s)
        if self.is_fast and round_trip_s > self.shortest_s + _DOUBT_S:
            self.is_fast = False
            self._next_probe_at = -math.inf
            self._probe_pause_s = _FIRST_PROBE_PAUSE_S
        elif not self.is_fast and round_trip_s <= _PROOF_S and now >= self._next_probe_at:
            self._probe_bytes = _FIRST_PROBE_BYTES
            self._next_probe_at = now + self._probe_pause_s
            self._probe_pause_s = min(2 * self._probe_pause_s, _LONGEST_PROBE_PAUSE_S)
