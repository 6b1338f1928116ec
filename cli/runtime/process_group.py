"""A process group that cannot outlive this process, even if this one is killed."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

# Its stdin ends when its parent does. It must outlast the signals that a service manager sends to every process.
_WATCHDOG = """
import os, signal
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
os.read(0, 1)
os.killpg(0, signal.SIGKILL)
"""


class ProcessGroup:
    """A group for other processes to join. A watchdog leads it, and kills it when this process ends.

    The watchdog is a process of its own, since a member that holds the interpreter lock could not act.
    """

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _WATCHDOG]
        self._watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self.id = self._watchdog.pid  # which no other process can get until `kill` has waited for the watchdog

    def kill(self) -> None:
        """End every process in the group. Call it only once."""
        with self._watchdog, suppress(ProcessLookupError, PermissionError):  # the latter: on macOS, if all have ended
            os.killpg(self.id, signal.SIGKILL)
