"""Copying other nodes' snapshots to this one. The bytes are checked when they are recovered, not on the way."""

from __future__ import annotations

import logging
import os
import shutil
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path

from waypost.cluster.board import polling
from waypost.cluster.peers import Address, PeerStore
from waypost.cluster.tally import Tally
from waypost.errors import CheckpointError, NotFoundError
from waypost.format import sealed
from waypost.recovery.status import replace_file
from waypost.recovery.tier.disk import Disk, key_of
from waypost.recovery.tier.notes import Note, note_name
from waypost.run.names import Folder

log = logging.getLogger("waypost")

_PATIENCE_S, _REST_S = 30.0, 300.0
_CHUNK_BYTES = 4 << 20


class Mirror:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._copies: dict[Folder, list[Path]] = {}
        self._rests_until = 0.0

    def keep_only(self, kept: Container[Folder]) -> None:
        for folder in [each for each in self._copies if each not in kept]:
            for path in (paths := self._copies.pop(folder)):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                paths[0].parent.rmdir()

    def pull(self, owners: Sequence[tuple[int, Address]], ranks: int, token: str, folder: Folder, tally: Tally) -> None:
        """A failure costs only the replica."""
        try:
            for owner, address in owners if time.monotonic() > self._rests_until else ():
                self._pull(PeerStore(address, owner, _PATIENCE_S), note_name(owner, ranks), token, folder, tally)
        except (CheckpointError, OSError) as error:
            self._rests_until = time.monotonic() + _REST_S
            log.warning(
                "Step %d has no replica on this node, nor will those of the next %g s: %s", folder.step, _REST_S, error
            )

    def _pull(self, peer: PeerStore, name: str, token: str, folder: Folder, tally: Tally) -> None:
        for waited in polling(1):
            with suppress(NotFoundError):
                data = sealed.fetch(peer, key_of(token, folder, name))
                break
            if waited > _PATIENCE_S or (waited > 0.1 and tally.has_failed()):
                return
        path = Path(self._disk.store.url, key_of(token, folder))
        if (path / name).exists():  # Two agents on one machine may share a folder.
            return
        files = sealed.unseal(data, Note, peer.url).files
        self._copies.setdefault(folder, []).extend(path / each for each in (name, *(file.path for file in files)))
        for file in files:
            with (
                peer.asking(key_of(token, folder, file.path), 0, file.size) as (connection, _),
                connection.makefile("rb") as source,
                open(os.open(path / file.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as target,
            ):
                shutil.copyfileobj(source, target, _CHUNK_BYTES)
                if target.tell() != file.size:
                    raise ConnectionError("the connection ended early")
        replace_file(path / name, data)
