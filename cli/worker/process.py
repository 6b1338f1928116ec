"""A worker process: it loads the handler, and runs each loan on a thread, an asyncio task or a trio task."""

import asyncio
import inspect
import os
import signal
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

import trio

from mqcluster.cli.io.logs import start_logging
from mqcluster.cli.worker.channel import (
    READ_BYTES,
    Loan,
    Notice,
    NoticeReader,
    ProcessSettings,
    Progress,
    Ready,
    Returned,
    Settled,
    Unfit,
    pack_notice,
)
from mqcluster.cli.worker.hooks import Handler, process_hooks, tracing_hooks, with_message_hooks
from mqcluster.cli.worker.lent_messages import BorrowedBatch
from mqcluster.cli.worker.user_code import is_async, load_handler, wants_client
from mqcluster.client import client as core
from mqcluster.client.bridge import aio, blocking
from mqcluster.client.consumer.handler_loop import NOT_AWAITED, fail_attempt
from mqcluster.client.message import Message, Nack
from mqcluster.protocol.errors import Error, InvalidRequest, Unavailable
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import background


def main(socket_descriptor: int, progress_descriptor: int, fields: list[Any]) -> None:
    settings = ProcessSettings(*fields)
    progress = Progress(progress_descriptor, settings.concurrency)
    os.close(progress_descriptor)
    os.set_inheritable(socket_descriptor, False)
    _take_signals(progress)
    start_logging(settings.log_level, settings.log_format)
    process = WorkerProcess(settings, socket.socket(fileno=socket_descriptor), progress)
    try:
        with process_hooks(settings.hooks) as all_hooks:
            process.serve(load_handler(settings.handler), all_hooks)
    except Error as error:
        process.give_up(error)


def _take_signals(progress: Progress) -> None:
    """The supervisor decides when this process ends. What a handler starts gets the usual behaviour."""
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: progress.ask_to_stop())
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # It is not in a terminal's foreground, where writing could otherwise stop it, and reading would.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)


