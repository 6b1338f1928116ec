"""A bridge under gevent. Trio still gets a real thread, so a busy greenlet holds up no heartbeat.

The program's greenlets wait for that thread through their hub, and its handlers run as greenlets of that hub.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import gevent
import gevent.event
import trio
from gevent import monkey
from gevent._hub_local import get_hub_if_exists

from mqcluster.client.bridge.threads import Thread, Threads, Watch
from mqcluster.client.bridge.trio_under_gevent import adapt_trio

_start_real_thread = monkey.get_original("_thread", "start_new_thread")
_new_real_lock: Callable[[], threading.Lock] = monkey.get_original("_thread", "allocate_lock")


class RealThread:
    """As much of `threading.Thread` as trio and the bridge use, on a thread of the operating system."""

    ident = None  # so that trio does not name it to the system

    def __init__(self, *, target: Callable[[], object], name: str, **_: object) -> None:
        self.name = name
        self._target = target
        self._running = _new_real_lock()

    def start(self) -> None:
        self._running.acquire()
        _start_real_thread(self._run, ())

    def join(self) -> None:
        while self._running.locked():
            gevent.sleep(0.001)

    def _run(self) -> None:
        try:
            self._target()
        finally:
            # Its first socket has given it a hub, whose descriptors gevent would leave open.
            if (hub := get_hub_if_exists()) is not None:
                hub.destroy(destroy_loop=True)
            self._running.release()


class Greenlets(Threads):
    """The threads of a program that gevent has patched."""

    def __init__(self) -> None:
        self._hub = gevent.get_hub()
        adapt_trio(RealThread)

    def start(self, target: Callable[[], object], name: str) -> Thread:
        thread = RealThread(target=target, name=name)
        thread.start()
        return thread

    def new_lock(self) -> threading.Lock:
        return _new_real_lock()

    def wait(self, watch: Watch) -> None:
        loop = gevent.get_hub().loop
        happened = gevent.event.Event()
        # A hub that has no active watcher takes the wait for a deadlock.
        with loop.async_() as watcher:
            watcher.start(lambda: None)
            watch(lambda: loop.run_callback_threadsafe(happened.set))
            happened.wait()

    async def run_in_program(self, function: Callable[[], Any]) -> Any:
        token = trio.lowlevel.current_trio_token()
        finished = trio.Event()
        value = None
        error = None

        def run() -> None:
            nonlocal value, error
            try:
                value = function()
            except BaseException as raised:  # noqa: BLE001 - raised again on trio's thread
                error = raised
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(finished.set)

        self._hub.loop.run_callback_threadsafe(gevent.spawn, copy_context().run, run)
        await finished.wait()
        if error is not None:
            raise error
        return value
