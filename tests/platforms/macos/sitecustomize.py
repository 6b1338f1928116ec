"""Makes a Python on Linux look like one on macOS: without Linux's calls on files, and with its limits on open files."""

import fcntl
import mmap
import os
import resource
import select
import socket
import sys
import sysconfig
import types
import urllib.request  # noqa: F401 - this and trio choose their parts by the platform

import trio

_KERNEL_LIMIT = 10_240
_real_fcntl, _real_fsync = fcntl.fcntl, os.fsync
_real_getrlimit, _real_setrlimit = resource.getrlimit, resource.setrlimit
_hard_limit = _real_getrlimit(resource.RLIMIT_NOFILE)[1]


def _fcntl(fd, command, *rest):
    return _real_fsync(fd) if command == fcntl.F_FULLFSYNC else _real_fcntl(fd, command, *rest)


def _fsync(fd):
    raise AssertionError("on macOS, fsync leaves the data in the cache of the drive")


def _setrlimit(kind, limits):
    if limits[0] > min(_KERNEL_LIMIT, _hard_limit):
        raise ValueError("current limit exceeds maximum limit")
    _real_setrlimit(kind, (limits[0], _hard_limit))


sysconfig.get_config_vars()  # it finds them by the name of the platform
trio._core._io_epoll.select = types.SimpleNamespace(**vars(select))  # only trio keeps epoll
sys.platform = "darwin"
del os.O_DIRECT, os.fdatasync, os.posix_fadvise, os.posix_fallocate, os.POSIX_FADV_DONTNEED
del mmap.MADV_HUGEPAGE, select.epoll, select.poll, socket.TCP_INFO
fcntl.F_FULLFSYNC = 51
fcntl.fcntl = _fcntl
os.fsync = _fsync
_setrlimit(resource.RLIMIT_NOFILE, (256, None))
resource.setrlimit = _setrlimit
resource.getrlimit = lambda kind: (_real_getrlimit(kind)[0], resource.RLIM_INFINITY)
