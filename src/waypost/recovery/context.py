"""What a process knows about recovery."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from waypost.events import (
    CheckpointAdopted,
    Event,
    RestoreBegan,
    RestoreDone,
    SaveDone,
    SnapshotDone,
    TierCleared,
    UploadDone,
    WeightsRead,
)
from waypost.recovery import environment
from waypost.recovery.environment import Role
from waypost.recovery.status import own_status, read_json, replace_json
from waypost.run.line import JOB_VARIABLE

_CLUSTER_FILE = "config.json"


class Latest(NamedTuple):
    url: str
    step: int
    epoch: int | None


@dataclass
class _ContextFacts:
    """What this process's Checkpointer has made known."""

    tier: tuple[str, float | None] | None = None
    latest: Latest | None = None
    run: str | None = None
    remembered: tuple[str, str] | None = None
    """The tier's path, and the checkpoint path that was last written there."""
    need_reset: bool | None = None
    """This and the next are None until the first resume begins."""
    need_sync: bool | None = None


facts = _ContextFacts()


class _Memo(msgspec.Struct):
    checkpoint_path: str
    job: str | None


class RecoveryContext:
    """A read-only view of recovery in this process, always up to date. Get it from `context()`."""

    __slots__ = ()

    @property
    def enabled(self) -> bool:
        """Whether there is a local tier, from the environment or from `Checkpointer(local=...)`."""
        return self.path is not None

    @property
    def path(self) -> str | None:
        """The local tier's folder."""
        return tier[0] if (tier := facts.tier or environment.local_settings()) else None

    @property
    def interval_s(self) -> float | None:
        """The time between local saves, or for "auto" the longest; None also where they are counted in steps."""
        if facts.tier:
            return facts.tier[1]
        return (tier[1] or environment.DEFAULT_INTERVAL_S) if (tier := environment.local_settings()) else None

    @property
    def role(self) -> Role:
        return environment.role()

    @property
    def rank(self) -> int:
        return environment.place()[0]

    @property
    def world_size(self) -> int:
        return environment.place()[1]

    @property
    def restart_count(self) -> int:
        """How often `waypost run` or torchrun has replaced the trainers."""
        return environment.restart_count()

    @property
    def checkpoint_path(self) -> str | None:
        """The run in use. With recovery on, it is remembered across restarts, and so known before `resume()`."""
        if facts.run:
            return facts.run
        if (status := own_status()) and (run := status.get("checkpoint_path", str)):
            return run
        memo = read_json(_memo_file(path), _Memo) if (path := self.path) else None
        # Jobs may share the folder, and another job's answer is worse than none.
        return memo.checkpoint_path if memo and memo.job == _job() else None

    @property
    def latest_checkpoint(self) -> str | None:
        """The URL of the checkpoint that this process last resumed from or saved."""
        return facts.latest.url if facts.latest else None

    @property
    def latest_step(self) -> int | None:
        return facts.latest.step if facts.latest else None

    @property
    def latest_epoch(self) -> int | None:
        return facts.latest.epoch if facts.latest else None

    @property
    def need_reset(self) -> bool:
        """True from a restart, or the start of a resume or rollback, until the whole state is back, data included."""
        return self.restart_count > 0 if facts.need_reset is None else facts.need_reset

    @property
    def need_sync_weight_to_device(self) -> bool:
        """True from the same moment, until the stored weights are in the live tensors."""
        return self.restart_count > 0 if facts.need_sync is None else facts.need_sync

    def __repr__(self) -> str:
        names = [name for name, member in vars(RecoveryContext).items() if isinstance(member, property)]
        return f"RecoveryContext({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


_context = RecoveryContext()


def context() -> RecoveryContext:
    """This process's `RecoveryContext`. Raises `ValueError`, naming the variable, if the environment is wrong."""
    if not facts.tier:
        environment.local_settings()
    environment.role()
    return _context


class ContextListener:
    """Keeps the context up to date with one Checkpointer. None of it fails a save."""

    def __init__(self, tier: tuple[str, float | None] | None) -> None:
        """`tier` is the folder and the interval of its local tier."""
        facts.tier = self._tier = tier
        self._latest: Latest | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case RestoreBegan():
                facts.need_reset = facts.need_sync = True
            case WeightsRead():
                facts.need_sync = False
            case RestoreDone():
                facts.need_reset = facts.need_sync = False
            case SaveDone() | CheckpointAdopted() if event.url is not None and event.step is not None:
                self._note(event.run, Latest(event.url, event.step, event.epoch))
            case SnapshotDone() if facts.run is None:
                self._note(event.run, self._latest)
            case UploadDone(step, url) if self._latest and self._latest.step == step:
                self._note(event.run, self._latest._replace(url=url))  # The local copy may not outlive the job.
            case TierCleared():
                with suppress(OSError):
                    _forget()

    def _note(self, run: str, latest: Latest | None) -> None:
        facts.tier, facts.run, facts.latest, self._latest = self._tier, run, latest, latest
        if self._tier:
            with suppress(OSError, ValueError):  # A full folder or a bad variable is reported by the tier.
                _remember()


def _job() -> str | None:
    name = os.environ.get("TORCHELASTIC_RUN_ID")
    if name != "none":  # Which torchrun calls every job that has a static address and no --rdzv-id.
        return name
    return os.environ.get(JOB_VARIABLE) or ":".join(os.environ.get(f"MASTER_{each}", "") for each in ("ADDR", "PORT"))


def _memo_file(path: str) -> Path:
    return Path(path, f"{_context.role}_{_context.rank}.json")


def _remember() -> None:
    """Note the cluster and the checkpoint path in the tier's folder, if either is new."""
    path, checkpoint_path = _context.path, _context.checkpoint_path
    if not path or not checkpoint_path or facts.remembered == (path, checkpoint_path) or _context.role == "scheduler":
        return
    if status := own_status():  # Unlike the tier's folder, this is no other job's.
        status.put("checkpoint_path", checkpoint_path)
    Path(path).mkdir(0o700, parents=True, exist_ok=True)
    replace_json(_memo_file(path), _Memo(checkpoint_path, _job()))
    cluster = {"job": _job(), "world_size": _context.world_size, "master_addr": os.environ.get("MASTER_ADDR")}
    if _is_ours_or_absent(Path(path, _CLUSTER_FILE)):
        replace_json(Path(path, _CLUSTER_FILE), {"waypost": cluster})
    facts.remembered = path, checkpoint_path


def _forget() -> None:
    """Remove what `_remember` wrote."""
    if facts.remembered:
        path, facts.remembered = facts.remembered[0], None
        _memo_file(path).unlink(missing_ok=True)
        if _is_ours_or_absent(Path(path, _CLUSTER_FILE)):
            Path(path, _CLUSTER_FILE).unlink(missing_ok=True)


def own_files_in_the_tier() -> list[tuple[Path, list[str]]]:
    """The tier's folder, if there is one, with patterns for the files that `_remember` writes there."""
    if not (path := _context.path):
        return []
    cluster = Path(path, _CLUSTER_FILE)
    is_ours = cluster.exists() and _is_ours_or_absent(cluster)
    return [(Path(path), [f"{_context.role}_[0-9]*.json", *[_CLUSTER_FILE] * is_ours])]


def _is_ours_or_absent(path: Path) -> bool:
    """The name is a common one, and the folder may be the user's."""
    return not path.exists() or list(read_json(path, dict) or ()) == ["waypost"]
