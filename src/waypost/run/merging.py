"""The one rule for what differed between the ranks that saved a state.

Dicts are united key by key, as those of pipeline stages must be, and so are an optimizer's groups. Where two ranks had
different values in one place, the preferred rank's stands, and the conflict is reported. A load refuses a conflict
unless the rank has a value of its own; a tool that only shows or exports one value takes the one that stands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from waypost.errors import CorruptError
from waypost.format import metadata
from waypost.format.containers import KEYED
from waypost.format.keys import escape
from waypost.format.record import ValueEntry, VariedEntry
from waypost.format.values import ENTRY, MAX_DEPTH, Tree, type_of
from waypost.run.reader import Found, ValueReader, first_held, follow, held_by, variants


class Merged:
    """What the ranks held under `key` as one value: that of `rank`, or else the first rank's, and what others add."""

    def __init__(self, reader: ValueReader, key: str, rank: int | None, *, past_conflicts: bool) -> None:
        own = held_by(reader, key, rank) or first_held(reader, key)
        self.tree: Tree = reader.value(own) if isinstance(own.entry, ValueEntry) else ENTRY
        self.partial: set[str] = set()
        """The keys that only some ranks had."""
        self.has_conflict = False
        for _, other in variants(reader, key):
            if self.has_conflict and not (past_conflicts and fields_of(unwrapped(self.tree)) is not None):
                break
            if other != own and isinstance(own.entry, ValueEntry) and isinstance(other.entry, ValueEntry):
                self.tree = self._unite(unwrapped(self.tree), unwrapped(reader.value(other)), key, 0)
            elif other != own:
                self.has_conflict = True

    def _unite(self, ours: Tree, theirs: Tree, key: str, depth: int) -> Tree:
        if ours == theirs:
            return ours
        if type_of(ours) == type_of(theirs) == "module":
            return metadata.united(ours, theirs)
        first, second = fields_of(ours), fields_of(theirs)
        if first is None or second is None or ours.get("of") != theirs.get("of") or depth > MAX_DEPTH:
            self.has_conflict = True
            return ours
        self.partial.update(key_below(key, name) for name in first.keys() ^ second.keys())
        both = {n: self._unite(first[n], second[n], key_below(key, n), depth + 1) for n in first if n in second}
        return with_fields(metadata.united(ours, theirs), {**first, **second, **both})


def unwrapped(tree: Tree) -> Tree:
    """For an object, the tree of its state dict."""
    return tree.get("value") if type_of(tree) == "object" and "of" not in tree else tree


def fields_of(tree: Tree) -> dict[str | int, Tree] | None:
    """The children of a dict, or of anything like one, whose names are strings or ints."""
    fields = tree.get("value") if type_of(tree) in KEYED else None
    if type(fields) is list and all(type(p) is list and len(p) == 2 and type(p[0]) in (int, str) for p in fields):
        return dict(fields)
    return fields if type(fields) is dict else None


def with_fields(tree: Tree, fields: dict[str | int, Tree]) -> Tree:
    is_named = all(type(name) is str for name in fields)
    return {**tree, "value": fields if is_named else [list(pair) for pair in fields.items()]}


def key_below(key: str, name: str | int) -> str:
    return f"{key}/{escape(str(name))}"


class StoredGroup(NamedTuple):
    """One parameter group of a stored optimizer."""

    kind: str
    params: list[str]
    options: Tree
    key: str
    """Of its options."""
    rank: int | None
    """A rank that saved it, for options that are tensors."""


def groups_in(reader: ValueReader, found: Found, rank: int | None) -> list[StoredGroup]:
    """The groups that `rank` saved as `found`."""
    try:
        if not isinstance(found.entry, ValueEntry):
            raise TypeError("it is a tensor")
        fields = [group["value"] for group in reader.value(found)]
        groups = [
            StoredGroup(group["optimizer"], group["params"], group["options"], f"{found.key}/{index}/options", rank)
            for index, group in enumerate(fields)
        ]
        if not all(type(name) is str for group in groups for name in [group.kind, *group.params]):
            raise TypeError("a name is not a string")
    except (TypeError, KeyError) as error:
        raise CorruptError(f"{reader.url}: The stored value {found.key} is malformed: {error}.") from None
    return groups


def all_groups(reader: ValueReader, key: str, rank: int | None = None) -> list[StoredGroup]:
    """The groups that any rank saved of the optimizer at `key`; those of `rank` first."""
    key = f"{key}/param_groups"
    own, is_varied = held_by(reader, key, rank), isinstance(follow(reader, key)[1], VariedEntry)
    held = sorted(variants(reader, key), key=lambda pair: pair[1] != own)
    return [group for first, found in held for group in groups_in(reader, found, first if is_varied else None)]


def plain_optimizer(
    groups: Sequence[StoredGroup], options_of: Callable[[StoredGroup], Any], state_of: Callable[[str], Any]
) -> dict[str, Any]:
    """`groups` as a state dict, by parameter name. A parameter stays in the first group that has it."""
    state: dict[str, Any] = {}
    plain = []
    for group in groups:
        if not isinstance(options := options_of(group), dict):
            raise CorruptError(f"The stored value {group.key} is malformed: it is not a dict.")
        names = [name for name in group.params if name not in state]
        state |= {name: state_of(name) for name in names}
        if names or not group.params:
            plain.append({**options, "params": names})
    return {"state": {name: each for name, each in state.items() if each is not None}, "param_groups": plain}
