"""What would make a checkpoint fit, in the arguments that the caller has. No I/O."""

from __future__ import annotations

import difflib
import glob
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import nn

from waypost.format.keys import ancestors, item_of, leaves
from waypost.format.layout import Shape
from waypost.format.record import TensorEntry
from waypost.format.values import type_of
from waypost.loading.fit import Fit
from waypost.loading.renaming import Renames
from waypost.run.merging import all_groups, fields_of, unwrapped
from waypost.run.reader import StateReader, first_held
from waypost.state.findings import Globs
from waypost.state.growing import can_grow
from waypost.state.markers import PerRank, is_stateful
from waypost.state.module_view import ModuleView, as_modules
from waypost.state.optimizer_view import as_optimizers, is_optimizer_like, parameters_of
from waypost.state.streams import stream_of
from waypost.state.survey import find

Caller = Literal["load", "init", "fork", "resume", "framework"]

_MOST_TRIED = 24
_SPARE = "unused"


def remedy(reader: StateReader, fit: Fit, caller: Caller, state: Mapping[str, Any]) -> str:
    if reader.is_thinned and fit.refused_missing:
        thinned = "It has been thinned to its models, so load only those, or choose a step that is whole."
        if any(item_of(key) not in reader.items for key in fit.refused_missing):
            return thinned
    arguments = {} if caller == "framework" else _arguments(reader, fit, caller, state)
    if not arguments:
        return "Build the state as it was saved."
    spelled = {name: value is True or json.dumps(value, ensure_ascii=False) for name, value in arguments.items()}
    given = ", ".join(f"{name}={value}" for name, value in spelled.items())
    if arguments.keys() <= {"allow_missing", "allow_extra"} or caller in ("load", "fork"):
        return f"Build the state as it was saved, or give {'the Fork ' * (caller == 'fork')}{given}."
    if caller == "init":
        call = f"lambda: waypost.load({json.dumps(reader.url)}, {{...the models...}}, cast=True, {given})"
        return f"Build the state as it was saved, or give init_from={call}."
    fork = f"waypost.Fork({json.dumps(reader.url)}, {given})"
    return f"Build the state as it was saved, or go on in a new run with init_from={fork}."


def _arguments(reader: StateReader, fit: Fit, caller: Caller, state: Mapping[str, Any]) -> dict[str, Any]:
    findings = fit.findings
    rename = _renames(reader, fit)
    whole = _renamed_objects(reader, fit, state, Renames(rename))
    moved = Renames(rename := rename | whole)
    arrived = {moved(key) for key in fit.untaken if moved(key) != key}

    def is_mended(key: str) -> bool:
        paths = [key, *ancestors(key), *(path.partition("/state/")[2] for path in [key, *ancestors(key)])]
        return any(path in arrived or moved(path) != path for path in filter(None, paths))

    missing, extra = ([key for key in keys if not is_mended(key)] for keys in (fit.refused_missing, fit.refused_extra))
    # What a wide rule takes along, and nobody wants under its new name either.
    extra += [key for key in leaves(sorted(arrived)) if key not in findings.wanted and "/state/" not in key]
    extra = [key for key in extra if set(whole.values()).isdisjoint([key, *ancestors(key)])]
    grow = [key for key, (live, stored) in findings.misfits.items() if can_grow(stored, live)]
    other = [key for key in findings.misfits if key not in grow]
    fitting = set(reader.entries).difference(fit.untaken, findings.misfits)
    arguments: dict[str, Any] = {"rename": rename, "grow": _patterns(grow, fitting | set(other))}
    if caller == "fork" or (caller == "resume" and (rename or grow or other)):
        arguments["without"] = _patterns([*other, *missing, *extra], {*fitting, *grow, *arrived})
    else:
        # A tensor of another shape is put aside under a name that nothing wants.
        rename |= {key: f"{_SPARE}/{key}" for key in other}
        has_state = any(key.endswith("/param_groups") for key in fitting)
        arguments["allow_missing"] = _patterns([*other, *missing], {*fitting, *grow, *arrived})
        arguments["allow_extra"] = _patterns(extra, fitting) + [_SPARE] * bool(other and has_state)
    arguments["cast"] = findings.needs_cast and caller == "load"
    return {name: value for name, value in arguments.items() if value}


def _patterns(keys: Sequence[str], others: Collection[str]) -> list[str]:
    """A few globs that cover `keys`, and none of `others`."""
    named = Globs([glob.escape(key) for key in keys if "/state/" not in key], name="keys")
    keys = [key for key in keys if "/state/" not in key or not named.covers(key)]
    if len(keys) <= 3:
        return list(map(glob.escape, keys))
    shared = {start for key in others for start in [*_starts(key), f"{key}/"]}
    found = []
    for key in keys:
        start = next((start for start in _starts(key) if start not in shared), key)
        found.append(glob.escape(start.removesuffix("/")) + "*" * start.endswith("."))
    return list(dict.fromkeys(found))


def _starts(key: str) -> Iterator[str]:
    return (key[: match.end()] for match in re.finditer("[./]", key))


