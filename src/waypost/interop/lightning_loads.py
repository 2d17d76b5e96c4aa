"""Which checkpoint a Lightning `ckpt_path` means, and that checkpoint as Lightning's dict."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch

from waypost.convert import lightning_files
from waypost.data.torch_loaders import is_called
from waypost.errors import CorruptError, NotFoundError
from waypost.format import sealed
from waypost.interop import lightning_limits, lightning_pruning, lightning_state, seams
from waypost.interop.framework_run import FoundCheckpoint, FrameworkRun, own_part
from waypost.loading.checkpoint import Checkpoint, checkpoints, newest_first, stored_of
from waypost.storage.locations import Location, StorageOptions

END_OF_FIT = "end of fit "
_Base: Any = object


class Loaded(NamedTuple):
    dumped: dict[str, Any]
    names: dict[str, int]
    place: dict[str, Any] | None


def read(
    location: Location, ckpt_path: str = "last", *, storage_options: StorageOptions | None = None
) -> dict[str, Any]:
    """The dict that Lightning's own file would hold, with whole tensors on the CPU. Needs no process group.

    `ckpt_path` is "last", "best", or a name such as a `ModelCheckpoint`'s `best_model_path`.
    """
    line = checkpoints(location, storage_options=storage_options)
    step = line[-1].step if line and ckpt_path == "last" else _step_named(os.fspath(ckpt_path), reversed(line))
    for checkpoint in line:
        if checkpoint.step == step:
            return lightning_files.from_items(checkpoint, optimizers=True)
    raise NotFoundError(f"{os.fspath(location)} has no checkpoint called {ckpt_path!r}.")


def as_file(
    location: Location, ckpt_path: str = "last", *, storage_options: StorageOptions | None = None
) -> io.BytesIO:
    """What `read` gives, as Lightning's file in memory, for `load_from_checkpoint`."""
    torch.save(read(location, ckpt_path, storage_options=storage_options), file := io.BytesIO())
    file.seek(0)
    return file


def _step_named(name: str, from_newest: Iterable[Checkpoint]) -> int | None:
    """By the names that the newest checkpoint knows: in full, or else by the file name alone."""
    for checkpoint in from_newest:
        with suppress(CorruptError):
            if not lightning_files.is_lightning(checkpoint):
                return None
            names: dict[str, int] = checkpoint.read("names", rank=0)
            alike = [step for each, step in names.items() if os.path.basename(each) == name]
            return names.get(name, names.get(os.path.realpath(name), max(alike, default=None)))
    return None


def ends_of_fits(names: dict[str, int]) -> dict[int, int]:
    """By its number, the last saved step of a call of `fit` after which another call has gone on in the same run."""
    return {int(name.removeprefix(END_OF_FIT)): step for name, step in names.items() if name.startswith(END_OF_FIT)}


def written_at(trainer: Any, path: Any) -> float:
    """The time of one of Lightning's own files, in seconds since the epoch; 0 if there is none."""
    with suppress(OSError, NotImplementedError):
        return float(trainer._lightning("callbacks.model_checkpoint.get_filesystem")(path).modified(path).timestamp())
    return 0.0


def saved_at(checkpoint: Checkpoint) -> float:
    return time.time() - sealed.seconds_since(stored_of(checkpoint).record().created)


def _keep_default_folder(callback: Any, stored: dict[str, Any]) -> None:
    """Each start has a new logger's folder, and a `ModelCheckpoint` forgets its best ones when its folder changes."""
    folders = getattr(callback, "dirpath", None), stored.get("dirpath")
    if all(each and os.path.basename(each) == "checkpoints" for each in folders):
        callback.dirpath = stored["dirpath"]


