"""Passes SQLite's writes, truncations and syncs through Python, so that they can be journalled and made to fail.

SQLite reaches the file system through a table of functions, its VFS, and gives each open file a table of methods. This
module changes a few entries of both with ctypes. Everything else, locks included, stays SQLite's own.
"""

import _sqlite3
import ctypes
import errno
import os
import sqlite3
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_void_p

_Open = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_int, c_void_p)
_Delete = CFUNCTYPE(c_int, c_void_p, c_char_p, c_int)
_Close = CFUNCTYPE(c_int, c_void_p)
_Transfer = CFUNCTYPE(c_int, c_void_p, c_void_p, c_int, c_int64)
_Truncate = CFUNCTYPE(c_int, c_void_p, c_int64)
_Sync = CFUNCTYPE(c_int, c_void_p, c_int)
_Size = CFUNCTYPE(c_int, c_void_p, POINTER(c_int64))

_SYNC_NORMAL = 2
_MOST_BYTES_PER_CALL = 64 * 1024
# SQLite keeps pointers to these for as long as the process lasts.
_kept_alive = []


class _Vfs(ctypes.Structure):
    """The start of `sqlite3_vfs`."""

    _fields_ = (
        ("version", c_int),
        ("file_bytes", c_int),
        ("longest_path", c_int),
        ("next", c_void_p),
        ("name", c_char_p),
        ("data", c_void_p),
        ("open", _Open),
        ("delete", _Delete),
    )


class _Methods(ctypes.Structure):
    """`sqlite3_io_methods`, version 3."""

    _fields_ = (
        ("version", c_int),
        ("close", _Close),
        ("read", _Transfer),
        ("write", _Transfer),
        ("truncate", _Truncate),
        ("sync", _Sync),
        ("size", _Size),
        ("others", c_void_p * 12),
    )


class SqliteFile:
    """A file that SQLite has open, with the methods of the broker's own `File`.

    It must not be opened a second time: closing any descriptor of a file drops all the process's locks on it.
    """

    def __init__(self, path, handle, methods):
        self.path = path
        self._handle = handle
        self._methods = methods

    def read(self, offset, size_bytes):
        buffer = ctypes.create_string_buffer(max(0, min(size_bytes, self.size() - offset)))
        for start in range(0, len(buffer), _MOST_BYTES_PER_CALL):
            count = min(_MOST_BYTES_PER_CALL, len(buffer) - start)
            self._methods.read(self._handle, ctypes.addressof(buffer) + start, count, offset + start)
        return buffer.raw

    def write(self, offset, data, cached=True):
        _check(self._methods.write(self._handle, data, len(data), offset))

    def truncate(self, size_bytes):
        _check(self._methods.truncate(self._handle, size_bytes))

    def sync(self):
        _check(self._methods.sync(self._handle, _SYNC_NORMAL))

    def size(self):
        size_bytes = c_int64()
        _check(self._methods.size(self._handle, size_bytes))
        return size_bytes.value

    def close(self):
        _check(self._methods.close(self._handle))


def _check(code):
    if code != sqlite3.SQLITE_OK:
        number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(number, os.strerror(number))


def _code_of(call, *arguments):
    try:
        call(*arguments)
    except OSError as error:
        return sqlite3.SQLITE_FULL if error.errno == errno.ENOSPC else sqlite3.SQLITE_IOERR
    return sqlite3.SQLITE_OK


def _library():
    return ctypes.CDLL(getattr(_sqlite3, "__file__", None))


def can_intercept_sqlite():
    """A Python that has SQLite built in may hide its functions."""
    return hasattr(_library(), "sqlite3_vfs_find")


def intercept_sqlite(folder, file_class, on_remove):
    """From now on, make each file that SQLite opens in `folder` a `file_class`, which extends `SqliteFile`."""
    find_vfs = _library().sqlite3_vfs_find
    find_vfs.restype = POINTER(_Vfs)
    vfs = find_vfs(None).contents
    real = _Vfs.from_buffer_copy(vfs)
    files = {}

    def is_ours(path):
        return os.path.dirname(path) == os.path.realpath(folder)

    def open_file(vfs_pointer, name, handle, flags, flags_out):
        code = real.open(vfs_pointer, name, handle, flags, flags_out)
        if code == sqlite3.SQLITE_OK and name and is_ours(path := os.fsdecode(ctypes.string_at(name))):
            slot = c_void_p.from_address(handle)  # a handle begins with the address of its methods
            methods = _Methods.from_address(slot.value)
            files[handle] = file_class(path, handle, methods)
            slot.value = ctypes.addressof(_routed_to(files, methods))
        return code

    def delete_file(vfs_pointer, name, syncs_folder):
        if is_ours(path := os.fsdecode(name)):
            on_remove(os.path.basename(path))
        return real.delete(vfs_pointer, name, syncs_folder)

    vfs.open = _Open(open_file)
    vfs.delete = _Delete(delete_file)
    _kept_alive.append(vfs)


def _routed_to(files, methods):
    """Return a copy of `methods` in which those that change a file call its object in `files`."""

    def write(handle, data, size_bytes, offset):
        return _code_of(files[handle].write, offset, ctypes.string_at(data, size_bytes))

    routed = _Methods.from_buffer_copy(methods)
    routed.write = _Transfer(write)
    routed.truncate = _Truncate(lambda handle, size_bytes: _code_of(files[handle].truncate, size_bytes))
    routed.sync = _Sync(lambda handle, flags: _code_of(files[handle].sync))
    routed.close = _Close(lambda handle: _code_of(files.pop(handle).close))
    _kept_alive.append(routed)
    return routed
