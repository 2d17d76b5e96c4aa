"""This process's node: what it has to share among its ranks, and which of its processes live."""

from __future__ import annotations

import math
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By the kind of hierarchy: the limit, the use, and the prefix of the counts that include the groups below.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def ranks_on_node() -> int:
    """As torchrun says."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(ranks)) if ranks.isdecimal() else 1


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_bytes(proc: Path = Path("/proc")) -> float:
    """The memory that can still be taken, within the machine's and every enclosing cgroup's. Infinite if unknown."""
    rooms = [math.inf]
    with suppress(OSError):
        for kib in re.findall(r"MemAvailable:\s*(\d+)", (proc / "meminfo").read_text()):
            rooms.append((int(kib) << 10) + _zfs_cache_bytes(proc))
        for folder, (limit, used, prefix) in _cgroups(proc):
            with suppress(OSError, ValueError):  # The root has no such files, and "max" is no limit.
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                if room < min(rooms):  # Cached files give way. Those on a RAM disk are not among them.
                    cached = re.findall(
                        rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M
                    )
                    rooms.append(room + sum(map(int, cached)))
    return max(0, min(rooms))


def _zfs_cache_bytes(proc: Path) -> int:
    """What ZFS would give back. The kernel counts its cache as used, and charges it to no cgroup."""
    with suppress(OSError, KeyError):
        counts = dict(re.findall(r"^(size|c_min) +\d+ +(\d+)$", (proc / "spl/kstat/zfs/arcstats").read_text(), re.M))
        return max(0, int(counts["size"]) - int(counts["c_min"]))
    return 0


def _cgroups(proc: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    paths = {}
    for line in os.fsdecode((proc / "self/cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    mounts = os.fsdecode((proc / "self/mountinfo").read_bytes())
    for root, point, kind, options in re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", mounts, re.M):
        if kind in paths and paths[kind].is_relative_to(root) and (kind == "cgroup2" or "memory" in options.split(",")):
            below = paths[kind].relative_to(root)
            yield from ((point / each, _CGROUP_FILES[kind]) for each in (below, *below.parents))


def filesystem_of(path: str) -> str:
    """Its type, as in "tmpfs" or "nfs4". Empty if unknown. The path need not exist."""
    with suppress(OSError, ValueError):
        real = Path(os.path.realpath(path))
        mounts = [line.split()[1:3] for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines()]
        return max((len(at), n, kind) for n, (at, kind) in enumerate(mounts) if real.is_relative_to(at))[2]
    return ""


def process_space() -> str | None:
    """A name shared by exactly those processes that can see each other in /proc."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def has_exited(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return os.path.isdir("/proc/self") or not _exists(pid)
    except OSError:
        return False


def _exists(pid: int) -> bool:
    """For a system without /proc. A process that has exited exists until its parent has reaped it."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def memory_folder() -> Path:
    """Where a file is in RAM, and outlives its process; or else the temporary folder."""
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
