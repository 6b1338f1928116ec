"""The supervisor's end of one worker process: starting it, talking to it, and seeing it end."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import trio

from mqcluster.cli.worker.channel import (
    READ_BYTES,
    Loan,
    NoticeReader,
    ProcessSettings,
    Progress,
    Ready,
    Returned,
    Settled,
    Unfit,
    pack_notice,
)
from mqcluster.protocol.util.tasks import Signal, background

_KEEPER = Path(__file__).with_name("keeper.py")
_SHARED_MEMORY = "/dev/shm"
_PROGRAM = (
    "import json, sys; sys.path[:], *arguments = json.loads(sys.argv.pop()); "
    "from mqcluster.cli.worker.process import main; main(*arguments)"
)
# How long a process that has no job gets to leave its hooks and exit.
_EXIT_S = 5.0


def _nameless_file() -> IO[bytes]:
    """A container may have no temporary folder that can be written, but it has shared memory."""
    return tempfile.TemporaryFile(dir=_SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None)


class Child:
    """One worker process, from its start to its end. `on_change` is called when it becomes ready."""

    def __init__(self, settings: ProcessSettings, on_change: Callable[[], None]) -> None:
        self.pid = 0  # known once it is ready
        self.status: int | None = None  # set once it and all that it started have ended
        self.unfit: Unfit | None = None
        self.was_killed = False  # by the supervisor, so no job is under suspicion
        self.jobs_at_death = 0
        self.late_loans = 0  # those that it should have started by now. While it has any, it gets no more
        self.free_slots = list(range(settings.concurrency))
        self.listeners: dict[int, Callable[[Settled | Returned | None], None]] = {}  # by slot. None is for its end
        self._settings = settings
        self._on_change = on_change
        self._reader = NoticeReader()
        self._unsent = bytearray()
        self._has_unsent = Signal()
        self._patience = trio.CancelScope()

    @property
    def is_ready(self) -> bool:
        return bool(self.pid) and self.status is None and not self._patience.cancel_called

    @property
    def busy_slots(self) -> int:
        return self._settings.concurrency - len(self.free_slots)

    async def run(self) -> None:
        """Start the process, and return when it has ended. A cancellation kills it."""
        with ExitStack() as stack:
            try:
                self._socket, theirs = socket.socketpair()
                stack.enter_context(self._socket)
                self._socket.setblocking(False)
                with theirs:
                    keeper = await self._start(theirs)
            except OSError as error:
                remedy = "Give fewer --processes, or raise the limit that `ulimit` shows."
                self.unfit = Unfit(f"cannot start a worker process: {error.strerror}. {remedy}")
                return
            assert keeper.stdin is not None
            try:
                async with background() as nursery:
                    nursery.start_soon(self._keep_reading)
                    nursery.start_soon(self._keep_writing)
                    with self._patience:
                        await keeper.wait()
            finally:
                with trio.CancelScope(shield=True):
                    await keeper.stdin.aclose()
                    self._note_end(await keeper.wait())

    async def _start(self, theirs: socket.socket) -> trio.Process:
        slots = self._settings.concurrency
        with _nameless_file() as file:
            file.truncate(Progress.size_bytes(slots))
            self.progress = Progress(file.fileno(), slots)
            descriptors = (theirs.fileno(), file.fileno())
            arguments = json.dumps([list(map(str, sys.path)), *descriptors, self._settings])
            worker = [sys.executable, "-P", "-c", _PROGRAM, arguments]
            return await trio.lowlevel.open_process(
                [sys.executable, "-I", "-S", _KEEPER, *worker],
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
                process_group=0,  # so that it survives whatever ends the supervisor's group
            )

    def _note_end(self, status: int) -> None:
        if status < 0 and self.pid:  # the keeper itself was killed
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.read_notices()
        self.status = status
        self.jobs_at_death = sum(self.progress.steps[slot] % 2 for slot in self.listeners)
        for listener in self.listeners.values():
            listener(None)

    def describe_end(self) -> str:
        assert self.status is not None
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-self.status if self.status < 0 else self.status - 128).name}"
        return f"ended with status {self.status}"

    def kill(self) -> None:
        self.was_killed |= self.status is None
        self._patience.cancel()

    def stop(self) -> None:
        """Have a process that has no loans exit."""
        if not self.pid:
            self.kill()
            return
        self._patience.deadline = min(self._patience.deadline, trio.current_time() + _EXIT_S)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    # The socket

    def send(self, loan: Loan) -> None:
        self._unsent += pack_notice(loan)
        self._write()
        if self._unsent:
            self._has_unsent.fire()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # it has ended
            self._unsent.clear()

    async def _keep_writing(self) -> None:
        while True:
            while self._unsent:
                await trio.lowlevel.wait_writable(self._socket)
                self._write()
            await self._has_unsent.wait()

    async def _keep_reading(self) -> None:
        while self.read_notices():
            await trio.lowlevel.wait_readable(self._socket)

    def read_notices(self) -> bool:
        """Act on all that the process has sent so far. Tell whether more may come."""
        while True:
            try:
                data = self._socket.recv(READ_BYTES)
            except BlockingIOError:
                return True
            except OSError:
                return False
            if not data:
                return False
            for notice in self._reader.feed(data):
                if isinstance(notice, Settled | Returned):
                    if (listener := self.listeners.get(notice.slot)) is not None:
                        listener(notice)
                elif isinstance(notice, Ready):
                    self.pid = notice.pid
                    self._on_change()
                elif isinstance(notice, Unfit):
                    self.unfit = notice
