"""Making this process look like one on another system. Call before Waypost is imported."""

import errno
import fcntl
import mmap
import os
import signal
import socket
import sys
import tempfile
import time

_NOT_ON_MACOS = {
    os: "posix_fallocate posix_fadvise POSIX_FADV_ O_DIRECT$ O_TMPFILE O_NOATIME O_PATH memfd_create MFD_ fdatasync "
    "sched_getaffinity sched_setaffinity pidfd_open P_PIDFD RWF_ pipe2 eventfd splice copy_file_range getrandom "
    "getxattr setxattr listxattr waitid unshare setns",
    fcntl: "F_GET_SEALS F_ADD_SEALS F_SEAL_ F_GETPIPE_SZ F_SETPIPE_SZ FICLONE",
    mmap: "MAP_POPULATE MAP_STACK MAP_DENYWRITE MADV_HUGEPAGE MADV_NOHUGEPAGE MADV_REMOVE MADV_DONTFORK MADV_DOFORK "
    "MADV_DONTDUMP MADV_DODUMP MADV_MERGEABLE",
    signal: "pidfd_send_signal sigtimedwait sigwaitinfo SIGRTMIN SIGRTMAX SIGPWR",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_CORK TCP_QUICKACK SO_PEERCRED MSG_MORE",
    time: "pthread_getcpuclockid CLOCK_BOOTTIME",
}
_F_FULLFSYNC, _LAST_ADVICE = 51, 10
fully_synced = []
"""The inodes that F_FULLFSYNC was asked for."""


def _is_linuxs(path):
    path = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/shm/"))


def _audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.mkdir") and _is_linuxs(arguments[0]):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])
    if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("\0", b"\0"):
        raise FileNotFoundError(errno.ENOENT, "macOS has no abstract sockets")
    if event == "ctypes.dlsym" and arguments[1] in ("prctl", "fallocate", "memfd_create", "mremap", "sync_file_range"):
        raise AttributeError(f"{arguments[1]}: symbol not found")


def _hiding_paths(function):
    return lambda path, *rest, **options: function("/no/such/path" if _is_linuxs(path) else path, *rest, **options)


def _below_2_gib(function):
    def call(fd, buffers, *rest):
        if sum(memoryview(each).nbytes for each in buffers) >= 1 << 31:
            raise OSError(errno.EINVAL, "Invalid argument")
        return function(fd, buffers, *rest)

    return call


class _Map(mmap.mmap):
    def resize(self, size):
        raise SystemError("mmap: resizing not available--no mremap()")

    def madvise(self, advice, *span):
        if advice > _LAST_ADVICE:
            raise OSError(errno.EINVAL, "Invalid argument")
        super().madvise(advice, *span)


def pretend_macos():
    """torch is imported first, since this build of it is Linux's."""
    import torch._dynamo
    import torch.distributed.fsdp  # noqa: F401

    for module, names in _NOT_ON_MACOS.items():
        for name in [name for name in vars(module) if f"{name}$".startswith(tuple(names.split()))]:
            delattr(module, name)
    for name in ("stat", "lstat", "access", "readlink", "statvfs"):
        setattr(os, name, _hiding_paths(getattr(os, name)))
    for name in ("writev", "readv", "preadv", "pwritev"):
        setattr(os, name, _below_2_gib(getattr(os, name)))
    control = fcntl.fcntl

    def with_full_sync(fd, command, *rest):
        if command != _F_FULLFSYNC:
            return control(fd, command, *rest)
        fully_synced.append(os.fstat(fd).st_ino)
        return os.fsync(fd)

    fcntl.fcntl, fcntl.F_FULLFSYNC = with_full_sync, _F_FULLFSYNC
    mmap.mmap, mmap.PAGESIZE, mmap.ALLOCATIONGRANULARITY = _Map, 16384, 16384
    tempfile._O_TMPFILE_WORKS = False  # It looked for the flag when it was imported.
    sys.addaudithook(_audit)
    sys.platform = "darwin"
