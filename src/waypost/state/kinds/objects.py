"""Any object with `state_dict()` and `load_state_dict()` that no other kind has claimed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from waypost.errors import UnsavableError
from waypost.format import containers
from waypost.format.values import ENTRY, Tree, tagged, type_of
from waypost.state.kinds import optimizer_saves, optimizers
from waypost.state.kinds.kind import Kind
from waypost.state.markers import is_stateful
from waypost.state.optimizer_view import is_optimizer_like
from waypost.state.phases import Finishing
from waypost.state.restore_tensors import LoadMode
from waypost.state.restorer import ABSENT, Restorer
from waypost.state.save_walk import SaveWalk, Within


def save(walk: SaveWalk, key: str, value: Any, _: object) -> Tree:
    if not walk.is_early:
        return _save(walk, key, value)
    try:  # A loader's `state_dict()` may start its workers, and any object's may need a first step.
        return ENTRY if hasattr(type(value), "__iter__") else _save(walk, key, value)
    except UnsavableError:
        raise
    except Exception:
        return ENTRY


def _save(walk: SaveWalk, key: str, value: Any) -> Tree:
    if type(value).__module__.startswith("deepspeed.runtime.zero"):
        raise UnsavableError(
            f"{key} is partitioned by DeepSpeed. Make its engine an item of the state, beside it or in its place."
        )
    state = value.state_dict()
    if is_optimizer_like(value):
        walk.optimizers[key] = [value]
        optimizer_saves.save_inner(walk, value, state, key)
    return walk.inside(Within.CONSTRUCTED, partial(_save_state, walk), state, key)


def _save_state(walk: SaveWalk, state: Any, key: str) -> Tree:
    branch = containers.split(state)
    if branch is not None and branch.kind in containers.KEYED and not is_stateful(state):
        return walk.tree(tagged("object", walk.encode(state, key)), key)
    # In a box, since the state may need an entry of its own, and this key is taken.
    return walk.tree(tagged("object", walk.encode({"state": state}, key), "boxed"), key)


def restore(
    restorer: Restorer, tree: Tree, key: str, live: Any, _: object, load: Callable[[Any], object] | None = None
) -> Any:
    """`load` stands in for the object's `load_state_dict`."""
    restorer.later(partial(_restore, restorer, tree, key, live, load or live.load_state_dict))
    return live


def _restore(restorer: Restorer, tree: Tree, key: str, live: Any, load: Callable[[Any], object]) -> None:
    restorer.with_objects.add(key)
    template = live.state_dict()
    queued = len(restorer.tensors.reads)
    with restorer.within(mode=LoadMode(loose=True)):
        opened = restorer.open(tree, key, template)
        if opened is ABSENT:
            return
        state = restorer.decode_opened(opened, key, {} if template is None else template)
    if hasattr(live, "check_state_dict") and len(restorer.tensors.reads) == queued and not restorer.findings.problems:
        live.check_state_dict(state)
    if is_optimizer_like(live):
        optimizers.restore_as_object(restorer, key, live, state)
    else:
        restorer.then(partial(load, state), Finishing.OBJECTS)


def make(restorer: Restorer, tree: Tree, key: str, live: Any) -> Any:
    """An object's state, or a function in that state, of which only the name was stored."""
    if type_of(tree) == "function":
        if not (callable(live) or restorer.detached):
            restorer.findings.problems.append(
                f"{key} was the function {tree.get('value')}, and the live object has none there"
            )
        return tree.get("value") if restorer.detached else live
    if tree.get("of") != "boxed":
        return restorer.decode_plainly(tree.get("value"), key, live)
    boxed = restorer.decode(tree.get("value"), key, {"state": live})
    if not isinstance(boxed, dict) or "state" not in boxed:
        raise restorer.malformed(key, "an object without its state")
    return boxed["state"]


KIND = Kind(save=save, restore=restore, make=make)
