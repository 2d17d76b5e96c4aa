"""The thread that keeps a run's journal, on the first rank. Whatever goes wrong here costs only history."""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable

from waypost.events import Failure
from waypost.journal import files, spool
from waypost.journal.accounts import account
from waypost.journal.entries import Confirmed, Entry, Measured, Stepped
from waypost.journal.journal import Journal
from waypost.parallel import Latch, Task
from waypost.storage.base import Store

log = logging.getLogger("waypost")

FIRST_WRITE_S, WRITE_EVERY_S = 1.0, 20.0
PATIENCE_S = 5.0
"""How long a job that is ending waits for its journal."""
_MOST_WAITING = 200_000


class Keeper:
    def __init__(self, store: Store, on_failure: Callable[[Failure], None]) -> None:
        """`on_failure` is told of those that came since the journal was last kept."""
        self._store, self._on_failure = store, on_failure
        self.writer, self.process = files.new_writer(), spool.this_process()
        self._spool = spool.Spool(store.url, self.writer)
        self._waiting: deque[tuple[int, Entry]] = deque()
        self._numbers, self._writes = itertools.count(1), 0
        self._journal: Journal | None = None
        self._found: files.FoundJournal | None = None
        self._is_confirmed = self._is_stored = False
        self.has_had_a_folder = os.path.isdir(store.url)
        self._closing = Latch()
        self._task = Task("waypost-journal", self._keep, daemon=True)

    def add(self, entry: Entry) -> None:
        """On any thread. It never waits."""
        if len(self._waiting) < _MOST_WAITING or not isinstance(entry, Stepped | Measured):
            self._waiting.append((number := next(self._numbers), entry))
            self._spool.add(number, entry)

    def confirm(self) -> None:
        """Nothing is written to the run before this."""
        if not self._is_confirmed:
            self.add(Confirmed())
            self._is_confirmed = True
        self._task.start()

    def close(self, *, writes: bool) -> None:
        """What cannot be written in time stays in the spool."""
        self._is_confirmed &= writes
        self._closing.set()
        if self._is_confirmed:
            self._task.wait(PATIENCE_S)
        else:
            self._spool.drop_all()
        self._spool.close()

    def _keep(self) -> None:
        self._closing.wait(FIRST_WRITE_S)
        is_last = False
        while self._is_confirmed and not is_last:
            is_last = self._closing.is_set
            try:
                self._write()
                if is_last:
                    self._spool.drop_all()
            except Exception as error:
                log.debug("The journal of %s was not written: %s", self._store.url, error)
            self._closing.wait(WRITE_EVERY_S)

    def _write(self) -> None:
        url = self._store.url
        if (self._writes or self.has_had_a_folder) and os.path.isabs(url) and not os.path.exists(url):
            return  # The run has been deleted, and a write would bring its folder back.
        is_first = self._journal is None
        journal = self._journal or self._open()
        # Not during an outage, which would pile up files. A spool that still had the span's beginning could pass for
        # part of a new run at this location.
        if self._is_stored or is_first:
            self._spool.turn()
        has_news = self._take_in(journal) or not self._is_stored
        span = journal.span_of(self.writer)
        if not self._writes and _adds_nothing(journal):
            return
        if span and span.ending is None:
            span.seen, has_news = time.time(), True
        if has_news:
            self._is_stored = False
            files.write(self._store, self.writer, self._writes, journal)
            self._writes += 1
        self._is_stored = True
        self._spool.drop_earlier()
        if self._found:
            files.retire(self._store, self._found)
            self._found = None
            spool.sweep()

    def _take_in(self, journal: Journal) -> bool:
        entries = [self._waiting.popleft() for _ in range(len(self._waiting))]
        journal.take_in(self.writer, entries)
        return bool(entries)

    def _open(self) -> Journal:
        found = self._found = files.read(self._store, but=self.writer)
        journal = self._journal = found.journal
        last_told = journal.spans[found.stored_spans - 1] if found.stored_spans else None
        self._take_in(journal)
        for index, failure in account(journal.spans, journal.blames, journal.earlier).failures:
            span = journal.spans[index] if index >= 0 else None
            is_new = last_told is None or (span is not None and span.began >= last_told.began)
            if is_new and (span is None or span.writer != self.writer):
                self._on_failure(failure)
        return journal


def _adds_nothing(journal: Journal) -> bool:
    """A start that finds nothing left to do matters only if the one before it failed after its last step."""
    spans = journal.spans
    if not spans or spans[-1].ending != "finished" or spans[-1].step > spans[-1].first_step:
        return False
    if len(spans) == 1 or spans[-1].lost_steps:
        return True
    return len(spans) - 2 in account(spans, journal.blames, journal.earlier).idle
