"""Random streams, the global ones included: each rank gets its own back, or new ones on other ranks."""

from __future__ import annotations

from typing import Any

import msgspec
import xxhash

from waypost.device import Accelerator
from waypost.format.record import ValueEntry
from waypost.format.values import ENTRY, Tree, tagged, type_of
from waypost.run.reader import Found, first_held
from waypost.state.kinds.kind import Kind
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk
from waypost.state.streams import GLOBAL_PREFIX, Stream, global_streams, new_generator, stream_of


def save(walk: SaveWalk, key: str, value: Any, stream: Stream) -> Tree:
    return walk.tree(tagged("generator", walk.encode(stream.get(), None), stream.kind), key)


def save_globals(walk: SaveWalk) -> None:
    for key, stream in global_streams(Accelerator.find(may_start=False)).items() if walk.takes_rngs else ():
        save(walk, key, None, stream)


def _tree(restorer: Restorer, found: Found) -> Tree:
    return restorer.source.value(found) if isinstance(found.entry, ValueEntry) else None


def restore(restorer: Restorer, tree: Tree, key: str, live: Any, stream: Stream) -> Any:
    _restore(restorer, tree, key, stream)
    return live


def _restore(restorer: Restorer, tree: Tree, key: str, stream: Stream, *, is_global: bool = False) -> None:
    source, terms = restorer.source, restorer.terms
    derive = False
    if type_of(tree) == "entry":
        if key not in source.entries:
            restorer.findings.missing.append(key)
            return
        found = restorer.pick(key)
        if found is None and restorer.detached:
            restorer.differs(key)
            return
        # A stream that several ranks shared stays shared. One process's global streams say nothing of
        # the kind, and handing them to every rank would give all the same dropout masks.
        derive = found is None or (is_global and source.world_size == 1 and not restorer.same_world)
        tree = _tree(restorer, found or first_held(source, key))
    if type_of(tree) != "generator" or tree.get("of") != stream.kind:
        restorer.findings.problems.append(f"{key} is a {stream.kind} generator, but was not saved as one")
    elif derive:
        restorer.findings.derived.append(key)
        origin = msgspec.json.encode([tree, key, source.step, terms.rank, len(terms.members)])
        restorer.then(lambda: stream.seed(xxhash.xxh3_64_intdigest(origin) >> 1), Finishing.GENERATORS)
    else:
        state = restorer.decode(tree.get("value"), None)
        if refusal := _refusal(stream.kind, state):
            restorer.findings.problems.append(f"{key} was saved with a state that its generator refuses: {refusal}")
        else:
            restorer.then(lambda: stream.set(state), Finishing.GENERATORS)


def _refusal(kind: str, state: Any) -> str | None:
    """Tried on a spare generator, since the live one is set last, when all else has been overwritten."""
    try:
        if spare := stream_of(new_generator(kind)):
            # bytearray() would take an int for the number of bytes to allocate.
            spare.set(memoryview(state) if kind.startswith("torch:") else state)
    except (TypeError, ValueError, LookupError, OverflowError, RuntimeError) as error:
        return repr(error)[:200]
    return None


def restore_globals(restorer: Restorer) -> None:
    if not restorer.takes_rngs:
        return
    entries = restorer.source.entries
    had_one = any(name.endswith("+0") for name in restorer.source.children.get(GLOBAL_PREFIX[:-1], ()))
    for key, stream in global_streams(Accelerator.find(may_start=True) if had_one else None).items():
        if key in entries:
            _restore(restorer, ENTRY, key, stream, is_global=True)


def make(restorer: Restorer, _: Tree, key: str, live: Any) -> Any:
    """A new generator for a stored one that has no live one."""
    stored = key in restorer.source.entries
    tree: Tree = _tree(restorer, restorer.pick(key) or first_held(restorer.source, key)) if stored else None
    if type_of(tree) != "generator":
        raise restorer.malformed(key, "a generator without an entry of its own")
    generator = new_generator(str(tree.get("of")))
    if stream := stream_of(generator):
        _restore(restorer, ENTRY, key, stream)
    else:
        restorer.findings.problems.append(f"{key} is a {tree.get('of')} generator, which cannot be made here")
    return generator


KIND = Kind(save=save, restore=restore, make=make, save_rest=save_globals, restore_rest=restore_globals)
