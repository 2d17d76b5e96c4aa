"""Choosing what a Transformers `Trainer` goes on from, and loading it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from waypost.api import load_from
from waypost.data import draws
from waypost.errors import MismatchError
from waypost.format.keys import unescape
from waypost.interop import seams, transformers_folders
from waypost.interop.framework_run import FoundCheckpoint, own_part
from waypost.interop.transformers_saves import Saves
from waypost.loading.checkpoint import Checkpoint, newest_first, stored_of
from waypost.loading.load import LoadOptions
from waypost.run.damage import verify
from waypost.state.findings import Globs
from waypost.state.folder_files import write_files
from waypost.storage.locations import split_location

with seams.importing("transformers"):
    from transformers import trainer as trainer_module
    from transformers.trainer import Trainer
    from transformers.trainer_callback import TrainerState

log = logging.getLogger("waypost")

_OPTIONAL = ("optim", "sched", "scaler", "trained_beside")
_OF_THE_FIRST_RANK = ("trainer_state", "best_step", "asked_steps", "folder")
READ_APART = (*_OF_THE_FIRST_RANK, "epoch", "place", "carried", "beside", *_OPTIONAL)
_REMEDY = "Call train(resume_from_checkpoint=True)"


class Resume:
    def __init__(self, saves: Saves, scratch: Path) -> None:
        self._saves, self._trainer, self._run, self._scratch = saves, saves.trainer, saves.run, scratch
        self.found: FoundCheckpoint | None = None
        self._may_start_over = False
        self._rngs: draws.Draws | None = None

    def hooks(self) -> dict[str, Callable[..., Any]]:
        return {
            "_load_from_checkpoint": self._load_from_checkpoint,
            "_load_optimizer_and_scheduler": self._load,
            "_load_rng_state": self._load_rng_state,
        }

    def find(self, wanted: str | bool | None, *, starts_over: bool, must_resume: bool) -> str | None:
        """The folder from which the Trainer is to resume, which is a scratch folder for a checkpoint of Waypost's."""
        run, path = self._run, wanted if isinstance(wanted, str) else None
        own_step, is_newest = run.ranks.from_first("resume()", partial(self._place_of, path), tuple[int | None, bool])
        wants_newest = wanted is True or is_newest
        self._may_start_over = starts_over or own_step is not None
        if wants_newest or must_resume or (not starts_over and run.must_resume):
            self.found = self._newest()
        elif own_step is not None and self._saves.writes_folders:
            if run.ranks.from_first("resume()", partial(self._has_step, own_step), bool):
                self.found = run.read_newest(self._read, step=own_step)
        elif not starts_over and run.resumes_unasked():
            self.found = self._newest()
        if wants_newest:
            path = run.ranks.from_first("resume()", self._stock_folder_ahead, str | None)
            if path:
                self.found, self._may_start_over = None, True
        elif not self.found and path and run.ranks.from_first("resume()", partial(run.recognises, path), bool):
            self.found = run.read_newest(self._read, path=path)
        return path if self.found is None else self._lay_out(self.found)

    def _place_of(self, path: str | None) -> tuple[int | None, bool]:
        """For one of the Trainer's folders in its `output_dir`: the step, and whether it is the newest there."""
        folders = transformers_folders.by_step(self._saves.output_dir) if path else {}
        step = next((step for step, each in folders.items() if each.resolve() == Path(path or "").resolve()), None)
        return step, step is not None and step == max(folders)

    def _has_step(self, step: int) -> bool:
        return any(newest_first(self._run.url, self._run.storage_options, step))

    def _stock_folder_ahead(self) -> str | None:
        """The Trainer's newest folder, if the stock Trainer has trained beyond the run, or if the run is empty."""
        if (folder := transformers_folders.newest(self._saves.output_dir)) is None:
            return None
        if self.found is None:
            return str(folder)
        is_ahead = (transformers_folders.step_of(folder) or 0) > self.found.checkpoint.step
        return str(folder) if is_ahead and not transformers_folders.is_of_a_job_with_waypost(folder) else None

    def _newest(self) -> FoundCheckpoint | None:
        if self._saves.is_weights_only and (found := self._run.read_newest(partial(self._read, must_go_on=True))):
            return found
        return self._run.read_newest(self._read)

    def _read(self, checkpoint: Checkpoint, *, must_go_on: bool = False) -> dict[str, Any] | None:
        stored, rank, ranks = stored_of(checkpoint), self._trainer.args.process_index, self._trainer.args.world_size
        entries = stored.record().entries
        if "trainer_state" not in entries:
            raise MismatchError(
                f"{checkpoint.url} was not saved by a Transformers Trainer. For its weights, use waypost.load."
            )
        items = {name: checkpoint.read(name, rank=0) for name in entries.keys() & set(_OF_THE_FIRST_RANK)}
        if must_go_on and "optim" not in entries and checkpoint.step < items["trainer_state"]["max_steps"]:
            return None
        # The Trainer acts on its state before there is an optimizer to load, and cannot fall back after that.
        verify(stored, only={file.path for file in stored.record().files[rank::ranks]})
        items["stored"] = entries.keys() & set(_OPTIONAL)
        items["beside"] = {unescape(key.split("/")[1]) for key in entries if key.startswith("beside/")}
        if "folder" in entries:
            with suppress(LookupError):  # Only other ranks have written files.
                items["folder"] |= own_part(checkpoint, "folder", rank, ranks)[0]
        return items | {
            name: own_part(checkpoint, name, rank, ranks)[0] for name in entries.keys() & {"place", "carried"}
        }

    def _lay_out(self, found: FoundCheckpoint) -> str:
        saves, items, checkpoint = self._saves, found.result, found.checkpoint
        fields = items["trainer_state"]
        if found.is_ours:
            line = newest_first(self._run.url, self._run.storage_options)
            saves.asked_steps = items["asked_steps"] if "asked_steps" in items else sorted(each.step for each in line)
        if (best_step := items["best_step"]) is not None:
            saves.best_step, named = best_step, fields["best_model_checkpoint"]
            if not (found.is_ours and (best_step == checkpoint.step or saves.find_best(self._run.url))):
                # The best is in the run that this one came from.
                places = filter(None, (None if found.is_ours else split_location(checkpoint.url)[0], named))
                saves.best = next(filter(None, map(saves.find_best, places)), None)
            if not (named and transformers_folders.step_of(Path(named)) == best_step and Path(named).is_dir()):
                fields["best_model_checkpoint"] = None
        if (
            "optim" not in items["stored"]
            and checkpoint.step < fields["max_steps"]
            and not self._trainer.args.process_index
        ):
            log.warning("%s has only weights, so the optimizer starts anew, as in the stock Trainer.", checkpoint.url)
        folder = self._scratch / f"checkpoint-{checkpoint.step}"
        folder.mkdir()
        write_files(folder, items.get("folder", {}))
        TrainerState(**fields).save_to_json(str(folder / transformers_folders.STATE_NAME))
        return str(folder)

    def start(self) -> None:
        """For a job that has found no checkpoint of Waypost's."""
        self._run.live.update(self._saves.live_items())
        self._run.begin(None, _REMEDY, may_start_over=self._may_start_over)

    def without_deepspeeds_load(self) -> AbstractContextManager[None]:
        skipping = seams.replaced(trainer_module, deepspeed_load_checkpoint=lambda *_, **__: None)
        return skipping if self.found else nullcontext()

    def _load_from_checkpoint(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The weights come with the optimizer. A subclass may still look for files of its own."""
        kind = type(self._trainer)
        if self.found is None or not args or not str(args[0]).startswith(str(self._scratch)):
            return stock(*args, **kwargs)
        # One that writes the weights in a form of its own, as sentence-transformers does, fails to find them here.
        has_own_form = any(getattr(kind, name) is not getattr(Trainer, name) for name in ("_save", "save_model"))
        with seams.skipped(Trainer, "_load_from_checkpoint"), suppress(*[Exception] * has_own_form):
            return stock(*args, **kwargs)

    def _load(self, stock: Callable[..., None], checkpoint: str | None) -> None:
        if (found := self.found) is None:
            return stock(checkpoint)
        run, items, stored = self._run, self._saves.live_items(), found.result["stored"]
        run.live.update({name: item for name, item in items.items() if name == "model" or name in stored})
        before = draws.take(_streams())
        run.begin(found, _REMEDY, may_start_over=self._may_start_over)
        run.live.update(items)
        # The Trainer wants its RNGs back only when it is about to train.
        self._rngs = draws.take(_streams()) if "optim" in stored else None
        draws.give(_streams(), before)
        self._saves.name_best()
        with seams.skipped(Trainer, "_load_optimizer_and_scheduler"):
            return stock(checkpoint)

    def load_extras(self, *, is_resized: bool) -> None:
        """Once the callbacks have set themselves up, so that what was stored wins."""
        if (found := self.found) is None:
            return
        extras, items = self._saves.extras, found.result
        extras.load(items.get("carried", {}), items["trainer_state"]["stateful_callbacks"], is_resized=is_resized)
        if modules := extras.companions.to_load(items["beside"]):
            options = LoadOptions(allow_extra=Globs("*", name="allow_extra"))
            with draws.undrawn(_streams()):
                load_from(found.checkpoint, {"beside": modules}, options, self._run.ranks, self._run.storage_options)

    def _load_rng_state(self, stock: Callable[..., None], checkpoint: str | None) -> None:
        with seams.skipped(Trainer, "_load_rng_state") if self.found else nullcontext():
            stock(checkpoint)
        self.give_rngs_back()

    def give_rngs_back(self) -> None:
        draws.give(_streams(), self._rngs)
        self._rngs = None


def _streams() -> draws.Streams:
    return draws.shared_streams(on_devices=True)
