"""Freeing the staging buffer as a RAM disk takes its bytes, so that the two together hold the state only once."""

from __future__ import annotations

import os
from collections.abc import Sequence

from waypost.engine.host_memory import HostMemory


class Loan:
    """The parts of one snapshot that are in files instead. The files stay open, so that none can be lost."""

    def __init__(self, memory: HostMemory) -> None:
        self._memory = memory
        self._files: dict[str, tuple[int, list[memoryview]]] = {}

    def on_written(self, path: str, chunks: Sequence[memoryview]) -> None:
        if path not in self._files:
            self._files[path] = os.open(path, os.O_RDONLY), []
        self._files[path][1].extend(chunks)
        self._memory.give_back(chunks)

    def recall(self) -> None:
        """Make the snapshot whole again, for a save that has to go elsewhere."""
        for fd, chunks in self._files.values():
            offset = 0
            for chunk in chunks:
                if chunk.obj is self._memory.map and os.preadv(fd, [chunk], offset) != len(chunk):
                    raise OSError("a file of the local tier was cut short while it was being written")
                offset += len(chunk)

    def end(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1][0])
