"""Files that hold secrets: reading them, and reading them again when they change. No error quotes their text."""

import logging
import os
import shlex
import stat
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from mqcluster.protocol.errors import AccessDenied
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.platforms import IS_WINDOWS

logger = logging.getLogger("mqcluster.access")

MIN_SECRET_CHARS = 16
_MAX_FILE_BYTES = 4 * MIB

T = TypeVar("T")


def read_text(path: Path, *, private: bool = True) -> str:
    try:
        with path.open("rb") as file:
            is_exposed = private and _others_can_use(path, file.fileno())
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise AccessDenied(f"cannot read {path}: {error.strerror}. Check the path and its owner.") from None
    if is_exposed:
        raise AccessDenied(
            f"other accounts can use the secret in {path}. In a container, mount the file or its folder read-only. "
            f"Elsewhere, make it private. Run: chmod 600 {shlex.quote(str(path))}"
        )
    if len(data) > _MAX_FILE_BYTES:
        raise AccessDenied(f"{path} is over the limit of {_MAX_FILE_BYTES // MIB} MiB. Check the path.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise AccessDenied(f"{path} is not UTF-8. Save it as that, or replace it.") from None


def _others_can_use(path: Path, fd: int) -> bool:
    if IS_WINDOWS:  # whose modes say nothing of who may read
        return False
    status = os.fstat(fd)
    if not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return False
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return True
    # This is how a container is given a secret, and only its own processes see the mount. That the file system is
    # read-only would not be enough: systemd's ProtectSystem shows a service the whole of the host's that way.
    is_mounted = os.path.ismount(path) or os.path.ismount(os.path.realpath(path.parent))
    return not (is_mounted and os.fstatvfs(fd).f_flag & os.ST_RDONLY)


def read_toml(path: Path) -> dict[str, Any]:
    # A copy in progress begins by emptying the file, which must not remove every user.
    if not (text := read_text(path)).strip():
        raise AccessDenied(f"{path} is empty. Copy it again.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = str(error).rpartition("(at ")[2].rstrip(")")
        raise AccessDenied(f"{path} is not valid TOML at {place}. Correct it, or copy it again.") from None
    except (ValueError, RecursionError):
        raise AccessDenied(f"{path} has a number that is too long, or lists nested too deep. Correct it.") from None


def check_secret(secret: object, where: object) -> bytes:
    if not isinstance(secret, str) or len(secret) < MIN_SECRET_CHARS:
        raise AccessDenied(f"{where} lacks a secret of at least {MIN_SECRET_CHARS} characters. Copy it again.")
    return secret.encode()


class Watched(Generic[T]):
    """What `read` makes of some files. After a bad edit it keeps the last good value, and logs the fault once."""

    def __init__(self, read: Callable[[], T], *paths: Path) -> None:
        self._read = read
        self._paths = [os.fspath(path) for path in paths]
        self._stamps = self._read_stamps()
        self._value = read()

    def current(self) -> T:
        if (stamps := self._read_stamps()) != self._stamps:
            self._stamps = stamps
            try:
                self._value = self._read()
            except AccessDenied as error:
                logger.error("%s Until then, its last good version counts.", error)
            else:
                logger.info("read %s again", ", ".join(self._paths))
        return self._value

    def _read_stamps(self) -> list[object]:
        stamps: list[object] = []
        for path in self._paths:
            try:
                status = os.stat(path)
                stamps.append((status.st_ino, status.st_size, status.st_mode, status.st_ctime_ns))
            except OSError:
                stamps.append(None)
        return stamps
