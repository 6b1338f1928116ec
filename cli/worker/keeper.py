"""The parent of one worker process. It ends that process when its stdin ends, and then all that it left behind.

It is a program of its own, so it can act when the supervisor is killed and while the worker holds the interpreter lock.
It is run by its path and imports only the standard library, to stay small. Its status is the worker's, as a shell
would give it.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a service manager sends these to every process
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux":
        # Orphans among its descendants now become its children, even those that have left the process group.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    no_stdin = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
    worker = os.posix_spawn(command[0], command, os.environ, file_actions=[no_stdin], setpgroup=0)
    threading.Thread(target=_kill_when_stdin_ends, args=(worker,), daemon=True).start()
    pid, status = os.wait()
    while pid != worker:
        pid, status = os.wait()
    _kill(-worker)
    if sys.platform == "linux":
        _kill_orphans()
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _kill_when_stdin_ends(worker: int) -> None:
    os.read(0, 1)
    _kill(worker)


def _kill(target: int) -> bool:
    """Kill a process, or a process group if the number is negative. Tell whether that was possible."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, signal.SIGKILL)
        return True
    return False


def _kill_orphans() -> None:
    """The death of each makes its own children orphans, so go on until none is left."""
    with suppress(ChildProcessError):  # there is no child
        while True:
            os.waitpid(-1, os.WNOHANG)
            if not (killed := list(filter(_kill, _children()))):
                return
            for pid in killed:
                os.waitpid(pid, 0)


def _children() -> list[int]:
    children = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:
            _state, parent, *_ = file.read().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(name))
    return children


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
