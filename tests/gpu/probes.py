"""What the stand-in for CUDA can tell a test, and a real GPU cannot."""

import ctypes
import json

import pytest

needs_the_stand_in = pytest.mark.skipif(
    not hasattr(ctypes.CDLL(None), "emu_counts"), reason="needs the stand-in for CUDA"
)


def ask(name, result_type=ctypes.c_long):
    function = getattr(ctypes.CDLL(None), name)
    function.restype = result_type
    return function()


def counts():
    """The launches, copies, waits and pins since the last call."""
    return json.loads(ask("emu_counts", ctypes.c_char_p))


def total(seen, *words):
    """Of the counts that have any of `words` in their names, on all threads."""
    return sum(count for name, count in seen.items() if "bytes" not in name and any(word in name for word in words))
