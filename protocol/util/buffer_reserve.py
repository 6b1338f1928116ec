"""Faults a huge buffer in on a thread, ahead of its use. In a virtual machine that can take 50 ms for 16 MiB."""

import mmap
import threading

from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.buffers import RESERVED, huge_buffer
from mqcluster.protocol.util.platforms import IS_LINUX

_MADV_POPULATE_WRITE = 23  # Linux's. It leaves the contents alone
_POPULATE_STEP_BYTES = 2 * MIB


class Reserve:
    """Prepares the buffer that the next call of `huge_buffer` returns."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    @property
    def is_filling(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def fill(self, size_bytes: int) -> None:
        if IS_LINUX and not self.is_filling:
            buffer = huge_buffer(size_bytes)
            RESERVED.append(buffer)
            self._thread = threading.Thread(target=_populate, args=(buffer,), name="mqcluster memory", daemon=True)
            self._thread.start()


RESERVE = Reserve()


def _populate(buffer: mmap.mmap) -> None:
    """Unlike the buffer's own `madvise`, this lets go of the interpreter. An old kernel refuses, which does no harm."""
    import ctypes

    madvise = ctypes.CDLL(None).madvise
    start = ctypes.c_char.from_buffer(buffer)
    for offset in range(0, len(buffer), _POPULATE_STEP_BYTES):
        size_bytes = ctypes.c_size_t(min(_POPULATE_STEP_BYTES, len(buffer) - offset))
        madvise(ctypes.byref(start, offset), size_bytes, _MADV_POPULATE_WRITE)
