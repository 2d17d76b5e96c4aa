"""A script that names its run after the time, as Hydra does, would train from step 1 again at each restart."""

from __future__ import annotations

import os

from waypost.errors import NotFoundError
from waypost.recovery.status import own_status, reached_before

_resumed: set[str] = set()
os.register_at_fork(after_in_child=_resumed.clear)


def note_resumed(run: str) -> None:
    _resumed.add(run)


def refuse_another_run(run: str) -> None:
    """On the first rank of a restarted job that has found `run` empty. The supervisor then ends the job."""
    status = own_status()
    if status is None or run in (unfinished := status.opened()):
        return
    if left := [each for each in unfinished if each not in _resumed and reached_before(each)]:
        status.put("is_final", True)
        raise NotFoundError(
            f"The job had come to step {reached_before(left[0])} in {left[0]}, and after its restart it has opened "
            f"{run}, which is empty. So the script names its run anew at each start, perhaps after the time. Nothing "
            f'was deleted. To go on, give the Checkpointer "{left[0]}"; with Hydra, set hydra.run.dir.'
        )
