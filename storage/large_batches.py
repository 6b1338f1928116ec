"""The large batches that were read lately, so that taking a few messages from one does not decode it all again."""

import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.unpacking import BatchChunks, Unpacked, is_large
from mqcluster.storage.queues import Extent

_KEPT_BYTES = 48 * MIB
# Where its chunks lie takes a thousandth of a batch's size, and nearly all of the time. So that is kept for longer.
_KEPT_CHUNK_LISTS = 128


class LargeBatches:
    """A cache by place in the log, whose bytes never change once they are applied. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batches: OrderedDict[Extent, Unpacked] = OrderedDict()  # the one that was used last comes last
        self._chunks: OrderedDict[Extent, BatchChunks] = OrderedDict()
        self._turns: WeakValueDictionary[Extent, threading.Semaphore] = WeakValueDictionary()

    def find(self, extent: Extent) -> Unpacked | None:
        with self._lock:
            if (batch := self._batches.get(extent)) is not None:
                self._batches.move_to_end(extent)
            return batch

    def unpack(self, extent: Extent, payload: Buffer, columns_bytes: int, first_id: int) -> Unpacked:
        """Unpack any batch, and keep it if it is large."""
        if not is_large(expanded_size(payload, columns_bytes), columns_bytes):
            return Unpacked(payload, columns_bytes, first_id)
        with self._lock:
            turn = self._turns.setdefault(extent, threading.Semaphore())
        with turn:  # many groups may come to it at once, and one finds its chunks for all
            if (batch := self.find(extent)) is None:
                batch = Unpacked(payload, columns_bytes, first_id, self._chunks.get(extent))
                self._keep(extent, batch)
            return batch

    def _keep(self, extent: Extent, batch: Unpacked) -> None:
        assert batch.chunks is not None
        with self._lock:
            self._batches[extent] = batch
            self._chunks[extent] = batch.chunks
            self._chunks.move_to_end(extent)
            if len(self._chunks) > _KEPT_CHUNK_LISTS:
                self._chunks.popitem(last=False)
            while sum(expanded_size(each.payload, each.columns_bytes) for each in self._batches.values()) > _KEPT_BYTES:
                self._batches.popitem(last=False)
