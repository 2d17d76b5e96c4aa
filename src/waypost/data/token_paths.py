"""Finding token files, and naming and sorting them alike wherever they lie."""

from __future__ import annotations

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from waypost.data.arguments import listing
from waypost.data.lookalikes import other_format

PathArgument = str | os.PathLike[str]
_MOST_LOOKED_AT = 100


def find_files(paths: PathArgument | Iterable[PathArgument]) -> dict[str, Path]:
    """Absolute paths by name. A name is the path below the folder that all the files share."""
    given = paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    found = [path for entry in given for path in _expand(entry)]
    if not found:
        raise ValueError('paths is empty. Give a file, a pattern such as "data/*.bin", or a list of them.')
    for path, count in Counter(found).items():
        if count > 1:
            raise ValueError(f"{path} is in paths {count} times. Give each file once.")
    root = os.path.commonpath([path.parent for path in found])
    named = {_storable(path.relative_to(root).as_posix()): path for path in found}
    # Lists often come from a directory listing, whose order differs between nodes and after a copy.
    return {name: named[name] for name in sorted(named, key=_natural)}


def _expand(entry: object) -> list[Path]:
    text = os.fspath(entry) if isinstance(entry, str | os.PathLike) else None
    if not isinstance(text, str):
        raise TypeError(f"paths holds {entry!r}. Give a str or a Path, or a list of them.")
    if "://" in text:
        raise ValueError(f"{text} is a URL, but token files are memory-mapped. Download or mount them first.")
    text = os.path.expanduser(text)
    if os.path.isdir(text):
        raise _folder_error(Path(text))
    matches = [text] if os.path.exists(text) else glob.glob(text, recursive=True)
    # Links are not resolved: in a download cache, their targets have names that mean nothing.
    files = [Path(match).absolute() for match in matches if not os.path.isdir(match)]
    if not files:
        raise ValueError(f"No token file matches {Path(text).absolute()}. Check the path.")
    return [file.parent.resolve() / file.name if ".." in file.parts else file for file in files]


def _folder_error(folder: Path) -> ValueError:
    """Names the files of other formats, since no pattern would help with those."""
    problems, suffix = [], None
    for path in islice(filter(Path.is_file, sorted(folder.glob("[!.]*"))), _MOST_LOOKED_AT):
        with suppress(OSError), open(path, "rb") as stream:
            if problem := other_format(path, stream):
                problems.append(f"{path} {problem}.")
            elif suffix not in (".bin", ".npy"):
                suffix = path.suffix
    pattern = folder / f"*{'.bin' if suffix is None else suffix}"
    others = f" These are not token files:\n{listing(problems)}" if problems else ""
    return ValueError(f'{folder} is a folder. Give a pattern for the token files in it, such as "{pattern}".{others}')


def _storable(name: str) -> str:
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts part2 before part10. Saved positions rely on this order, so it must never change."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if turn % 2 else piece for turn, piece in enumerate(pieces)], name
