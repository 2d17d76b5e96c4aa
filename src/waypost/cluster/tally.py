"""How ranks learn that all hold a snapshot, with no round: each adds to one number in the job's store."""

from __future__ import annotations

from contextlib import suppress

from waypost.cluster.board import polling
from waypost.cluster.channel import Channel
from waypost.host import has_exited

_BITS = 21
_DONE, _BAD, _READY = 1, 1 << _BITS, 1 << 2 * _BITS
_PATIENCE_S = 30.0


class Tally:
    """Of one snapshot. A store that has gone only means that none counts as whole any more."""

    def __init__(self, channel: Channel, key: str) -> None:
        self._channel, self._key = channel, key
        self._seen = 0
        self.has_voted = self.is_ready = False

    def _add(self, amount: int) -> None:
        if (values := self._channel.values) is None:
            self._seen += amount
            return
        with suppress(RuntimeError):
            self._seen = values.add(self._key, amount)

    def _count(self, field: int) -> int:
        return self._seen // field % (1 << _BITS)

    def agrees(self, digest: bytes) -> bool:
        """Whether `digest` is that of the first rank to ask."""
        with suppress(RuntimeError):
            values = self._channel.values
            return values is None or values.compare_set(f"{self._key}/digest", b"", digest) == digest
        return False

    def vote(self, *, is_good: bool, is_ready: bool) -> None:
        """This rank is done with the snapshot. `is_ready`: it can afford the next at the end of this step."""
        self.has_voted, self.is_ready = True, is_ready
        self._add(_DONE + _BAD * (not is_good) + _READY * is_ready)

    def say_ready(self) -> None:
        self.is_ready = True
        self._add(_READY)

    def all_are_ready(self) -> bool:
        if self._count(_READY) < self._channel.size:
            self._add(0)
        return self._count(_READY) >= self._channel.size

    def has_failed(self) -> bool:
        self._add(0)
        return self._count(_BAD) > 0

    def outcome(self) -> bool:
        """Whether all ranks hold it. That is known at once, unless the next snapshot has been forced early."""
        size, welcome = self._channel.size, self._channel.welcome
        for waited in polling(size):
            if self._count(_DONE) < size and not self._count(_BAD):
                self._add(0)
            if self._count(_DONE) >= size or self._count(_BAD):
                break
            if waited > _PATIENCE_S or (welcome and any(map(has_exited, welcome.neighbours.values()))):
                self._add(_BAD)  # So that no rank takes it for whole later, and overwrites the one before.
                return False
        return not self._count(_BAD)

    def remove(self) -> None:
        """For one rank, once all have voted on the next."""
        if (values := self._channel.values) is not None:
            with suppress(RuntimeError):
                values.delete_key(self._key)
                values.delete_key(f"{self._key}/digest")
