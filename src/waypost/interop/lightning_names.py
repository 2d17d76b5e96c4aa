"""The paths that Lightning's `ModelCheckpoint`s save to, as names of the steps of a run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from waypost.interop import lightning_callbacks, lightning_loads, seams

_MOST_ENDS = 2


class Names:
    """Of one trainer."""

    def __init__(self) -> None:
        self.steps: dict[str, int] = {}
        self.with_files: set[str] = set()
        """The names that Lightning has written a file for. The run need not keep their steps."""
        self.asked: dict[str, bool] = {}
        """The names that wait for a save, each with whether only the weights are wanted."""
        self._lost_between = 0.0, 0.0
        self.writes_files = False

    def watch(self, trainer: Any, patches: ExitStack, await_commit: Callable[[], None], *, files: bool) -> None:
        """A logger that uploads checkpoints needs files, and so may a subclass that does more at a save."""
        files = files or any(getattr(each, "_log_model", False) for each in trainer.loggers)
        stock = trainer._lightning("callbacks.ModelCheckpoint")
        self.asked, self.writes_files = {}, files
        for each in lightning_callbacks.of_kind(trainer, "ModelCheckpoint"):
            has_files = files or type(each)._save_checkpoint is not stock._save_checkpoint
            patch = seams.replaced(
                each,
                _save_checkpoint=partial(self._ask, each._save_checkpoint, has_files, await_commit),
                _remove_checkpoint=partial(self._forget, each._remove_checkpoint, has_files),
                file_exists=partial(self._exists, each.file_exists, has_files),
                # A second name costs nothing, so "link" needs no link.
                save_last=each.save_last if has_files else bool(each.save_last),
            )
            patches.enter_context(patch)

    def resumed(self, steps: dict[str, int], with_files: list[str], *, lost_since: float | None) -> None:
        """The files that have been written since `lost_since` are of steps that this job will make again."""
        self.steps, self.with_files = {name: step for name, step in steps.items() if name != "best"}, set(with_files)
        self._lost_between = (0.0, 0.0) if lost_since is None else (lost_since, time.time())

    def note_end_of_fit(self, number: int, step: int) -> None:
        """A restarted script makes that call again. A script that calls `fit` in a loop must not fill the disk."""
        if number > max(ends := lightning_loads.ends_of_fits(self.steps), default=0):
            self.steps[f"{lightning_loads.END_OF_FIT}{number}"] = step
            for old in sorted(ends)[: 1 - _MOST_ENDS]:
                del self.steps[f"{lightning_loads.END_OF_FIT}{old}"]

    def wanted_steps(self) -> set[int]:
        return {step for name, step in self.steps.items() if name not in self.with_files}

    def stored(self, trainer: Any) -> dict[str, int]:
        best = self.steps.get(getattr(trainer.checkpoint_callback, "best_model_path", ""))
        return self.steps | ({} if best is None else {"best": best})

    def give_up(self, asked: dict[str, bool]) -> dict[str, bool]:
        """These names will get no save. Returns those that have no file either."""
        for name in asked.keys() - self.with_files:
            self.steps.pop(name, None)
        return {name: each for name, each in asked.items() if name not in self.with_files}

    def _ask(
        self,
        original: Callable[..., None],
        has_files: bool,
        await_commit: Callable[[], None],
        trainer: Any,
        filepath: str,
    ) -> None:
        write = trainer.save_checkpoint

        def note(filepath: str, weights_only: bool | None = None, *more: Any, **named: Any) -> None:
            self.steps[name := os.fspath(filepath)] = trainer.global_step
            self.asked[name] = bool(weights_only) and not has_files  # A restart must know of the file.
            if has_files:
                self.with_files.add(name)
                await_commit()  # A restart tells by their times whether a file came before or after a checkpoint.
                write(filepath, weights_only, *more, **named)

        with seams.replaced(trainer, save_checkpoint=note):
            original(trainer, filepath)

    def _forget(self, original: Callable[..., None], has_files: bool, trainer: Any, filepath: str) -> None:
        name = os.fspath(filepath)
        # A name that the run does not know is a file from before the job moved to Waypost.
        if self.steps.pop(name, None) is None or has_files or name in self.with_files:
            original(trainer, filepath)
        self.with_files.discard(name)

    def _exists(self, original: Callable[..., bool], has_files: bool, filepath: str, trainer: Any) -> bool:
        if os.fspath(filepath) in self.steps and not has_files:
            return True
        if not original(filepath, trainer):
            return False
        since, until = self._lost_between
        return not (until and trainer.strategy.broadcast(since < lightning_loads.written_at(trainer, filepath) < until))
