"""Draining consumers on SIGTERM, in a program that has no handler of its own for it.

The signal is put off, not swallowed: once every consumer has drained, it ends the process as it would have.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

before_ending: list[Callable[[], None]] = []  # what would otherwise be done at exit
_drains: list[Callable[[], None]] = []
_received = threading.Event()
_collected: ContextVar[list[Callable[[], None]] | None] = ContextVar("collected drains", default=None)


def _on_sigterm(*_: object) -> None:
    if _received.is_set():
        _die_by_sigterm()
    _received.set()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one does not wait
    for drain in _drains:
        drain()


def _die_by_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def end_now() -> None:
    """End the process without waiting for a drain, from any thread."""
    os.kill(os.getpid(), signal.SIGTERM)


def _after_fork() -> None:
    _drains.clear()
    _received.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def collecting_drains(drains: list[Callable[[], None]]) -> Iterator[None]:
    """For a program that takes SIGTERM itself: each consumer that starts in the block adds its drain to the list."""
    token = _collected.set(drains)
    try:
        yield
    finally:
        _collected.reset(token)
        drains.clear()


@contextmanager
def draining_on_sigterm(drain: Callable[[], None]) -> Iterator[None]:
    """Call `drain`, in a signal handler, if SIGTERM comes during the block. It works only on the main thread."""
    if (collected := _collected.get()) is not None:
        collected.append(drain)
    may_handle = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _on_sigterm)
    if not may_handle or threading.current_thread() is not threading.main_thread():
        yield
        return
    _drains.append(drain)
    if _received.is_set():
        drain()
    else:
        signal.signal(signal.SIGTERM, _on_sigterm)
    try:
        yield
    finally:
        with suppress(ValueError):  # this is a forked child
            _drains.remove(drain)
        if not _drains:
            if _received.is_set():
                for finish in before_ending:
                    finish()
                _die_by_sigterm()
            if signal.getsignal(signal.SIGTERM) is _on_sigterm:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
