"""The one load: all ranks match their state with a source's, read it, and fall back together past damage."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from types import GenericAlias
from typing import Any, TypeVar, cast

from waypost.cluster.channel import Operation
from waypost.cluster.groups import Ranks
from waypost.cluster.relay import relays
from waypost.errors import CorruptError, MismatchError
from waypost.event_stream import EventStream
from waypost.events import LoadDone, LoadReport, WeightsRead
from waypost.format.keys import ancestors, escape
from waypost.loading.checkpoint import Checkpoint
from waypost.loading.fit import Fit, Match, judge_fit
from waypost.loading.remedies import Caller, remedy
from waypost.loading.renaming import NO_RENAMES, Renamed, Renames
from waypost.loading.sources import RunSource, Source
from waypost.loading.tensors import CheckpointReader
from waypost.parallel import without_collector
from waypost.run.reader import StateReader
from waypost.state import kinds
from waypost.state.explaining import explained
from waypost.state.findings import NO_KEYS, Globs
from waypost.state.restore import LoadPlan
from waypost.state.restorer import Terms
from waypost.state.tracker import Tracker

log = logging.getLogger("waypost")

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    allow_missing: Globs = NO_KEYS
    allow_extra: Globs = NO_KEYS
    reports_extra: bool = True
    """A trainer's adapter reads the keys of `allow_extra` itself, so they do not go unused."""
    rename: Renames = NO_RENAMES
    grow: Globs = NO_KEYS
    without: Globs = NO_KEYS
    """Neither read nor missed."""
    caller: Caller = "framework"
    """Whose arguments the remedy for a mismatch may name."""
    cast: bool = False
    to_resume: bool = False
    """Every stored item is wanted, with the global RNGs."""
    rewind: bool = False
    own: Mapping[str, Any] | None = None
    """Waypost's own state, loaded if it is stored."""
    tracker: Tracker | None = None
    weights_only: bool = False
    """The models start another run, so their running metrics stay as they are."""
    rngs_since: str = ""
    """The global RNGs have come back already, from a checkpoint made at this time. Only a later one replaces them."""
    on_overwrite: Callable[[], None] = lambda: None


class _DamagedError(Exception):
    """All ranks have agreed to give up on a checkpoint."""


@without_collector
def load_into(
    state: MutableMapping[str, Any], source: Source, options: LoadOptions, ranks: Ranks, events: EventStream
) -> LoadReport | None:
    """Call on every rank. None if the source has nothing."""
    started, step = time.monotonic(), "" if source.step is None else f"step={source.step}"
    with (
        ranks.operation(f"{'resume' if options.to_resume else 'load'}({step})") as operation,
        closing(source.readers(operation)) as readers,
    ):
        load = _Load(operation, ranks.job().members, state, source, options, events)
        report = _first_result(readers, load.run)
    if report:
        report = dataclasses.replace(report, seconds=time.monotonic() - started)
        events.emit(LoadDone(report, options.to_resume))
    return report


def read_first_whole(source: RunSource, read: Callable[[Checkpoint], T | None], ranks: Ranks) -> T | None:
    """For what cannot be loaded in place: `read` of the first checkpoint of which all ranks can make something.

    Call on every rank. `read` passes one over by finding damage, or by returning None.
    """

    def attempt(reader: CheckpointReader) -> T | None:
        results: list[T | None] = []

        def work() -> bool:
            results.append(read(Checkpoint(reader.stored)))
            return results[0] is not None

        return results[0] if _together(operation, source, work, all, (bool, bool)) else None

    with ranks.operation("resume()") as operation, closing(source.readers(operation)) as readers:
        result = _first_result(readers, attempt)
    if source.stored and operation.rank == 0:
        for damage in source.damage:
            log.warning("Fell back to step %d, past a damaged checkpoint: %s", source.stored.place.step, damage)
    return result


def _first_result(readers: Iterable[R], attempt: Callable[[R], T | None]) -> T | None:
    for reader in readers:
        with suppress(_DamagedError):
            if (result := attempt(reader)) is not None:
                return result
    return None


def _together(
    operation: Operation, source: Source, work: Callable[[], T], decide: Callable[[list[T]], R], types: tuple[Any, Any]
) -> R:
    """A round in which damage on any rank is not a failure, but makes all ranks move on."""
    result: tuple[Any, str | None]
    try:
        result = work(), None
    except CorruptError as error:
        result = None, str(error)

    def settle(results: list[tuple[Any, str | None]]) -> R | None:
        if damage := list(dict.fromkeys(text for _, text in results if text)):
            source.pass_over(CorruptError(" ".join(damage[:8])))
            return None
        return decide([value for value, _ in results])

    sent = GenericAlias(tuple, (types[0] | None, str | None))
    reply: R | None = operation.agree(cast("tuple[Any, str | None]", result), settle, types=(sent, types[1] | None))
    if reply is None:
        raise _DamagedError
    return reply


