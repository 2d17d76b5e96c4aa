"""A process that hashes staged bytes, since a thread would hold the GIL for that, and keep training from its GPU."""

from __future__ import annotations

import logging
import marshal
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress

import xxhash

from waypost.format import hashing

log = logging.getLogger("waypost")

_WORTH_BYTES = 32 << 20


class HashHelper:
    """It is started anew from its file, never forked, and ends with this process. Without it, the caller hashes."""

    def __init__(self) -> None:
        self._turn, self._owner = threading.Lock(), os.getpid()
        self.process: subprocess.Popen[bytes] | None = None
        self._fds: list[int] = []
        self._end: weakref.finalize[[subprocess.Popen[bytes], int], HashHelper] | None = None

    def answer(self, jobs: list[hashing.Job], memories: Mapping[int, memoryview]) -> list[bytes]:
        """A memory that cannot be shared has a negative number for its file descriptor. Any thread may call."""
        size = sum(stop - start for _, runs in jobs for _, start, stop in runs)
        can_start = sys.executable and not hasattr(sys, "frozen") and self._owner == os.getpid()
        if size >= _WORTH_BYTES and can_start and min(memories) >= 0:
            with self._turn:
                try:
                    return self._ask(jobs, sorted(memories))
                except (OSError, EOFError, ValueError) as error:  # As after a signal to the whole process group.
                    log.debug("The process that hashes did not answer: %r", error)
                    self.close()
        return hashing.answer(jobs, memories)

    def _ask(self, jobs: list[hashing.Job], fds: list[int]) -> list[bytes]:
        if self.process is None or self.process.poll() is not None or fds != self._fds:
            self.close()
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-P", hashing.__file__, str(self._owner), *map(str, fds)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.path.dirname(xxhash.__path__[0])},
                pass_fds=fds,
            )
            self._fds, self._end = fds, weakref.finalize(self, _end, self.process, self._owner)
        assert self.process.stdin and self.process.stdout
        # As one string each way, which is read in one call.
        marshal.dump(marshal.dumps(jobs), self.process.stdin)
        self.process.stdin.flush()
        answers: list[bytes] = marshal.loads(marshal.load(self.process.stdout))
        return answers

    def close(self) -> None:
        if self._end:
            self._end()
        self.process = self._end = None


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        with suppress(OSError), process:
            process.kill()
