"""Keeping all that a drilled script writes through Waypost in a scratch folder.

Every location has a twin there. Writes and deletions go to the twin, and reads try the twin first. Once a
run is claimed as the script's own, its real checkpoints are hidden too, so that it starts empty.
"""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import quote

import xxhash

from waypost.run.names import ATTEMPTS, JOURNAL, MARKS, Folder
from waypost.storage.base import Blob, Listing, Store
from waypost.storage.local import LocalStore


def twins_in(scratch: Path) -> Path:
    """Removing this folder takes every location back to how it really is, and leaves the claims."""
    return scratch / "twins"


def _runs_holding(path: Path) -> list[Path]:
    """Only Waypost's own folders count: a run's folder may also hold data, or the weights to start from."""
    return [
        each.parent
        for each in (path, *path.parents)
        if each.name in (ATTEMPTS, JOURNAL, MARKS) or Folder.parse(each.name)
    ]


class Shield:
    def __init__(self, scratch: Path) -> None:
        self._twins, self._claims = twins_in(scratch), scratch / "claims"
        self._seen_runs: set[Path] = set()

    def is_twin(self, url: str) -> bool:
        return Path(url).is_relative_to(self._twins)

    def twin(self, url: str) -> Path:
        scheme, is_url, rest = url.partition("://")
        if is_url and not url.startswith("/"):
            parts = (quote(part, safe="", errors="surrogatepass") for part in rest.split("/"))
            return Path(self._twins, scheme, *(part.replace("..", "%2E%2E") for part in parts))
        return Path(self._twins, "file", os.path.realpath(url).lstrip("/"))

    def claim(self, twin: Path) -> bool:
        """Hide the run from all processes and later starts. Returns False if this one has seen it already."""
        self._claims.mkdir(exist_ok=True)
        self._claim_file(twin).touch()
        return twin not in self._seen_runs

    def is_claimed(self, twin: Path) -> bool:
        return self._claim_file(twin).exists()

    def lets_through(self, twin: Path) -> bool:
        """Whether the real file or folder behind `twin` may be seen."""
        return not any(map(self.is_claimed, _runs_holding(twin)))

    def note_seen(self, twin: Path) -> None:
        self._seen_runs.update(_runs_holding(twin))

    def _claim_file(self, twin: Path) -> Path:
        return self._claims / xxhash.xxh3_128_hexdigest(os.fsencode(twin))


class ShieldedStore(LocalStore):
    """A location's twin, through which the real files show. Nothing but reads ever reaches the real store."""

    def __init__(self, real: Store, shield: Shield) -> None:
        self.twin, self.real_url = shield.twin(real.url), real.url
        self._is_own_run = shield.is_claimed(self.twin)
        # A checkpoint's URL may be handed to anything, `shutil.rmtree` included, so it must not name the real run.
        super().__init__(str(self.twin), url=None if self._is_own_run else real.url)
        self._real, self._shield, self.hints = real, shield, real.hints

    def _is_real(self, key: str) -> bool:
        return not (self.twin / key).is_file() and self._shield.lets_through(self.twin / key)

    def read(self, key: str, max_bytes: int) -> bytes:
        return self._real.read(key, max_bytes) if self._is_real(key) else super().read(key, max_bytes)

    def open(self, key: str) -> Blob:  # type: ignore[override]
        return self._real.open(key) if self._is_real(key) else super().open(key)

    def list(self, folder: str) -> Listing:
        own = super().list(folder)
        if self._is_own_run or not self._shield.lets_through(self.twin / folder):
            return own
        real = self._real.list(folder)
        folders = [name for name in real.folders if self._shield.lets_through(self.twin / folder / name)]
        for name in (*folders, *real.files[:1]):
            self._shield.note_seen(self.twin / folder / name)
        return Listing(tuple(sorted({*own.files, *real.files})), tuple(sorted({*own.folders, *folders})))
