"""What a save is asked for, and its payload: the bytes that one rank writes."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from waypost.event_stream import stall_clock
from waypost.format import finite
from waypost.format.hashing import Run
from waypost.format.keys import OWN_ITEM
from waypost.format.shard_writer import BLOCK_BYTES, Hashed
from waypost.parallel import Task
from waypost.saving.divergence import Expected
from waypost.saving.hash_helper import HashHelper
from waypost.saving.overlap import Overlap
from waypost.saving.plan import SavePlan, Stretch

_HASHED_ASIDE_BYTES = 8 << 20


@dataclass
class Payload:
    """All that a rank saves at one step. Its tensors are staged, or else read where they lie."""

    step: int
    plan: SavePlan
    tensors: TensorBytes
    values: dict[str, bytes]
    metrics: dict[str, Any]
    epoch: int | None
    details: SaveDetails
    stall_seconds: float = 0.0
    assumed: bytes = b""
    """A digest of the tensors that were dealt out unchecked. All ranks must turn out to have the same."""
    expected: Expected | None = None
    """None if the payload was staged with no word to the other ranks."""
    parameters: Sequence[tuple[str, Iterable[str]]] = ()
    """For each model, its key and the names of its parameters."""

    def nonfinite(self, weights: Mapping[str, list[tuple[str, Stretch]]]) -> list[str]:
        """The keys of those `weights`, by dtype, that hold a NaN or an infinity."""

        def are_finite(dtype: str, stretches: Iterable[Stretch]) -> bool:
            return all(finite.is_finite(dtype, data) for data in self.tensors.bytes_of(stretches))

        return [
            key
            for dtype, pieces in weights.items()
            if not are_finite(dtype, (stretch for _, stretch in pieces))  # The usual, in a few long runs.
            for key, stretch in pieces
            if not are_finite(dtype, [stretch])
        ]

    def parameters_among(self, keys: Sequence[str]) -> list[str]:
        """A state without a module does not say which are its parameters, so then all but single numbers count."""
        if keys and self.parameters:
            known = {f"{key}/{name}" for key, names in self.parameters for name in names}
            return [key for key in keys if key in known or key.startswith(f"{OWN_ITEM}/parameters/")]
        manifest = self.plan.manifest
        return [key for key in keys if manifest.specs[manifest.tensors[key]].shape]

    def nonfinite_parameters(self) -> list[str]:
        """Of all that this rank has staged."""
        return self.parameters_among(self.nonfinite(self.plan.staged_weights))


@dataclass(frozen=True, kw_only=True)
class SaveDetails:
    """What the caller says of a save, besides its state."""

    healthy: bool = True
    config: bytes | None = None
    trained_seconds: float = 0.0
    restarts: int = 0
    is_durable: bool = True
    """False for a save that is due in the local tier only."""
    is_scheduled: bool = False
    """Whether a schedule called for the save. An outage of the storage may cost a few such saves."""
    is_unasked: bool = False
    """Nobody has asked for the checkpoint, so a job without a `Keep` may delete it."""
    gives_way: bool = False
    """The script has not asked for the save, so it must not take the run from another job."""
    must_be_finite: bool = False
    """It would be the run's only checkpoint, and with a NaN in its parameters worse than none."""
    is_last: bool = False
    """The job ends with it."""
    mates: tuple[str, ...] = ()
    """The other runs that the same decision saves."""
    called: float = field(default_factory=stall_clock)
    """When training began to stand still."""


class SaveRequest(NamedTuple):
    state: Mapping[str, Any]
    step: int
    metrics: Callable[[], Mapping[str, Any] | None]
    """Called once the save has begun, so that a bad metric on one rank fails the save on all."""
    details: SaveDetails


class TensorBytes(Protocol):
    overlap: Overlap | None
    """The copy that is still to be made before the bytes are there."""

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]: ...

    def digests(self, groups: Iterable[Iterable[Stretch]]) -> list[bytes]:
        """One for each group."""

    def hashing(self, stretches: Iterable[Stretch]) -> AbstractContextManager[Hashed | None]:
        """For as long as they are being written. None leaves their blocks to the writer."""


@dataclass
class StagedBytes:
    memories: Mapping[int, mmap.mmap]
    """By the numbers that `HashHelper` knows them by."""
    places: Sequence[tuple[int, int]]
    """For each item, its memory and its offset there."""
    helper: HashHelper
    overlap: Overlap | None
    is_lent: bool = False
    """Whether the bytes are gone once they have been written."""

    def _runs(self, stretches: Iterable[Stretch]) -> Iterator[Run]:
        memory = first = last = 0
        for item, start, stop in stretches:
            number, offset = self.places[item]
            if offset + start != last or number != memory:
                if last > first:
                    yield memory, first, last
                memory, first = number, offset + start
            last = offset + stop
        if last > first:
            yield memory, first, last

    def bytes_of(self, stretches: Iterable[Stretch]) -> Iterator[memoryview]:
        return (memoryview(self.memories[number])[start:stop] for number, start, stop in self._runs(stretches))

    def _views(self) -> dict[int, memoryview]:
        return {number: memoryview(each) for number, each in self.memories.items()}

    def digests(self, groups: Iterable[Iterable[Stretch]]) -> list[bytes]:
        return self.helper.answer([(0, list(self._runs(group))) for group in groups], self._views())

    @contextmanager
    def hashing(self, stretches: Iterable[Stretch]) -> Iterator[Hashed]:
        runs, tables = list(self._runs(stretches)), list[bytes]()
        size = sum(stop - start for _, start, stop in runs)
        task = Task("waypost-hash", lambda: tables.append(self.helper.table(BLOCK_BYTES, runs, self._views())))

        def table() -> bytes:
            task.run()
            task.wait()
            return tables[0][: size // BLOCK_BYTES * 8]  # The last block may go on with other bytes.

        try:
            if self.is_lent or size < _HASHED_ASIDE_BYTES:
                task.run()
            task.start()
            yield Hashed(size - size % BLOCK_BYTES, table)
        finally:
            task.wait()
