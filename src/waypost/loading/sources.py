"""Where a load looks: which saved states it tries, in what order, and what it says when none is left."""

from __future__ import annotations

import itertools
import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from typing import Protocol

import msgspec

from waypost.cluster.channel import Operation
from waypost.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from waypost.format import sealed
from waypost.format.record import Cut, Rollback, Summary
from waypost.journal import files as journal
from waypost.loading.tensors import CheckpointReader
from waypost.run.holding import holding
from waypost.run.identity import Identity
from waypost.run.index import LAG
from waypost.run.line import Run
from waypost.run.names import Folder
from waypost.run.reader import StateReader
from waypost.run.stored import Stored, lone_checkpoint
from waypost.storage.base import Store
from waypost.storage.locations import StorageOptions

log = logging.getLogger("waypost")


class Source(Protocol):
    """A run, a run with its local tier, or another program's weights."""

    step: int | None
    """The one that was asked for."""

    @property
    def damage(self) -> Sequence[str]:
        """What was wrong with each state that has been passed over."""

    def readers(self, operation: Operation) -> Generator[StateReader, None, None]:
        """The states to try, the same on all ranks. It ends only if having none is an answer, and otherwise raises."""

    def pass_over(self, damage: CorruptError) -> None:
        """On the first rank: some rank has found the current state damaged."""


class EitherSource:
    """One of two sources, as the first rank finds. `first` is made only if it is chosen."""

    def __init__(self, is_first: Callable[[], bool], first: Callable[[], Source], second: Source) -> None:
        self._is_first, self._first, self._chosen, self.step = is_first, first, second, second.step

    @property
    def damage(self) -> Sequence[str]:
        return self._chosen.damage

    def readers(self, operation: Operation) -> Generator[StateReader, None, None]:
        if operation.from_first(self._is_first, bool):
            self._chosen = self._first()
        yield from self._chosen.readers(operation)

    def pass_over(self, damage: CorruptError) -> None:
        self._chosen.pass_over(damage)


class Offer(msgspec.Struct, array_like=True):
    """The first rank's choice, which is everyone's, whatever their own listings would say."""

    next_attempt: int = 0
    damage: list[str] = []
    rollbacks: list[Rollback] = []
    passed_over: int | None = None
    """The newest step that was damaged or unhealthy."""
    checksum: str | None = None
    """Of the record to try; None for an empty run."""
    folder: Folder | None = None
    is_remote: bool = False
    identity: Identity | None = None
    """Of the run to resume, unless that is empty."""
    newest: Folder | None = None
    """The furthest checkpoint on that run's line."""


