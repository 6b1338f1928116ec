"""Keeps a failure in one part of a server from ending the rest.

There are two kinds of failure. `BrokerFailed` says that the broker cannot trust its own data, and is always passed on.
Any other exception ends only the request or the task that raised it.
"""

import enum
import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio

from mqcluster.protocol.errors import BrokerFailed, InternalError
from mqcluster.protocol.util.clock import current_clock

logger = logging.getLogger("mqcluster.cluster")

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 5.0
_RECOVERED_AFTER_S = 30.0
# A caller can repeat a failing request at will, and must not be able to fill the disk with tracebacks.
_LOG_EVERY_S = 10.0


class Part(enum.StrEnum):
    """The parts of a server whose failures are counted apart. These are the values of a metric's label."""

    REQUEST = "request"
    CONNECTION = "connection"
    HTTP = "http"
    ROCKETMQ = "rocketmq"
    DUTY = "duty"
    EFFECT = "effect"
    INDEX = "index"
    STATISTICS = "statistics"
    SCRUB = "scrub"
    FREEING = "freeing"
    REGISTRAR = "registrar"


class Backoff:
    """Pauses that double while failures follow each other closely, and are short again after a good while."""

    def __init__(self) -> None:
        self._pause_s = _FIRST_PAUSE_S
        self._resumed_at = -math.inf

    async def pause(self) -> None:
        if trio.current_time() > self._resumed_at + _RECOVERED_AFTER_S:
            self._pause_s = _FIRST_PAUSE_S
        await trio.sleep(self._pause_s)
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
        self._resumed_at = trio.current_time()


class Supervisor:
    """Logs and counts one server's unexpected failures, and starts its failed tasks again.

    Each method's `what` names the work for the log. It comes from the code, never from a caller.
    """

    def __init__(self) -> None:
        self.failures = dict.fromkeys(Part, 0)
        self._failures_of: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}

    def absorb(self, part: Part, what: str, raised: BaseException) -> InternalError:
        """Log and count an exception, and return the error to give whoever waits for that work.

        Catch `BaseException` for it, since trio may group a failure with a cancellation. Cancellations and
        `BrokerFailed` are raised again.
        """
        failure, rest = _split(raised)
        if failure is None:
            raise raised
        self.failures[part] += 1
        self._log(what, failure)
        if rest is not None:
            raise rest
        # The exception's own text may name what the caller has no right to see.
        return InternalError(
            f"{what} failed inside the server, and may or may not have taken effect. "
            "The server's log has the cause. Unless that is its disk, please report it as a bug."
        )

    @contextmanager
    def containing(self, part: Part, what: str) -> Iterator[None]:
        """Let a failure end only the block."""
        try:
            yield
        except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
            self.absorb(part, what, raised)

    async def keep_running(self, part: Part, what: str, task: Callable[[], Awaitable[object]]) -> None:
        """Run a task until it returns. After each failure, pause and start it again."""
        backoff = Backoff()
        while True:
            with self.containing(part, what):
                await task()
                return
            await backoff.pause()

    def _log(self, what: str, failure: BaseException) -> None:
        self._failures_of[what] += 1
        now = current_clock().monotonic()
        if now >= self._logged_at.get(what, -math.inf) + _LOG_EVERY_S:
            self._logged_at[what] = now
            count = self._failures_of[what]
            logger.error("%s failed (%d so far); the rest of the server goes on", what, count, exc_info=failure)


def _split(raised: BaseException) -> tuple[BaseException | None, BaseException | None]:
    """Return what can be contained of an exception or a group, and the rest."""
    if isinstance(raised, BaseExceptionGroup):
        return raised.split(_can_be_contained)
    return (raised, None) if _can_be_contained(raised) else (None, raised)


def _can_be_contained(error: BaseException) -> bool:
    # A group must not match as a whole, or `split` would not look inside it.
    return isinstance(error, Exception) and not isinstance(error, BrokerFailed | ExceptionGroup)
