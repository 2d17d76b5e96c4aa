"""Real FUSE mounts of a folder that behave as NFS 4.1 or Mountpoint for S3 do. Run as a script, this serves one."""

import errno
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_LIBRARY = Path(__file__).resolve().parents[2] / ".servers/fuse/lib/libfuse3.so"


@contextmanager
def mounted(folder, kind):
    """Yields the mount point, and the file that names each write and each refusal. `kind` is a class below."""
    import pytest

    point, behind, log = folder / "mount", folder / "behind", folder / "log"
    point.mkdir(), behind.mkdir(), log.touch()
    env = os.environ | ({"FUSE_LIBRARY_PATH": str(_LIBRARY)} if _LIBRARY.exists() else {})
    server = subprocess.Popen([sys.executable, "-P", __file__, kind, point, behind, log], env=env)
    try:
        while not os.path.ismount(point):
            if server.poll() is not None:
                pytest.skip("needs libfuse and the right to mount")
            time.sleep(0.02)
        yield point, log
    finally:
        server.terminate()  # libfuse then unmounts.
        server.wait()


class OldNfs:
    """It has no fallocate."""

    use_ns = True

    def __init__(self, behind, log):
        self._behind, self._log = behind, log

    def _note(self, text):
        with open(self._log, "a") as file:
            print(text, file=file)

    def getattr(self, path, handle=None):
        found = os.lstat(self._behind + path)
        return {name: getattr(found, name) for name in ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid")}

    def statfs(self, path):
        return {"f_bsize": 4096, "f_frsize": 4096, "f_blocks": 1 << 30, "f_bavail": 1 << 30, "f_namemax": 255}

    def readdir(self, path, handle):
        return [".", "..", *os.listdir(self._behind + path)]

    def mkdir(self, path, mode):
        os.mkdir(self._behind + path, mode)

    def rmdir(self, path):
        os.rmdir(self._behind + path)

    def unlink(self, path):
        os.unlink(self._behind + path)

    def create(self, path, mode, *_):
        return os.open(self._behind + path, os.O_RDWR | os.O_CREAT, mode)

    def open(self, path, flags):
        return os.open(self._behind + path, os.O_RDWR | flags & os.O_TRUNC)

    def read(self, path, size, offset, handle):
        return os.pread(handle, size, offset)

    def write(self, path, data, offset, handle):
        self._note(f"write {len(data)}")
        return os.pwrite(handle, data, offset)

    def truncate(self, path, size, handle=None):
        os.truncate(self._behind + path, size)

    def release(self, path, handle):
        os.close(handle)


class Bucket(OldNfs):
    """`mount-s3 --allow-delete`: only new files, written in order and unreadable until synced. No rename or link."""

    def __init__(self, behind, log):
        super().__init__(behind, log)
        self._writing = {}

    def _refuse(self, what, number=errno.EPERM):
        self._note(f"refused {what}")
        raise OSError(number, what)

    def create(self, path, mode, *_):
        self._writing[path] = handle = super().create(path, mode)
        return handle

    def open(self, path, flags):
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self._refuse("overwrite")
        if path in self._writing:
            self._refuse("early read")
        return super().open(path, flags)

    def write(self, path, data, offset, handle):
        if self._writing.get(path) != handle or offset != os.fstat(handle).st_size:
            self._refuse("out of order", errno.EINVAL)
        return super().write(path, data, offset, handle)

    def truncate(self, path, size, handle=None):
        self._refuse("overwrite")

    def fsync(self, path, only_data, handle):
        if self._writing.get(path) == handle:
            del self._writing[path]

    def release(self, path, handle):
        self.fsync(path, False, handle)
        super().release(path, handle)


class DefaultBucket(Bucket):
    """`mount-s3` without any flag, which deletes nothing either."""

    def unlink(self, path):
        self._refuse("delete")


if __name__ == "__main__":
    import mfusepy

    kind, point, behind, log = sys.argv[1:]
    with suppress(RuntimeError):  # Which is how it reports a signal. libfuse prints why it could not mount.
        mfusepy.FUSE(globals()[kind](behind, log), point, foreground=True, nothreads=True)