class ConnectorMixin(_Base):
    _is_overtaken = False

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        if ckpt_path is None and state_fn == "fit" and not lightning_limits.is_tuning(self.trainer):
            ckpt_path = (
                "last" if any(is_called(each, "OnExceptionCheckpoint") for each in self.trainer.callbacks) else None
            )
        if ckpt_path == "last":
            return ckpt_path  # Looked for once the ranks can agree.
        return super()._parse_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        """Only the call's own `ckpt_path` comes this way. The finders' files go straight to `resume_start`."""
        with seams.replaced(self, resume_start=self._resume_start):
            super()._restore_modules_and_callbacks(checkpoint_path, weights_only)

    def _resume_start(self, path: Any = None, weights_only: bool | None = None) -> None:
        trainer = self.trainer
        saves = trainer._waypost
        fitting, found = trainer.state.fn == "fit", self._find(path) if saves.run else None
        if found is None:
            path = self._last_file() if path == "last" else path
            super().resume_start(path, weights_only)
            if path and fitting and saves.run:
                saves.has_loaded_a_file = True
                lightning_limits.tell(trainer, f"{path} is Lightning's own file, so the resume is not exact.")
            return
        self._loaded_checkpoint, self._ckpt_path = found.result.dumped, found.checkpoint.url
        if fitting:
            if is_called(trainer.precision_plugin, "DoublePrecision"):  # Lightning converts only after the load.
                trainer.precision_plugin.convert_module(trainer.lightning_module)
            for callback in trainer.checkpoint_callbacks if found.is_ours else ():
                _keep_default_folder(callback, self._loaded_checkpoint.get("callbacks", {}).get(callback.state_key, {}))
            saves.take(found._replace(result=found.result._replace(dumped={})))

    def _last_file(self) -> Any:
        return super()._parse_ckpt_path(self.trainer.state.fn, "last", True, True)

    def _find(self, path: Any) -> FoundCheckpoint | None:
        """None leaves the load to Lightning."""
        trainer = self.trainer
        saves = trainer._waypost
        run: FrameworkRun = saves.run
        fitting = trainer.state.fn == "fit"
        if fitting and saves.is_used(trainer) and saves.may_be_behind and run.resumes_unasked():
            if found := self._newest():
                return found
        elif path == "last":
            first_file = run.ranks.from_first("resume()", self._last_file_if_any, str)
            return None if first_file and self._is_newer_than_the_run(first_file) else self._newest()
        if not path or path == "last":
            return None
        path = os.fspath(path)
        if fitting and run.ranks.from_first("resume()", partial(self._is_newest_file, path), bool):
            return None if self._is_newer_than_the_run(path) else self._newest()
        step, is_ours = run.ranks.from_first("resume()", partial(self._look_up, path), tuple[int | None, bool])
        return run.read_newest(self._read, path=path if step is None else None, step=step) if is_ours else None

    def _newest(self) -> FoundCheckpoint | None:
        """A later call of `fit` may have gone on in the run. This call then ends where it ended before."""
        trainer = self.trainer
        saves, fitting = trainer._waypost, trainer.state.fn == "fit"
        found: FoundCheckpoint | None = saves.run.read_newest(partial(self._read, must_resume=fitting))
        ends = ends_of_fits(found.result.names) if found and fitting else {}
        if not (found and (number := min((each for each in ends if each >= saves.fit_number), default=0))):
            return found
        epochs = found.result.dumped["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
        if not (saves.run.must_resume or 0 <= trainer.max_epochs <= epochs or 0 <= trainer.max_steps <= ends[number]):
            return found
        if number > saves.fit_number:
            self._is_overtaken = True
            text = f"Call {saves.fit_number} of fit() ends with the state of call {number}, since its own is not kept."
            lightning_limits.tell(trainer, text)
        return saves.run.read_newest(self._read, step=ends[number])  # type: ignore[no-any-return]

    def restore_loops(self) -> None:
        """Lightning refuses a checkpoint from beyond `max_epochs`."""
        is_overtaken, self._is_overtaken = self._is_overtaken, False
        with seams.replaced(self.trainer.fit_loop, **({"max_epochs": -1} if is_overtaken else {})):
            super().restore_loops()

    def _from_newest(self) -> Iterator[Checkpoint]:
        run = self.trainer._waypost.run
        return newest_first(run.url, run.storage_options)

    def _last_file_if_any(self) -> str:
        """Without the warning that Lightning gives where there is none."""
        trainer = self.trainer
        finders = [each for each in trainer.checkpoint_callbacks if is_called(each, "ModelCheckpoint")]
        files = [path for each in finders for path in each._find_last_checkpoints(trainer)]
        return str(max(files, key=partial(written_at, trainer), default=""))

    def _is_newer_than_the_run(self, path: str) -> bool:
        """As when the stock trainer has gone on from the run's last file."""

        def is_newer() -> bool:
            with suppress(CorruptError):
                newest = next(self._from_newest(), None)
                return newest is not None and written_at(self.trainer, path) > saved_at(newest)
            return False

        run: FrameworkRun = self.trainer._waypost.run
        self.trainer._waypost.is_file_newer = found = run.ranks.from_first("resume()", is_newer, bool)
        return found

    def _is_newest_file(self, path: str) -> bool:
        """Whether it is the last file that this run wrote. A script that resumes from that file means to go on."""
        if not written_at(self.trainer, path) or (newest := next(self._from_newest(), None)) is None:
            return False
        with suppress(CorruptError):
            names: dict[str, int] = newest.read("names", rank=0) if lightning_files.is_lightning(newest) else {}
            return names.get(path, names.get(os.path.realpath(path), -1)) == max(names.values(), default=0)
        return False

    def _look_up(self, path: str) -> tuple[int | None, bool]:
        may_be_a_file = self.trainer._waypost.options.files and path.endswith(".ckpt")
        if os.path.isfile(path) or (may_be_a_file and written_at(self.trainer, path)):
            return None, False
        step = _step_named(path, self._from_newest())
        is_file_url = "://" in path and path.endswith(".ckpt")
        return step, step is not None or (not is_file_url and self.trainer._waypost.run.recognises(path))

    def _read(self, checkpoint: Checkpoint, *, must_resume: bool = False) -> Loaded | None:
        trainer, entries = self.trainer, stored_of(checkpoint).record().entries
        if must_resume and "optim" not in entries and "names" in entries:
            return None
        optimizers = "optim" in entries and trainer.state.fn == "fit"
        if not lightning_state.is_sharded(trainer):
            dumped = lightning_files.from_items(checkpoint, optimizers=optimizers)
        else:
            timeout = timedelta(seconds=trainer._waypost.run.ranks.timeout_s)
            wanted = trainer.optimizers if optimizers else []
            dumped = lightning_state.load_sharded(checkpoint, trainer, wanted, timeout)
        place = None
        if "place" in entries and trainer.state.fn == "fit":
            place = own_part(checkpoint, "place", trainer.global_rank, trainer.world_size)[0]
            lightning_pruning.without_masks(dumped.get("state_dict", {}), place.get("pruning", {}))
        return Loaded(dumped, checkpoint.read("names", rank=0), place)

    def load_again(self, checkpoint: Checkpoint) -> None:
        """All but the loops' progress."""
        loaded = self._read(checkpoint)
        assert loaded is not None
        with seams.replaced(self, _loaded_checkpoint=loaded.dumped):
            self.restore_model()
            self.restore_datamodule()
            self.restore_callbacks()
            self.restore_precision_plugin_state()
            self.restore_optimizers_and_schedulers()
