"""A real filesystem that runs out of space."""

import ctypes
import os
import sys

import pytest
from ranks import run_alone


def on_a_small_disk(folder, mib, work):
    """`work()` in a process of its own, which alone sees a RAM disk of that size at `folder`."""

    def mounted(_):
        libc, new_namespace, all_private = ctypes.CDLL(None), 0x20000, 0x44000
        if libc.unshare(new_namespace) or libc.mount(None, b"/", None, all_private, None):
            return False
        if libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=%dm" % mib):
            return False
        work()
        return True

    folder.mkdir()
    if sys.platform != "linux" or not run_alone(mounted):
        pytest.skip("needs the right to mount")


def fill(folder):
    with open(folder / "rival", "wb") as rival, pytest.raises(OSError, match="No space"):
        while True:
            os.write(rival.fileno(), bytes(4096))
