"""Loading random streams: each rank's own, or new ones where the ranks are no longer the same."""

from __future__ import annotations

from typing import Any

import msgspec
import xxhash

from waypost.device import Accelerator
from waypost.format.record import ValueEntry, VariedEntry
from waypost.format.values import ENTRY, Tree, type_of
from waypost.run.reader import Found, first_held
from waypost.state.restorer import Restorer
from waypost.state.streams import GLOBAL_PREFIX, Stream, global_streams, new_generator, stream_of

_LAST = 4


def _tree(restorer: Restorer, found: Found) -> Tree:
    return restorer.source.value(found) if isinstance(found.entry, ValueEntry) else None


def restore(restorer: Restorer, tree: Tree, key: str, stream: Stream, *, is_global: bool = False) -> None:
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
        restorer.then(lambda: stream.seed(xxhash.xxh3_64_intdigest(origin) >> 1), turn=_LAST)
    else:
        state = restorer.decode(tree.get("value"), None)
        if refusal := _refusal(stream.kind, state):
            restorer.findings.problems.append(f"{key} was saved with a state that its generator refuses: {refusal}")
        else:
            restorer.then(lambda: stream.set(state), turn=_LAST)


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
    entries = restorer.source.entries
    had_one = any(name.endswith("+0") for name in restorer.source.children.get(GLOBAL_PREFIX[:-1], ()))
    for key, stream in global_streams(Accelerator.find(may_start=True) if had_one else None).items():
        if key in entries:
            restore(restorer, ENTRY, key, stream, is_global=True)


def is_stream(restorer: Restorer, key: str) -> bool:
    """Whether `key` holds generators that differed, none of which is this rank's."""
    if not isinstance(restorer.source.entries.get(key), VariedEntry) or restorer.pick(key):
        return False
    return type_of(_tree(restorer, first_held(restorer.source, key))) == "generator"


def make(restorer: Restorer, key: str) -> Any:
    """A new generator for a stored one that has no live one."""
    stored = key in restorer.source.entries
    tree: Tree = _tree(restorer, restorer.pick(key) or first_held(restorer.source, key)) if stored else None
    if type_of(tree) != "generator":
        raise restorer.malformed(key, "a generator without an entry of its own")
    generator = new_generator(str(tree.get("of")))
    if stream := stream_of(generator):
        restore(restorer, ENTRY, key, stream)
    else:
        restorer.findings.problems.append(f"{key} is a {tree.get('of')} generator, which cannot be made here")
    return generator
