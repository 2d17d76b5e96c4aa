"""What a load did."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LoadReport:
    """What a load did, over all ranks. The tuples hold keys, unless they say otherwise."""

    step: int
    url: str
    """The checkpoint that was loaded."""
    saved_world_size: int
    world_size: int
    damaged: tuple[str, ...] = ()
    """What was wrong with each newer checkpoint that was passed over."""
    missing: tuple[str, ...] = ()
    """Wanted but not stored, and left as they were."""
    extra: tuple[str, ...] = ()
    """Stored, but wanted by no rank."""
    derived_rngs: tuple[str, ...] = ()
    """Random streams that were seeded anew, because the ranks changed."""
    from_first_rank: tuple[str, ...] = ()
    """Buffers that differed between the saving ranks, and took the first one's value."""
    reset: tuple[str, ...] = ()
    """`PerRank` values that kept their live value."""
    merged: tuple[str, ...] = ()
    """`PerRank` values that went through their merge function."""
    cast: tuple[str, ...] = ()
    bytes_read: int = 0
    seconds: float = 0.0
