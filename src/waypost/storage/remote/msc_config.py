"""Saying where the Multi-Storage Client's configuration is at fault, without quoting it: it may hold keys."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from traceback import walk_tb
from typing import Any

import yaml


def fault_in_config(error: BaseException) -> str | None:
    """The client wraps its parser's error and its validator's in plain ones."""
    causes = list(_causes(error))
    path = next(filter(None, map(_file_in, reversed(causes))), "its configuration")
    for cause in causes:
        if isinstance(cause, json.JSONDecodeError):
            return f"{path} does not parse as JSON, at line {cause.lineno}, column {cause.colno}"
        if isinstance(cause, yaml.MarkedYAMLError) and (mark := cause.problem_mark):
            return f"{path} does not parse as YAML, at line {mark.line + 1}, column {mark.column + 1}"
        if isinstance(cause, yaml.YAMLError | UnicodeError):
            return f"{path} does not parse, since it is not plain UTF-8 text"
        if (keys := getattr(cause, "absolute_path", None)) is not None:
            is_missing = getattr(cause, "validator", None) == "required"
            what = getattr(cause, "message", "") if is_missing else "the client does not accept what is there"
            return f"{path} is malformed{_line_of(path, keys)}, under {'.'.join(map(str, keys)) or 'its top'}: {what}"
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _file_in(error: BaseException) -> str | None:
    """A parser's error names the file. A validator's does not, but the client had it at hand."""
    if named := re.search(r"(?:config|included) file:? (\S.*?\.(?:ya?ml|json))\b", str(error)):
        return named[1]
    paths = (frame.f_locals.get("config_file_path") for frame, _ in walk_tb(error.__traceback__))
    return next((path for path in paths if isinstance(path, str)), None)


def _line_of(path: str, keys: Sequence[object]) -> str:
    with suppress(OSError, UnicodeError, yaml.YAMLError, StopIteration, TypeError, ValueError):
        node: Any = yaml.compose(Path(path).read_text(encoding="utf-8"), yaml.SafeLoader)
        place = node
        for key in keys:
            place, node = (
                (node.value[key],) * 2 if type(key) is int else next(p for p in node.value if p[0].value == key)
            )
        return f" at line {place.start_mark.line + 1}"
    return ""
