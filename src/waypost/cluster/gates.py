"""How any rank calls all ranks to one step, at about one request a step."""

from __future__ import annotations

from waypost.cluster.board import KeyValues, polling

_CALL = 1 << 42
_PATIENCE_S = 0.25


class Gate:
    """Lets any rank call all of them to a meeting between two steps, at one request a step and no waiting.

    One key holds the furthest boundary that any rank has reached, the last at which a snapshot is due, and "!" if all
    must meet at the furthest.

    The first rank to reach a boundary decides it, in one compare-and-set. A rank that comes later
    and wants a meeting books the next boundary that nobody has passed. A gate serves until its meeting.
    """

    def __init__(self, values: KeyValues | None, key: str) -> None:
        self._values, self._key = values, key
        self._reached = self._snapshot = 0
        self._meeting: int | None = None

    @property
    def is_at_snapshot(self) -> bool:
        return self._snapshot == self._reached

    def must_meet(self, *, wanted: bool, snapshot: bool = False) -> bool:
        """Call on every rank at every boundary. It is True at the same one on all, and so is `is_at_snapshot`.

        A rank may ask for a `snapshot` only once all have taken the last, so that none can miss one.
        """
        self._reached += 1
        if self._values is None:
            self._snapshot = self._reached * snapshot
            return wanted
        if self._meeting is None:
            before = b"%d %d" % (self._reached - 1, self._snapshot) if self._reached > 1 else b""
            after = b"%d %d%s" % (self._reached, self._reached if snapshot else self._snapshot, b"!" * wanted)
            now = self._values.compare_set(self._key, before, after)
            while True:
                furthest, self._snapshot = map(int, now.rstrip(b"!").split())
                if now.endswith(b"!"):
                    self._meeting = furthest
                if self._meeting or not wanted:
                    break
                now = self._values.compare_set(self._key, now, b"%d %d!" % (furthest + 1, self._snapshot))
        return self._meeting == self._reached

    def remove(self) -> None:
        """For one rank, once all have left the gate behind."""
        if self._values is not None:
            self._values.delete_key(self._key)


class LockstepGate:
    """Lets any rank call all of them to a meeting at the very boundary where that rank is. So all wait for the last.

    Each rank adds one to a counter, or `_CALL` if it wants the meeting. Two counters take turns, since a rank may come
    to the next boundary before another has read the outcome of this one. A gate serves until its meeting.
    """

    is_at_snapshot = False
    """A rank that wants a snapshot calls a meeting."""

    def __init__(self, values: KeyValues | None, key: str, size: int) -> None:
        self._values, self._key, self._size = values, key, size
        self._reached = 0

    def must_meet(self, *, wanted: bool, snapshot: bool = False) -> bool:
        """Call on every rank at every boundary. It is True at the same one on all."""
        wanted = wanted or snapshot
        if self._values is None:
            return wanted
        turn, which = divmod(self._reached, 2)
        self._reached += 1
        key, all_here = f"{self._key}/{which}", (turn + 1) * self._size
        count = self._values.add(key, _CALL if wanted else 1)
        for waited in polling(self._size):
            if count < all_here:
                count = self._values.add(key, 0)
            if count < all_here and waited > _PATIENCE_S:
                # A rank may have died, or be in another call, which only a meeting can tell. If that rank has come
                # meanwhile and gone on, the count has changed, and this changes nothing.
                count = int(self._values.compare_set(key, b"%d" % count, b"%d" % (count + _CALL)))
            if count >= all_here:
                break
        return count >= _CALL

    def remove(self) -> None:
        """For one rank, once all have left the gate behind."""
        if self._values is not None:
            for which in range(2):
                self._values.delete_key(f"{self._key}/{which}")


class StopGate:
    """Lets any rank stop all of them at a save, where saves are the only boundaries, and again with no waiting.

    One key holds the furthest step that any rank has passed, and "!" if all must stop at the next. It goes by steps,
    so a rank that skips a save stays in agreement.
    """

    def __init__(self, values: KeyValues | None, key: str) -> None:
        self._values, self._key = values, key

    def must_stop(self, step: int, *, wanted: bool) -> bool:
        if self._values is None:
            return wanted
        now = b""
        while not now.endswith(b"!"):
            passed = int(now or -1)
            if passed >= step and not wanted:
                return False
            now = self._values.compare_set(self._key, now, b"%d!" % passed if wanted else b"%d" % step)
        return step > int(now[:-1])
