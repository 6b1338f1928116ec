"""Anonymous resident memory, which leaves out the page cache that the kernel can take back."""

import re
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from benchmarks.bench import MB
from mqcluster.protocol.util.tasks import background

_SAMPLE_S = 0.02


def memory_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+) kB", status)[1]) * 1024 / MB


def largest_mb(group):
    return max(map(memory_mb, group.processes.values()))


@asynccontextmanager
async def peaks_mb(group):
    """Yield {address: its highest memory}, which is sampled until the block ends."""
    peaks = {}

    def sample():
        for address, process in group.processes.items():
            peaks[address] = max(peaks.get(address, 0), memory_mb(process))

    async def keep_sampling():
        while True:
            sample()
            await trio.sleep(_SAMPLE_S)

    async with background() as nursery:
        nursery.start_soon(keep_sampling)
        yield peaks
        sample()
