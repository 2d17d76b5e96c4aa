"""Reading one key of a checkpoint where there is no live state."""

from __future__ import annotations

from typing import Any

from waypost.errors import MismatchError, NotFoundError
from waypost.format import containers
from waypost.format.values import ENTRY, Tree, type_of
from waypost.run.reader import Found, StateReader
from waypost.state.restore import LoadPlan
from waypost.state.restorer import ABSENT, Scope, Terms


def read_key(source: StateReader, key: str, rank: int | None) -> Any:
    """What is stored at `key`, on the CPU: tensors whole, and objects as their state dicts."""
    restorer = LoadPlan(source, Terms(), detached=True)
    restorer.scope = Scope(rank)
    missing = NotFoundError(f"{source.url} has no key {key!r}. Checkpoint.keys() lists those that it has.")
    owner, parts = key, list[str]()
    while owner and owner not in source.entries:
        owner, _, part = owner.rpartition("/")
        parts.insert(0, part)
    if not owner:
        raise missing
    # The rest of the key leads into the owner's value. Follow it in the tree, so as to read no more.
    tree: Tree = ENTRY
    while parts:
        opened = restorer.open(tree, owner, None)
        if opened is ABSENT or isinstance(opened, Found):
            break
        branch = restorer.branch(opened.get("value") if type_of(opened) == "object" else opened, owner)
        if branch is None or parts[0] not in (children := {part: child for part, _, child in branch.named()}):
            break
        tree, owner = children[parts[0]], f"{owner}/{parts.pop(0)}"
    value = restorer.read_now(tree, owner, as_rank=rank, to_cpu=True)
    if problems := restorer.findings.problems + [f"{each} was not saved" for each in restorer.findings.missing]:
        raise MismatchError(f"{source.url}: {'; '.join(dict.fromkeys(problems))}.")
    for part in parts:
        branch = containers.split(value)
        if branch is None or part not in (children := {each: child for each, _, child in branch.named()}):
            raise missing
        value = children[part]
    return value
