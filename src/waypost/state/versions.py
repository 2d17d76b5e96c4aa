"""Giving modules the `_metadata` that they were saved with, so that a newer class can convert an older one's state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from waypost.format import metadata
from waypost.format.keys import escape, unescape
from waypost.format.record import ValueEntry
from waypost.format.values import Tree, type_of
from waypost.run.merging import Merged, unwrapped
from waypost.state import adapters, torch_private
from waypost.state.module_view import ModuleView
from waypost.state.restorer import Restorer


def stored(restorer: Restorer, tree: Tree, key: str) -> tuple[dict[str, Any], bool]:
    """The metadata of the module at `key` by stored path, and whether what that leaves out is `metadata.USUAL`."""
    if type_of(tree) == "entry":
        if not isinstance(restorer.entry_at(key), ValueEntry):
            return {}, False
        found = restorer.pick(key)
        tree = restorer.source.value(found) if found else Merged(restorer.source, key, None, past_conflicts=True).tree
    tree = unwrapped(tree)
    try:
        entries = metadata.decoded(tree, restorer.decode)
    except ValueError as error:
        raise restorer.malformed(key, error) from None
    return entries or {}, entries is not None and type_of(tree) == "module" and not adapters.is_only_config(entries)


def give(restorer: Restorer, key: str, view: ModuleView, entries: Mapping[str, Any], *, is_whole: bool) -> list[str]:
    """Put `entries` into the view's state dict. Returns the prefixes of the modules that will convert their state."""
    if (live := metadata.of(view.state)) is None:
        return []
    unusual = {path for path, entry in entries.items() if entry != metadata.USUAL}
    converting = []
    for path, now in list(live.items()) if is_whole or entries else ():
        prefix = f"{path}." if path else ""
        if now == metadata.USUAL and not unusual:
            continue
        name = unescape(view.name(prefix)).removesuffix(".")
        if (was := entries.get(name, metadata.USUAL if is_whole else now)) == now or not _is_as_saved(
            restorer, key, name
        ):
            continue
        live[path] = metadata.over({"": now}, {"": was})[""]
        if _version(was) < _version(now) and (module := view.owner(prefix)) and torch_private.converts_versions(module):
            converting.append(prefix)
    return converting


def _is_as_saved(restorer: Restorer, key: str, path: str) -> bool:
    """False for a submodule that is new, or that the load has renamed."""
    start = f"{escape(path)}." if path else ""
    keys = restorer.keys_from(f"{key}/{start}")
    moved = restorer.source.moved
    return bool(keys) and (key in moved or not path or not any(each in moved for each in keys))


def _version(entry: Any) -> float:
    version = entry.get("version") if isinstance(entry, dict) else None
    return version if isinstance(version, int | float) else float("inf")
