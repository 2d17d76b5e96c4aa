"""The rescue: `waypost run` starts the script once more, only to upload what the local tier alone has.

The launcher does that itself wherever it can reach the location. Only the script knows its `storage_options`.
"""

from __future__ import annotations

from typing import Any

from waypost.errors import StorageError
from waypost.events import Rescued
from waypost.loading.load import read_first_whole
from waypost.recovery.status import own_status
from waypost.training.core import Core
from waypost.training.loop import Loop

_waiting: list[Core] = []


class RescueLoop(Loop):
    """Ends the process once all runs are rescued, or where it would train.

    While the script has other runs yet to open, it resumes as usual, since the code on the way there may use the state.
    """

    def __init__(self, core: Core, **parts: Any) -> None:
        super().__init__(core, **parts)
        _waiting.append(core)

    def join(self) -> None:
        for core in [each for each in _waiting if each.ranks.group is self.core.ranks.group]:
            _waiting.remove(core)
            _upload_newest(core)
        if (status := own_status()) is None or all(run.is_rescued for run in status.runs().values()):
            raise SystemExit(0)
        super().join()

    def will_train(self) -> None:
        raise SystemExit(0)


def _upload_newest(core: Core) -> None:
    """From its files, which are checked as they are copied. If no node has them whole, an older step is tried."""
    before = None
    while True:
        read_first_whole(source := core.source(before=before), lambda _: True, core.ranks)
        core.continue_from(source)
        try:
            core.wait()
            core.flush(state_is_at=None)
            break
        except StorageError:
            if not (core.tier.is_behind and source.stored):
                raise
            before = source.stored.place.step
    core.emit(Rescued())
    core.close(None)