class _Load:
    """One rank's side of a load."""

    def __init__(
        self,
        operation: Operation,
        members: tuple[int, ...],
        state: MutableMapping[str, Any],
        source: Source,
        options: LoadOptions,
        events: EventStream,
    ) -> None:
        self._operation, self._state, self._source = operation, state, source
        self._options, self._events = options, events
        self._terms = Terms(
            rank=operation.rank,
            members=members,
            allow_missing=Globs([*options.allow_missing.patterns, *options.without.patterns], name="allow_missing"),
            grow=options.grow,
            allow_extra=options.allow_extra,
            cast=options.cast,
            rewind=options.rewind,
            weights_only=options.weights_only,
        )
        self._overwritten: set[str] = set()

    def run(self, reader: StateReader) -> LoadReport:
        """Plan without changing anything, read the tensors in place, and only then give the objects their state."""
        operation, options = self._operation, self._options
        if options.rename or options.without.patterns:
            reader = Renamed(reader, options.rename, options.without)
        plan, fit = self._plan(reader)
        if fit.findings.problems:
            operation.from_first(lambda: self._refuse(reader, fit), None)
        bytes_read = _together(
            operation, self._source, partial(self._read, reader, plan), lambda counts: sum(counts), (int, int)
        )
        self._events.emit(WeightsRead())
        with explained("loaded"):
            plan.finish()
            for kind in kinds.in_use(is_tracked=options.tracker is not None):
                kind.after_load()
        operation.barrier()
        for note in fit.findings.notes if operation.rank == 0 else ():
            log.warning("%s", note)
        return self._report(reader, fit, bytes_read)

    def _plan(self, reader: StateReader) -> tuple[LoadPlan, Fit]:
        options, terms = self._options, self._terms

        @explained("loaded")
        def match() -> Match:
            rng = options.to_resume and reader.created >= options.rngs_since
            plan.match(self._state, rng=rng, own=options.own, tracker=options.tracker)
            plan.findings.missing = [key for key in plan.findings.missing if key not in reader.optional]
            plan.findings.excused = list(reader.excused)
            missing = set(plan.findings.missing)
            plan.findings.problems += [
                f"{key} is not stored here, and was overwritten from a damaged checkpoint; start again with step="
                for key in sorted(self._overwritten)
                if not missing.isdisjoint([key, *ancestors(key)])
            ]
            return Match.of(plan.findings, [escape(name) for name in self._state], reader.usage(plan.taken))

        def decide(matches: list[Match]) -> Fit:
            missing, extra = terms.allow_missing, options.allow_extra
            fit = judge_fit(reader, matches, every_item=options.to_resume, allow_missing=missing, allow_extra=extra)
            # A glob with a slip in it would load the very thing that it was meant to change.
            for name, globs in (("without", options.without), ("grow", options.grow)):
                keys = [*reader.entries, *reader.hidden, *fit.findings.missing] if globs.patterns else []
                fit.findings.problems += [f"{name} has {each!r}, which matches no key" for each in globs.unused(keys)]
            return fit

        while True:
            plan = LoadPlan(reader, terms)
            fit = _together(self._operation, self._source, match, decide, (Match, Fit))
            if set(fit.resized) <= set(terms.resized):
                return plan, fit
            # No rank can tell alone that a value is shared out differently now, so all plan again knowing it.
            terms = dataclasses.replace(terms, resized={*terms.resized, *fit.resized})

    def _read(self, reader: StateReader, plan: LoadPlan) -> int:
        self._options.on_overwrite()
        self._overwritten |= plan.tensors.written
        reader.loading_ranks = self._operation.size
        if reader.is_remote and self._operation.size > 1:
            with relays(self._operation, reader.shared_reads(plan.tensors.reads)) as shortcuts:
                plan.tensors.read(shortcuts)
        else:
            plan.tensors.read()
        return reader.bytes_read

    def _refuse(self, reader: StateReader, fit: Fit) -> None:
        safe = "Nothing was overwritten."
        if damage := self._source.damage:
            safe = f"It was tried after damage, which may have overwritten some of the state: {' '.join(damage)}"
        raise MismatchError(
            f"{reader.url} does not fit the state:\n"
            + "".join(f"  {problem}\n" for problem in fit.findings.problems)
            + f"{safe} {remedy(reader, fit, self._options.caller, self._state)}"
        )

    def _report(self, reader: StateReader, fit: Fit, bytes_read: int) -> LoadReport:
        findings = fit.findings
        return LoadReport(
            step=reader.step,
            url=reader.url,
            saved_world_size=reader.world_size,
            world_size=self._operation.size,
            damaged=tuple(self._source.damage),
            missing=tuple(findings.missing),
            extra=tuple(fit.extra) if self._options.reports_extra else (),
            derived_rngs=tuple(findings.derived),
            from_first_rank=tuple(findings.from_first_rank),
            reset=tuple(findings.reset),
            merged=tuple(findings.merged),
            cast=tuple(findings.cast),
            bytes_read=bytes_read,
        )
