"""Three writers on one disk, each syncing every write, as three brokers do."""

import itertools
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import MB, during
from mqcluster.protocol.limits import MIB
from mqcluster.storage.segments import SEGMENT_BYTES

_WRITERS = 3


def _write(prefix, block, flags, seconds):
    """Return the MB/s of one writer. Threads will do, since each call releases the interpreter's lock."""
    start = time.perf_counter()
    fd = None
    for address in during(seconds, itertools.count(0, len(block))):
        if address % SEGMENT_BYTES == 0:
            if fd is not None:
                os.close(fd)
            fd = os.open(f"{prefix}-{address}", os.O_WRONLY | os.O_CREAT | flags)
            os.posix_fallocate(fd, 0, SEGMENT_BYTES)
        os.pwrite(fd, block, address % SEGMENT_BYTES)
        os.fdatasync(fd)
    os.close(fd)
    return (address + len(block)) / MB / (time.perf_counter() - start)


def three_writers(bench):
    results = {}
    for size_mib, (way, flags) in itertools.product((1, 4), {"buffered": 0, "direct": os.O_DIRECT}.items()):
        block = mmap.mmap(-1, size_mib * MIB)  # it starts on a page, as a direct write needs
        block.write(os.urandom(len(block)))
        with bench.scratch() as root, ThreadPoolExecutor(_WRITERS) as pool:
            writers = [pool.submit(_write, root / str(n), block, flags, bench.seconds(0.5)) for n in range(_WRITERS)]
            results[f"{size_mib} MiB {way} writes"] = sum(writer.result() for writer in writers) / _WRITERS
    return results