class RunSource:
    """The checkpoints on a run's line, newest first; or one checkpoint."""

    def __init__(
        self,
        where: Store | Stored,
        storage_options: StorageOptions | None,
        *,
        step: int | None = None,
        before: int | None = None,
        to_resume: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`step` and `before` narrow the choice. `to_resume` wants a run, which may be empty.

        `check` raises if that is not the run which the job has been using.
        """
        self._check = check
        self.where, self._storage_options = where, storage_options
        self.step, self._before, self._to_resume = step, before, to_resume
        self._run: Run | None = None
        self._spiked = self._thinned = 0
        self._was_overtaken = False
        """Retention has taken the checkpoint that was being read."""
        self.offer = Offer()
        self.stored: Stored | None = None
        """The checkpoint that is being tried, and after a load the one that was loaded."""

    @property
    def damage(self) -> Sequence[str]:
        return self.offer.damage

    @property
    def is_at_location(self) -> bool:
        """Whether the run's location has `stored`."""
        return True

    @property
    def newest_at_location(self) -> Summary | None:
        """What the job would have gone on from without a local tier."""
        return self.stored.record() if self.stored else None

    @property
    def cut(self) -> Cut | None:
        return Cut(self.stored.place.attempt, self.stored.place.step) if self.stored else None

    def reached(self) -> int:
        """On the first rank, after a load."""
        return self._run.reached() if self._run else 0

    @property
    def rollbacks(self) -> list[Rollback]:
        """Those that the run had made by `stored`, or since."""
        return (self.offer.rollbacks or self.stored.record().rollbacks) if self.stored else []

    @property
    def _takes_newest(self) -> bool:
        """Then a newer checkpoint serves as well as one that has gone. For a job that resumes, that is a rival's."""
        return self.step is None and not (self._to_resume or isinstance(self.where, Stored))

    def readers(self, operation: Operation) -> Generator[CheckpointReader, None, None]:
        with closing(self.candidates()) as candidates:
            while stored := self._agree(operation, candidates):
                yield CheckpointReader(stored, is_remote=self.offer.is_remote)

    def pass_over(self, damage: CorruptError) -> None:
        assert self.stored is not None
        if not isinstance(explained := self.stored.explain(damage), NotFoundError):
            self._note(self.stored, str(explained))
        elif self._takes_newest and self.stored.folder:
            self._was_overtaken = True
        else:
            raise explained

    def _agree(self, operation: Operation, candidates: Iterator[Stored]) -> Stored | None:
        def is_overtaken(failed: list[bool]) -> bool:
            self._was_overtaken = any(failed) and self.stored is not None and self.stored.has_changed()
            return self._was_overtaken

        while True:
            self.offer, failure = operation.from_first(lambda: self._choose(candidates), Offer), None
            try:
                self.stored = self._open() if operation.rank else self.stored
            except (NotFoundError, StorageError) as error:
                failure = error
            may_race = self._takes_newest and self.offer.folder and operation.size > 1
            if not (may_race and operation.agree(failure is not None, is_overtaken, types=(bool, bool))):
                if failure:
                    raise failure
                return self.stored

    def _choose(self, candidates: Iterator[Stored]) -> Offer:
        stored = self.stored = next(candidates, None)
        if stored is None:
            return msgspec.structs.replace(self.offer, checksum=None)
        return msgspec.structs.replace(
            self.offer, checksum=stored.checksum, folder=stored.folder, is_remote=stored.is_remote
        )

    def _open(self) -> Stored | None:
        """On another rank, the checkpoint that the first has chosen."""
        if self.offer.checksum is None:
            return None
        stored, folder = self.where, self.offer.folder
        if not isinstance(stored, Stored):
            stored = Stored(stored, folder) if folder else lone_checkpoint(stored, self._storage_options)
        # Read here too: to a rank that looks at another disk, every shard would seem to be damaged.
        remedy = "Give all ranks one location, on a shared filesystem or in a bucket."
        try:
            data = stored.fetch()
        except NotFoundError:
            raise NotFoundError(
                f"{stored.url}, which rank 0 found, was just deleted or is not shared. {remedy}"
            ) from None
        if sealed.checksum_of(data) != self.offer.checksum:
            raise StorageError(f"{stored.url} is not the checkpoint that rank 0 sees there. {remedy}", is_outage=False)
        stored.record(data)
        return stored

    def candidates(self) -> Generator[Stored, None, None]:
        """For one rank alone: those whose records are whole. It ends only for a run to resume that is truly empty."""
        is_again = False
        while True:
            for stored in self._usable():
                # A resume writes nothing. A load that retention has overtaken once asks at once to be spared.
                with (
                    nullcontext()
                    if self._to_resume
                    else holding(stored, at_once=is_again, has_fallback=self._takes_newest)
                ):
                    yield stored
            if not self._was_overtaken:
                break
            is_again, self._was_overtaken, self.offer, self._spiked, self._thinned = True, False, Offer(), 0, 0
        self._check_none_is_an_answer()

    def _usable(self) -> Iterator[Stored]:
        for stored in self._finite_first(self._listed()) if self._to_resume and self.step is None else self._listed():
            try:
                record = stored.record() if self._to_resume else stored.record(stored.fetch())
            except CorruptError as error:
                self._note(stored, str(error))
                continue
            except NotFoundError:
                if not (self._takes_newest and stored.folder):
                    raise
                self._was_overtaken = True
                return
            if record.is_thinned and (self._to_resume or self.damage):
                self._thinned += 1
            elif record.is_thinned and self._takes_newest and self._has_newer(stored):
                self._was_overtaken = True
            elif not record.healthy and self.step is None and self._run is not None:
                self._spiked += 1
                self._note(stored, f"{stored.url} was saved after a spike; only step={record.step} loads it.")
            elif self.step in (None, record.step):
                yield stored
            else:
                raise NotFoundError(f"{stored.url} is the checkpoint of step {record.step}, not {self.step}.")
            if self._was_overtaken:
                return

    def _finite_first(self, listed: Iterable[Stored]) -> Iterator[Stored]:
        """The newest checkpoints are put last, if an older one has fewer parameters with a NaN or an infinity.

        By their number, since a sound model may hold some at every step.
        """
        line, newer = iter(listed), list[tuple[int, Stored]]()
        for stored in line:
            count = _nonfinite_parameters(stored, newer[0][1] if newer else None)
            if count is None and not newer:
                yield stored
            else:
                newer.append((sys.maxsize if count is None else count, stored))
                if count == 0 or (count is not None and stored.record().nonfinite_parameters is None):
                    break
                if len(newer) % LAG == 0 and min(count for count, _ in newer) <= self._fewest_before(stored.place):
                    break
        best = min(range(len(newer)), key=lambda at: newer[at][0], default=0)
        if best:
            self.offer.passed_over = self.offer.passed_over or newer[0][1].place.step
            steps = newer[0][1].place.step, newer[best][1].place.step
            log.warning("The parameters of step %d hold NaN or infinity, so the job goes back to step %d.", *steps)
        yield from (stored for _, stored in newer[best:])
        yield from self._finite_first(line) if newer else ()
        yield from (stored for _, stored in newer[:best])

    def _fewest_before(self, folder: Folder) -> int:
        """By the run's index, no earlier checkpoint has fewer parameters with a NaN or an infinity than this."""
        if self._run is None or self._run.index is None:
            return 0
        counts = {Folder(each.step, each.attempt): each.nonfinite_parameters for each in self._run.index.checkpoints}
        earlier = (each for each in self._run.line_folders() if each < folder)
        return min((counts.get(each) or 0 for each in earlier), default=0)

    def _has_newer(self, stored: Stored) -> bool:
        return stored.folder is not None and next(Run(stored.store).line(), stored).folder != stored.folder

    def _look(self, store: Store) -> Run:
        return Run(store)

    def _listed(self) -> Iterable[Stored]:
        if isinstance(self.where, Stored):
            return [self.where]
        run = self._look(self.where)
        if run.is_lone_checkpoint and self._to_resume:
            raise CheckpointError(
                f"{self.where.url} is one checkpoint, not a run. Give the Checkpointer the folder above it, "
                "and choose the step with resume(step=...)."
            )
        if run.is_lone_checkpoint:
            return [lone_checkpoint(self.where, self._storage_options)]
        self._run, self.offer.next_attempt = run, run.next_attempt
        if self._to_resume:
            self.offer.rollbacks, self.offer.identity = run.rollbacks(), Identity.of_run(run)
            self._check()  # After the look, which is then known to have been of that run.
        newest = list(itertools.islice(line := run.line(replaced=True, wanted=self._wants), 1))
        self.offer.newest = newest[0].place if newest else None
        return (each for each in itertools.chain(newest, line) if each.folder and self._wants(each.folder.step))

    def _wants(self, step: int) -> bool:
        return self.step in (None, step) and (self._before is None or step < self._before)

    def _note(self, stored: Stored, why: str) -> None:
        self.offer.damage.append(why)
        if self.offer.passed_over is None and stored.folder:
            self.offer.passed_over = stored.folder.step

    def _check_none_is_an_answer(self) -> None:
        url, step = self.where.url, self.step
        if self.damage:
            what = f"No checkpoint of {url} can" if step is None else f"Step {step} of {url} cannot"
            remedy = (
                "Nothing was changed. To go on from one of these, name it with step=. Otherwise start another run."
                if self._spiked == len(self.damage)
                else "Nothing was deleted, but the live state may be partly overwritten. "
                "Restore the files named, or choose another step or run."
            )
            raise CorruptError(f"{what} be loaded:\n" + "".join(f"  {each}\n" for each in self.damage) + remedy)
        if self._thinned:
            what = f"Every checkpoint that {url} has left" if step is None else f"Step {step} of {url}"
            raise NotFoundError(
                f"{what} has been thinned to its models, so training cannot go on from it. Nothing was changed. "
                f'Resume from another step, or start a new run from its weights with init_from="{url}'
                f'{"" if step is None else f"@{step}"}".'
            )
        assert self._run is not None
        steps = self._run.newest_steps()
        if not steps and self._before is None:
            self._run.check_never_committed()
            _check_no_record_was_removed(self._run)
        if self._to_resume and step is None and self._before is None:
            return
        if not steps or self._before is not None:
            raise NotFoundError(f"There is no checkpoint at {url}. Check the location.")
        raise NotFoundError(f"{url} has no step {step}. It has {steps}.")


def _nonfinite_parameters(stored: Stored, newest: Stored | None) -> int | None:
    """None for a checkpoint that cannot be resumed. One whose save did not count them is compared with `newest`."""
    try:
        record = stored.record(stored.fetch())
        if not record.healthy or record.is_thinned:
            return None
        if record.nonfinite_parameters is not None or newest is None:
            return record.nonfinite_parameters or 0
        weights, spoilt = stored.count_nonfinite() if record.nonfinite is None else record.nonfinite, newest.summary()
        return 0 if weights < (spoilt.nonfinite or 1) else spoilt.nonfinite_parameters
    except (CorruptError, NotFoundError):
        return None


def _check_no_record_was_removed(run: Run) -> None:
    """Given an empty line. No claim speaks of the first attempt's checkpoints, but the journal does."""
    folders = [folder for folder in run.folders if [folder.attempt] == run.claimed[:1]]
    sizes = journal.read(run.store).journal.saves.get("size_bytes") if folders else None
    for folder in reversed(folders):
        if sizes and any(point.first <= folder.step <= point.last for point in sizes.points):
            raise CorruptError.of_file(
                f"{run.store.url}/{folder.record_key}",
                "is missing, though the run's journal says that this step was saved",
                "Nothing was deleted. Restore that file. To start afresh, use a new location or empty this one.",
            )
