"""Memory for the largest frames and records, which costs more to fault in than to fill."""

import mmap
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import MIB

# A smaller buffer is likely to come from memory that the C allocator has used before.
HUGE_BYTES = 6 * MIB
_HUGE_PAGE_BYTES = 2 * MIB
# At most one buffer that has been faulted in ahead of its use. A deque's methods are safe between threads.
RESERVED: deque[mmap.mmap] = deque(maxlen=1)


def huge_buffer(size_bytes: int) -> mmap.mmap:
    """Return at least this much memory. Unless it was reserved, it is taken only as it is written, in huge pages."""
    with suppress(IndexError):
        if len(reserved := RESERVED.pop()) >= size_bytes:
            return reserved
    return _map_huge_pages(size_bytes)


def huge_page() -> memoryview:
    """Return memory that is in one piece for a device too, if the system has a huge page to give."""
    import ctypes

    buffer = _map_huge_pages(2 * _HUGE_PAGE_BYTES)  # only the part that is written takes memory
    start = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % _HUGE_PAGE_BYTES
    return memoryview(buffer)[start : start + _HUGE_PAGE_BYTES]


def _map_huge_pages(size_bytes: int) -> mmap.mmap:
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
