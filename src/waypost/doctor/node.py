"""Whether a node has the room and the memory for saves, reaches its peers, and can copy from its accelerator."""

from __future__ import annotations

import math
import os
import shutil
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from waypost.cluster.peers import HOST_VARIABLE, Address, FileServer, PeerStore, own_host
from waypost.device import Accelerator, Device, awaited
from waypost.doctor.checks import Clinic, HardwareProblem, Problem
from waypost.errors import StorageError
from waypost.host import available_bytes, filesystem_of
from waypost.host_memory import HostMemory
from waypost.parallel import each
from waypost.recovery import environment
from waypost.recovery.tier.admission import share_of
from waypost.storage.os_faults import refuse_broken_link
from waypost.units import format_bytes

_LEAST_BYTES = 512 << 20
"""Where the state's size is not given. It tells a container's default of 64 MB from a folder that was meant for use."""
_MOST_PEERS, _TRIP_BYTES = 16, 32 << 20
_OPEN_THE_PORTS = (
    f"Let the nodes reach each other on all TCP ports, or set {HOST_VARIABLE} on each to an address at which they can."
)


def tier_path() -> str | None:
    """That which `waypost run` would use. It refuses the same settings."""
    settings = environment.local_settings(as_launched=True)
    return settings[0] if settings else None


def _is_default_tier_refused() -> bool:
    """By `waypost run`, which then starts its ranks with that folder named and the tier turned off."""
    default, named = environment.default_tier_path(), environment.lookup(environment.PATH)
    is_wanted = named == (environment.PATH[0], str(default)) if environment.is_switched_off() else named is None
    return is_wanted and os.path.lexists(default) and not environment.is_own_folder(default)


def check_tier(path: str | None, share_bytes: float | None) -> str:
    """`share_bytes` is this node's part of the state."""
    remedy = f"Name another folder in {environment.PATH[0]}"
    if _is_default_tier_refused():
        raise Problem(f"{environment.default_tier_path()} is not a folder of yours, so there is no tier.", f"{remedy}.")
    if path is None:
        return f"turned off by {environment.SWITCH[0]}=0"
    refuse_broken_link(path)
    nearest = next(filter(os.path.exists, [Path(path), *Path(path).parents]))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise Problem(f"The local tier at {path} cannot be written: {error.strerror}.", f"{remedy}.") from None
    free = shutil.disk_usage(nearest).free
    if share_of(free) < 2 * share_bytes if share_bytes else free < _LEAST_BYTES:
        why = _two_snapshots(free, share_bytes) if share_bytes else "that is too small for most models"
        raise Problem(
            f"The local tier at {path} has {format_bytes(free)} free, and {why}.",
            f"{remedy}, or enlarge it: for /dev/shm, with Docker's --shm-size, or a Kubernetes emptyDir in Memory.",
        )
    return f"{format_bytes(free)} free at {path}, for a state of up to {format_bytes(share_of(free) / 2)} a node"


def _two_snapshots(free_bytes: float, share_bytes: float) -> str:
    return (
        f"two snapshots take {format_bytes(2 * share_bytes)}, of the {format_bytes(share_of(free_bytes))} that they "
        "may use beside the job"
    )


def check_memory(path: str | None, share_bytes: float | None) -> str:
    free, has_slots = available_bytes(), path and filesystem_of(path) == "tmpfs"
    most = share_of(free) / 2 if has_slots else free
    if most < share_bytes if share_bytes else free < _LEAST_BYTES:
        why = "that is too little for most models' saves"
        if share_bytes:
            why = _two_snapshots(free, share_bytes) if has_slots else f"saves take {format_bytes(share_bytes)}"
        raise Problem(
            f"The machine, or the job's cgroup, leaves {format_bytes(free)} of memory, and {why}.",
            "Raise the job's memory limit, as with Slurm's --mem, Docker's --memory or the pod's limits.",
        )
    if math.isinf(free):
        return "no limit was found"
    return f"{format_bytes(free)} left within the node's limits, for a state of up to {format_bytes(most)} a node"


def check_peers(clinic: Clinic) -> None:
    """Each rank serves a file as the tier would, and reads those of up to 16 others, spread over the job."""
    servers: list[FileServer] = []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="waypost-doctor-"))

        def serve() -> str:
            Path(folder, "hello").write_bytes(b"hello")
            servers.append(FileServer(folder, own_host(one_machine=clinic.is_on_one_machine), 5.0))
            stack.callback(servers[0].close)
            return ""

        def miss(rank: int) -> str | None:
            host, address = peers[rank]
            try:
                PeerStore(address, rank, 2.0).read("hello", 5)
            except StorageError as error:
                return f"rank {rank} on {host} at {address.host} ({error.__cause__})"
            return None

        def ask() -> str:
            stride = math.ceil((clinic.size - 1) / _MOST_PEERS)
            others = [(clinic.rank + distance) % clinic.size for distance in range(1, clinic.size, stride)]
            if missed := list(filter(None, each(miss, others, threads=_MOST_PEERS))):
                more = f", nor {len(missed) - 1} more" if len(missed) > 1 else ""
                raise Problem(f"Could not reach the peer {missed[0]}{more}.", _OPEN_THE_PORTS)
            return f"each rank reaches {'all' if stride == 1 else len(others)} others"

        if clinic.check("peers", serve, limit_s=5, remedy=_OPEN_THE_PORTS):
            peers = clinic.gather((socket.gethostname(), servers[0].address), tuple[str, Address])
            clinic.check("peers", ask, limit_s=10, remedy=_OPEN_THE_PORTS)


def check_accelerator(local_rank: int | None = None) -> str:
    """Random bytes go to this rank's device, are worked on there, and come back as a save's would."""
    if (accelerator := Accelerator.find(may_start=True)) is None:
        return "there is none"
    local_rank = environment.whole_number(("LOCAL_RANK",), 0) if local_rank is None else local_rank
    count = accelerator.runtime.device_count()
    place = torch.device(accelerator.kind, local_rank % count)
    sent = torch.frombuffer(bytearray(os.urandom(_TRIP_BYTES)), dtype=torch.uint8)
    there, memory = (~sent).to(place).bitwise_not(), HostMemory()
    back = torch.frombuffer(memory.reserve(_TRIP_BYTES), dtype=torch.uint8, count=_TRIP_BYTES)
    try:
        if device := Device.of(there):
            memory.pin(device)
            if not memory.is_pinned:
                raise Problem(
                    "Host memory cannot be pinned, so saves would stall training several times as long.",
                    "Raise the limit on locked memory: `ulimit -l unlimited`, or Docker's --ulimit memlock=-1.",
                )
        began = time.monotonic()
        with awaited(Device.holding([there])):
            back.copy_(there, non_blocking=device is not None)
        rate = format_bytes(_TRIP_BYTES / (time.monotonic() - began))
        if not torch.equal(back, sent):
            raise HardwareProblem(
                f"Bytes that went to {place} came back changed.", "Drain this node: its hardware is faulty."
            )
    finally:
        del back
        memory.release()
    return f"{place} gives back every bit, {'into pinned memory ' * bool(device)}at {rate}/s"
