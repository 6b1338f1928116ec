"""The pacing of pieces, over a model of a link: one queue of unlimited length, a rate and a delay."""

import math
from collections import deque

import pytest

from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import MIB
from mqcluster.replication.shipping.pacer import Pacer


class ModelLink:
    def __init__(self, mbit_per_s, round_trip_s):
        self.bytes_per_s = mbit_per_s * 1e6 / 8
        self.round_trip_s = round_trip_s
        self.now = 0.0
        self.longest_queue_s = 0.0
        self.pacer = Pacer()
        self._idle_at = 0.0
        self._confirmations = deque()
        self.pacer.pinged(round_trip_s, self.now)

    def _send(self, size_bytes, *, is_probe=False):
        self.pacer.sent(size_bytes, self.now, is_probe=is_probe)
        self._idle_at = max(self._idle_at, self.now) + size_bytes / self.bytes_per_s
        self.longest_queue_s = max(self.longest_queue_s, self._idle_at - self.now)
        self._confirmations.append(self._idle_at + self.round_trip_s)

    def _confirm(self):
        self.now = self._confirmations.popleft()
        self.pacer.confirmed(self.now)

    def probe(self):
        while size_bytes := self.pacer.take_probe():
            self._send(size_bytes, is_probe=True)
            self._confirm()

    def ship(self, size_bytes):
        """Return how long it took."""
        start = self.now
        while size_bytes > 0:
            if room_bytes := self.pacer.room_bytes(self.now):
                self._send(room_bytes)
                size_bytes -= room_bytes
                continue
            wake_at = self.pacer.next_piece_at if self.pacer.next_piece_at > self.now else math.inf
            if self._confirmations and self._confirmations[0] <= wake_at:
                self._confirm()
            else:
                self.now = wake_at
        while self._confirmations:
            self._confirm()
        return self.now - start


@pytest.mark.parametrize(("mbit_per_s", "round_trip_s"), [(20, 0.08), (20, 0.0002), (100, 0.0002), (50, 0.02)])
def test_a_slow_link_is_kept_full_and_its_queue_short(mbit_per_s, round_trip_s):
    link = ModelLink(mbit_per_s, round_trip_s)
    link.probe()
    for _ in range(2):  # the second starts from the window of the first
        assert link.ship(16 * MIB) < 1.2 * 16 * MIB / link.bytes_per_s
        link.now += 10
    assert link.longest_queue_s < 0.04
    assert not link.pacer.is_fast


def test_other_traffic_does_not_starve_a_shipment():
    link = ModelLink(100, 0.001)
    link.round_trip_s = 0.2
    assert link.ship(8 * MIB) < 10


def test_a_nearby_link_is_found_fast_by_a_probe_and_a_late_ping_undoes_that():
    link = ModelLink(1000, 0.0002)
    link.probe()
    assert link.pacer.is_fast
    link.pacer.pinged(0.3, link.now)
    assert not link.pacer.is_fast
    link.pacer.pinged(link.round_trip_s, link.now)
    link.probe()
    assert link.pacer.is_fast


def test_a_distant_link_is_found_fast_by_what_it_carries():
    link = ModelLink(10_000, 0.02)
    assert not link.pacer.take_probe()
    link.ship(16 * MIB)
    assert link.pacer.is_fast


def test_a_confirmation_of_nothing_is_refused():
    with pytest.raises(ProtocolError, match="not sent"):
        Pacer().confirmed(0)
