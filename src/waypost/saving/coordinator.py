"""The rounds in which the ranks agree on who writes what, and the first rank's decisions in them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import xxhash

from waypost.cluster.channel import Operation
from waypost.errors import CheckpointError
from waypost.events import ReplicasDiffer
from waypost.format.record import DEFAULT_PART, File, Record
from waypost.run.commit import Announcement, new_record
from waypost.run.line import Attempt
from waypost.run.names import Folder, shard_key, shard_name
from waypost.saving.divergence import Replicas, any_differ, find_minority, summed_up
from waypost.saving.payload import Payload
from waypost.saving.plan import Assignments, Planner, SavePlan
from waypost.saving.structure import (
    DIGEST_BYTES,
    NO_DIGEST,
    Digests,
    Hashes,
    Outline,
    Structure,
    Team,
    abridge,
    digest_keys,
)
from waypost.state.describing import Describer
from waypost.state.manifest import Captured, Personal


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
    replicas: dict[bytes, bytes] = {}
    """A digest for each group of ranks whose parameters should equal this one's."""


class Receipt(msgspec.Struct, array_like=True):
    files: list[File]
    tensor_bytes: int
    nonfinite: list[str] | None = None
    """The weights in these files that hold a NaN or an infinity, if the rank has looked."""
    nonfinite_parameters: list[str] = []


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


class PlanCache:
    """The plans of the last structure that its owner saved. They hold no tensor and no value."""

    def __init__(self) -> None:
        self.describer = Describer()
        self._own: SavePlan | None = None
        self.job: _Known | None = None
        """On the first rank."""

    def plan_for(self, captured: Captured) -> SavePlan:
        if (plan := self._own) is None or not plan.fits(captured):
            plan = self._own = SavePlan(captured)
        return plan


class Coordinator:
    """The first rank's side of one save. Its methods are called in their order here."""

    def __init__(self, plans: PlanCache) -> None:
        self._plans, self._known = plans, plans.job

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
        self._known = self._plans.job = _Known(self._hellos, structure)
        return structure.compared

    def order(
        self,
        contents: list[Inventory],
        own: Payload,
        announce: Callable[[Announcement], None],
    ) -> Assignments | None:
        """None if the ranks differ in a key that was no suspect, so that they must list all their hashes."""
        known = self._known
        assert known is not None
        hashes = Hashes.of(known.structure, [each.digests for each in contents], self._suspects)
        if hashes is None:
            return None
        known.suspects = sorted(hashes.varied.union(known.suspects or ()))
        self._plan = known.planner.plan(hashes, own.values)
        self._metrics = {name: value for each in reversed(contents) for name, value in each.metrics.items()}
        self._epoch = next((each.epoch for each in contents if each.epoch is not None), None)
        self.healthy = all(each.healthy for each in contents)
        self._stall_seconds = max(each.stall_seconds for each in contents)
        self._details = own.details
        starts = {prefix: shard_key(self._folder, "", prefix) for prefix in {each.prefix for each in contents}}
        keys = [starts[contents[rank].prefix] + name for name, rank in known.shards]
        announce(Announcement(self._folder, self._attempt.token, keys, own.details.config, sorted(self._features())))
        return self._plan.assignments

    def _features(self) -> set[str]:
        assert self._known is not None
        return {name for outline, _ in self._known.structure.teams for name in outline.manifest.features}

    @property
    def tensor_bytes(self) -> int:
        return self._plan.tensor_bytes

    def record(self, receipts: list[Receipt]) -> Record:
        assert self._known is not None
        written = sum(receipt.tensor_bytes for receipt in receipts)
        if written != self._plan.tensor_bytes:
            raise CheckpointError(
                f"The ranks wrote {written} bytes of tensors where the plan has {self._plan.tensor_bytes}. "
                "Check that all run the same version of Waypost."
            )
        features = self._features()
        nonfinite = nonfinite_parameters = None
        if receipts[0].nonfinite is not None:
            nonfinite = len({key for receipt in receipts for key in receipt.nonfinite or ()})
            nonfinite_parameters = len({key for receipt in receipts for key in receipt.nonfinite_parameters})
            features.add("nonfinite")
        if nonfinite_parameters and self._details.must_be_finite:
            error = CheckpointError("Its parameters hold NaN or infinity, and a restart would go back to them.")
            error.gave_way = True
            raise error
        return new_record(
            self._attempt,
            self._folder.step,
            [file for receipt in receipts for file in receipt.files],
            self._details.config,
            features,
            nonfinite=nonfinite,
            nonfinite_parameters=nonfinite_parameters,
            unasked=self._details.is_unasked,
            mates=list(self._details.mates),
            epoch=self._epoch,
            world_size=len(receipts),
            metrics=self._metrics,
            healthy=self.healthy,
            stall_seconds=round(self._stall_seconds, 6),
            write_seconds=round(time.monotonic() - self._began, 6),
            trained_seconds=round(self._details.trained_seconds, 3),
            restarts=self._details.restarts,
            layouts=self._plan.layouts,
            per_rank=self._known.structure.per_rank,
            entries=self._plan.entries,
        )


