"""A process that hashes staged bytes, since a thread would hold the GIL for that, and keep training from its GPU."""

from __future__ import annotations

import logging
import marshal
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress

import xxhash

from waypost.format import hashing
from waypost.host import cores, ranks_on_node
from waypost.parallel import each

log = logging.getLogger("waypost")

_WORTH_BYTES = 32 << 20
_WORTH_ANOTHER_BYTES, _MOST_PROCESSES, _CORES_FOR_EACH = 128 << 20, 4, 3


class HashHelper:
    """It is started anew from its file, never forked, and ends with this process. Without it, the caller hashes."""

    def __init__(self) -> None:
        self._turn, self._owner = threading.Lock(), os.getpid()
        self.process: subprocess.Popen[bytes] | None = None
        self._fds: list[int] = []
        self._end: weakref.finalize[[subprocess.Popen[bytes], int], HashHelper] | None = None
        self._others: list[HashHelper] = []

    def table(self, block_bytes: int, runs: list[hashing.Run], memories: Mapping[int, memoryview]) -> bytes:
        """The hashes of the blocks. One core hashes far more slowly than a GPU sends, so spare cores share the work."""
        size = sum(stop - start for _, start, stop in runs)
        count = min(size // _WORTH_ANOTHER_BYTES, _MOST_PROCESSES, cores() // ranks_on_node() // _CORES_FOR_EACH)
        if count < 2 or min(memories) < 0:
            return self.answer([(block_bytes, runs)], memories)[0]
        self._others += [HashHelper() for _ in range(count - 1 - len(self._others))]
        helpers, share = [self, *self._others], -(-size // (count * block_bytes)) * block_bytes

        def hash_share(number: int) -> bytes:
            part = list(_cut(runs, number * share, (number + 1) * share))
            return helpers[number].answer([(block_bytes, part)], memories)[0]

        return b"".join(each(hash_share, range(count), threads=count))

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
                    self._end_process()
        return hashing.answer(jobs, memories)

    def _ask(self, jobs: list[hashing.Job], fds: list[int]) -> list[bytes]:
        if self.process is None or self.process.poll() is not None or fds != self._fds:
            self._end_process()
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
        for helper in (self, *self._others):
            helper._end_process()

    def _end_process(self) -> None:
        if self._end:
            self._end()
        self.process = self._end = None


def _cut(runs: list[hashing.Run], first: int, last: int) -> Iterator[hashing.Run]:
    """The bytes from `first` to `last` of the runs, taken end to end."""
    for fd, start, stop in runs:
        if first < stop - start and last > 0:
            yield fd, start + max(first, 0), min(start + last, stop)
        first, last = first - (stop - start), last - (stop - start)


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        with suppress(OSError), process:
            process.kill()
