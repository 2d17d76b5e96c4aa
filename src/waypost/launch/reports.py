"""What the supervisors tell the first of them after each generation of trainers, and what it answers."""

from __future__ import annotations

import secrets
from typing import Literal

import msgspec

from waypost.recovery.status import Incident, Progress

DRAINED = 69
PREEMPTED = 75
HUNG = 124

FailureKind = Literal["failed", "stopped", "hung", "waited", "echo"]
"""A trainer that "waited" ended after standing still for long, as a collective's timeout makes it. An "echo" only says
that another rank has gone."""


class TrainerFailure(msgspec.Struct, kw_only=True):
    kind: FailureKind
    cause: str
    """As in "raised ValueError"."""
    exit_code: int
    text: str = ""
    traceback: str = ""
    order: int = 0
    """1 for the first rank to make a failure known."""
    is_outage: bool = False
    is_superseded: bool = False
    for_journal: str = ""
    """In place of `cause`, with what is safe to store. `text` and `traceback` are for the terminal alone."""
    is_nobodys_fault: bool = False
    is_of_hardware: bool = False


class Loss(msgspec.Struct):
    """A supervisor or a node that went missing, as another supervisor saw it."""

    rank: int
    host: str
    cause: str
    doubt: int
    """Of several accounts, that with the least counts."""
    time_s: float
    is_of_hardware: bool = False


class Ending(msgspec.Struct):
    action: Literal["regroup", "end"]
    exit_code: int
    message: str
    unseated: int | None = None
    """The node that gives up its seat."""


class NodeFault(msgspec.Struct):
    """A failure that was one node's own."""

    node_name: str
    cause: str
    time_s: float
    used_a_restart: bool


class History(msgspec.Struct, kw_only=True):
    generation: int = 0
    failures: int = 0
    """Of trainers. torchrun counts those of supervisors and nodes."""
    furthest: int = -1
    stalls: int = 0
    """Failures since the job last got further than before."""
    last: tuple[int | None, str] | None = None
    repeats: int = 0
    """Of the step and cause `last`."""
    job: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    has_resumed: bool = False
    uses_waypost: bool = False
    is_short_of_memory: bool = False
    fell_back_at: int = -1
    """The step of the last failure for which the job went back past its local tier."""
    outage: tuple[float, int] | None = None
    """Since when the location has been out, and how many starts that has failed."""
    runs: dict[str, Progress] = {}
    """Those that have a local tier."""
    reached: dict[str, int] = {}
    """For each run, the step at which its trainers last stood."""
    ending: Ending | None = None
    """What follows the rescue that is under way, or why the nodes regroup."""
    faults: list[NodeFault] = []
    incidents: list[Incident] = []
    """The latest failures, for the journal."""


class Report(msgspec.Struct, kw_only=True):
    rank: int
    host: str
    node: int = 0
    node_name: str = ""
    spares: int | None = None
    """None if the rendezvous has fixed places, which no node can give up."""
    has_replicas: bool = False
    step: int | None = None
    failure: TrainerFailure | None = None
    preempted: bool = False
    is_stale: bool = False
    """Whether the trainer ended as it started, since its modules had been imported in other conditions."""
    stop_signal: int | None = None
    """A signal that told this node or its trainer to end."""
    obeyed: bool = False
    """Whether that signal cut the trainer short."""
    stops_by_default: bool = False
    is_final: bool = False
    """Whether the program has asked not to be started again."""
    uses_waypost: bool = False
    has_met_the_oom_killer: bool = False
    runs: dict[str, Progress] = {}
    reached: dict[str, int] = {}
    collectives: dict[str, int] | None = None
    is_stopped: bool = False
    """These two are of a trainer that stands still."""
    time_s: float = 0.0
    cold_restarts: int = 0
    history: History | None = None
    loss: Loss | None = None
    """These two are what a new supervisor found on its status."""
    opened: list[str] = []


class Directive(msgspec.Struct, kw_only=True):
    action: Literal["train", "rescue", "regroup", "end"]
    history: History
    message: str = ""
    delay_s: float = 0.0
    falls_back: bool = False
    """The trainers are to resume from the location, whatever the local tier has."""
    port: int = 0
    exit_code: int = 0
    is_clean: bool = False
    """Whether every node has finished, unsignalled, so that torchrun can end in its own way."""
