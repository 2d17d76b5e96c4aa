"""What the files and folders of a run are called."""

from __future__ import annotations

import operator
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from waypost.format.record import RECORD_NAME

ATTEMPTS = "attempts"
MARKS = "marks"
JOURNAL = "journal"
SEAL_NAME = "integrity.json"
INTENT_NAME = "intent.json"

_FOLDER = re.compile(r"step_([0-9]{8,18})-a([0-9]{4,18})")
_ATTEMPT = re.compile(r"([0-9]{4,18})\.json")


class Folder(NamedTuple):
    """The folder of one save, finished or not."""

    step: int
    attempt: int

    @classmethod
    def parse(cls, name: str) -> Folder | None:
        match = _FOLDER.fullmatch(name)
        folder = cls(int(match[1]), int(match[2])) if match else None
        return folder if folder and folder.name == name else None

    @property
    def name(self) -> str:
        return f"step_{self.step:08}-a{self.attempt:04}"

    @property
    def record_key(self) -> str:
        return f"{self.name}/{RECORD_NAME}"

    @property
    def intent_key(self) -> str:
        return f"{self.name}/{INTENT_NAME}"

    @property
    def going_key(self) -> str:
        """Is there while the checkpoint is being deleted or thinned."""
        return f"{self.name}/going.json"

    def mark_key(self, kind: str) -> str:
        return f"{MARKS}/{self.name}.{kind}.json"

    def spread_key(self, prefix: str, name: str) -> str:
        """Where the file `name` lies under a prefix strategy's `prefix`."""
        return f"{prefix}{self.name}.{name}"

    def owns(self, key: str) -> bool:
        """Whether a save into this folder could have written `key`."""
        folder, _, name = key.rpartition("/")
        return folder == self.name or (f"{self.name}." in name and name.endswith(".safetensors"))


def attempt_key(number: int) -> str:
    return f"{ATTEMPTS}/{number:04}.json"


def attempt_number(name: str) -> int | None:
    match = _ATTEMPT.fullmatch(name)
    return int(match[1]) if match and attempt_key(int(match[1])) == f"{ATTEMPTS}/{name}" else None


def numbered_keys(kind: str, names: Iterable[str]) -> list[str]:
    """Of the files in `marks/`, the successive versions of the run's `kind`, oldest first."""
    pattern = re.compile(kind + r"\.([0-9]{1,18})\.[0-9a-f]{8}\.json")
    found = sorted((int(match[1]), match[0]) for match in map(pattern.fullmatch, names) if match)
    return [f"{MARKS}/{name}" for _, name in found]


def next_numbered_key(kind: str, earlier: Sequence[str]) -> str:
    number = int(earlier[-1].split(".")[1]) + 1 if earlier else 1
    return f"{MARKS}/{kind}.{number}.{secrets.token_hex(4)}.json"


def shard_name(part: str, rank: int, world_size: int) -> str:
    return f"{part}.shard_{rank:03}_of_{world_size:03}.safetensors"


def check_step(step: Any, *, name: str = "step") -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"{name} is a count, so it must be an int, not {step!r}.")
    number = operator.index(step)
    if not 0 <= number < 10**18:
        raise ValueError(f"{name} is a count, so it cannot be {number}.")
    return number


def shard_key(folder: Folder, name: str, prefix: str | None) -> str:
    """Where a shard lies, from the root of the run."""
    return f"{folder.name}/{name}" if prefix is None else folder.spread_key(prefix, name)
