"""Which checkpoints a load tries, in what order, and what it says when none is left."""

from __future__ import annotations

from collections.abc import Iterator

from waypost.errors import CheckpointError, CorruptError, NotFoundError
from waypost.format.record import Record, Rollback
from waypost.run.line import Run
from waypost.run.stored import Stored
from waypost.storage.base import Store
from waypost.storage.locations import StorageOptions, parent_store


def lone_checkpoint(store: Store, storage_options: StorageOptions | None) -> Stored:
    return Stored(store, None, lambda: parent_store(store.url, storage_options))


class Candidates:
    """The first rank's look at a location. Its choice is everyone's, whatever their own listings would say."""

    def __init__(
        self,
        where: Store | Stored | Run,
        step: int | None,
        storage_options: StorageOptions | None,
        *,
        to_resume: bool,
        before: int | None = None,
    ) -> None:
        self._step = step
        self.damage: list[str] = []
        self._spiked = 0
        self.passed_over: int | None = None
        self.next_attempt = 0
        self.rollbacks: list[Rollback] = []
        self._before = before
        self._run: Run | None = None
        self._may_be_empty = to_resume and step is None and before is None
        self._stored: Iterator[Stored]
        if isinstance(where, Stored):
            self._url, self._stored = where.url, iter([where])
            return
        run = where if isinstance(where, Run) else Run(where)
        where = run.store
        self._url = where.url
        if not run.is_lone_checkpoint:
            self._run, self.next_attempt, self._stored = run, run.next_attempt, run.line(replaced=True)
            self.rollbacks = run.rollbacks() if to_resume else []
            if before is not None:
                self._stored = (each for each in self._stored if each.folder and each.folder.step < before)
            if step is not None:
                self._stored = (each for each in self._stored if each.folder and each.folder.step == step)
        elif to_resume:
            raise CheckpointError(
                f"{where.url} is one checkpoint, not a run. Give the Checkpointer the folder above it, "
                "and choose the step with resume(step=...)."
            )
        else:
            self._stored = iter([lone_checkpoint(where, storage_options)])

    def pass_over(self, stored: Stored, why: str) -> None:
        self.damage.append(why)
        if self.passed_over is None and stored.folder:
            self.passed_over = stored.folder.step

    def next(self) -> tuple[Stored, bytes, Record] | None:
        """The next checkpoint whose record is whole; None only for a run to resume that is truly empty."""
        for stored in self._stored:
            try:
                data = stored.fetch()
                record = stored.record(data)
            except CorruptError as error:
                self.pass_over(stored, str(error))
                continue
            if not record.healthy and self._step is None and self._run is not None:
                self._spiked += 1
                self.pass_over(stored, f"{stored.url} was saved after a spike; only step={record.step} loads it.")
                continue
            if self._step not in (None, record.step):
                raise NotFoundError(f"{stored.url} is the checkpoint of step {record.step}, not {self._step}.")
            return stored, data, record
        if self.damage:
            what = (
                f"Step {self._step} of {self._url} cannot"
                if self._step is not None
                else f"No checkpoint of {self._url} can"
            )
            remedy = (
                "Nothing was changed. To go on from one of these, name it with step=. Otherwise start another run."
                if self._spiked == len(self.damage)
                else "Nothing was deleted, but the live state may be partly overwritten. "
                "Restore the files named, or choose another step or run."
            )
            raise CorruptError(f"{what} be loaded:\n" + "".join(f"  {each}\n" for each in self.damage) + remedy)
        assert self._run is not None
        steps = [each.folder.step for each in self._run.line() if each.folder]
        if not steps:
            self._run.check_never_committed()
        if self._may_be_empty:
            return None
        if not steps or self._before is not None:
            raise NotFoundError(f"There is no checkpoint at {self._url}. Check the location.")
        have = ", ".join(map(str, reversed(steps[:10])))
        raise NotFoundError(f"{self._url} has no step {self._step}. It has {'..., ' * (len(steps) > 10)}{have}.")
