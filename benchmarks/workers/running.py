"""Running a worker command, and timing the jobs that it does."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.bench import BenchError
from benchmarks.workers.handlers import RECORD

PROCESSES = 8
_POLL_S = 0.005
_STALL_S = 120


@contextmanager
def worker_command(folder, *arguments, **variables):
    """Run `python -m ARGUMENTS` in the folder, and kill all its processes at the end of the block."""
    (folder / RECORD).write_bytes(b"")
    with (folder / "worker.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_jobs(folder, count, counter=lambda record: record.stat().st_size):
    """Return the time, and how many jobs were done, once that is at least `count`."""
    give_up_at = time.monotonic() + _STALL_S
    while (done := counter(folder / RECORD)) < count:
        if time.monotonic() > give_up_at:
            log = (folder / "worker.log").read_text()[-1500:]
            raise BenchError(f"only {done} of {count} jobs were done. The worker's log ends:\n{log}")
        time.sleep(_POLL_S)
    return time.monotonic(), done


def backlog_rate(folder, count):
    """Return the empty jobs a second, leaving out the first fifth, during which the processes start."""
    start, done_before = wait_for_jobs(folder, count // 5 + 1)
    end, done = wait_for_jobs(folder, count)
    if done != count:
        raise BenchError(f"{done} jobs were done, of {count}")
    return (done - done_before) / max(end - start, _POLL_S)
