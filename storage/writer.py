"""The thread that writes and syncs the commit log, so that a slow disk never stops the event loop."""

import queue
import threading
from collections.abc import Callable

import trio

from mqcluster.protocol.errors import BrokerFailed
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.histogram import Histogram
from mqcluster.storage.disk import NoSpace
from mqcluster.storage.log import CommitLog, Round
from mqcluster.storage.space import SPACE_POLL_S, can_start_segment, report_full


class LogWriter:
    """Performs one round at a time on its thread, and hands each back when it is synced."""

    def __init__(self, log: CommitLog, on_done: Callable[[], None]) -> None:
        self.sync_time = Histogram()
        self._clock = current_clock()
        self._log = log
        self._on_done = on_done
        self._rounds: queue.SimpleQueue[Round | None] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[Round] = queue.SimpleQueue()
        self._wake_wanted = False
        self._token = trio.lowlevel.current_trio_token()
        self._stopping = threading.Event()
        self._failed = trio.Event()
        self._failure: Exception | None = None

    def submit(self, work: Round) -> None:
        self._wake_wanted = False
        self._rounds.put(work)

    def collect(self, wait_s: float = 0) -> Round | None:
        """Return the submitted round if it is done, blocking for at most `wait_s`."""
        try:
            return self._finished.get(timeout=wait_s) if wait_s or self._finished.qsize() else None
        except queue.Empty:
            return None

    def wake_when_done(self) -> None:
        """Have `on_done` called once the round can be collected. Waking trio costs more than a fast sync."""
        if not self._wake_wanted:
            self._wake_wanted = True
            if self._finished.qsize():
                self._token.run_sync_soon(self._wake)

    async def run(self) -> None:
        """Write until cancelled, or raise the first failure."""
        thread = threading.Thread(target=self._work, name="mqcluster log writer", daemon=True)
        thread.start()
        try:
            await self._failed.wait()
        finally:
            self._stopping.set()
            self._rounds.put(None)
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(thread.join)
            if self._failure is not None:  # also over a cancellation, or the stop would pass for a clean one
                raise self._failure

    def _work(self) -> None:
        try:
            while (work := self._rounds.get()) is not None and self._perform(work):
                self._finished.put(work)
                del work  # or its records would stay in memory until the next round
                if self._wake_wanted:
                    self._token.run_sync_soon(self._wake)
        except OSError as error:
            # After a failed fsync the kernel may have dropped the data, and a second one would not say so.
            failure = BrokerFailed(
                f"cannot write the log in {self._log.segments.disk.path}: {error.strerror}. The broker stopped "
                "without acknowledging the write. Check the disk, and start the broker again."
            )
            self._token.run_sync_soon(self._fail, failure)
        except Exception as error:  # noqa: BLE001 - raised again by `run`
            self._token.run_sync_soon(self._fail, error)

    def _perform(self, work: Round) -> bool:
        """Write a round, once the disk has space for it. Return False if the writer is stopped first."""
        if self._try_to_perform(work):
            return True
        report_full(self._log.segments.disk)
        while not self._stopping.wait(SPACE_POLL_S):
            if self._try_to_perform(work):
                return True
        return False

    def _try_to_perform(self, work: Round) -> bool:
        segments = self._log.segments
        if segments.needs_new_file(work.address, work.last.end - work.address) and not can_start_segment(segments):
            return False
        began_at = self._clock.monotonic()
        try:
            self._log.perform(work)
        except NoSpace:  # a quota, or another program took the space
            segments.close()  # the file is allocated when it is opened
            return False
        self.sync_time.observe(self._clock.monotonic() - began_at)
        return True

    def _wake(self) -> None:
        # Trio runs this outside any task, where an exception would end the host's whole event loop.
        if not self._stopping.is_set() and self._failure is None:
            try:
                self._on_done()
            except Exception as error:  # noqa: BLE001 - raised again by `run`
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._failed.set()
