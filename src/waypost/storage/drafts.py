"""Small files that appear whole on a filesystem without hard links.

Such a file has to be written under its own name, where a kill can tear it. So a whole copy, its *draft*, lies beside it
until it is durable, and readers take the draft in place of a torn file.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import IO

from xxhash import xxh3_64_hexdigest


def draft_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{xxh3_64_hexdigest(os.fsencode(name))}.waypost-tmp")


def read_whole(file: IO[bytes], path: str, max_bytes: int) -> bytes:
    """The start of `file`, which was opened from `path`, or of its draft if the file is torn."""
    draft = b""
    with suppress(OSError), open(draft_of(path), "rb") as found:
        draft = found.read()
    # Only now: if the draft has gone since the file was opened, the file has been finished.
    size = os.fstat(file.fileno()).st_size
    if size > len(draft):
        return file.read(min(max_bytes, size))
    data = file.read(len(draft))
    # A kill leaves a file short, and a power cut can also leave zeros in it.
    is_torn = draft.startswith(data) or all(byte in (0, meant) for byte, meant in zip(data, draft, strict=False))
    return (draft if is_torn else data)[:max_bytes]
