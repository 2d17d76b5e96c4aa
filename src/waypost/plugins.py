"""Modules that a launcher has Waypost load into a script, through the environment, which also reaches its children.

The `install()` of each may call `event_stream.subscribe`, `options.override` and `storage.locations.wrap_stores`.
"""

import importlib
import os

VARIABLE = "WAYPOST_PLUGINS"


def install() -> None:
    """Done when Waypost is imported."""
    for name in os.environ.get(VARIABLE, "").split():
        importlib.import_module(name).install()
