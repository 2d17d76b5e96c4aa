"""Running one function over many items, on a few threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def each(function: Callable[[T], R], items: Sequence[T], *, threads: int) -> list[R]:
    """`function` of each item, in order. The first error stops the rest, and is raised.

    No call is still running on return, so that callers may free the memory that the calls use.
    `concurrent.futures` would refuse the work of a save that outlives the main thread.
    """
    if threads <= 1 or len(items) <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    indices = iter(range(len(items)))

    def work() -> None:
        try:
            while not errors and (index := next(indices, None)) is not None:
                results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    helpers = []
    for _ in range(min(threads, len(items)) - 1):
        helper = threading.Thread(target=work, name="waypost-io")
        try:
            helper.start()
        except RuntimeError:  # The interpreter is shutting down; this thread does the rest.
            break
        helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
