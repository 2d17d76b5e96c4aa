"""How much of a rank's time is its own work, and not a wait for other ranks. Both ways ask torch's flight recorder."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from waypost.parallel import Latch

_TICK_S = 0.002
_DEVICE_LAG_S = 1.0


class _Group(msgspec.Struct):
    last_enqueued_collective: int
    last_completed_collective: int


class _Collective(msgspec.Struct):
    time_created_ns: int
    duration_ms: float | None = None
    is_p2p: bool = False


class _Trace(msgspec.Struct):
    pg_status: dict[str, _Group] = {}
    entries: list[_Collective] = []


def _trace(name: str, *backend: str, with_entries: bool) -> _Trace:
    """Empty if this torch has no such recorder. It has no public way to ask."""
    with suppress(AttributeError, RuntimeError, TypeError, ValueError):
        dump: Any = getattr(torch._C._distributed_c10d, name)
        return msgspec.json.decode(dump(with_entries, False, *backend), type=_Trace, strict=False)
    return _Trace()


def unfinished_collectives() -> set[tuple[str, int]]:
    """The last that each of gloo's groups has begun, unless it was also the last to end."""
    groups = _trace("_dump_fr_trace_json", with_entries=False).pg_status.items()
    return {
        (name, each.last_enqueued_collective)
        for name, each in groups
        if each.last_enqueued_collective != each.last_completed_collective
    }


def _nccl_collectives() -> list[_Collective]:
    """From torch 2.15 on, NCCL's backends have a recorder each."""
    traces = [_trace("_dump_fr_trace_json", backend, with_entries=True) for backend in ("nccl2", "nccl-lazy")]
    traces.append(_trace("_dump_nccl_trace_json", with_entries=True))
    return [entry for trace in traces for entry in _one_for_each_batch(trace.entries)]


def _one_for_each_batch(entries: list[_Collective]) -> list[_Collective]:
    """The sends and receives of a `batch_isend_irecv` are one piece of work.

    Up to torch 2.14 they get no duration, and an entry for the whole batch follows. Later, each gets the batch's.
    """
    kept: list[_Collective] = []
    for (is_p2p, duration_ms), group in itertools.groupby(entries, lambda each: (each.is_p2p, each.duration_ms)):
        alike = list(group)
        kept += alike if not is_p2p else [] if duration_ms is None else alike[:1]
    return kept


def _is_in_a_transfer(thread_id: int) -> bool:
    """In torch 2.13, gloo records no send or receive. A thread that waits for one stands at a native `wait()`."""
    frame = sys._current_frames().get(thread_id)
    return frame is not None and _calls_wait(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _calls_wait(code: CodeType, offset: int) -> bool:
    done = [each for each in dis.get_instructions(code) if each.offset <= offset and "CALL" not in each.opname]
    return bool(done) and done[-1].opname in ("LOAD_METHOD", "LOAD_ATTR") and done[-1].argval == "wait"


def uses_nccl() -> bool:
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


class HostWork:
    """Watches a thread that trains on the CPU. Make it on that thread."""

    def __init__(self, thread_id: int, native_id: int) -> None:
        self._clock, self._stat = time.pthread_getcpuclockid(thread_id), Path(f"/proc/self/task/{native_id}/stat")
        self._thread_id, self._settled = thread_id, unfinished_collectives()

    def between_steps(self) -> None:
        """Collectives can end out of order, and one that looks unfinished now is not what the rank waits for."""
        self._settled = unfinished_collectives()

    def _is_waiting_for_others(self) -> bool:
        return not unfinished_collectives() <= self._settled or _is_in_a_transfer(self._thread_id)

    def measure(self, end: Latch, is_excused: Callable[[], bool]) -> float | None:
        """Until `end`: the seconds in which it computes, or sleeps with no collective under way, as for its data.

        Those in which it only waits for a core are left out, since on a busy machine they fall on any rank.
        """
        own_s = 0.0
        with self._stat.open("rb", buffering=0) as stat:
            wall, cpu = time.monotonic(), time.clock_gettime(self._clock)
            while not end.is_set:
                end.wait(_TICK_S)
                stat.seek(0)
                is_asleep = stat.read(512).rpartition(b") ")[2][:1] != b"R"
                is_idle = is_asleep and not self._is_waiting_for_others()
                wall_before, cpu_before, wall, cpu = wall, cpu, time.monotonic(), time.clock_gettime(self._clock)
                if not is_excused():
                    own_s += wall - wall_before if is_idle else cpu - cpu_before
        return own_s


class DeviceWork:
    """For NCCL, which times its collectives on the device if TORCH_NCCL_ENABLE_TIMING is set."""

    def between_steps(self) -> None:
        pass

    def measure(self, end: Latch, is_excused: Callable[[], bool]) -> float | None:
        """The seconds until `end`, less those of the collectives that were begun in them."""
        began_ns = time.time_ns()
        end.wait()
        ended_ns = time.time_ns()
        time.sleep(_DEVICE_LAG_S)
        recorded = _nccl_collectives()
        # The recorder keeps only so many, and those that it has stand for the rest.
        since_ns = max(began_ns, min((each.time_created_ns for each in recorded), default=ended_ns))
        durations = [each.duration_ms for each in recorded if since_ns <= each.time_created_ns < ended_ns]
        if not durations or None in durations:
            return None
        waiting = sum(filter(None, durations)) * 1e6 / (ended_ns - since_ns)
        return (1 - waiting) * (ended_ns - began_ns) / 1e9
