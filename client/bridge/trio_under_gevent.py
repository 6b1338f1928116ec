"""Giving trio back what gevent's patches take from it: the system's poller, real locks and real threads.

Only trio's own modules are changed, so the rest of the program stays as gevent has made it. Trio has no setting for
any of this, and this file alone touches its private names.
"""

import select
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import gevent
import gevent.select
from gevent import monkey

from mqcluster.protocol.errors import Refused

_POLLER_NAMES = ("epoll", "kqueue", "kevent")


def _removed_pollers() -> dict[str, Any]:
    saved = monkey.saved.get("select", {})
    return {name: saved[name] for name in _POLLER_NAMES if name in saved and not hasattr(select, name)}


def import_trio() -> None:
    """On macOS, trio refuses to be imported unless `select` has its kqueue."""
    removed = _removed_pollers()
    vars(select).update(removed)
    try:
        import_module("trio")
    finally:
        for name in removed:
            delattr(select, name)


@cache
def adapt_trio(real_thread: type) -> None:
    run = import_module("trio._core._run")
    thread_cache = import_module("trio._core._thread_cache")
    poller = import_module(run.TheIOManager.__module__)
    _replace(poller, "select", SimpleNamespace(**vars(select), **_removed_pollers()))
    _replace(run, "TheIOManager", _yielding_to_greenlets(run.TheIOManager))
    _replace(run.EntryQueue, "__init__", _with_real_lock(run.EntryQueue.__init__))
    _replace(thread_cache, "Thread", real_thread)
    _replace(thread_cache, "Lock", monkey.get_original("_thread", "allocate_lock"))


def _replace(owner: object, name: str, value: object) -> None:
    if not hasattr(owner, name):
        raise Refused(f"this version of trio has no {name}, so it cannot run under gevent. Upgrade mqcluster.")
    setattr(owner, name, value)


def _with_real_lock(initialise: Any) -> Any:
    def initialise_with_real_lock(entry_queue: Any) -> None:
        initialise(entry_queue, lock=monkey.get_original("_thread", "RLock")())

    return initialise_with_real_lock


def _yielding_to_greenlets(io_manager: Any) -> type:
    """A `threading.Thread` that trio's thread starts, such as a broker's writer, is a greenlet of that thread."""

    class YieldingIOManager(io_manager):  # type: ignore[misc]
        """Waits in gevent's hub until trio's poller has something to report."""

        def get_events(self, timeout: float) -> Any:
            if timeout > 0:
                poller = self._epoll if hasattr(self, "_epoll") else self._kqueue
                gevent.select.select([poller], [], [], timeout)
            else:
                gevent.sleep(0)
            return super().get_events(0)

    return YieldingIOManager