def _renames(reader: StateReader, fit: Fit) -> dict[str, str]:
    """Rules under which stored tensors that nobody wants become wanted ones of the same shapes."""
    wanted = {key: shape for key in fit.refused_missing if (shape := fit.findings.wanted.get(key)) is not None}
    spare: dict[str, Shape] = {}
    for key in fit.untaken if wanted else ():
        entry = first_held(reader, key).entry if key in reader.entries and key not in reader.moved else None
        if isinstance(entry, TensorEntry) and "/state/" not in key:
            spare[key] = entry.shape
    taken = [key for key in set(reader.entries).difference(fit.untaken) if "/state/" not in key]
    rename: dict[str, str] = {}
    for new in list(wanted)[: _MOST_TRIED * 4]:
        alike = [old for old, shape in spare.items() if new in wanted and shape == wanted[new]]
        alike.sort(key=lambda old: -len(set(re.split("[./]", old)) & set(re.split("[./]", new))))
        rules = dict.fromkeys(rule for old in alike[:4] for rule in _rules(old, new))
        tried = [(_moves(rule, spare, wanted, taken), rule) for rule in itertools.islice(rules, _MOST_TRIED)]
        moves, rule = max(tried, key=lambda pair: len(pair[0]), default=({}, ("", "")))
        if moves:
            rename = {rule[0]: rule[1]} | rename  # Ahead of the wider ones, since the first that matches counts.
            for old, arrived in moves.items():
                del spare[old], wanted[arrived]
    return rename


def _renamed_objects(reader: StateReader, fit: Fit, state: Mapping[str, Any], moved: Renames) -> dict[str, str]:
    """From what nobody wants to what is missing, for optimizers, schedulers and other values of the same kind."""
    live, untaken = find(state, object), set(fit.untaken)
    spare = [key for key in sorted(untaken) if key in reader.entries and key not in reader.moved and moved(key) == key]
    spare = [key for key in spare if untaken.isdisjoint(ancestors(key))][: _MOST_TRIED * 4]
    rename: dict[str, str] = {}
    for new in [key for key in fit.refused_missing if key in live][:_MOST_TRIED]:
        if alike := [old for old in spare if old not in rename and _is_alike(reader, old, live[new])]:
            rename[max(alike, key=lambda old: _likeness(reader, old, new, live, moved))] = new
    return rename


def _is_alike(reader: StateReader, old: str, live: Any) -> bool:
    found = first_held(reader, old)
    live = live.obj if isinstance(live, PerRank) else live
    if isinstance(found.entry, TensorEntry):
        return found.entry.shape == getattr(live, "shape", None)
    tree = reader.value(found)
    if type_of(tree) == "optimizer":
        return is_optimizer_like(live) or bool(as_optimizers(live))
    if type_of(tree) == "generator":
        return stream_of(live) is not None
    fields = fields_of(unwrapped(tree))
    if is_stateful(live):  # Its `state_dict()` is not called, since on one rank alone that may never return.
        names = {str(name).strip("_") for name in fields or ()}
        held = {name.strip("_") for name in getattr(live, "__dict__", ())}
        is_imported = type_of(tree) != "object" and len(names & held) * 2 > len(names)  # As a plain dict.
        is_object = type_of(tree) == "object" and (not names or not names.isdisjoint(held))
        return (is_object or is_imported) and not as_modules(live)
    if isinstance(live, dict):
        return fields is not None and (not live or not live.keys().isdisjoint(fields))
    return type(tree) is type(live) or (type(tree) is float and type(live) is int)


def _likeness(reader: StateReader, old: str, new: str, live: Mapping[str, Any], moved: Renames) -> tuple[float, ...]:
    """The parameters that two optimizers share, the fields that two objects do, and how alike the names are."""
    held = set(map(id, parameters_of([live[new]]))) if is_optimizer_like(live[new]) else set()
    models = [(key, each) for key, each in live.items() if isinstance(each, nn.Module)] if held else []
    views = [(key, ModuleView(model).parameters) for key, model in models]
    names = {f"{key}/{name}" for key, named in views for name, (_, each) in named.items() if id(each) in held}
    is_named = bool(held) and f"{old}/param_groups" in reader.entries
    stored = [name for group in all_groups(reader, old) for name in group.params] if is_named else []
    found = first_held(reader, old)
    fields = None if isinstance(found.entry, TensorEntry) else fields_of(unwrapped(reader.value(found)))
    return (
        len(names.intersection(map(moved, stored))),
        -len(set(fields or ()).difference(getattr(live[new], "__dict__", fields or ()))),
        difflib.SequenceMatcher(None, old, new).ratio(),
    )


def _rules(old: str, new: str) -> Iterator[tuple[str, str]]:
    """That turn `old` into `new`, the widest first: another start, and then another end."""
    for start in _starts(old):
        if new.endswith(rest := old[len(start) :]) and (other := new[: -len(rest)]).endswith((".", "/")):
            is_item = start.endswith("/") and other.endswith("/")
            yield (start[:-1], other[:-1]) if is_item else (f"{start}*", f"{other}*")
    (path, dot, leaf), (new_path, _, new_leaf) = old.rpartition("."), new.rpartition(".")
    if dot and path == new_path:
        yield f"{item_of(old)}/*.{leaf}", f"{item_of(old)}/*.{new_leaf}"
        yield old, new


def _moves(
    rule: tuple[str, str], spare: Mapping[str, Shape], wanted: Mapping[str, Shape], taken: Sequence[str]
) -> dict[str, str]:
    """Nothing, if the rule would also move what fits as it is, or move something to where it does not fit."""
    rename = Renames(dict([rule]))
    moves = {old: new for old in spare if (new := rename(old)) != old}
    if any(wanted.get(new, spare[old]) != spare[old] for old, new in moves.items()):
        return {}
    if any(rename(key) != key for key in taken) or any(new in taken for new in moves.values()):
        return {}
    return {old: new for old, new in moves.items() if new in wanted}
