"""`waypost pin` and `waypost unpin`."""

from __future__ import annotations

from waypost import tools
from waypost.cli.terminal import AsJson, Options, Where, emit, say, storage
from waypost.loading.checkpoint import Checkpoint


def pin(location: Where, as_json: AsJson = False, option: Options = None) -> None:
    """Keep a checkpoint, or a run's newest, whatever any policy says."""
    _confirm(tools.pin(location, storage_options=storage(option)), pinned=True, as_json=as_json)


def unpin(location: Where, as_json: AsJson = False, option: Options = None) -> None:
    """Take the pin off a checkpoint, or off a run's newest."""
    _confirm(tools.unpin(location, storage_options=storage(option)), pinned=False, as_json=as_json)


def _confirm(checkpoint: Checkpoint, *, pinned: bool, as_json: bool) -> None:
    if as_json:
        emit({"step": checkpoint.step, "url": checkpoint.url, "pinned": pinned})
    else:
        say(f"{'Pinned' if pinned else 'Unpinned'} step {checkpoint.step}: {checkpoint.url}")
