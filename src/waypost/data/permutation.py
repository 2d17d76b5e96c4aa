"""Shuffles that need no table and no library's random generator.

Saved positions point into these orders, so their results must never change.
"""

from __future__ import annotations

from math import isqrt

from xxhash import xxh3_64_intdigest


def derive_key(*parts: int | str) -> int:
    """A 64-bit key that is unrelated to the key of any other `parts`."""
    return xxh3_64_intdigest("/".join(map(str, parts)).encode())


class Permutation:
    """A shuffle of `range(size)`, chosen by `key` and read at any place in constant time.

    It is a Feistel network on the smallest square that holds `size` numbers. A result that falls
    outside the range goes through the network again, which keeps the mapping one-to-one.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._side = isqrt(max(size - 1, 0)) + 1
        # On a tiny square a round has few outcomes, and six rounds would favour some orders.
        rounds = 6 if size > 1024 else 16
        self._keys = [derive_key(key, number) for number in range(rounds)]

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        side = self._side
        while True:
            left, right = divmod(index, side)
            for key in self._keys:
                left, right = right, (left + xxh3_64_intdigest(right.to_bytes(8, "little"), key)) % side
            index = left * side + right
            if index < self._size:
                return index
