"""What a trainer is told to do, and what it tells back."""

from __future__ import annotations

import msgspec


class Plan(msgspec.Struct, kw_only=True):
    location: str
    steps: int
    every: int
    kill_at_save: int | None = None
    """The step in whose save the last rank gets SIGKILL."""


class Fingerprint(msgspec.Struct, frozen=True):
    """Of the whole state, so that it is the same however the state is sharded."""

    weights: str
    moments: str
    position: int


class Resumed(msgspec.Struct, tag=True):
    step: int
    state: Fingerprint


class Warned(msgspec.Struct, tag=True):
    text: str


class Stepped(msgspec.Struct, tag=True):
    step: int
    loss: float | None
    """None if it is not finite."""


class Killed(msgspec.Struct, tag=True):
    rank: int
    key: str
    """The file that it was writing."""


class Finished(msgspec.Struct, tag=True):
    state: Fingerprint


Event = Resumed | Warned | Stepped | Killed | Finished
