"""A clock that a test can move."""

from contextlib import suppress

import trio

from mqcluster.protocol.util.clock import SYSTEM_CLOCK, Clock


class MovableClock(Clock, trio.abc.Clock):
    """It runs as the system's clock does, so real sockets and disks have time to answer, and it can also be moved.

    It is trio's clock too, for any number of event loops.
    """

    def __init__(self) -> None:
        super().__init__(monotonic=self.current_time, wall=self._read_wall, for_trio=self)
        self._jumped_s = 0.0
        self._wall_ahead_s = 0.0
        self._loops: list[trio.lowlevel.TrioToken] = []

    def jump(self, seconds: float) -> None:
        """Let time pass in an instant. Leases, timeouts and sleeps end, as after a pause of the whole machine."""
        self._jumped_s += seconds
        self._wall_ahead_s += seconds
        for loop in self._loops:
            with suppress(trio.RunFinishedError):
                loop.run_sync_soon(lambda: None)  # a loop that is asleep must look at its deadlines again

    def move_wall(self, seconds: float) -> None:
        """Move the wall clock alone, as setting the date does. No lease, timeout or sleep notices."""
        self._wall_ahead_s += seconds

    def set_wall(self, epoch_s: float) -> None:
        self._wall_ahead_s = epoch_s - SYSTEM_CLOCK.wall()

    def _read_wall(self) -> float:
        return SYSTEM_CLOCK.wall() + self._wall_ahead_s

    # What trio asks of its clock

    def start_clock(self) -> None:
        self._loops.append(trio.lowlevel.current_trio_token())

    def current_time(self) -> float:
        return SYSTEM_CLOCK.monotonic() + self._jumped_s

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - self.current_time()
