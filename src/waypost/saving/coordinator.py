"""The first rank's side of a save: what it decides in each round."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import msgspec

from waypost.errors import CheckpointError
from waypost.format import sealed
from waypost.format.record import DEFAULT_PART, HASH, Attachment, File, Record
from waypost.format.shard_writer import BLOCK_BYTES
from waypost.run.commit import Announcement
from waypost.run.line import Attempt
from waypost.run.names import Folder, shard_name
from waypost.saving.plan import Assignments, Planner
from waypost.saving.structure import Digests, Hashes, Outline, Structure, Team
from waypost.state.capture_tensors import Personal


class Hello(msgspec.Struct, array_like=True):
    outline_digest: bytes
    personal_digest: bytes


class Begin(msgspec.Struct, array_like=True):
    attempt: Attempt
    compared: list[str] | None
    """None if the structure has changed, so that the ranks must describe it."""
    describers: list[int] = []
    """One rank of each team."""
    suspects: list[str] | None = None
    """The keys that have differed within a team, if the structure has been saved before."""


class Description(msgspec.Struct, array_like=True):
    outline: bytes
    personal: Personal


class Inventory(msgspec.Struct, array_like=True):
    digests: Digests
    prefix: str | None
    metrics: dict[str, Any]
    epoch: int | None
    healthy: bool = True
    stall_seconds: float = 0.0


class Past(NamedTuple):
    """What the first rank alone says about the run."""

    config: bytes | None = None
    trained_seconds: float = 0.0
    restarts: int = 0


class Receipt(msgspec.Struct, array_like=True):
    files: list[File]
    tensor_bytes: int
    nonfinite: list[str] | None = None
    """The weights in these files that hold a NaN or an infinity, if the rank has looked."""


def shard_key(folder: Folder, name: str, prefix: str | None) -> str:
    """Where a shard lies, from the root of the run."""
    return f"{folder.name}/{name}" if prefix is None else folder.spread_key(prefix, name)


class _Known:
    """What is worked out once for a structure."""

    def __init__(self, hellos: list[Hello], structure: Structure) -> None:
        self.hellos, self.structure, self.planner = hellos, structure, Planner(structure)
        self.suspects: list[str] | None = None
        self.shards = [
            (shard_name(part, rank, structure.size), rank)
            for outline, ranks in structure.teams
            for part in sorted({DEFAULT_PART, *(spec.part for spec in outline.manifest.specs)})
            for rank in ranks
        ]


class Coordinator:
    """Its methods are called in their order here, once for each save."""

    _latest: ClassVar[_Known | None] = None
    """For `waypost.save`, each call of which has a coordinator of its own. It holds no tensor and no value."""

    def __init__(self) -> None:
        self._known = Coordinator._latest

    def begin(self, step: int, attempt: Attempt, hellos: list[Hello]) -> Begin:
        self._began, self._attempt, self._folder = time.monotonic(), attempt, Folder(step, attempt.attempt)
        return Begin(attempt, *self.recognise(hellos))

    def recognise(self, hellos: list[Hello]) -> tuple[list[str] | None, list[int], list[str] | None]:
        """The fields of `Begin` that the structure decides."""
        self._hellos = hellos
        if self._known and self._known.hellos == hellos:
            structure, self._suspects = self._known.structure, self._known.suspects
            return structure.compared, [ranks[0] for _, ranks in structure.teams], self._suspects
        self._suspects = None
        self._teams: dict[bytes, list[int]] = {}
        for rank, hello in enumerate(hellos):
            self._teams.setdefault(hello.outline_digest, []).append(rank)
        return None, [ranks[0] for ranks in self._teams.values()], None

    def learn(self, descriptions: list[Description]) -> list[str]:
        teams = [
            Team(msgspec.msgpack.decode(descriptions[ranks[0]].outline, type=Outline), ranks)
            for ranks in self._teams.values()
        ]
        structure = Structure(teams, [description.personal for description in descriptions])
        self._known = Coordinator._latest = _Known(self._hellos, structure)
        return structure.compared

    def order(
        self,
        contents: list[Inventory],
        first_values: Mapping[str, bytes],
        past: Past,
        announce: Callable[[Announcement], None],
    ) -> Assignments | None:
        """None if the ranks differ in a key that was no suspect, so that they must list all their hashes."""
        known = self._known
        assert known is not None
        hashes = Hashes.of(known.structure, [each.digests for each in contents], self._suspects)
        if hashes is None:
            return None
        known.suspects = sorted(hashes.varied.union(known.suspects or ()))
        self._plan = known.planner.plan(hashes, first_values)
        self._metrics = {name: value for each in reversed(contents) for name, value in each.metrics.items()}
        self._epoch = next((each.epoch for each in contents if each.epoch is not None), None)
        self._healthy = all(each.healthy for each in contents)
        self._stall_seconds = max(each.stall_seconds for each in contents)
        self._past = past
        starts = {prefix: shard_key(self._folder, "", prefix) for prefix in {each.prefix for each in contents}}
        keys = [starts[contents[rank].prefix] + name for name, rank in known.shards]
        announce(Announcement(self._folder, self._attempt.token, keys, past.config))
        return self._plan.assignments

    def record(self, receipts: list[Receipt]) -> Record:
        assert self._known is not None
        written = sum(receipt.tensor_bytes for receipt in receipts)
        if written != self._plan.tensor_bytes:
            raise CheckpointError(
                f"The ranks wrote {written} bytes of tensors where the plan has {self._plan.tensor_bytes}. "
                "Check that all run the same version of Waypost."
            )
        features = {name for outline, _ in self._known.structure.teams for name in outline.manifest.features}
        nonfinite = None
        if receipts[0].nonfinite is not None:
            nonfinite = len({key for receipt in receipts for key in receipt.nonfinite or ()})
            features.add("nonfinite")
        return Record(
            **sealed.current(features),
            nonfinite=nonfinite,
            step=self._folder.step,
            epoch=self._epoch,
            attempt=self._attempt.attempt,
            token=self._attempt.token,
            parent=self._attempt.parent,
            created=sealed.timestamp(),
            size_bytes=sum(file.size for receipt in receipts for file in receipt.files),
            world_size=len(receipts),
            metrics=self._metrics,
            healthy=self._healthy,
            config=None if self._past.config is None else Attachment.of(self._past.config),
            rollbacks=self._attempt.rollbacks,
            stall_seconds=round(self._stall_seconds, 6),
            write_seconds=round(time.monotonic() - self._began, 6),
            trained_seconds=round(self._past.trained_seconds, 3),
            restarts=self._past.restarts,
            hash=HASH,
            block_bytes=BLOCK_BYTES,
            files=[file for receipt in receipts for file in receipt.files],
            layouts=self._plan.layouts,
            per_rank=self._known.structure.per_rank,
            entries=self._plan.entries,
        )
