"""`RUN@STEP` and `RUN@best`, as names."""

from __future__ import annotations

import os
import re

from waypost.run.line import Run
from waypost.run.names import JOURNAL, Folder
from waypost.storage.base import Listing
from waypost.storage.locations import Location, StorageOptions, open_store, split_location

AT_STEP = "@([0-9]{1,18}|best)"
_AT_STEP = re.compile(f"(.+){AT_STEP}/?", re.DOTALL)


def split_name(location: Location, options: StorageOptions | None) -> tuple[Location, str | None]:
    """A folder may really be called `run@5`, so that is looked for first. A bucket may not."""
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if (at_step := _AT_STEP.fullmatch(text) if isinstance(text, str) else None) is None:
        return location, None
    if split_location(text)[1] and open_store(text, options).list("") != Listing():
        return location, None
    return at_step[1], at_step[2]


def refuse_a_step_as_run(location: Location, options: StorageOptions | None) -> None:
    """For a writer. `RUN@20` and `RUN/step_...` name a checkpoint, so no run is started under such a name."""
    above, name = split_location(location)
    if not ((at_step := _AT_STEP.fullmatch(f"{above}/{name}") if name else None) or Folder.parse(name)):
        return
    store = open_store(location, options)
    if (own := Run(store)).claimed or own.folders or own.is_lone_checkpoint or store.list(JOURNAL).files:
        return
    if at_step:
        run, step = open_store(at_step[1], options), at_step[2]
        names_a_step = os.path.isfile(run.url) or run.list("") != Listing()
    else:
        run, step = open_store(above, options), str((Folder.parse(name) or Folder(0, 0)).step)
        names_a_step = bool(Run(run).claimed)
    if names_a_step and step == "best":
        raise ValueError(
            f"{store.url} names the best checkpoint of {run.url}, so no run was started under that name. To branch "
            f'off there, give a new location and init_from=waypost.Fork("{store.url}").'
        )
    if names_a_step:
        raise ValueError(
            f"{store.url} names step {step} of {run.url}, so no run was started under that name. To go on from that "
            f'step in the same run, give "{run.url}" and call resume(step={step}), or a trainer\'s '
            f"resume_from_checkpoint or ckpt_path. To branch off, give a new location and "
            f'init_from=waypost.Fork("{run.url}@{step}"). waypost.save() takes the step as step=.'
        )
