"""The sending end of shipments: what has gone ahead on each link, and leaving that out of the `Append` later."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.buffers import join_buffers
from mqcluster.replication.raft.membership import majority
from mqcluster.replication.raft.messages import (
    NO_SHIPMENT,
    Append,
    DropPieces,
    Network,
    PeerMessage,
    Piece,
    Splice,
)
from mqcluster.replication.shipping.pacer import Pacer

# The most that a follower is asked to keep in memory. It is more than the largest request.
_KEPT_BYTES = 48 * MIB


@dataclass(eq=False)
class Shipment:
    """A command's blob, on its way to the followers."""

    id: int
    blob: memoryview
    even_if_fast: bool = False  # it would hold up a fast link too


@dataclass
class _Shipped:
    """The start of a shipment, which one follower keeps."""

    size_bytes: int = 0
    address: float = math.inf  # of the blob in the log, once it is there


class ShippingLink:
    """Ships over one connection. That delivers in order, so what has been sent is there before the next `Append`."""

    def __init__(self, peer: str, network: Network) -> None:
        self.pacer = Pacer()
        self.shipped: dict[int, _Shipped] = {}  # by shipment id, oldest first
        self._peer = peer
        self._network = network
        self._kept_bytes = 0

    def is_ready_for(self, shipment: Shipment) -> bool:
        """Tell whether a shipment's entry would not hold this link up."""
        shipped = self.shipped.get(shipment.id)
        if self.pacer.is_fast and not shipment.even_if_fast:
            return True
        return shipped is not None and shipped.size_bytes == len(shipment.blob)

    def ship(self, shipments: Iterable[Shipment], now: float) -> None:
        """Send as many pieces as the pacer allows."""
        for shipment in shipments:
            while not self.is_ready_for(shipment):
                if self._kept_bytes >= _KEPT_BYTES or not (room_bytes := self.pacer.room_bytes(now)):
                    return
                shipped = self.shipped.setdefault(shipment.id, _Shipped())
                piece = shipment.blob[shipped.size_bytes : shipped.size_bytes + room_bytes]
                shipped.size_bytes += len(piece)
                self._kept_bytes += len(piece)
                self.pacer.sent(len(piece), now)
                self._network.request(self._peer, Piece(shipment.id), piece)

    def probe_if_due(self, now: float) -> None:
        if size_bytes := self.pacer.take_probe():
            self.pacer.sent(size_bytes, now, is_probe=True)
            self._network.request(self._peer, Piece(NO_SHIPMENT), bytes(size_bytes))

    def placed(self, shipment: Shipment, address: int) -> None:
        if (shipped := self.shipped.get(shipment.id)) is None:
            return
        if self.pacer.is_fast and not shipment.even_if_fast and shipped.size_bytes < len(shipment.blob):
            self._drop(shipment.id)  # sending that part again costs less than copying the rest at both ends
        else:
            shipped.address = address

    def send_append(self, append: Append, records: Buffer) -> None:
        """Send records, less the bytes of them that the follower has."""
        start = append.previous.end
        view = memoryview(records)
        rest = []
        rest_bytes = 0
        offset = 0
        for shipment_id, shipped in list(self.shipped.items()):
            if shipped.address < start:  # the follower has come by that record in another way
                self._drop(shipment_id)
            elif shipped.address < start + len(view):
                blob_offset = int(shipped.address) - start
                rest.append(view[offset:blob_offset])
                rest_bytes += blob_offset - offset
                offset = blob_offset + shipped.size_bytes
                self._forget(shipment_id)
                self._network.request(self._peer, Splice(shipment_id, rest_bytes))
        self._network.request(self._peer, append, join_buffers([*rest, view[offset:]]) if rest else records)

    def drop_all(self) -> None:
        for shipment_id in list(self.shipped):
            self._drop(shipment_id)

    def _drop(self, shipment_id: int) -> None:
        self._forget(shipment_id)
        self._network.request(self._peer, DropPieces(shipment_id))

    def _forget(self, shipment_id: int) -> None:
        self._kept_bytes -= self.shipped.pop(shipment_id).size_bytes


class ShippingLinks:
    """The `Network` that a replica is given. Raft sends and receives whole records, and knows nothing of shipments."""

    def __init__(self, network: Network) -> None:
        self.by_peer: dict[str, ShippingLink] = {}
        self.reply = network.reply
        self._network = network

    def request(self, peer: str, message: PeerMessage, blob: Buffer = b"") -> None:
        link = self.by_peer.get(peer)
        if link is not None and link.shipped and isinstance(message, Append):
            link.send_append(message, blob)
        else:
            self._network.request(peer, message, blob)

    def opened(self, peer: str) -> None:
        self.by_peer[peer] = ShippingLink(peer, self._network)

    def closed(self, peer: str) -> None:
        self.by_peer.pop(peer, None)

    def pinged(self, peer: str, round_trip_s: float, now: float) -> None:
        if (link := self.by_peer.get(peer)) is not None:
            link.pacer.pinged(round_trip_s, now)
            link.probe_if_due(now)

    def round_trip_to_majority_s(self, voters: Collection[str]) -> float:
        """Return the shortest time in which enough of the other voters can answer, or 0 if none is needed or there."""
        round_trips_s = sorted(link.pacer.shortest_s for peer, link in self.by_peer.items() if peer in voters)
        return max(round_trips_s[: majority(len(voters)) - 1], default=0)

    def confirmed(self, peer: str, now: float) -> None:
        if (link := self.by_peer.get(peer)) is not None:
            link.pacer.confirmed(now)
            link.probe_if_due(now)

    def placed(self, shipment: Shipment, address: int) -> None:
        """Note where in the log a shipment's blob has been put."""
        for link in self.by_peer.values():
            link.placed(shipment, address)
