"""What the environment says about recovery, and about this process's place in the job."""

from __future__ import annotations

import math
import os
import socket
import sys
from pathlib import Path, PurePath
from typing import Literal

from waypost.host import memory_folder
from waypost.units import to_seconds

Role = Literal["worker", "server", "scheduler"]

# Waypost's name for each setting, and then MindSpore's.
SWITCH = ("WAYPOST_RECOVERY", "MS_ENABLE_RECOVERY")
PATH = ("WAYPOST_RECOVERY_PATH", "MS_RECOVERY_PATH")
INTERVAL = ("WAYPOST_RECOVERY_INTERVAL", "MS_RECOVERY_INTERVAL")
# What a supervisor tells its trainer.
RESCUE = "WAYPOST_RESCUE"
STATUS = "WAYPOST_STATUS"
RESUME = "WAYPOST_RESUME"
FALL_BACK = "WAYPOST_FALL_BACK"
SHORT_OF_MEMORY = "WAYPOST_SHORT_OF_MEMORY"
FROM_THE_SUPERVISOR = (STATUS, RESCUE, FALL_BACK, SHORT_OF_MEMORY)

DEFAULT_INTERVAL_S = 30.0
"""Also the longest that "auto" chooses."""
_ROLES: dict[str, Role] = {
    "worker": "worker",
    "server": "server",
    "scheduler": "scheduler",
    "MS_WORKER": "worker",
    "MS_SERVER": "server",
    "MS_PSERVER": "server",
    "MS_SCHED": "scheduler",
}


def lookup(names: tuple[str, ...]) -> tuple[str, str] | None:
    """The first of `names` that is set and not empty, and its value."""
    return next(((name, value) for name in names if (value := os.environ.get(name))), None)


def local_settings(*, as_launched: bool = False) -> tuple[str, float | None] | None:
    """The local tier's absolute path and its interval in seconds, None for "auto"; or None if recovery is off.

    `as_launched` adds the switch and the path that `waypost run` would.
    """
    name, switch = lookup(SWITCH) or (SWITCH[0], "1" if as_launched else "0")
    if switch == "0":
        return None
    if switch != "1":
        raise ValueError(f"{name}={switch!r} must be 1 (on) or 0 (off).")
    if not (path := lookup(PATH) or (as_launched and (PATH[0], str(default_tier_path())))):
        raise ValueError(f"{name}=1 needs {PATH[SWITCH.index(name)]}: a folder on this node, as in /dev/shm/waypost.")
    if "://" in path[1] or not path[1].strip():
        raise ValueError(f"{path[0]} must be a folder on this node, as in /dev/shm/waypost, not a URL or blank.")
    is_auto = is_supervised() and name == SWITCH[0]
    name, text = lookup(INTERVAL) or ("", "auto" if is_auto else str(DEFAULT_INTERVAL_S))
    return os.path.abspath(os.path.expanduser(path[1])), None if text == "auto" else parse_seconds(text, name=name)


def is_switched_off() -> bool:
    return (lookup(SWITCH) or ("", ""))[1] == "0"


def is_supervised() -> bool:
    return bool(os.environ.get(STATUS))


def parse_seconds(text: str, *, name: str) -> float:
    """A bare number of seconds, or a duration with a unit."""
    try:
        seconds = float(text)
    except ValueError:
        return to_seconds(text, name=name)
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name}={text!r} must be a number of seconds above zero.")
    return seconds


def whole_number(names: tuple[str, ...], default: int) -> int:
    name, text = lookup(names) or ("", str(default))
    if not text.isdecimal():
        raise ValueError(f"{name}={text!r} must be a whole number.")
    return int(text)


def role() -> Role:
    # torchrun's --role is free text, so a name that means nothing here is a worker's.
    if (named := os.environ.get("ROLE_NAME", "")) in _ROLES:
        return _ROLES[named]
    named = os.environ.get("MS_ROLE") or "worker"
    if named not in _ROLES:
        raise ValueError(f"MS_ROLE={named!r} must be one of {', '.join(_ROLES)}.")
    return _ROLES[named]


def place() -> tuple[int, int]:
    """The global rank and the world size: the process group's, or else the launcher's."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return whole_number(("RANK",), 0), whole_number(("WORLD_SIZE",), 1)


def restart_count() -> int:
    return whole_number(("TORCHELASTIC_RESTART_COUNT",), 0)


def is_rescue() -> bool:
    """Whether this trainer was started only to copy the newest local checkpoints to their runs."""
    return os.environ.get(RESCUE) == "1"


def must_fall_back() -> bool:
    """Whether a failure has repeated from a local checkpoint, so that this trainer is to resume from the location."""
    return os.environ.get(FALL_BACK) == "1"


def is_short_of_memory() -> bool:
    """Whether the job has failed for want of memory or of room in /dev/shm, on any of its nodes."""
    return os.environ.get(SHORT_OF_MEMORY) == "1"


def node_name() -> str:
    """A name that the ranks of one torchrun agent share, for as long as it lives; without one, the host's."""
    host = socket.gethostname()
    # AGENT/attempt_N/LOCAL_RANK/error.json, where AGENT is random. GROUP_RANK changes as nodes come and go.
    parts = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parts
    if len(parts) > 4:
        return f"{host}-{parts[-4][-8:]}"
    return f"{host}-{os.environ['GROUP_RANK']}" if "GROUP_RANK" in os.environ else host


def default_tier_path() -> Path:
    """That of `waypost run`."""
    return memory_folder() / f"waypost-{os.getuid()}"


def is_own_folder(path: Path) -> bool:
    """Any user can put a folder or a link at the default tier's path."""
    return not path.is_symlink() and path.is_dir() and path.stat().st_uid == os.getuid()
