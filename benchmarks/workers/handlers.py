"""Jobs that leave a record in a file of their working directory."""

import os
import time
from functools import cache

RECORD = "jobs.done"


@cache
def _record():
    return os.open(RECORD, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def empty(_message=None):
    """The file's size is the count of jobs."""
    os.write(_record(), b".")


def sleep(message):
    start = time.monotonic()
    time.sleep(float(message.body))
    os.write(_record(), f"{start} {time.monotonic()}\n".encode())
