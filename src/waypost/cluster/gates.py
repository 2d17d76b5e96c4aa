"""How any rank calls all ranks to one step, at one request a step and with no waiting."""

from __future__ import annotations

from waypost.cluster.board import KeyValues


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
