"""What Linux says of this process's threads, those of native libraries included."""

from __future__ import annotations

import glob
from contextlib import suppress
from pathlib import Path


def thread_files(name: str) -> dict[str, bytes]:
    """Each thread's file `name`, by thread id. One that ends meanwhile is left out, and without /proc all are."""
    found = {}
    for path in map(Path, glob.glob(f"/proc/self/task/*/{name}")):
        with suppress(OSError):
            found[path.parent.name] = path.read_bytes()
    return found
