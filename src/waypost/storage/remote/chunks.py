"""The bytes of one upload, which may have to be sent more than once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

REPLAY_BYTES = 64 << 20
_GATHER_BYTES = 256 << 10


def _gathered(chunks: Iterable[memoryview], size: int) -> Iterator[memoryview]:
    """`chunks`, with runs of small ones copied together: a client pays for each, in a return to the GIL."""
    small = bytearray()
    total = 0
    for chunk in chunks:
        total += len(chunk)
        if total > size:
            break
        is_large = len(chunk) >= _GATHER_BYTES
        if not is_large:
            small += chunk
        if small and (is_large or len(small) >= 4 * _GATHER_BYTES):
            yield memoryview(small)
            small = bytearray()
        if is_large:
            yield chunk
    if total != size:
        raise ValueError(f"A file of {size} bytes was announced, but {'more' if total > size else total} came.")
    if small:
        yield memoryview(small)


class Chunks:
    """Passes chunks on lazily, and keeps the first `REPLAY_BYTES` so that a young upload can start over."""

    def __init__(self, source: Iterable[memoryview], size: int) -> None:
        self.size = size
        self.exhausted = False
        self._source = _gathered(source, size)
        self._taken_bytes = 0
        self._last_sizes = (0, 0)
        self._unanswered_bytes = -1
        self._kept: list[memoryview] = []
        self._error: BaseException | None = None

    @property
    def can_restart(self) -> bool:
        taken = self._taken_bytes
        return taken <= REPLAY_BYTES or taken - sum(self._last_sizes) <= self._unanswered_bytes

    def keep_until_answered(self, window_bytes: int) -> None:
        """Keep all that a client takes before it hears of its first part: its window, and up to two chunks more."""
        self._unanswered_bytes = window_bytes

    def __iter__(self) -> Iterator[memoryview]:
        """Every chunk, from the first. Only while `can_restart`."""
        if not self.can_restart:
            raise OSError("The upload cannot start over.")
        yield from list(self._kept)
        while (chunk := self._take()) is not None:
            yield chunk

    def _take(self) -> memoryview | None:
        self.raise_if_failed()
        try:
            chunk = next(self._source, None)
        except BaseException as error:
            self._error = error
            raise
        if chunk is None:
            self.exhausted = True
            return None
        self._taken_bytes += len(chunk)
        self._last_sizes = (self._last_sizes[1], len(chunk))
        if self.can_restart:
            self._kept.append(chunk)
        else:
            self._kept.clear()
        return chunk

    def raise_if_failed(self) -> None:
        """Raise what the source raised, which a client may have wrapped or replaced."""
        if self._error is not None:
            raise self._error
