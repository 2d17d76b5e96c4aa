"""A journal's files in its run. Each writer has two, and writes them by turns, so that a kill leaves one whole.

Where a file can be neither overwritten nor deleted, each turn has a file of its own, and the last two count.
"""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from waypost.errors import CorruptError, NotFoundError, StorageError
from waypost.format import sealed
from waypost.journal import spool
from waypost.journal.entries import Began, Blame, Confirmed, Noted
from waypost.journal.journal import Journal
from waypost.parallel import each
from waypost.run.line import claimed_numbers, read_attempt
from waypost.run.names import JOURNAL
from waypost.storage.base import Store

_NAME = re.compile(r"([0-9a-f]{16})\.([0-9]{1,18})\.json")
_LOOKS = 4
_CLOCK_TICK_S = 0.02  # By which a file's time can lag.


def new_writer() -> str:
    return secrets.token_hex(8)


class FoundJournal(NamedTuple):
    journal: Journal
    stored_spans: int
    """How many of its spans the run had. The others are from this node's spools."""
    keys: list[str]
    paths: list[Path]
    """These two are the files that it was made from, and that a copy of it makes needless."""


def read(store: Store, *, but: str = "") -> FoundJournal:
    """The run's journal, with what this node has beyond that, the spool of the writer `but` aside. It may be empty."""
    spools = spool.spooled(store.url)  # First, since a writer drops its spool once the run has it.
    keys, journals = _read_files(store)
    journal, paths = Journal.merged(journals), []
    stored_spans = len(journal.spans)
    for spooled in filter(lambda spooled: spooled.writer != but, spools):
        span = journal.span_of(spooled.writer)
        if (span is journal.spans[-1]) if span else _continues(journal, spooled, store):
            known = span.entries if span else 0
            journal.take_in(spooled.writer, [pair for pair in spooled.entries if pair[0] > known])
        paths += spooled.paths if spooled.has_ended else []
    return FoundJournal(journal, stored_spans, keys, paths)


def _read_files(store: Store) -> tuple[list[str], list[Journal]]:
    def read_one(key: str) -> Journal | None:
        with suppress(CorruptError):  # It was being written.
            return sealed.read(store, key, Journal)
        return None

    for _ in range(_LOOKS):
        names = sorted(filter(None, map(_NAME.fullmatch, store.list(JOURNAL).files)), key=lambda name: int(name[2]))
        turns: dict[str, list[str]] = {}
        for name in names:
            turns.setdefault(name[1], []).append(f"{JOURNAL}/{name[0]}")
        wanted = sorted({key for keys in turns.values() for key in (*keys[:2], *keys[-2:])})
        with suppress(NotFoundError):  # A new writer has taken it over.
            journals = each(read_one, wanted, threads=store.hints.parallel)
            return [key for keys in turns.values() for key in keys], list(filter(None, journals))
    return [], []


def _continues(journal: Journal, spooled: spool.Spooled, store: Store) -> bool:
    """Whether a writer that the run has never heard of belongs at the journal's end."""
    entries = [entry for _, entry in spooled.entries]
    began = next((entry.span.began for entry in entries if isinstance(entry, Began)), spooled.modified)
    if Confirmed() not in entries or (journal.spans and began < journal.spans[-1].began):
        return False
    if journal.spans or not spooled.has_ended:
        return True
    # A run that is younger than the spool has taken the place of one that was deleted.
    claim = read_attempt(store, numbers[0]) if (numbers := claimed_numbers(store)) else None
    return claim is not None and sealed.seconds_of(claim.created) <= spooled.modified + _CLOCK_TICK_S


def _sealed(journal: Journal) -> bytes:
    journal.requires = journal.features
    return sealed.seal(journal)


def write(store: Store, writer: str, turn: int, journal: Journal) -> None:
    data = _sealed(journal)
    try:
        store.write(f"{JOURNAL}/{writer}.{turn % 2}.json", [memoryview(data)], len(data))
    except StorageError as error:
        if turn < 2 or not _is_refusal(error):
            raise
        store.write(f"{JOURNAL}/{writer}.{turn}.json", [memoryview(data)], len(data))


def _is_refusal(error: StorageError) -> bool:
    return not (error.is_outage or error.is_full)


def retire(store: Store, found: FoundJournal) -> None:
    """Once a journal that was made from `found` has been written."""
    spool.remove(found.paths)
    try:
        for key in found.keys:
            store.delete(key)
    except StorageError as error:
        if not _is_refusal(error):  # Otherwise they stay, and add nothing to the journal that has them all.
            raise


def leave_note(store: Store, blame: Blame) -> None:
    """For a rank that keeps no journal. Whoever reads the journal next adds it."""
    (journal := Journal.empty()).note([blame])
    # It must appear whole, since the first rank would take half a file for a torn one, and delete it.
    store.create(f"{JOURNAL}/{new_writer()}.0.json", _sealed(journal))


def complete(run: str, store: Store | None, blames: Sequence[Blame], *, is_restarting: bool) -> None:
    """For a launcher whose trainer has ended: add `blames`, and what that trainer did not get to write.

    Without a `store`, or if that fails, the next start on this node adds them. A restart always does.
    """
    if blames and not is_restarting:
        notes = spool.Spool(run, new_writer())
        notes.add(1, Confirmed())
        for number, blame in enumerate(blames, 2):
            notes.add(number, Noted(blame))
        notes.close()
    if store:
        journal = (found := read(store)).journal
        if journal.spans and (is_restarting or found.paths or journal.restarting > journal.spans[-1].seen):
            journal.note(blames)
            journal.restarting = time.time() if is_restarting else 0.0
            write(store, new_writer(), 0, journal)
            retire(store, found)
        elif not is_restarting:
            spool.remove(found.paths)


def copy(source: Store, dest: Store) -> None:
    if (journal := read(source).journal).spans:
        found = read(dest)
        write(dest, new_writer(), 0, Journal.merged([journal, found.journal]))
        retire(dest, found)
