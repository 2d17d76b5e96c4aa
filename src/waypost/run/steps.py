"""`RUN@STEP`."""

from __future__ import annotations

import os
import re

from waypost.storage.base import Listing
from waypost.storage.locations import Location, StorageOptions, open_store, split_location

_AT_STEP = re.compile(r"(.+)@([0-9]{1,18})/?", re.DOTALL)


def split_step(location: Location, options: StorageOptions | None) -> tuple[Location, int | None]:
    """A folder may really be called `run@5`, so that is looked for first. A bucket may not."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if (at_step := _AT_STEP.fullmatch(text) if isinstance(text, str) else None) is None:
        return location, None
    if split_location(text)[1] and open_store(text, options).list("") != Listing():
        return location, None
    return at_step[1], int(at_step[2])
