"""What a Transformers `Trainer` pushes to the Hub: all that the stock one would, and nothing of a run."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from waypost.interop import seams
from waypost.recovery.context import own_files_in_the_tier
from waypost.run.names import ATTEMPTS, JOURNAL, MARKS, attempt_number

with seams.importing("transformers"):
    from transformers import trainer as trainer_module

_ANYWHERE = (
    f"*step_{'[0-9]' * 8}*-a{'[0-9]' * 4}*",  # A step's folder, or its shard under a prefix.
    f"*run-{'[0-9a-f]' * 32}/*",  # A run's folder in a local tier.
    "*.waypost-tmp",
)
_OF_A_RUN = (f"{ATTEMPTS}/*", f"{MARKS}/*", f"{JOURNAL}/{'[0-9a-f]' * 16}.[0-9]*.json")
_SCRATCH = "_waypost-push"  # The Trainer pushes nothing that begins with an underscore.


def runs_held_back(location: str) -> AbstractContextManager[None]:
    """Meanwhile no Trainer uploads a run's files. Callbacks such as W&B's push `output_dir` through a stock one."""
    if hf_api := getattr(trainer_module, "hf_api", None):
        return seams.replaced(trainer_module, hf_api=lambda *args, **kwargs: _Client(hf_api(*args, **kwargs), location))
    upload: Callable[..., Any] = vars(trainer_module)["upload_folder"]
    return seams.replaced(trainer_module, upload_folder=partial(_upload, upload, location))


class _Client:
    def __init__(self, client: Any, location: str) -> None:
        self._client, self._location = client, location

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        return partial(_upload, found, self._location) if name == "upload_folder" else found


def _upload(upload: Callable[..., Any], location: str, **arguments: Any) -> Any:
    ours = _patterns(Path(arguments["folder_path"]), location)
    return upload(**arguments | {"ignore_patterns": [*(arguments.get("ignore_patterns") or ()), *ours]})


def _patterns(folder: Path, location: str) -> Iterator[str]:
    """Patterns and not names, since an upload in the background lists the folder while saves go on."""
    yield from _ANYWHERE
    claims = [path for path in folder.rglob(f"{ATTEMPTS}/*.json") if attempt_number(path.name) is not None]
    runs = {Path(location), *(claim.parents[1] for claim in claims)}
    for parent, patterns in [*((run, _OF_A_RUN) for run in runs), *own_files_in_the_tier()]:
        if (real := parent.resolve()).is_relative_to(folder.resolve()):
            prefix = "".join(f"{glob.escape(part)}/" for part in real.relative_to(folder.resolve()).parts)
            yield from (prefix + pattern for pattern in patterns)


def push_model(trainer: Any) -> None:
    """For `hub_strategy="every_save"`. The Trainer copies the model's files out of the folder before it returns."""
    scratch = os.path.join(trainer.args.output_dir, _SCRATCH)
    try:
        trainer.save_model(scratch, _internal_call=True)
        trainer._push_from_checkpoint(scratch)
    finally:
        if trainer.args.should_save:
            shutil.rmtree(scratch, ignore_errors=True)
