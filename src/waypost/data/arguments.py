"""Checks of arguments, and the wording that their errors share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any


def whole_number(value: Any, *, name: str, least: int) -> int:
    """`value` as a plain int; errors call the argument `name`."""
    problem = f"{name}={value!r} must be a whole number, {least} or more."
    if isinstance(value, bool):
        raise TypeError(problem)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(problem) from None
    if number < least:
        raise ValueError(problem)
    return number


def listing(problems: Sequence[str], *, most: int = 10) -> str:
    """One line for each problem, cut short so that thousands of files stay readable."""
    lines = [f"- {problem}" for problem in problems[:most]]
    if len(problems) > most:
        lines.append(f"- and {len(problems) - most:,} more")
    return "\n".join(lines)