def agree_on_writers(
    operation: Operation,
    payload: Payload,
    coordinator: Coordinator,
    prefix: str | None,
    begin: Callable[[int], Attempt],
    announce: Callable[[Announcement], None],
) -> tuple[Attempt, Assignments, ReplicasDiffer | None]:
    """Every rank's side. The first calls `begin` for the attempt, and `announce` once the files are known."""
    plan, step = payload.plan, payload.step
    begun = operation.agree(
        Hello(plan.outline_digest, plan.personal_digest),
        lambda hellos: coordinator.begin(step, begin(step), hellos),
        types=(Hello, Begin),
    )
    compared = _describe(operation, plan, begun.describers, coordinator) if begun.compared is None else begun.compared
    whole = sent = Digests(_digests(payload, compared))
    if operation.rank not in begun.describers:
        sent = abridge(whole.listed, plan.manifest, compared, begun.suspects)
    expected, replicas = payload.expected, Replicas()
    if expected and expected.plain:
        listed = (whole.listed[at : at + DIGEST_BYTES] for at in range(0, len(whole.listed), DIGEST_BYTES))
        replicas = expected.digests(dict(zip(digest_keys(plan.manifest, compared), listed, strict=True)))
    healthy, sums = payload.details.healthy, summed_up(replicas)
    assignments: Assignments | None = None
    while assignments is None:  # A second time, and in full, if ranks differ where that was not expected.
        assignments, differ = operation.agree(
            Inventory(sent, prefix, payload.metrics, payload.epoch, healthy, payload.stall_seconds, sums),
            lambda all: (coordinator.order(all, payload, announce), any_differ([each.replicas for each in all])),
            types=(Inventory, tuple[Assignments | None, bool]),
        )
        sent = whole
    found = find_minority(operation, step, expected.rank if expected else operation.rank, replicas) if differ else None
    return begun.attempt, assignments, found


def check_structure(operation: Operation, plan: SavePlan, coordinator: Coordinator) -> list[str]:
    """Raise what a save would find wrong with the ranks' states together, or return the keys that it would compare."""
    hello = Hello(plan.outline_digest, plan.personal_digest)
    kind = tuple[list[str] | None, list[int], list[str] | None]
    compared, describers, _ = operation.agree(hello, coordinator.recognise, types=(Hello, kind))
    return _describe(operation, plan, describers, coordinator) if compared is None else compared


def _describe(operation: Operation, plan: SavePlan, describers: list[int], coordinator: Coordinator) -> list[str]:
    description = Description(plan.outline if operation.rank in describers else b"", plan.personal)
    return operation.agree(description, coordinator.learn, types=(Description, list[str]))


def _digests(payload: Payload, compared: Sequence[str]) -> bytes:
    keys, values = digest_keys(payload.plan.manifest, compared), payload.values
    staged = {key: stretches for key in keys if key not in values and (stretches := payload.plan.stretches(key))}
    digests = dict(zip(staged, payload.tensors.digests(staged.values()), strict=True))
    return b"".join(
        xxhash.xxh3_128_digest(values[key]) if key in values else digests.get(key, NO_DIGEST) for key in keys
    )