def _run_on_asyncio(main: Coroutine[Any, Any, None]) -> None:
    """Go on when a handler's own task raises what stops the loop. `asyncio.run` would cancel every other job."""
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(main)
        task.add_done_callback(lambda _: loop.stop())
        while not task.done():
            with suppress(SystemExit, KeyboardInterrupt):  # whoever awaits that task gets it too
                loop.run_forever()
        task.result()


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class WorkerProcess:
    """Runs loans until the supervisor closes the socket, which it does only when none is running."""

    def __init__(self, settings: ProcessSettings, supervisor: socket.socket, progress: Progress) -> None:
        self._settings = settings
        self._socket = supervisor
        self._progress = progress
        self._reader = NoticeReader()
        self._sending = threading.Lock()
        self._pid = os.getpid()

    def serve(self, function: Callable[..., Any], all_hooks: list[Any]) -> None:
        settings = self._settings
        if settings.on_trio and not is_async(function):
            raise InvalidRequest(f"--trio is for an async handler, and {settings.handler} is not one. Leave it out.")

        def connect(api: Any) -> Any:
            return api.connect(settings.servers, timeout=settings.timeout)

        def handler_with(client: object) -> Handler:
            handler = function if client is None else lambda message: function(message, client)
            return with_message_hooks(
                handler, [*tracing_hooks(settings.group), *all_hooks], is_async=is_async(function)
            )

        async def serve_async(api: Any, serve_loans: Callable[[Handler], Any]) -> None:
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(connect(api)) if wants_client(function) else None
                await serve_loans(handler_with(client))

        if settings.on_trio:
            trio.run(serve_async, core, self._serve_on_trio)
        elif is_async(function):
            _run_on_asyncio(serve_async(aio, self._serve_on_asyncio))
        else:
            with ExitStack() as stack:
                client = stack.enter_context(connect(blocking)) if wants_client(function) else None
                self._serve_on_threads(handler_with(client))

    def give_up(self, error: Error) -> NoReturn:
        """Have the supervisor report the error."""
        self._send(Unfit(_encodable(str(error)), isinstance(error, InvalidRequest), isinstance(error, Unavailable)))
        os._exit(1)

    # The three ways of waiting for loans

    def _serve_on_threads(self, handler: Handler) -> None:
        """A single slot runs on the main thread, as a plain program would."""
        loans: SimpleQueue[Loan] = SimpleQueue()

        def run(loan: Loan) -> None:
            with suppress(StopIteration):  # it never suspends, so one step takes it to its end
                self._run(loan, handler, can_await=False).send(None)

        def work() -> None:
            while True:
                run(loans.get())

        threads = 0 if self._settings.concurrency == 1 else self._settings.concurrency
        for _ in range(threads):
            threading.Thread(target=work, name="mqcluster handler", daemon=True).start()
        self._send(Ready(self._pid))
        while data := self._receive():
            for loan in self._loans_in(data):
                if threads:
                    loans.put(loan)
                else:
                    run(loan)

    async def _serve_on_asyncio(self, handler: Handler) -> None:
        loop = asyncio.get_running_loop()
        tasks: dict[int, asyncio.Task[None]] = {}  # by slot; the loop itself does not keep a task alive
        closed = asyncio.Event()

        def read() -> None:
            data = self._receive()
            for loan in self._loans_in(data):
                tasks[loan.slot] = loop.create_task(self._run(loan, handler))
            if not data:
                loop.remove_reader(self._socket)
                closed.set()

        loop.add_reader(self._socket, read)
        self._send(Ready(self._pid))
        await closed.wait()

    async def _serve_on_trio(self, handler: Handler) -> None:
        async with background() as nursery:
            self._send(Ready(self._pid))
            while True:
                await trio.lowlevel.wait_readable(self._socket)
                if not (data := self._receive()):
                    return
                for loan in self._loans_in(data):
                    nursery.start_soon(self._run, loan, handler)

    # One loan

    async def _run(self, loan: Loan, handler: Handler, *, can_await: bool = True) -> None:
        """This awaits nothing but the handler, so it runs under trio, under asyncio, or with no event loop at all."""
        monotonic = current_clock().monotonic
        steps = self._progress.steps
        started_at = self._progress.started_at
        slot = loan.slot
        start_by = loan.start_first_by
        began_at = now = monotonic()
        for batch, message in self._borrow(loan):
            started_at[slot] = now
            steps[slot] += 1
            if monotonic() > start_by:
                steps[slot] -= 1
                break
            try:
                result = handler(message)
                if result is not None and inspect.isawaitable(result):
                    if not can_await:
                        self.give_up(InvalidRequest(NOT_AWAITED))
                    await result
            except BaseException as error:  # even SystemExit is only this message's failure
                if self._settings.on_trio and isinstance(error, trio.Cancelled):
                    raise
                self._end_if_forked(status=error.code if isinstance(error, SystemExit) else 1)
                fail_attempt(message, error)
            self._end_if_forked(status=0)
            batch.close(message)
            steps[slot] += 1
            start_by = loan.start_others_by
            now = monotonic()
        self._send(Returned(slot, now - began_at))

    def _end_if_forked(self, status: object) -> None:
        """A copy that a handler has forked must not go on as the worker."""
        if os.getpid() != self._pid:
            os._exit(status if isinstance(status, int) else int(status is not None))

    def _borrow(self, loan: Loan) -> Iterator[tuple[BorrowedBatch, Message]]:
        first_number = 0
        for lent in loan.batches:
            batch = BorrowedBatch(lent, partial(self._report, loan.slot, first_number))
            for message in batch.messages():
                yield batch, message
            first_number += batch.count

    def _report(self, slot: int, first_number: int, place_in_batch: int, nack: Nack | None) -> None:
        if nack is not None:
            nack = nack._replace(reason=_encodable(nack.reason))
        self._send(Settled(slot, first_number + place_in_batch, nack))

    # The socket

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(READ_BYTES)
        except ConnectionError:
            return b""

    def _loans_in(self, data: bytes) -> Iterator[Loan]:
        return (notice for notice in self._reader.feed(data) if isinstance(notice, Loan))

    def _send(self, notice: Notice) -> None:
        """It may block, but not for long: the supervisor is always reading. Without one, this is about to be killed."""
        try:
            with self._sending, suppress(ConnectionError):
                self._socket.sendall(pack_notice(notice))
        except OSError:  # a handler has closed the socket, so only the end of this process can tell the supervisor
            os._exit(1)
