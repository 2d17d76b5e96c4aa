"""What a process knows of a run's checkpoints: from the run's index, and from the files that it has read itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import msgspec

from waypost.errors import CheckpointError, CorruptError, NotFoundError
from waypost.format import sealed
from waypost.format.record import Cut, Summary
from waypost.parallel import each
from waypost.run import index, marks
from waypost.run.commit import sweep
from waypost.run.index import RecordFacts, RunIndex
from waypost.run.line import Attempt, Link, Run, read_attempt
from waypost.run.names import Folder
from waypost.run.retention import Candidate, Ranking, best_by, keeps_weights_only, usable
from waypost.run.stored import Stored
from waypost.storage.base import Store


class Decision(NamedTuple):
    folder: Folder
    candidate: Candidate
    size_bytes: int
    reasons: list[str]
    """Why it stays; empty if it is to go."""

    @property
    def is_to_thin(self) -> bool:
        return keeps_weights_only(self.reasons) and not self.candidate.thinned

    @property
    def loses_files(self) -> bool:
        return not self.reasons or self.is_to_thin


def by_step(line: Sequence[Decision]) -> dict[int, Decision]:
    """Of the saves of one step, the last whole one counts."""
    return {each.folder.step: each for each in sorted(line, key=lambda d: (not d.candidate.damaged, d.folder))}


def _facts_of(summary: Summary) -> RecordFacts:
    return RecordFacts(
        step=summary.step,
        attempt=summary.attempt,
        size_bytes=summary.size_bytes,
        metrics=marks.encoded_numbers(marks.metrics_of(summary)),
        healthy=summary.healthy,
        thinned=summary.is_thinned,
        unasked=summary.unasked,
        has_mates=bool(summary.mates),
        nonfinite=summary.nonfinite,
        nonfinite_parameters=summary.nonfinite_parameters,
    )


class Catalog:
    """Remembers the records, claims and scores that it has read, since they never change."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[Folder, RecordFacts] = {}
        self._read_here: set[Folder] = set()
        """The index has no say about these."""
        self._links: dict[int, Link] = {}
        self._scores: dict[str, dict[str, Any]] = {}
        self._marks: marks.Marks | None = None
        self._indexed: dict[Folder, RecordFacts] = {}
        self._indexed_attempt, self._indexed_scores, self._has_sought_index = 0, set[str](), False
        self._lag = 0
        """About how many files a new process would have to read besides the index."""
        self.has_found_remains = False
        """Since the last sweep, a record that the index names has turned out to be gone."""

    def look(self) -> Run:
        run = Run(self._store, self._links)
        listed = set(run.folders)
        self._known = {folder: facts for folder, facts in self._known.copy().items() if folder in listed}
        self._read_here &= listed
        if run.has_marks and (not self._has_sought_index or len(listed) - len(self._known) > 2 * index.LAG):
            self._has_sought_index = True
            if run.index:
                self._adopt(run.index)
                run.take_links(run.index)
        self._lag = self._lag_of(run)
        return run

    def _adopt(self, stored: RunIndex) -> None:
        self._note_as_indexed(stored)
        self._known |= {folder: facts for folder, facts in self._indexed.items() if folder not in self._read_here}
        self._scores |= {key: marks.decoded(metrics) for key, metrics in stored.scores.items()}

    def _note_as_indexed(self, stored: RunIndex) -> None:
        self._indexed = {Folder(facts.step, facts.attempt): facts for facts in stored.checkpoints}
        self._indexed_attempt, self._indexed_scores = stored.attempt, set(stored.scores)

    def _lag_of(self, run: Run) -> int:
        """Remains and damaged records do not count, since no index would spare reading them."""
        changed = sum(facts != self._indexed.get(folder) for folder, facts in self._known.copy().items())
        unread = sum(folder not in self._known and folder not in self._read_here for folder in run.folders)
        claims = sum(number > self._indexed_attempt for number in run.claimed)
        return changed + unread + claims + len(self._scores.keys() - self._indexed_scores)

    def _look_at(self, folder: Folder) -> RecordFacts | CorruptError | None:
        if (facts := self._known.get(folder)) is None:
            try:
                facts = self._known[folder] = _facts_of(Stored(self._store, folder).summary())
            except NotFoundError:
                pass
            except CorruptError as error:
                self._read_here.add(folder)
                return error
            self._read_here.add(folder)
        return facts

    def _look_at_all(self, folders: Sequence[Folder]) -> list[RecordFacts | CorruptError | None]:
        known: dict[Folder, RecordFacts | CorruptError | None] = dict(self._known.copy())
        unknown = [folder for folder in folders if folder not in known]
        known.update(zip(unknown, each(self._look_at, unknown, threads=self._store.hints.parallel), strict=True))
        return [known[folder] for folder in folders]

    def line(self) -> list[Decision]:
        """The checkpoints on the line, newest first and undecided. Of a step that was saved again, all are there."""
        run = self.look()
        folders = list(run.line_folders())
        seen = self._look_at_all(folders)
        marked = self._marks = marks.Marks(self._store, self._scores)
        line = []
        for folder, facts in zip(folders, seen, strict=True):
            is_pinned, scores = marked.has(folder, marks.PIN), marked.scores(folder)
            if isinstance(facts, RecordFacts):
                candidate = Candidate(
                    folder.step,
                    marks.decoded(facts.metrics) | scores,
                    pinned=is_pinned,
                    healthy=facts.healthy,
                    damaged=marked.has(folder, marks.DAMAGED),
                    nonfinite=facts.nonfinite,
                    thinned=facts.thinned,
                    unasked=facts.unasked,
                    has_mates=facts.has_mates,
                )
                line.append(Decision(folder, candidate, facts.size_bytes, []))
            elif facts is not None:
                line.append(Decision(folder, Candidate(folder.step, scores, pinned=is_pinned, damaged=True), 0, []))
        self._lag = self._lag_of(run)
        return line

    def current(self, rankings: Sequence[Ranking] = ()) -> dict[Folder, Candidate]:
        """The line, with one save of each step. The best by `rankings` are as their own records say."""
        while True:
            current = by_step(self.line())
            if self._confirm(self._best_among(current, rankings)):
                return {each.folder: each.candidate for each in current.values()}

    @staticmethod
    def _best_among(current: dict[int, Decision], rankings: Iterable[Ranking]) -> list[Folder]:
        sound = usable(each.candidate for each in current.values())
        return [current[best.step].folder for ranking in rankings for best in best_by(ranking, sound)]

    def _confirm(self, folders: Iterable[Folder]) -> bool:
        """Read the records of those that only the index has told of. Returns whether the index was right about all."""
        doubted = {folder: self._known.pop(folder, None) for folder in set(folders) - self._read_here}
        is_right = True
        for (folder, told), found in zip(doubted.items(), self._look_at_all(list(doubted)), strict=True):
            if told and isinstance(found, RecordFacts) and found.nonfinite is None:  # Retention may have counted since.
                found = self._known[folder] = msgspec.structs.replace(found, nonfinite=told.nonfinite)
            self.has_found_remains |= found is None
            is_right &= found == told
        return is_right

    def sweep(self, up_to: Cut, check: Callable[[], None]) -> None:
        """Delete remains, among the folders that are not known to have had a record."""
        self.has_found_remains, folders = False, self.look().folders
        if self._lag >= index.LAG:  # The next index needs these records whole, so one read serves both.
            with suppress(CheckpointError):
                self._look_at_all(folders)
        sweep(self._store, up_to=up_to, check=check, among=[each for each in folders if each not in self._known])

    def note_new_record(self) -> None:
        self._lag += 1

    def update_index(self, attempt: Attempt, check: Callable[[], None]) -> None:
        """For the run's writer. `check` raises if the run is no longer the writer's."""
        if self._lag >= index.LAG:
            with suppress(CheckpointError):  # The index only spares reads, and the next commit tries again.
                run = self.look()
                if self._lag >= index.LAG:
                    self._store_index(run, attempt, check)

    def _store_index(self, run: Run, attempt: Attempt, check: Callable[[], None]) -> None:
        found = [facts for facts in self._look_at_all(run.folders) if isinstance(facts, RecordFacts)]
        marked = marks.Marks(self._store, self._scores)
        stored = RunIndex(
            **sealed.current(["index"]),
            attempt=attempt.attempt,
            token=attempt.token,
            checkpoints=[facts for facts in found if not self._is_half_thinned(facts)],
            parents=run.parents(),
            scores={
                key: marks.encoded_numbers(metrics)
                for folder in run.folders
                for key, metrics in marked.scores_by_key(folder).items()
            },
        )
        check()
        index.put(self._store, stored)
        self._note_as_indexed(stored)
        self._scores, self._lag = {key: self._scores[key] for key in stored.scores}, 0

    def _is_half_thinned(self, facts: RecordFacts) -> bool:
        """Such a checkpoint stays out of the index, so that the next job reads its record and finishes the thinning."""
        folder = Folder(facts.step, facts.attempt)
        return facts.thinned and not self._is_indexed_as_thinned(folder) and Stored(self._store, folder).is_going()

    def _is_indexed_as_thinned(self, folder: Folder) -> bool:
        return folder in self._indexed and self._indexed[folder].thinned

    def _reindex(self) -> None:
        run = self.look()
        if run.claimed and (newest := read_attempt(self._store, run.claimed[-1])):
            self._store_index(run, newest, lambda: None)


@contextmanager
def changing_from_outside(store: Store) -> Iterator[None]:
    """For a prune by another than the run's writer. If that prune is killed, the next save looks at every folder."""
    index.remove(store, keys := index.keys_in(store))
    yield
    if keys:
        with suppress(CheckpointError):
            Catalog(store)._reindex()
