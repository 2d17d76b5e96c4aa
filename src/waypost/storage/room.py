"""Reserving a file's blocks, where the filesystem can."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable
from functools import cache


@cache
def _system_call() -> Callable[[int, int, int, int], int] | None:
    try:
        call = ctypes.CDLL(None, use_errno=True).fallocate
    except AttributeError:  # As on macOS.
        return None
    call.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
    return call


def reserve_blocks(fd: int, offset: int, size: int) -> bool:
    """Give the file blocks for these bytes, and extend it to them. False, with nothing done, if the filesystem cannot.

    In that case `os.posix_fallocate` would write one byte to every block. That takes a request for each block on NFS
    before 4.2, and spoils the file on a mounted bucket. A shortage raises `OSError` with ENOSPC.
    """
    if (call := _system_call()) is None:
        return False
    while size and call(fd, 0, offset, size):
        number = ctypes.get_errno()
        if number in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            return False
        if number != errno.EINTR:
            raise OSError(number, os.strerror(number))
    return True
