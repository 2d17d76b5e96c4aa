"""`Piece`: a box of a larger tensor, which the script has sharded by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from waypost.errors import UnsavableError
from waypost.format.layout import Box
from waypost.format.record import Form
from waypost.format.values import Tree
from waypost.state import memory
from waypost.state.describing import refuse_without_bytes
from waypost.state.kinds.kind import DECLINED, Kind
from waypost.state.manifest import Spec
from waypost.state.markers import Piece
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk


def save(walk: SaveWalk, key: str, value: Any, pieces: Sequence[Piece]) -> Tree:
    first = pieces[0]
    for piece in pieces:
        refuse_without_bytes(piece.tensor, key)
    if walk.like is None:
        walk.names.add_pieces(key, pieces)
    parts = [(Box(piece.offset, tuple(piece.tensor.shape)), piece.tensor) for piece in pieces]
    boxes = [box for box, tensor in parts if tensor.numel()]
    if len(set(boxes)) < len(boxes) or any(piece.tensor.dtype != first.tensor.dtype for piece in pieces):
        raise UnsavableError(
            f"{key} is a list of pieces that repeat a box or differ in dtype. Such a list stands for "
            "one tensor; put the pieces of different tensors in a dict."
        )
    walk.out.personal.pieces[key] = boxes
    form = Form(accelerator=not first.tensor.is_cpu)
    spec = Spec(memory.DTYPE_NAMES[first.tensor.dtype], first.global_shape, walk.part, form, in_pieces=True)
    return walk.add_boxes(key, spec, parts)


def restore(restorer: Restorer, tree: Tree, key: str, live: Any, pieces: Sequence[Piece]) -> Any:
    """Their boxes are read as those of any tensor are. Optimizers need only their names."""
    restorer.names.add_pieces(key, pieces)
    return DECLINED


KIND = Kind(save=save, restore=restore, contents=lambda pieces: [(piece.tensor, 1) for piece in pieces])
