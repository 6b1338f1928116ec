"""The receiving end of shipments: keeping their pieces, and putting them back into the records that they came from."""

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.net.frames import MAX_FRAME_BYTES
from mqcluster.protocol.util.buffer_reserve import RESERVE
from mqcluster.protocol.util.buffers import join_buffers
from mqcluster.replication.raft.messages import NO_SHIPMENT, DropPieces, ExpectHuge, ShipmentMessage, Splice


class Assembler:
    """Keeps the pieces that came over one connection. They are only in memory, and promise nothing.

    A mistake here cannot reach the log, since the follower checks each record's checksum afterwards.
    """

    def __init__(self) -> None:
        self.splices: list[Splice] = []  # for the next `Append`
        self._pieces: dict[int, list[Buffer]] = {}  # by shipment id

    def take(self, message: ShipmentMessage, blob: Buffer) -> None:
        if isinstance(message, Splice):
            self.splices.append(message)
        elif isinstance(message, DropPieces):
            self._pieces.pop(message.shipment_id, None)
        elif isinstance(message, ExpectHuge):
            RESERVE.fill(min(message.size_bytes, MAX_FRAME_BYTES))
        elif message.shipment_id != NO_SHIPMENT:
            self._pieces.setdefault(message.shipment_id, []).append(blob)

    def whole_records(self, rest: memoryview) -> memoryview:
        """Return the records of the `Append` that came with `rest`."""
        parts: list[Buffer] = []
        offset = 0
        for splice in self.splices:
            if splice.shipment_id not in self._pieces:
                raise ProtocolError("a replicated entry refers to pieces that did not come")
            parts.append(rest[offset : splice.offset])
            parts += self._pieces.pop(splice.shipment_id)
            offset = splice.offset
        self.splices.clear()
        return memoryview(join_buffers([*parts, rest[offset:]]))
