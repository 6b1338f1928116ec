"""Logging that never waits for its reader. Otherwise a full pipe on stderr would freeze a server's event loop."""

import logging
import os
import select
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import ClassVar

from mqcluster.protocol.limits import MIB

MAX_QUEUED_BYTES = MIB
_FLUSH_S = 1.0


class BackgroundHandler(logging.Handler):
    """Hands lines to a thread that writes them to stderr. While too many wait, it drops new ones, and later says so."""

    dropped_lines: ClassVar[int] = 0  # in this process, which has one stderr

    def __init__(self, level: int = logging.NOTSET) -> None:
        super().__init__(level)
        self._changed = threading.Condition()  # it guards the rest, and is never held during a write
        self._queued: list[bytes] = []
        self._unwritten_bytes = 0  # with those that the thread has taken
        self._unsaid_drops = 0
        self._fd = -1
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self.format(record) + "\n"
            if (fd := _stderr_fd()) is not None:
                self._enqueue(fd, line.encode(sys.stderr.encoding, "backslashreplace"))
            elif sys.stderr is not None:
                sys.stderr.write(line)  # a stream in memory
        except Exception:  # noqa: BLE001 - `handleError` would write to stderr, and could wait
            with self._changed:
                self._count_dropped(1)

    def flush(self) -> None:
        """Wait a moment for the lines to be written. `logging` calls this when the program exits."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten_bytes, _FLUSH_S)

    def _enqueue(self, fd: int, line: bytes) -> None:
        with self._changed:
            if self._unwritten_bytes >= MAX_QUEUED_BYTES:
                self._count_dropped(1)
                return
            self._fd = fd
            self._queue(line)
            if self._thread is None or not self._thread.is_alive():  # a forked child has no thread
                self._thread = threading.Thread(target=self._write_forever, name="mqcluster logging", daemon=True)
                self._thread.start()

    def _queue(self, line: bytes) -> None:
        self._queued.append(line)
        self._unwritten_bytes += len(line)
        self._changed.notify_all()

    def _count_dropped(self, lines: int) -> None:
        self._unsaid_drops += lines
        BackgroundHandler.dropped_lines += lines

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued)
                lines = self._queued
                self._queued = []
            written = _write_lines(self._fd, lines)
            with self._changed:
                self._unwritten_bytes -= sum(map(len, lines))
                if written < len(lines):  # stderr is closed or its disk is full, so a notice would be lost too
                    self._count_dropped(len(lines) - written)
                elif self._unsaid_drops:
                    self._queue(self._notice(self._unsaid_drops))
                    self._unsaid_drops = 0
                self._changed.notify_all()

    def _notice(self, lines: int) -> bytes:
        text = f"{lines:,} log lines were dropped, since they could not be written to stderr in time"
        record = logging.LogRecord("mqcluster", logging.WARNING, __file__, 0, text, (), None)
        return f"{self.format(record)}\n".encode()


def _stderr_fd() -> int | None:
    with suppress(AttributeError, OSError, ValueError):
        return sys.stderr.fileno()
    return None


def _write_lines(fd: int, lines: list[bytes]) -> int:
    """Return how many were written. It goes past `sys.stderr`, whose lock a stuck thread would hold at exit."""
    for written, line in enumerate(lines):
        rest = memoryview(line)
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:  # another process that shares the pipe has made it non-blocking
                select.select([], [fd], [])
            except OSError:
                return written
    return len(lines)


class _LastResort(BackgroundHandler):
    """Stands in for `logging.lastResort`, which writes warnings to stderr if the program has set up no handler."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(handler is not self for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        if logging.lastResort is not None:
            super().emit(record)


@cache
def install_last_resort() -> None:
    """For a server inside another program. If that sets up no logging, mqcluster's warnings do not wait for stderr."""
    logging.getLogger("mqcluster").addHandler(_LastResort(logging.WARNING))
