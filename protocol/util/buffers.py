"""Memory for the largest frames and records, which costs more to fault in than to fill."""

import mmap
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.platforms import IS_LINUX

# A smaller buffer is likely to come from memory that the C allocator has used before.
HUGE_BYTES = 6 * MIB
_MADV_POPULATE_WRITE = 23  # Linux's. It leaves the contents alone
_POPULATE_STEP_BYTES = 2 * MIB


class Reserve:
    """One buffer that a thread faults in ahead of its use. In a virtual machine that can take 50 ms for 16 MiB."""

    def __init__(self) -> None:
        self._buffers: deque[mmap.mmap] = deque(maxlen=1)  # whose methods are safe between threads
        self._thread: threading.Thread | None = None

    @property
    def is_filling(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def fill(self, size_bytes: int) -> None:
        if IS_LINUX and not self.is_filling:
            buffer = huge_buffer(size_bytes)
            self._buffers.append(buffer)
            self._thread = threading.Thread(target=_populate, args=(buffer,), name="mqcluster memory", daemon=True)
            self._thread.start()

    def take(self, size_bytes: int) -> mmap.mmap | None:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            return None
        return buffer if len(buffer) >= size_bytes else None


RESERVE = Reserve()


def _populate(buffer: mmap.mmap) -> None:
    """Unlike the buffer's own `madvise`, this lets go of the interpreter. An old kernel refuses, which does no harm."""
    import ctypes

    madvise = ctypes.CDLL(None).madvise
    start = ctypes.c_char.from_buffer(buffer)
    for offset in range(0, len(buffer), _POPULATE_STEP_BYTES):
        size_bytes = ctypes.c_size_t(min(_POPULATE_STEP_BYTES, len(buffer) - offset))
        madvise(ctypes.byref(start, offset), size_bytes, _MADV_POPULATE_WRITE)


def huge_buffer(size_bytes: int) -> mmap.mmap:
    """Return at least this much memory. Unless it was reserved, it is taken only as it is written, in huge pages."""
    if (reserved := RESERVE.take(size_bytes)) is not None:
        return reserved
    buffer = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel was built without them
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def join_buffers(parts: Sequence[Buffer]) -> bytearray | memoryview:
    """Return a writable copy of the parts, one after the other."""
    size_bytes = sum(map(len, parts))
    if size_bytes < HUGE_BYTES:
        return bytearray().join(parts)
    buffer = huge_buffer(size_bytes)
    for part in parts:
        buffer.write(part)
    return memoryview(buffer)[:size_bytes]
