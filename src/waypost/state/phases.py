"""The phases of a load. Within a phase, work is done in the order in which it was asked for."""

from __future__ import annotations

import enum


class Planning(enum.IntEnum):
    """Matching the state with a checkpoint, which changes nothing."""

    OBJECTS = 0
    OPTIMIZERS = enum.auto()
    """Every parameter has its name by now."""
    REST = enum.auto()
    """What no `state_dict()` has."""


class Finishing(enum.IntEnum):
    """Giving the objects their state, once the tensors have been read."""

    MEMORY = 0
    """Which tensors there are, which are tied, and which train."""
    MODULES = enum.auto()
    OPTIMIZERS = enum.auto()
    OBJECTS = enum.auto()
    VALUES = enum.auto()
    """Plain values, gradients, and the settings that the script has changed."""
    GENERATORS = enum.auto()
    """Last, since any earlier phase may draw random numbers."""
