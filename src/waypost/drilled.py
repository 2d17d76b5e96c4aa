"""How a process learns that `waypost drill` started it, and that it must leave the real runs alone.

It goes by the environment, which also reaches the processes that a script starts.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from waypost.drill.plugin import StandIn

ORDERS = "WAYPOST_DRILL"


def stand_in() -> StandIn | None:
    """None outside a drill."""
    orders = os.environ.get(ORDERS)
    return _stand_in(orders) if orders else None


@functools.cache
def _stand_in(orders: str) -> StandIn:
    made: StandIn = importlib.import_module("waypost.drill.plugin").StandIn(orders)
    return made
