"""Loading on all ranks together, and falling back together past damage."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import ExitStack
from types import GenericAlias
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import msgspec

from waypost.cluster.channel import Operation
from waypost.cluster.groups import job_of
from waypost.cluster.relay import relays
from waypost.errors import CorruptError, MismatchError, NotFoundError, StorageError
from waypost.events import LoadReport
from waypost.format import sealed
from waypost.format.keys import ancestors, escape
from waypost.format.record import Record, Rollback, Summary
from waypost.loading.fit import Fit, Match, judge
from waypost.loading.sources import Candidates, lone_checkpoint
from waypost.loading.tensors import CheckpointReader
from waypost.run.names import Folder
from waypost.run.stored import Stored
from waypost.saving.pending import await_writes
from waypost.state.findings import Globs
from waypost.state.memory import without_collector
from waypost.state.restore import Restorer, Terms
from waypost.state.tracker import Tracker
from waypost.storage.base import Store
from waypost.storage.locations import StorageOptions
from waypost.units import format_bytes

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("waypost")
T = TypeVar("T")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    allow_missing: Globs
    allow_extra: Globs
    group: ProcessGroup | None
    timeout_s: float
    storage_options: StorageOptions | None = None
    cast: bool = False
    to_resume: bool = False
    """Every stored item is wanted, with the global RNGs, and an empty run is an answer."""
    rewind: bool = False
    before: int | None = None
    """Only checkpoints below this step will do."""
    own: Mapping[str, Any] | None = None
    """Waypost's own state, loaded if it is stored."""
    tracker: Tracker | None = None
    weights_only: bool = False
    """The models start another run, so their running metrics stay as they are."""
    rngs_since: str = ""
    """The global RNGs have come back already, from a checkpoint made at this time. Only a later one replaces them."""
    on_overwrite: Callable[[], None] = lambda: None
    on_read: Callable[[], None] = lambda: None


class Loaded(NamedTuple):
    next_attempt: int
    report: LoadReport | None = None
    stored: Stored | None = None
    summary: Summary | None = None
    rollbacks: list[Rollback] = []
    passed_over: int | None = None
    """The newest step that was damaged or unhealthy."""
    shared: Summary | None = None
    """With a local tier, the newest checkpoint at the location."""


class Offer(msgspec.Struct, array_like=True):
    next_attempt: int
    damage: list[str]
    rollbacks: list[Rollback]
    passed_over: int | None
    checksum: str | None = None
    """Of the record to try; None for an empty run."""
    folder: Folder | None = None
    is_remote: bool = False
    more: bytes = b""
    """For a subclass of `Load`."""


class _DamagedError(Exception):
    """All ranks have agreed to give up on a checkpoint."""


def load_into(
    state: MutableMapping[str, Any],
    where: Store | Stored,
    step: int | None,
    options: LoadOptions,
    how: Callable[..., Load] | None = None,
) -> Loaded:
    """Call on every rank."""
    started = time.monotonic()
    await_writes(where.store.url if isinstance(where, Stored) else where.url)
    job = job_of(options.group)
    label = f"{'resume' if options.to_resume else 'load'}({'' if step is None else f'step={step}'})"
    with job.channel.operation(label, options.timeout_s) as operation:
        loaded = without_collector((how or Load)(operation, job.members, state, where, step, options).run)
    if loaded.report is None:
        return loaded
    report = dataclasses.replace(loaded.report, seconds=time.monotonic() - started)
    if operation.rank == 0:
        _log(report, "Resumed" if options.to_resume else "Loaded")
    return loaded._replace(report=report)


