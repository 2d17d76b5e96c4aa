"""Keeping users' text, such as keys, paths and settings, from steering a terminal or forging a line of the log."""

from __future__ import annotations

import logging
from contextlib import suppress

LOGGERS = ("waypost", "waypost.storage")
"""All that Waypost writes to. A logger's filter does not see its children's records."""


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot steer a terminal or reorder a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_lines(text: str) -> str:
    """The same for text that has several lines, such as a traceback."""
    return "\n".join(map(printable, text.split("\n")))


def as_one_entry(text: str) -> str:
    """Printable, with later lines indented, so that none passes for another entry of the log."""
    first, *rest = map(printable, text.split("\n"))
    return "\n".join([first, *(line if line.startswith(" ") else f"  {line}" for line in rest)])


def filter_the_log() -> None:
    """This adds no handler and sets no level."""
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_spell_out)


def _spell_out(record: logging.LogRecord) -> bool:
    with suppress(Exception):  # The handler reports a record that cannot be formatted.
        if not (text := record.getMessage()).isprintable():
            record.msg, record.args = as_one_entry(text), ()
        if record.exc_info:
            record.exc_text = printable_lines(logging.Formatter().formatException(record.exc_info))
    return True
