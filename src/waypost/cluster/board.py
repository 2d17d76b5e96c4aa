"""The key-value store on which ranks leave messages for each other."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

# torch's TCPStore refuses a value of more than 8 MiB.
_PART_BYTES = 4 << 20
_COMPRESS_FROM_BYTES = 16 << 10
_PLAIN, _COMPRESSED, _IN_PARTS = b"p", b"z", b"n"


class KeyValues(Protocol):
    """The part of `torch.distributed.Store` that is used. None of these calls waits for a key."""

    def set(self, key: str, value: Any, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def multi_get(self, keys: list[str], /) -> list[bytes]: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def compare_set(self, key: str, expected: Any, desired: Any, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...


class Board:
    """Messages of any size over a `KeyValues`."""

    def __init__(self, values: KeyValues) -> None:
        self.values = values

    def has(self, key: str) -> bool:
        return self.values.check([key])

    def pack(self, message: bytes, spill: str) -> tuple[bytes, list[str]]:
        """A value that stands for `message`, and the keys under `spill` that hold what did not fit."""
        if len(message) < _COMPRESS_FROM_BYTES:
            return _PLAIN + message, []
        data = zlib.compress(message, 1)
        if len(data) <= _PART_BYTES:
            return _COMPRESSED + data, []
        keys = []
        for start in range(0, len(data), _PART_BYTES):
            keys.append(f"{spill}/{start}")
            self.values.set(keys[-1], data[start : start + _PART_BYTES])
        return _IN_PARTS + "\n".join(keys).encode(), keys

    def unpack(self, value: bytes) -> tuple[bytes, list[str]]:
        kind, data = value[:1], value[1:]
        if kind == _PLAIN:
            return data, []
        if kind == _COMPRESSED:
            return zlib.decompress(data), []
        keys = data.decode().split("\n")
        return zlib.decompress(b"".join(self.values.get(key) for key in keys)), keys

    def get_all(self, keys: Sequence[str]) -> Iterator[bytes]:
        for start in range(0, len(keys), 1024):
            yield from self.values.multi_get(list(keys[start : start + 1024]))

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.values.delete_key(key)


def polling(ranks: int, clock: Callable[[], float] = time.monotonic) -> Iterator[float]:
    """The seconds waited so far, without end, with pauses that grow with the wait and with the job.

    A blocking wait on the store would be simpler, but could watch neither two keys nor a process.
    """
    start = clock()
    longest = 0.02 + ranks * 5e-5
    while True:
        waited = clock() - start
        yield waited
        time.sleep(min(longest, 2e-4 + ranks * 5e-6 + waited / 50))


def name_ranks(ranks: Iterable[int]) -> str:
    """ "rank 3", or "ranks 1-7, 9"."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in spans[:20])
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {text}{', ...' if len(spans) > 20 else ''}"