class Load:
    """One rank's side of a load."""

    def __init__(
        self,
        operation: Operation,
        members: tuple[int, ...],
        state: MutableMapping[str, Any],
        where: Store | Stored,
        step: int | None,
        options: LoadOptions,
    ) -> None:
        self._operation, self._state, self._where, self._step, self._options = (
            operation,
            state,
            where,
            step,
            options,
        )
        self._terms = Terms(
            rank=operation.rank,
            members=members,
            allow_missing=options.allow_missing,
            cast=options.cast,
            allow_extra=options.allow_extra,
            rewind=options.rewind,
            weights_only=options.weights_only,
        )
        self._overwritten: set[str] = set()
        self._candidates: Candidates | None = None
        self._chosen: tuple[Stored, bytes, Record] | None = None

    def run(self) -> Loaded:
        while True:
            offer = self._operation.from_first(self._offer, Offer)
            if offer.checksum is None:
                return Loaded(offer.next_attempt)
            stored, record = self._open(offer)
            try:
                report = self._load(stored, record, offer)
            except _DamagedError:
                continue
            rollbacks = offer.rollbacks or record.rollbacks
            return Loaded(offer.next_attempt, report, stored, record, rollbacks, offer.passed_over)

    def _offer(self) -> Offer:
        options = self._options
        if self._candidates is None:
            self._candidates = Candidates(
                self._where, self._step, options.storage_options, to_resume=options.to_resume, before=options.before
            )
        found = self._candidates
        self._chosen = found.next()
        offer = Offer(found.next_attempt, found.damage, found.rollbacks, found.passed_over)
        if self._chosen:
            offer.checksum, offer.folder = sealed.checksum_of(self._chosen[1]), self._chosen[0].folder
            offer.is_remote = self._chosen[0].is_remote
        return offer

    def _open(self, offer: Offer) -> tuple[Stored, Record]:
        if self._chosen:
            return self._chosen[0], self._chosen[2]
        where = self._where
        if isinstance(where, Stored):
            stored = where
        else:
            stored = (
                Stored(where, offer.folder) if offer.folder else lone_checkpoint(where, self._options.storage_options)
            )
        # Read here too: to a rank that looks at another disk, every shard would seem to be damaged.
        remedy = "Give all ranks one location, on a shared filesystem or in a bucket."
        try:
            data = stored.fetch()
        except NotFoundError:
            raise NotFoundError(
                f"{stored.url}, which rank 0 found, was just deleted or is not shared. {remedy}"
            ) from None
        if sealed.checksum_of(data) != offer.checksum:
            raise StorageError(f"{stored.url} is not the checkpoint that rank 0 sees there. {remedy}", is_outage=False)
        return stored, stored.record(data)

    def _together(
        self, stored: Stored, work: Callable[[], T], decide: Callable[[list[T]], R], types: tuple[Any, Any]
    ) -> R:
        """A round in which damage on any rank is not a failure, but makes all ranks move on."""
        result: tuple[Any, str | None]
        try:
            result = work(), None
        except CorruptError as error:
            result = None, str(error)

        def settle(results: list[tuple[Any, str | None]]) -> R | None:
            if not (damage := list(dict.fromkeys(text for _, text in results if text))):
                return decide([value for value, _ in results])
            explained = stored.explain(CorruptError(" ".join(damage[:8])))
            if isinstance(explained, NotFoundError):
                raise explained
            assert self._candidates is not None
            self._candidates.pass_over(stored, str(explained))
            return None

        sent = GenericAlias(tuple, (types[0] | None, str | None))
        reply: R | None = self._operation.agree(
            cast("tuple[Any, str | None]", result), settle, types=(sent, types[1] | None)
        )
        if reply is None:
            raise _DamagedError
        return reply

    def _match(self, stored: Stored, record: Record, source: CheckpointReader) -> tuple[Restorer, Fit]:
        options, terms = self._options, self._terms

        def plan() -> Match:
            rng = options.to_resume and record.created >= options.rngs_since
            restorer.plan(self._state, rng=rng, own=options.own, tracker=options.tracker)
            missing = set(restorer.findings.missing)
            restorer.findings.problems += [
                f"{key} is not stored here, and was overwritten from a damaged checkpoint; start again with step="
                for key in sorted(self._overwritten)
                if not missing.isdisjoint([key, *ancestors(key)])
            ]
            return Match.of(restorer.findings, [escape(name) for name in self._state], restorer.taken, record)

        def decide(matches: list[Match]) -> Fit:
            return judge(
                record,
                matches,
                every_item=options.to_resume,
                allow_missing=options.allow_missing,
                allow_extra=options.allow_extra,
            )

        while True:
            restorer = Restorer(source, terms)
            verdict = self._together(stored, plan, decide, (Match, Fit))
            if set(verdict.resized) <= set(terms.resized):
                return restorer, verdict
            # No rank can tell alone that a value is shared out differently now, so all plan again knowing it.
            terms = dataclasses.replace(terms, resized={*terms.resized, *verdict.resized})

    def _load(self, stored: Stored, record: Record, offer: Offer) -> LoadReport:
        source, damage = CheckpointReader(stored, record), offer.damage
        restorer, verdict = self._match(stored, record, source)
        findings = verdict.findings
        if findings.problems:
            self._operation.from_first(lambda: self._refuse(stored, findings.problems, damage), None)

        def read() -> int:
            self._options.on_overwrite()
            self._overwritten |= restorer.tensors.written
            with ExitStack() as stack:
                if offer.is_remote and self._operation.size > 1:
                    plans = source.plans(restorer.tensors.reads)
                    source.shortcuts = stack.enter_context(relays(self._operation, plans))
                restorer.tensors.read()
            source.shortcuts = {}
            return source.bytes_read

        bytes_read = self._together(stored, read, lambda counts: sum(counts), (int, int))
        self._options.on_read()
        restorer.finish()
        self._operation.from_first(lambda: None, None)
        for note in findings.notes if self._operation.rank == 0 else ():
            log.warning("%s", note)
        return LoadReport(
            step=record.step,
            url=stored.url,
            saved_world_size=record.world_size,
            world_size=self._operation.size,
            damaged=tuple(damage),
            missing=tuple(findings.missing),
            extra=tuple(verdict.extra),
            derived_rngs=tuple(findings.derived),
            from_first_rank=tuple(findings.from_first_rank),
            reset=tuple(findings.reset),
            merged=tuple(findings.merged),
            cast=tuple(findings.cast),
            bytes_read=bytes_read,
        )

    def _refuse(self, stored: Stored, problems: list[str], damage: list[str]) -> None:
        safe = "Nothing was overwritten."
        if damage:
            safe = f"It was tried after damage, which may have overwritten some of the state: {' '.join(damage)}"
        raise MismatchError(
            f"{stored.url} does not fit the state:\n"
            + "".join(f"  {problem}\n" for problem in problems)
            + f"{safe} Build the state as it was saved, or name keys in allow_missing= and allow_extra=."
        )


def _log(report: LoadReport, verb: str) -> None:
    for damage in report.damaged:
        log.warning("Fell back to step %d, past a newer checkpoint: %s", report.step, damage)
    notes = [
        f"{len(keys)} {what}"
        for keys, what in (
            (report.derived_rngs, "random streams derived anew"),
            (report.from_first_rank, "buffers taken from the first rank"),
            (report.reset, "per-rank values reset"),
            (report.merged, "per-rank values merged"),
            (report.missing, "keys missing"),
            (report.extra, "keys unused"),
        )
        if keys
    ]
    if report.saved_world_size != report.world_size:
        notes.insert(0, f"from {report.saved_world_size} ranks to {report.world_size}")
    log.info(
        "%s step %d from %s: %s in %.3f s%s",
        *(verb, report.step, report.url, format_bytes(report.bytes_read), report.seconds),
        f" ({', '.join(notes)})" if notes else "",
    )
