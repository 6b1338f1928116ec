"""Makes a Python on Linux look like one on Windows, to mqcluster: the modules and calls that Windows lacks are gone."""

# These choose their parts by the platform, and must do so for the real one.
import asyncio  # noqa: F401
import errno
import mmap
import os
import select
import shutil  # noqa: F401
import signal
import socket
import ssl  # noqa: F401
import stat
import subprocess
import sys
import sysconfig
import types
import uuid  # noqa: F401
import zoneinfo  # noqa: F401

import click  # noqa: F401
import trio

_MISSING = {
    os: "O_DIRECT environb fchown fdatasync fork geteuid getuid killpg posix_fadvise posix_fallocate pread pwrite "
    "register_at_fork setpgid setsid statvfs",
    select: "PIPE_BUF epoll poll",
    signal: "SIGHUP SIGKILL SIGTTIN SIGTTOU",
    socket: "MSG_DONTWAIT TCP_INFO",
    mmap: "MADV_HUGEPAGE MAP_PRIVATE",
}


def _check_socket(file):
    if not stat.S_ISSOCK(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode):
        raise OSError(errno.ENOTSOCK, "an operation was attempted on something that is not a socket")


def _select(readers, writers, others, *timeout, real=select.select):
    for file in (*readers, *writers):
        _check_socket(file)
    return real(readers, writers, others, *timeout)


def _open(path, *rest, real=os.open, **options):
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Permission denied")
    return real(path, *rest, **options)


class _Popen(subprocess.Popen):
    def __init__(self, *arguments, process_group=None, **options):
        if process_group is not None:
            raise ValueError("process_group is not supported")
        super().__init__(*arguments, **options)


sysconfig.get_config_vars()
trio._core._io_epoll.select = types.SimpleNamespace(**vars(select))  # only trio keeps epoll
sys.platform = "win32"
for _module, _names in _MISSING.items():
    for _name in _names.split():
        delattr(_module, _name)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
select.select = _select
os.open = _open
subprocess.Popen = _Popen
