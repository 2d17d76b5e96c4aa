"""The run of a Lightning job that was given no location."""

from __future__ import annotations

import os
import re
import sys
from pathlib import PurePath
from typing import Any

import xxhash

_OF_A_RESUME = re.compile(r"resum|ckpt_path|\.ckpt$|^last$")


def default_location(trainer: Any) -> str:
    """The same at every start of a job, and another for each job of a sweep that shares `default_root_dir`.

    Where Lightning's files go to a new logger's folder at each start, only the command tells the jobs apart.
    """
    root = trainer.default_root_dir
    if folder := getattr(trainer.checkpoint_callback, "dirpath", None):
        name, marks = PurePath(folder).name, [os.fspath(folder).removeprefix(os.path.realpath(root))]
    elif not trainer.loggers:
        name, marks = "checkpoints", []
    else:
        arguments = [each for each in sys.argv[1:] if not _OF_A_RESUME.search(each)]
        name, marks = PurePath(sys.argv[0]).stem, [*arguments, os.environ.get("SLURM_ARRAY_TASK_ID", "")]
    digest = xxhash.xxh32_hexdigest(os.fsencode("\0".join(marks)))
    return os.path.join(root, "waypost_runs", f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}-{digest}")
