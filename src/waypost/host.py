"""This process's node: what it has to share among its ranks, and which of its processes live."""

from __future__ import annotations

import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By the kind of hierarchy: the limit, the use, and the prefix of the counts that include the groups below.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


# What torchrun, Open MPI, MPICH and Slurm call the number of a node's ranks.
_RANKS_ON_NODE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")
_ranks_seen = [0]


def note_ranks_on_node(count: int) -> None:
    """The ranks have met, and so many are on this machine."""
    _ranks_seen[0] = max(count, _ranks_seen[0])


def ranks_on_node() -> int:
    """Where no launcher says so and the ranks have yet to meet, all of the job's may be here."""
    said = [int(match[0]) for name in _RANKS_ON_NODE if (match := re.match("[0-9]+", os.environ.get(name, "")))]
    dist = sys.modules.get("torch.distributed")
    if not (said or _ranks_seen[0]) and dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    return max(1, _ranks_seen[0], *said)


def oom_kills(proc: Path = Path("/proc")) -> int:
    """How many processes the kernel has killed for want of memory: in this cgroup, or else on the machine."""
    with suppress(OSError):
        files = [folder / name for folder, _ in _cgroups(proc) for name in ("memory.events", "memory.oom_control")]
        for path in filter(Path.exists, [*files, proc / "vmstat"]):
            if found := re.search(r"^oom_kill (\d+)", path.read_text(), re.M):
                return int(found[1])
    return 0


def spare_bytes() -> float:
    """The memory that is left on the node when all its ranks are at their peak, if they are like this one."""
    return available_bytes() - _below_peak_bytes() * ranks_on_node()


def _below_peak_bytes() -> int:
    """How much less memory this process holds than it did at its peak, and so may take again at any step."""
    with suppress(OSError, KeyError):
        sizes = dict(re.findall(r"^(VmHWM|VmRSS):\s*(\d+)", Path("/proc/self/status").read_text(), re.M))
        return int(sizes["VmHWM"]) - int(sizes["VmRSS"]) << 10
    return 0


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


def process_age_s() -> float:
    """Since this process was started or forked. 0 where the system does not say."""
    with suppress(OSError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()[19])
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))
    return 0.0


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
