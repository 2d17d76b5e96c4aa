"""Counting the bytes of a long job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all, from any thread, one call at a time."""


class Meter:
    def __init__(self, progress: Progress | None, total: int = 0) -> None:
        self._progress, self.total, self.done = progress, total, 0
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self.done += count
            if self._progress:
                self._progress(self.done, max(self.done, self.total))

    def counting(self, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            yield chunk
            self.add(len(chunk))
