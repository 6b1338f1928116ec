"""Waiting for trio's thread on a plain thread, and what a fork or an exit does to the bridges that are open."""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from mqcluster.client.bridge.client_calls import ClientCalls, ClientOf
from mqcluster.client.bridge.threads import Thread
from mqcluster.client.bridge.trio_thread import Job, OpenRoot, RemoteBlock
from mqcluster.client.consumer.termination import before_ending

logger = logging.getLogger("mqcluster.client")

T = TypeVar("T")

_open: dict[ClientCalls, None] = {}  # in the order of opening
_inherited: list[ClientCalls] = []  # from before a fork; never freed, since their tasks would clean up after the parent
# For each thread or greenlet, the threads of the bridges whose handlers it is running.
_handles_for: ContextVar[tuple[Thread, ...]] = ContextVar("handles_for", default=())


def until_done(job: Job[Any]) -> None:
    if not job.done:
        if job.bridge.forked:
            raise job.bridge.why_gone()
        job.bridge.threads.wait(job.watch)


def outcome(job: Job[T]) -> T:
    """Wait for the job's result. An interrupt cancels the job."""
    try:
        until_done(job)
    except BaseException:
        job.cancel()
        raise
    return job.result()


def enter(block: RemoteBlock[T]) -> T:
    """Wait until a block on trio's thread is open. An interrupt cancels it."""
    try:
        until_done(block.opened)
    except BaseException as error:
        block.release(KeyboardInterrupt(error))
        raise
    return block.opened.result()


def leave(closed: Job[None], error: BaseException | None = None) -> None:
    """Wait for the end of a block that `error` is leaving. In a forked child the block was never open."""
    if not closed.bridge.forked:
        try:
            outcome(closed)
        except BaseException as raised:
            if raised is not error:
                raise


def as_handler(bridge_thread: Thread, function: Callable[[], T]) -> T:
    """Call the function as a handler of that bridge, so that it can close the client without waiting for itself."""
    token = _handles_for.set((*_handles_for.get(), bridge_thread))
    try:
        return function()
    finally:
        _handles_for.reset(token)


def open_bridge(open_root: OpenRoot, client_of: ClientOf = lambda client: client) -> ClientCalls:
    """Start trio's thread, and wait until the root block is open. It is closed at exit, if not before."""

    async def run_in_program(function: Callable[[], Any]) -> Any:
        return await calls.bridge.threads.run_in_program(partial(as_handler, calls.bridge.thread, function))

    calls: ClientCalls = ClientCalls(open_root, run_in_program, client_of)
    _open[calls] = None
    calls.bridge.root.closed.watch(lambda: _open.pop(calls, None))
    _close_at_exit_of_child()
    try:
        outcome(calls.opened)
    except BaseException as error:
        calls.bridge.close(error)
        raise
    return calls


def close_bridge(calls: ClientCalls, error: BaseException | None = None) -> None:
    if calls.bridge.forked:
        return
    # It would wait for itself in one of its own handlers, or in a signal handler that has interrupted a `put`.
    in_own_handler = calls.bridge.thread in _handles_for.get()
    may_wait = not in_own_handler and not any(buffer.is_stuck() for buffer in list(calls.put_buffers))
    closed = calls.bridge.close(error)
    if may_wait:
        try:
            until_done(closed)
        except BaseException as interrupt:
            calls.bridge.close(interrupt)
            raise
        calls.bridge.thread.join()
        closed.result()


@atexit.register
def _close_all() -> None:
    for calls in reversed(list(_open)):
        try:
            close_bridge(calls, getattr(sys, "last_value", None))
        except Exception as error:  # noqa: BLE001 - there is nobody left to raise it to
            logger.error("a client was left open at exit, and closing it failed: %s", error)


def _close_at_exit_of_child() -> None:
    """A child of `multiprocessing` leaves without running `atexit`."""
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing.process"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=0)


def _after_fork() -> None:
    """In the child: mark each bridge as having no thread, and leave its connections to the parent."""
    _inherited.extend(_open)
    _open.clear()
    for calls in _inherited:
        calls.bridge.forked = True
        if calls.opened.done and calls.opened.value is not None:
            for link in calls.opened.value._cluster.links.values():
                if link.connection is not None:
                    link.connection.disown()


before_ending.append(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
