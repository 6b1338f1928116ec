import platform
import subprocess
import sys

import pytest

THREADS_ALLOCATE = """
import ctypes, threading
from mqcluster.cli.runtime import allocator

{setup}
together = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (bytearray(10_000), together.wait())) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


def heaps_after(setup):
    program = THREADS_ALLOCATE.format(setup=setup)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return done.stderr.count("Arena ")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_a_servers_threads_share_one_heap():
    assert heaps_after("") > 1
    assert heaps_after("allocator.share_one_heap()") == 1
