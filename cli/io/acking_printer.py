"""Printing a group's messages, and acknowledging exactly those that have left the process."""

import os
import select
import sys
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate

import trio

from mqcluster.cli.io.bodies import for_stdout, join_lines
from mqcluster.client.json_forms import messages_jsonl
from mqcluster.client.message import Message
from mqcluster.protocol.errors import Error
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.platforms import IS_WINDOWS

# A pipe that is ready takes this much without blocking.
_PIPE_BYTES = 4 * KIB if IS_WINDOWS else select.PIPE_BUF


class Printer:
    """Writes messages to stdout, and acknowledges each once its whole line is written.

    A cancellation never leaves a write under way whose outcome is unknown.
    """

    def __init__(self, *, jsonl: bool) -> None:
        self._jsonl = jsonl
        self._fd = sys.stdout.fileno()
        self._piece_bytes = sys.maxsize if sys.stdout.seekable() and not sys.stdout.isatty() else _PIPE_BYTES
        self._messages: list[Message] = []
        self._data = memoryview(b"")
        self._bounds = [0]  # where each message's line starts, and where the last one ends
        self._written_bytes = self._acknowledged = 0

    async def print(self, messages: list[Message]) -> None:
        lines = (
            messages_jsonl(messages).splitlines() if self._jsonl else for_stdout([message.body for message in messages])
        )
        self._messages = messages
        self._data = memoryview(join_lines(lines))
        self._bounds = [0, *accumulate([len(line) + 1 for line in lines])]
        self._written_bytes = self._acknowledged = 0
        await self._write_through(len(messages))

    async def finish_line(self) -> None:
        """Complete a line that a cancelled `print` has begun."""
        if self._written_bytes > self._bounds[self._acknowledged]:
            await self._write_through(self._acknowledged + 1)

    async def _write_through(self, count: int) -> None:
        """Write until the first `count` messages are out. Each write ends at a line's end if it can."""
        bounds = self._bounds
        while self._acknowledged < count:
            start = self._written_bytes
            limit = min(start + self._piece_bytes, bounds[count])
            line_end = bounds[bisect_right(bounds, limit) - 1]
            await self._write_when_ready(self._data[start : line_end if line_end > start else limit])
            whole = bisect_right(bounds, self._written_bytes) - 1
            for message in self._messages[self._acknowledged : whole]:
                message.ack()
            self._acknowledged = whole

    async def _write_when_ready(self, piece: memoryview) -> None:
        if IS_WINDOWS:  # it can wait only for sockets
            await trio.to_thread.run_sync(self._write, piece)
            return
        if not select.select([], [self._fd], [], 0)[1]:
            await trio.lowlevel.wait_writable(self._fd)
        self._write(piece)

    def _write(self, piece: memoryview) -> None:
        try:
            with suppress(BlockingIOError):  # another process that shares the pipe made it non-blocking
                self._written_bytes += os.write(self._fd, piece)
        except BrokenPipeError:
            raise
        except OSError as error:
            # Any other kind of exception would tell the group that a message has crashed this member.
            raise Error(f"cannot write to stdout ({error.strerror}). What was not written stays unread.") from None
