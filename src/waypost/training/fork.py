"""Going on from another run's step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from waypost.loading.checkpoint import Checkpoint
from waypost.loading.renaming import Renames
from waypost.state.findings import Globs
from waypost.storage.locations import Location


class Fork:
    """For `init_from=`: a new run takes the step and the whole state of a checkpoint, with these changes.

    `location` is whatever `waypost.load` takes, such as "runs/base@1000". Until the new run has a checkpoint of its
    own, a restart begins at the same checkpoint, which a lease keeps in the other run. `rename` and `grow` are as for
    `load`. `without` has globs of the keys, after renaming, that are not taken over: those that are stored are passed
    by, and live ones keep their values.
    """

    def __init__(
        self,
        location: Location | Checkpoint,
        *,
        without: str | Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        grow: str | Iterable[str] = (),
    ) -> None:
        self.location = location
        self.without, self.grow = Globs(without, name="without"), Globs(grow, name="grow")
        self.rename = Renames(rename)

    def __repr__(self) -> str:
        return f"<Fork of {self.location}>"
