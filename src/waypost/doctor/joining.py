"""The checks that a node can make alone, before it joins a job."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from waypost.device import Accelerator
from waypost.doctor import node
from waypost.doctor.checks import HardwareProblem, Problem
from waypost.journal.causes import is_of_hardware
from waypost.launch.checkup import Ailment
from waypost.parallel import each


def examine_node(ranks: int | None) -> list[Ailment]:
    """It starts the accelerators of that many ranks, or all."""
    tier, accelerator = node.tier_path(), Accelerator.find(may_start=True)
    count = accelerator.runtime.device_count() if accelerator else 0
    checks: list[Callable[[], str]] = [partial(check, tier, None) for check in (node.check_tier, node.check_memory)]
    checks += [partial(node.check_accelerator, rank) for rank in range(min(count, ranks or count))]
    return list(dict.fromkeys(filter(None, each(_ailment, checks, threads=len(checks)))))


def _ailment(check: Callable[[], str]) -> Ailment | None:
    try:
        check()
    except Problem as problem:
        return Ailment(f"{problem.detail} {problem.remedy}", isinstance(problem, HardwareProblem))
    except Exception as error:
        return Ailment(f"{type(error).__name__}: {error}".partition("\n")[0], is_of_hardware(error))
    return None
