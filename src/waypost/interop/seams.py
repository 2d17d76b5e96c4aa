"""Checking that the private methods which an integration overrides are still where it expects them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any


@contextmanager
def importing(package: str) -> Iterator[None]:
    """Around the imports from `package`, whose extra has the same name."""
    try:
        yield
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise ImportError(f"{package} is not installed. {_remedy(package)}") from None
        raise ImportError(f"Waypost cannot work with this {package}: {error}. {_remedy(package)}") from error


def check(package: str, owner: type, methods: Mapping[str, Sequence[str]]) -> None:
    """Raise unless `owner` has `methods`, each beginning with these arguments. The release's number does not matter.

    An override of a method that has gone would never be called, and checkpoints would silently go elsewhere.
    """
    for name, expected in methods.items():
        method = getattr(owner, name, None)
        found = list(inspect.signature(method).parameters)[1:] if callable(method) else None
        if found is None or found[: len(expected)] != list(expected):
            change = "is gone" if found is None else f"now takes ({', '.join(found)})"
            raise ImportError(
                f"Waypost overrides {owner.__name__}.{name}({', '.join(expected)}), which {change} "
                f"in {package} {version(package)}. {_remedy(package)}"
            )


def _remedy(package: str) -> str:
    return f'Install Waypost with its "{package.removeprefix("pytorch_")}" extra, which picks a version that fits.'


@contextmanager
def replaced(instance: Any, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes for a while."""
    before = {name: vars(instance)[name] for name in attributes if name in vars(instance)}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(instance)[name]
        vars(instance).update(before)


def wrapped(instance: Any, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """For a while, have each wrapper called in place of one object's method, with that method before its arguments.

    An override would miss the calls that end in a subclass which does not call `super()`.
    """

    def of_the_class(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(instance), name)(instance, *args, **kwargs)  # Looked up late, so that `skipped` counts.

    methods = {name: vars(instance).get(name) or partial(of_the_class, name) for name in wrappers}
    return replaced(instance, **{name: partial(each, methods[name]) for name, each in wrappers.items()})


@contextmanager
def skipped(owner: type, *names: str) -> Iterator[None]:
    """Have a base class's methods do nothing for a while, so that only what its subclasses add is done."""
    methods = {name: vars(owner)[name] for name in names}
    for name in names:
        setattr(owner, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(owner, name, method)
