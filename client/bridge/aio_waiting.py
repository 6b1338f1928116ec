"""Waiting for trio's thread on an asyncio loop, and running the program's code there."""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import trio

from mqcluster.client.bridge.trio_thread import Job, RemoteBlock

T = TypeVar("T")

# For each loop, the futures whose jobs are done. Jobs that end together wake it once.
_finished: WeakKeyDictionary[asyncio.AbstractEventLoop, deque[asyncio.Future[None]]] = WeakKeyDictionary()


def _wake_soon(finished: deque[asyncio.Future[None]], future: asyncio.Future[None]) -> None:
    """On any thread: queue the future, and call the loop only if it is the first in the queue."""
    finished.append(future)
    with suppress(IndexError, RuntimeError):  # the loop has taken it, or is closed
        if finished[0] is future:
            future.get_loop().call_soon_threadsafe(_wake_all, finished)


def _wake_all(finished: deque[asyncio.Future[None]]) -> None:
    while finished:
        if not (future := finished.popleft()).done():
            future.set_result(None)


async def until_done(job: Job[Any]) -> None:
    if not job.done:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        job.watch(partial(_wake_soon, _finished.setdefault(loop, deque()), future))
        await future


async def outcome(job: Job[T]) -> T:
    """Wait for the job's result. A cancellation cancels the job."""
    try:
        await until_done(job)
    except asyncio.CancelledError:
        job.cancel()
        raise
    return job.result()


async def outcome_after_cleanup(job: Job[T]) -> T:
    """Like `outcome`, but a cancellation also waits until the job has ended."""
    try:
        return await outcome(job)
    finally:
        await until_done(job)


@asynccontextmanager
async def entered(
    block: RemoteBlock[T], leave: Callable[[BaseException | None], Job[None]] | None = None
) -> AsyncIterator[T]:
    """Wait until a block on trio's thread is open, and leave it as this block is left."""
    leave = leave or block.release
    try:
        await until_done(block.opened)
        yield block.opened.result()
    except BaseException as error:
        await outcome_after_cleanup(leave(error))
        raise
    await outcome_after_cleanup(leave(None))


async def run_on_loop(loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> Any:
    """For trio's thread: call a function in a task of the loop, and await what it returns."""

    async def call() -> Any:
        result = function()
        return await result if inspect.isawaitable(result) else result

    def wake_trio(_: object) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(ended.set)

    token = trio.lowlevel.current_trio_token()
    ended = trio.Event()
    future = asyncio.run_coroutine_threadsafe(call(), loop)
    future.add_done_callback(wake_trio)
    try:
        await ended.wait()
    finally:
        with suppress(RuntimeError):  # the loop is closed
            future.cancel()
    return future.result()
