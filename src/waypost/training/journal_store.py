"""The location as a job's journal sees it: closed to writes once the job's run is gone, or is another."""

from __future__ import annotations

from collections.abc import Iterable

from waypost.errors import NotFoundError
from waypost.journal import files
from waypost.run.identity import replaced
from waypost.run.writer import RunWriter


class JournalStore:
    """A `Store`. Until the first save, the job's journal is all that tells its run from another."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._store, self.url, self.hints = writer, writer.store, writer.store.url, writer.store.hints
        self.read, self.open, self.list = self._store.read, self._store.open, self._store.list
        self.create, self.delete, self.remove_folder = self._store.create, self._store.delete, self._store.remove_folder
        self._written: str | None = None

    def write(self, key: str, chunks: Iterable[memoryview], size: int) -> None:
        if self._writer.identity:
            self._writer.identity.check(self._store)
        elif self._writers_in_its_place() is not None:
            raise NotFoundError(f"{self.url} was deleted.")
        self._store.write(key, chunks, size)
        self._written = key

    def check_not_replaced(self) -> None:
        """A job that has saved nothing may make its run anew, unless another job has started there."""
        if self._writers_in_its_place():
            raise replaced(self._store)

    def _writers_in_its_place(self) -> set[str] | None:
        """None if the location still has this job's journal, in its own file or in that of a later job."""
        if (key := self._written) is None:
            return None
        try:
            self._store.read(key, 1)
        except NotFoundError:
            own = key.rpartition("/")[2].partition(".")[0]
            writers = {span.writer for span in files.read(self._store, but=own).journal.spans}
            return None if own in writers else writers
        return None
