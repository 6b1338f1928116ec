"""A time for which a client has no leader of a broker group: logging it, and telling when waiting is of no use."""

import logging
from collections.abc import Callable

import trio

from mqcluster.protocol.errors import Error, GroupReplaced

logger = logging.getLogger("mqcluster.client")

CHECK_PERIOD_S = 0.5
# Each of these is far longer than a failover, so one stray broker cannot make a client give up a working group.
_LOG_AFTER_CHECKS = 10
_REPLACED_AFTER_CHECKS = 6
# An operator who is changing secrets or versions gets this long to finish.
_SHUT_OUT_AFTER_CHECKS = 60


class Outage:
    """One outage. It counts checks, not seconds, so that a pause of the client's own process does not lengthen it."""

    def __init__(self, group_name: str, diagnose: Callable[[], str]) -> None:
        self.fatal_error: Error | None = None  # while it is set, requests fail with it and do not wait
        self._group_name = group_name
        self._diagnose = diagnose
        self._began_at = trio.current_time()
        self._checks = 0
        self._obstructed_checks = 0

    def check(self, obstacle: Error | None) -> None:
        """Call it every `CHECK_PERIOD_S`, with any cause of the outage that time will not mend."""
        self._checks += 1
        if self._checks == _LOG_AFTER_CHECKS:
            logger.warning("broker group %r is unavailable: %s", self._group_name, self._diagnose())
        self._obstructed_checks = self._obstructed_checks + 1 if obstacle else 0
        patience = _REPLACED_AFTER_CHECKS if isinstance(obstacle, GroupReplaced) else _SHUT_OUT_AFTER_CHECKS
        self.fatal_error = obstacle if self._obstructed_checks >= patience else None

    def end(self) -> None:
        """The end is a warning too, so that whoever was shown the outage is shown that it is over."""
        if self._checks >= _LOG_AFTER_CHECKS:
            lasted_s = trio.current_time() - self._began_at
            logger.warning("broker group %r is available again, after %.0f s", self._group_name, lasted_s)
