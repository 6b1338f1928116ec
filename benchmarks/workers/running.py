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
EMPTY_JOBS = 1_000_000
_LOG = "worker.log"
_POLL_S = 0.005
_STALL_S = 120


class Worker:
    """A worker command that is running, and the record that its jobs write."""

    def __init__(self, process, folder):
        self.record = folder / RECORD
        self._process = process
        self._log = folder / _LOG

    def wait_for_jobs(self, count, counter=lambda record: record.stat().st_size):
        """Return how many jobs are done, once that is at least `count`."""
        give_up_at = time.monotonic() + _STALL_S
        while (done := counter(self.record)) < count:
            if time.monotonic() > give_up_at or self._process.poll():
                log = self._log.read_text()[-1500:]
                raise BenchError(f"only {done} of {count} jobs were done. The worker's log ends:\n{log}")
            time.sleep(_POLL_S)
        return done

    def backlog_rate(self, count):
        """Return the empty jobs a second, leaving out the first fifth, during which the processes start."""
        done_before = self.wait_for_jobs(count // 5 + 1)
        start = time.monotonic()
        if (done := self.wait_for_jobs(count)) != count:
            raise BenchError(f"{done} jobs were done, of {count}")
        return (done - done_before) / max(time.monotonic() - start, _POLL_S)


@contextmanager
def running_worker(bench, *arguments, **variables):
    """Run `python -m ARGUMENTS` in a new folder, and kill all its processes at the end of the block."""
    with bench.scratch() as folder:
        (folder / RECORD).write_bytes(b"")
        with (folder / _LOG).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield Worker(process, folder)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
