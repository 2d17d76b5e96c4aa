"""For a Hugging Face model in the state: the description of its folder, and the files that belong beside it.

A resume hands both on to the live model, so that a fork and an imported run keep them in their own checkpoints.
"""

from __future__ import annotations

import logging
import warnings
import weakref
from functools import partial
from typing import Any, NamedTuple

import msgspec
from torch import nn

from waypost.format.keys import OWN_ITEM
from waypost.format.values import ENTRY
from waypost.run.models import FILES, FILES_OF_RELEASES, PRETRAINED, files_beside
from waypost.state import hub_forms, notes
from waypost.state.construction import view_of
from waypost.state.folder_files import Files
from waypost.state.hub_forms import Pretrained
from waypost.state.kinds import processors
from waypost.state.kinds.kind import Kind
from waypost.state.module_view import ModuleView
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk

log = logging.getLogger("waypost")

_STARTS = (f"{OWN_ITEM}/{PRETRAINED}/", f"{OWN_ITEM}/{FILES}/", FILES_OF_RELEASES)


class _Form(NamedTuple):
    described: Pretrained | None = None
    text: str = ""
    files: Files = {}
    settings: object = None


_known: weakref.WeakKeyDictionary[nn.Module, _Form] = weakref.WeakKeyDictionary()
_handed_on: weakref.WeakKeyDictionary[nn.Module, _Form] = weakref.WeakKeyDictionary()


def save(walk: SaveWalk) -> None:
    has_processors = processors.save_files(walk)
    for key, view in () if walk.is_early else walk.names.views:
        if (model := view.unwrapped) is not None:
            own, earlier = _form_of(view), _handed_on.get(model, _Form())
            if text := own.text or earlier.text:
                walk.own(PRETRAINED, key, text)
            # The script's own tokenizer replaces one that came with the model, and none of that one's files may stay.
            if files := own.files or ({} if has_processors else earlier.files):
                processors.store(walk, key, files)


def attach(model: nn.Module, files: Files) -> None:
    """Have `files` saved beside `model`, as a trainer's tokenizer is."""
    if files and (inner := view_of(model).unwrapped) is not None:
        _handed_on[inner] = _handed_on.get(inner, _Form())._replace(files=files)


def exported_parameters(model: nn.Module) -> list[nn.Parameter]:
    """With PEFT's adapters, that includes frozen embeddings which have been resized."""
    described = _form_of(view := view_of(model)).described
    names = {name for each in (described.weights.values() if described else ()) for name, _ in each.values()}
    return [parameter for name, (_, parameter) in view.originals.items() if name in names]


def _form_of(view: ModuleView) -> _Form:
    model: Any = view.unwrapped
    if (settings := hub_forms.settings_of(model)) is None:
        return _Form()
    if model not in _known or _known[model].settings != settings:
        try:
            with warnings.catch_warnings(action="ignore"):
                described, files = hub_forms.describe(model, view)
            _known[model] = _Form(described, msgspec.json.encode(described).decode(), files, settings)
        except Exception as error:  # Whatever it is, the checkpoint matters more than the form of its export.
            log.warning(
                "An export of %s will have no config, and the model's own names: %r", type(model).__name__, error
            )
            _known[model] = _Form(settings=settings)
    return _known[model]


def restore(restorer: Restorer) -> None:
    """Neither is handed on to a model that has grown, since its config and its vocabulary are others."""
    source = restorer.source
    if restorer.tracker is None or not any(map(restorer.keys_from, _STARTS)):
        return
    restorer.take_all(FILES_OF_RELEASES)
    is_changed = bool(source.moved or restorer.terms.allow_missing.patterns)
    for key, views in () if restorer.terms.grow.patterns else restorer.models:
        is_described = f"{OWN_ITEM}/{PRETRAINED}/{key}" in source.entries
        if not is_described or len(views) != 1 or (model := views[0].unwrapped) is None:
            continue
        form = _Form()
        if not (is_changed or hub_forms.settings_of(model)):
            for described in notes.read(restorer, PRETRAINED, key, Pretrained)[:1]:
                form = _Form(described, msgspec.json.encode(described).decode())
        if restorer.terms.rank == 0 and FILES not in restorer.notes:  # The script has no processor of its own.
            for stored in files_beside(source, key)[0]:
                form = form._replace(files=form.files | restorer.read_now(ENTRY, stored, as_rank=0, to_cpu=True))
        if form.text or form.files:
            restorer.then(partial(_handed_on.__setitem__, model, form), Finishing.OBJECTS)


KIND = Kind(save_rest=save, restore_rest=restore)
