"""What an exception says about why a job ended."""

from __future__ import annotations

import re
import sys

from waypost.errors import CheckpointError, RankError
from waypost.format.secrets import scrubbed

_PEER_IS_GONE = re.compile("Connection (closed|reset) by peer|Broken pipe|gloo/transport|NCCL (error|communicator)")
_MOST_CHARACTERS = 200


def is_echo(error: BaseException) -> bool:
    """Whether it only says that another rank has gone."""
    of_torch = getattr(sys.modules.get("torch.distributed"), "DistError", RankError)
    return isinstance(error, RankError | of_torch) or (
        isinstance(error, RuntimeError) and _PEER_IS_GONE.search(str(error)) is not None
    )


def is_nobodys_fault(error: BaseException) -> bool:
    """Whether all ranks raise it together, so that no host is to blame."""
    return isinstance(error, CheckpointError) and not isinstance(error, RankError)


def cause_of(error: BaseException) -> str:
    """One short line, without secrets."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return f"exited with code {error.code}"
    text = str(error).encode(errors="replace").decode().strip()
    if "\nOriginal Traceback" in text:  # A DataLoader's wrapping of its worker's error.
        text = text.rpartition("\n")[2].removeprefix(f"{type(error).__name__}: ")
    line = scrubbed(text).partition("\n")[0]
    return f"raised {type(error).__name__}" + (f": {line[:_MOST_CHARACTERS]}" if line else "")
