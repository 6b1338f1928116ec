"""Running a server in the foreground, until a signal stops it."""

import os
import resource
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import click
import trio

from mqcluster.cli.options import ADDRESS, F, setting
from mqcluster.cli.runtime.allocator import reuse_blocks_up_to, share_one_heap
from mqcluster.cli.runtime.garbage_collection import ration_full_collections
from mqcluster.cli.runtime.signals import until_signalled
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.tasks import background

T = TypeVar("T")

_WANTED_OPEN_FILES = 65_536
# While a thread runs Python, as for a long filter, the event loop waits this long after each of its system calls.
_SWITCH_INTERVAL_S = 0.001

stop_with_stdin_option = click.option(
    "--stop-with-stdin", is_flag=True, help="Stop when stdin, a pipe from a parent process, closes."
)


rocketmq_grpc_option = setting("--rocketmq-grpc", type=ADDRESS, help="Take RocketMQ 5's gRPC protocol here.")


def rocketmq_options(callback: F) -> F:
    address = setting("--rocketmq", type=ADDRESS, help="Take RocketMQ's protocol here, for its own clients.")
    anonymous = setting("--rocketmq-anonymous", is_flag=True, help="Let those without keys produce and consume.")
    return address(anonymous(callback))


def serve_until_stopped(
    opening: AbstractAsyncContextManager[T], until_done: Callable[[T], Awaitable[object]], stop_with_stdin: bool
) -> bool:
    """Run a server until `until_done` returns or it is told to stop. Return True in the first case."""
    _allow_more_open_files()
    share_one_heap()
    reuse_blocks_up_to(4 * MIB)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)

    async def serve() -> bool:
        async with until_signalled():
            # Cancelling a broker would skip the handover, so only the wait inside its block is cancelled.
            stopping = trio.CancelScope()
            async with background() as nursery:
                nursery.start_soon(_cancel_afterwards, stopping, stop_with_stdin)
                nursery.start_soon(ration_full_collections)
                with trio.CancelScope(shield=True):
                    async with opening as server:
                        with stopping:
                            await until_done(server)
        return not stopping.cancelled_caught

    return trio.run(serve)


def _allow_more_open_files() -> None:
    """macOS starts at 256, and reports no hard limit, but refuses more than its kernel allows a process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    while wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        except (ValueError, OSError):
            wanted //= 2


async def _cancel_afterwards(scope: trio.CancelScope, stop_with_stdin: bool) -> None:
    """Cancel `scope` when this task is cancelled, or when stdin closes."""
    try:
        if not stop_with_stdin:
            await trio.sleep_forever()
        await trio.to_thread.run_sync(_read_to_end, sys.stdin.fileno(), abandon_on_cancel=True)
    finally:
        scope.cancel()


def _read_to_end(fd: int) -> None:
    while os.read(fd, 4096):
        pass
