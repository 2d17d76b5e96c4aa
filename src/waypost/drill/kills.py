"""Choosing where a job is killed, and killing it there."""

from __future__ import annotations

import os
import random
import signal
from collections.abc import Iterable, Iterator, Sequence

from waypost.drill.messages import Kill, Killed, Messenger, RankSaved
from waypost.storage.local import LocalStore

_KILLS = 3


def choose_kills(saves: Sequence[RankSaved], seed: int) -> list[Kill]:
    """Kills of both kinds, in order, for a job that makes `saves`: at least two, all past step 0.

    Each has a checkpoint to go back to. The last third is left to show what the resumes did.
    """
    chance = random.Random(seed)
    early = saves[1 : max(2, len(saves) - len(saves) // 3)]
    chosen = chance.sample(early, min(_KILLS, len(early)))
    kinds = [False, True, *(chance.random() < 0.5 for _ in chosen[2:])]
    kills = [
        Kill(save.step, chance.choice(save.writers if in_save else range(save.world_size)), in_save)
        for save, in_save in zip(chosen * 2, kinds, strict=False)
    ]
    return sorted(kills, key=lambda kill: (kill.step, kill.in_save))


def die(kill: Kill, messenger: Messenger, key: str | None = None) -> None:
    messenger.tell(Killed(kill.rank, os.getpid(), key))
    os.kill(os.getpid(), signal.SIGKILL)


class FatalStore(LocalStore):
    """A folder in which `kill`, if it is one during a save, strikes when half of a shard is written."""

    def __init__(self, folder: str, kill: Kill | None, messenger: Messenger) -> None:
        super().__init__(folder)
        self._kill, self._messenger = kill, messenger

    def write(self, key: str, chunks: Iterable[memoryview], size: int) -> None:
        kill = self._kill
        if kill and kill.in_save and f"step_{kill.step:08}-" in key and f".shard_{kill.rank:03}_of_" in key:
            super().write(key, _first(size // 2, chunks), size // 2)
            die(kill, self._messenger, key)
        else:
            super().write(key, chunks, size)


def _first(size: int, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
    for chunk in chunks:
        yield chunk[:size]
        size -= len(chunk)
        if size <= 0:
            return
