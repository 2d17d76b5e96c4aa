"""Where an exception was raised, and the fixed text that the source has there."""

from __future__ import annotations

import ast
import dis
import linecache
import os
import re
import sysconfig
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple

_QUOTED_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_NAME_OF_A_MESSAGE = re.compile(r"(msg|message)$", re.IGNORECASE)
_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib")), os.path.dirname(os.path.dirname(__file__)))


class Site(NamedTuple):
    file: str
    line: int
    function: str
    frame: TracebackType | None = None

    def __str__(self) -> str:
        place = f"{os.path.basename(self.file)}:{self.line}"
        return place if self.function == "<module>" else f"{place} in {self.function}"

    @property
    def is_in_a_library(self) -> bool:
        return self.file.startswith((*_LIBRARIES, "<frozen")) or "-packages/" in self.file


class Wording(NamedTuple):
    texts: list[str]
    """The fixed parts of the message, and the keys and attributes that the line looks up."""
    condition: str = ""
    """Of an `assert`, without its constants."""


def sites_of(error: BaseException) -> list[Site]:
    """Outermost first."""
    sites, frame = [], error.__traceback__
    while frame:
        code = frame.tb_frame.f_code
        sites.append(Site(code.co_filename, frame.tb_lineno, code.co_name, frame))
        frame = frame.tb_next
    return sites


def sites_quoted_in(text: str) -> list[Site]:
    """Of another process's traceback. Only those count that name a function of a real file."""
    sites = [Site(file, int(line), function) for file, line, function in _QUOTED_FRAME.findall(text)]
    return [site for site in sites if f"def {site.function}(" in "".join(linecache.getlines(site.file))]


def wording_at(site: Site, *, is_lookup: bool) -> Wording:
    """Other constants of the file, of the function and even of the line are left out: any may be a password."""
    if site.frame and (text := _constant_message(site.frame)):
        return Wording([text])
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse("".join(linecache.getlines(site.file)))))
    except (SyntaxError, ValueError):
        return Wording([])
    messages: list[ast.expr] = []
    names: list[str] = []
    condition = ""
    for node in nodes:
        if not isinstance(node, ast.stmt | ast.expr) or not node.lineno <= site.line <= (node.end_lineno or 0):
            continue
        match node:
            case ast.Raise(exc=ast.Call(args=[first, *_])) | ast.Call(func=ast.Attribute(attr="exit"), args=[first]):
                messages.append(first)
            case ast.Assert(test=test, msg=None):
                condition = ast.unparse(_WithoutConstants().visit(test))
            case ast.Assert(msg=ast.expr() as message):
                messages.append(message)
            case ast.Subscript(slice=ast.Constant(value=str(name))) | ast.Attribute(attr=name) if is_lookup:
                names.append(name)
            case ast.Name(id=name) | ast.ImportFrom(module=str(name)) if is_lookup:
                names.append(name)
            case ast.Import(names=aliases) if is_lookup:
                names += [part for alias in aliases for part in (alias.name, alias.name.partition(".")[0])]
    variables = {each.id for each in messages if isinstance(each, ast.Name) and _NAME_OF_A_MESSAGE.search(each.id)}
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in variables:
                messages.append(value)
    return Wording([*names, *(text for message in messages for text in _fixed_parts(message))], condition)


def _constant_message(frame: TracebackType) -> str:
    """Of `raise Error("...")`. This needs no source, which code from `python -c` or from a pickle does not have."""
    done = [each for each in dis.get_instructions(frame.tb_frame.f_code) if each.offset <= frame.tb_lasti]
    match [(each.opname, each.argval) for each in done[-4:] if each.opname != "PRECALL"]:
        case [*_, ("LOAD_CONST", str(text)), ("CALL", 1), ("RAISE_VARARGS", 1)]:
            return text
    return ""


def _fixed_parts(message: ast.expr) -> Iterator[str]:
    """Never what is filled in."""
    match message:
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            for part in parts:
                yield from _fixed_parts(part)
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            yield from _fixed_parts(left)
            yield from _fixed_parts(right)
        case ast.BinOp(op=ast.Mod(), left=form) | ast.Call(func=ast.Attribute(attr="format", value=form)):
            yield from _fixed_parts(form)


class _WithoutConstants(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        is_small = node.value is None or (isinstance(node.value, int | float) and abs(node.value) < 1000)
        return node if is_small else ast.Constant(...)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        return ast.Constant(...)
