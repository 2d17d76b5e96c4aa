"""Drawn jobs, each run with the defaults and with everything unasked turned off. The first must never end worse."""

import sys
from collections import Counter

from unasked.differential import CannotMount, compare
from unasked.drawn_job import draw


def run(draws: int, seed: int) -> str:
    """The draws have the seeds from `seed` on. A failure is printed at once, and the other draws are still run."""
    seen, failed = Counter(), []
    for drawn in map(draw, range(seed, seed + draws)):
        try:
            ours, bare = compare(drawn)
        except CannotMount:
            seen["skipped"] += 1
        except AssertionError as error:
            print(f"Seed {drawn.seed} failed: {error}\n", file=sys.stderr, flush=True)
            failed.append(drawn.seed)
        else:
            seen["launched"] += drawn.is_launched
            seen["two ranks"] += drawn.ranks > 1
            seen["limited"] += drawn.limit != "none"
            seen["faults"] += drawn.fault != "none"
            seen["unfinished"] += not bare.digests
            seen["better"] += bool(bare.digests) and ours.steps_begun < bare.steps_begun
    assert not failed, f"Of {draws} draws, these failed: {failed}. Run one again with --draws 1 --seed SEED."
    return (
        f"{draws - seen['skipped']} draws ({seen['faults']} with a fault, {seen['limited']} with a limit, "
        f"{seen['launched']} under `waypost run`, {seen['two ranks']} on two ranks), and {seen['skipped']} skipped "
        f"for want of the right to mount; with the defaults none ended worse and {seen['better']} redid fewer steps; "
        f"{seen['unfinished']} did not finish without them"
    )
