"""A disk that promises no more than POSIX does, put under the real local store in place of its `os`.

Calls go through to a real folder, which stands for the page cache. Beside it, this keeps what has been
synced. Syncing a file keeps its bytes and not its name; syncing a folder keeps its names and nothing else.
"""

import errno
import os
import stat
import sys
import threading
from pathlib import Path

_CHANGING = ("open", "writev", "fsync", "link", "unlink", "mkdir", "rmdir")
_HARMLESS = (
    "access",
    "close",
    "fstat",
    "stat",
    "preadv",
    "scandir",
    "listdir",
    "readlink",
    "sched_getaffinity",
    "cpu_count",
)


class _File:
    def __init__(self, fd):
        self.fd, self.synced, self.cached = fd, b"", b""

    def look(self, disk):
        self.cached = os.pread(self.fd, os.fstat(self.fd).st_size, 0)

    def sync(self):
        self.synced = self.cached

    def after_cut(self, path, choose, image):
        old, new = self.synced, self.cached
        half = len(new) // 2
        torn = [new[:half], bytes(len(new)), bytes(half) + new[half:], new[:half] + bytes(len(new) - half)]
        image[path] = old if old == new else choose([old, *torn, new])


class _Folder:
    def __init__(self, fd):
        self.fd = fd
        self.names = {}
        """For each name, all that it has stood for since the last sync, oldest first. None is nothing."""

    def look(self, disk):
        now = {name: disk.node(name, self.fd) for name in os.listdir(self.fd)}
        for name in sorted({*now, *self.names}):
            past = self.names.setdefault(name, [None])
            if past[-1] is not now.get(name):
                past.append(now.get(name))

    def sync(self):
        self.names = {name: past[-1:] for name, past in self.names.items() if past[-1]}

    def after_cut(self, path, choose, image):
        image[path] = None
        for name, past in self.names.items():
            if node := choose(past):
                node.after_cut(f"{path}/{name}", choose, image)


class Disk:
    """`on_change()` is called after each operation that may have changed it. What `root` holds now is durable."""

    def __init__(self, root, *, skip_sync=lambda callers: False):
        self.on_change = lambda: None
        self.operations, self.kill_at = 0, None
        self.log = []
        self.has_links, self._lock = True, threading.RLock()
        self.sync_sites = set()
        self._skip_sync, self._nodes = skip_sync, {}
        self._root = self.node(root)
        self._look()
        for node in self._nodes.values():
            node.sync()

    @property
    def is_killed(self):
        """The process is as good as dead: nothing that it does from now on reaches the disk."""
        return self.kill_at is not None and self.operations > self.kill_at

    def node(self, name, folder=None):
        info = os.stat(name, dir_fd=folder)
        if info.st_ino not in self._nodes:
            # Held open, so that the number is never given to another file.
            kind = _Folder if stat.S_ISDIR(info.st_mode) else _File
            self._nodes[info.st_ino] = kind(os.open(name, os.O_RDONLY, dir_fd=folder))
        return self._nodes[info.st_ino]

    def _look(self):
        done = 0
        while fresh := list(self._nodes.values())[done:]:
            for node in fresh:
                node.look(self)
            done += len(fresh)

    def close_all(self):
        for node in self._nodes.values():
            os.close(node.fd)

    def after_cut(self, choose):
        """What a power cut leaves, as {path: bytes, or None for a folder}. `choose` picks one from old to new."""
        image = {}
        self._root.after_cut(".", choose, image)
        return image

    def _fsync(self, fd):
        frame, callers = sys._getframe(2), []
        while frame.f_code.co_filename.endswith(os.path.join("storage", "local.py")):
            callers.append(frame.f_code.co_name)
            frame = frame.f_back
        self.sync_sites.add(tuple(callers))
        info = os.fstat(fd)
        if info.st_ino in self._nodes and not self._skip_sync(callers):
            self._nodes[info.st_ino].sync()

    def __getattr__(self, name):
        if name not in _CHANGING:
            # A call that is not simulated, such as a rename, must not slip through unseen.
            assert name in _HARMLESS or not callable(getattr(os, name)), f"os.{name} is not simulated"
            return getattr(os, name)

        def operation(*args):
            if name == "open" and not args[1] & os.O_CREAT:
                return os.open(*args)
            if name == "link" and not self.has_links:
                raise OSError(errno.EPERM, "No hard links")
            with self._lock:
                self.operations += 1
                self.log.append(name)
                if self.is_killed:
                    raise OSError(errno.EIO, "Killed")
                result = self._fsync(*args) if name == "fsync" else getattr(os, name)(*args)
                if name != "fsync":
                    self._look()
                self.on_change()
                return result

        return operation


def write_image(image, folder):
    for path, data in image.items():
        if data is None:
            Path(folder, path).mkdir()
        else:
            Path(folder, path).write_bytes(data)
