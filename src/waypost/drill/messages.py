"""What a job is told to do, and what it tells back."""

from __future__ import annotations

import logging

import msgspec


class Kill(msgspec.Struct, frozen=True):
    """SIGKILL for `rank` once it has done `step`: before that step's save, or halfway through a shard of it."""

    step: int
    rank: int
    in_save: bool

    def __str__(self) -> str:
        when = f"during the save of step {self.step}" if self.in_save else f"after step {self.step}, before its save"
        return f"rank {self.rank} {when}"


class DemoPlan(msgspec.Struct, kw_only=True):
    """For the demo's script."""

    location: str
    steps: int
    every: int
    on_gpus: bool
    kill: Kill | None = None


class Instructions(msgspec.Struct, kw_only=True):
    """For Waypost inside a user's script."""

    scratch: str
    messages: str
    last_step: int
    kill: Kill | None


class Fingerprint(msgspec.Struct, frozen=True):
    """Of the demo's whole state, so that it is the same however the state is sharded."""

    weights: str
    moments: str
    position: int


class Digest(msgspec.Struct, frozen=True, array_like=True):
    """Of what all ranks hold under one key."""

    hash: str
    text: str | None = None
    """The start of a value; None for a tensor."""
    is_scalar: bool = False
    """Whether it is a number or a short string, as a clock's reading would be."""


class Opened(msgspec.Struct, tag=True):
    """A Checkpointer was made."""

    location: str


class Peeked(msgspec.Struct, tag=True):
    """The script had read a real run before it turned out to be the script's own."""


class Refused(msgspec.Struct, tag=True):
    why: str


class RankResumed(msgspec.Struct, tag=True):
    step: int
    state: Fingerprint | None = None


class Warned(msgspec.Struct, tag=True):
    text: str


class RankStepped(msgspec.Struct, tag=True):
    step: int
    loss: float | None = None
    """None if it is not known, or not finite."""


class RankSaved(msgspec.Struct, tag=True):
    step: int
    world_size: int
    writers: list[int]
    """The ranks that wrote a shard."""
    digests: dict[str, Digest]


class Killed(msgspec.Struct, tag=True):
    rank: int
    pid: int
    key: str | None
    """The file that it was writing."""


class CutOff(msgspec.Struct, tag=True):
    """The script has come to the drill's last step, and its saves are committed."""


class Finished(msgspec.Struct, tag=True):
    state: Fingerprint


Message = Opened | Peeked | Refused | RankResumed | Warned | RankStepped | RankSaved | Killed | CutOff | Finished


class Messenger(logging.Handler):
    """Appends events to a file; as a logger's handler, its warnings too."""

    def __init__(self, path: str) -> None:
        super().__init__(logging.WARNING)
        self._path = path

    def tell(self, event: Message) -> None:
        with open(self._path, "ab", buffering=0) as file:
            file.write(msgspec.json.encode(event) + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(Warned(record.getMessage()))
