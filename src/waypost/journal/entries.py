"""What a job tells its journal. A time is in seconds since 1970, or as text in ISO 8601."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

Ending = Literal["finished", "preempted", "interrupted", "failed", "rolled back", "resumed"]

CIRCUMSTANCE, ECHO, WITNESSED, CONFESSED, SUPERVISED = range(5)
"""How well a `Blame` is founded. A circumstance is no failure, and only explains an end that nobody announced."""


class Process(msgspec.Struct, frozen=True):
    """A job's first rank."""

    host: str
    space: str | None
    """Names the processes among which `pid` counts."""
    pid: int


class Start(msgspec.Struct, frozen=True):
    """What a process spent its time on before it could train."""

    import_s: float = 0.0
    set_up_s: float = 0.0
    load_s: float = 0.0


class Span(msgspec.Struct, tag="span", kw_only=True, omit_defaults=True):
    """A stretch of training, from a start or a rollback to the next."""

    writer: str
    """Stands for one Checkpointer."""
    launch: str
    """The same on all the ranks that were started together, and for their supervisors."""
    process: Process
    ranks: int
    is_on_one_host: bool = True
    began: float
    first_step: int
    """The step that it went on from."""
    until: float
    step: int
    """The last that it finished, at `until`."""
    local_step: int | None = None
    """The newest in the local tier."""
    seen: float
    """Its last sign of life."""
    stall_s: float = 0.0
    start: Start | None = None
    usual_step_s: float | None = None
    """Of the spans before it, until it has made its first step after a restart."""
    warm_up_s: float = 0.0
    """How much longer that step took."""
    lost_steps: int = 0
    lost_s: float = 0.0
    """These two are what earlier spans had trained past `first_step`."""
    ending: Ending | None = None
    detail: str = ""
    """The signal, or the cause of the rollback."""
    entries: int = 0
    """How many of its writer's entries the journal has taken in."""


class Blame(msgspec.Struct, tag="blame", frozen=True, kw_only=True):
    """One party's word on why a launch ended."""

    launch: str
    time: float
    certainty: int
    cause: str
    rank: int | None = None
    host: str | None = None
    step: int | None = None
    """The furthest that any rank had finished, if the party knows."""


class Straggler(msgspec.Struct, tag="straggler", frozen=True, kw_only=True):
    time: str
    step: int
    rank: int
    host: str
    own_seconds: float
    others_seconds: float
    description: str


class Divergence(msgspec.Struct, tag="divergence", frozen=True, kw_only=True):
    time: str
    step: int
    keys: list[str]
    ranks: list[int]
    hosts: list[str]
    description: str


class Began(msgspec.Struct, tag="began", array_like=True):
    span: Span
    saved: float | None
    """When the checkpoint that it goes on from was made."""


class Confirmed(msgspec.Struct, tag="confirmed", array_like=True):
    """The writer is known to be continuing the run. Without this, none of its entries counts."""


class Stepped(msgspec.Struct, tag="stepped", array_like=True):
    time: float
    step: int
    stall_s: float
    """Since the entry before."""
    local_step: int | None


class Measured(msgspec.Struct, tag="measured", array_like=True):
    step: int
    values: dict[str, float | None]


class Watching(msgspec.Struct, tag="watching", array_like=True):
    """The metrics that the journal keeps however many others there are."""

    names: list[str]


class Saved(msgspec.Struct, tag="saved", array_like=True):
    step: int
    values: dict[str, float]


class Ended(msgspec.Struct, tag="ended", array_like=True):
    time: float
    stall_s: float
    ending: Ending
    detail: str = ""


class Noted(msgspec.Struct, tag="noted", array_like=True):
    note: Blame | Straggler | Divergence


Entry: TypeAlias = Began | Confirmed | Stepped | Measured | Watching | Saved | Ended | Noted
