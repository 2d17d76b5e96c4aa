"""Pointing out the mistakes in a state that no save would show."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from waypost.state.markers import Trainable
from waypost.state.modules import as_modules
from waypost.state.survey import find

log = logging.getLogger("waypost")


def warn_of_mistakes(state: Mapping[str, Any], init_from: object) -> None:
    for name, item in state.items():
        if type(item) is dict and item.keys() == {"state", "param_groups"}:
            log.warning(
                "%s is an optimizer's state_dict(), a copy that training leaves behind. Give the optimizer.", name
            )
    if callable(init_from) and (trainables := find(state, Trainable)):
        log.warning(
            "%s is a Trainable, whose frozen parameters are not saved, and init_from runs only at the first start. "
            "Load those parameters yourself at every start, before resuming.",
            min(trainables),
        )
    elif init_from is not None and not callable(init_from):
        others = {name: item for name, item in state.items() if not as_modules(item)}
        for key in find(others, nn.Module):
            log.warning("init_from loads only the modules that are items of the state, so not %s.", key)
