"""What a module in this package can provide. Each ends with `KIND = Kind(...)`, and has a line in `KINDS`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from waypost.format.values import Tree
from waypost.state.manifest import Captured
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk

DECLINED: Any = object()
"""From `save` or `restore`: the next kind that claims the value is to take it."""


class Compound(Protocol):
    """An item that is a model and its optimizer in one, as a DeepSpeed engine is."""

    name: str

    @property
    def constructed(self) -> dict[str, Any]:
        """By key, its parts that have settings."""

    def save(self, walk: SaveWalk) -> None: ...

    def restore(self, restorer: Restorer) -> None: ...


def _nothing(*_: Any) -> Any:
    return None


class Kind(NamedTuple):
    # For a value that the kind claims. The last argument is what its `claims` returned.
    save: Callable[[SaveWalk, str, Any, Any], Tree] = _nothing
    restore: Callable[[Restorer, Tree, str, Any, Any], Any] = _nothing
    """Plans the load, and returns what is to stand in the live value's place."""
    contents: Callable[[Any], Iterable[tuple[Any, int]]] = lambda claimed: ()
    """What a save will stage, each with how many of its size to expect. It calls no `state_dict()`."""

    make: Callable[[Restorer, Tree, str, Any], Any] = _nothing
    """For a stored value with one of the kind's tags, where the live state has no object of the kind."""

    # For what no `state_dict()` has. These are called while the kind is in use, once all items have been walked.
    save_rest: Callable[[SaveWalk], None] = _nothing
    annotate: Callable[[SaveWalk, Captured], None] = _nothing
    """After the tensors have been described. It may still add values."""
    restore_rest: Callable[[Restorer], None] = _nothing
    after_load: Callable[[], None] = _nothing

    take_out: Callable[[Mapping[str, Any]], tuple[Sequence[Compound], Mapping[str, Any]]] | None = None
    """The compounds among the items, and the state without the items that those cover."""

    # For a Checkpointer, which follows training from its start.
    before_training: Callable[[Mapping[str, Any]], None] = _nothing
    """May be called several times, and raises for a mistake in the state that no save would show."""
    optimizer_stepped: Callable[[Any], None] = _nothing
