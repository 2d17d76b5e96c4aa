"""What a Lightning `Trainer` needs to save into a Waypost run, whichever of Lightning's two packages it is from."""

from __future__ import annotations

import importlib
import inspect
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import cache, wraps
from typing import Any

from waypost.events import Event
from waypost.format.config import as_plain
from waypost.interop import adopting, lightning_limits, seams
from waypost.interop.framework_run import Settings, place_call
from waypost.interop.lightning_loads import ConnectorMixin
from waypost.interop.lightning_locations import default_location
from waypost.interop.lightning_saves import LightningOptions, SavesMixin
from waypost.recovery.tier.settings import Local
from waypost.run.retention import Keep
from waypost.saving.schedule import DEFAULT_EVERY
from waypost.storage.locations import Location
from waypost.training.guard import Guard

_SEAMS: dict[str, dict[str, tuple[str, ...]]] = {
    "trainer.connectors.checkpoint_connector._CheckpointConnector": {
        "_parse_ckpt_path": ("state_fn", "ckpt_path", "model_provided", "model_connected"),
        "_restore_modules_and_callbacks": ("checkpoint_path", "weights_only"),
        "dump_checkpoint": ("weights_only",),
        "resume_start": ("checkpoint_path", "weights_only"),
    },
    "callbacks.ModelCheckpoint": {
        "_remove_checkpoint": ("trainer", "filepath"),
        "_save_checkpoint": ("trainer", "filepath"),
        "file_exists": ("filepath", "trainer"),
    },
    "loops._FitLoop": dict.fromkeys(
        ("_load_combined_loader_states", "on_advance_end", "on_advance_start", "on_iteration_done", "setup_data"), ()
    ),
    "loops._TrainingEpochLoop": {
        "_should_accumulate": (),
        "on_advance_end": ("data_fetcher",),
        "on_run_start": ("data_fetcher",),
        "reset": (),
    },
    "trainer.trainer.Trainer": {"_run_sanity_check": ()},
}
_Base: Any = object


class TrainerMixin(_Base):
    _package_name: str

    def __init__(
        self,
        *,
        location: Location | None = None,
        files: bool | None = None,
        every: int | str | timedelta | None = DEFAULT_EVERY,
        keep: Keep | None = None,
        local: Local | None = None,
        guard: Guard | None = None,
        on_event: Callable[[Event], Any] | None = None,
        stop_on: int | str | signal.Signals | list[int | str] | tuple[int | str, ...] | None = None,
        allow_missing: str | list[str] | tuple[str, ...] = (),
        prefix_strategy: Callable[[int], str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        timeout: str | timedelta = "10m",
        config: Any = None,
        **kwargs: Any,
    ) -> None:
        """Takes Lightning's own arguments too.

        Args:
            location: The run's folder or bucket. By default, a folder under `waypost_runs` in `default_root_dir`.
            files: Whether each `ModelCheckpoint` also writes Lightning's own files. By default, without a `location`.
            every: How often to save besides the `ModelCheckpoint`s: a number of steps, or a duration.
            keep: The checkpoints to keep besides those that a `ModelCheckpoint` wants.
            local: The node-local tier.
            guard: Watches the loss and the logged metrics for spikes.
            on_event: Is called with each of the run's events.
            stop_on: The signals on which to save and exit. By default, SIGTERM.
            allow_missing: Keys that a checkpoint may lack.
            prefix_strategy: Spreads the shards over a bucket's prefixes.
            storage_options: The bucket's settings.
            timeout: How long a rank waits for the others.
            config: Is recorded with the run, beside the trainer's arguments and the hyperparameters.
        """
        settings = Settings.take_from(dict(locals()))
        for path, methods in _SEAMS.items():
            seams.check(self._package_name.partition(".")[0], self._lightning(path), methods)
        stock = self._lightning("trainer.trainer.Trainer")
        if type(self).__name__ == stock.__name__:  # Lightning reads PL_TRAINER_* by the signature, which is now ours.
            kwargs = vars(self._lightning("utilities.argparse._parse_env_variables")(stock)) | kwargs
        declared = inspect.signature(stock.__init__).parameters.values()
        arguments = as_plain({each.name: each.default for each in declared if each.kind is each.KEYWORD_ONLY} | kwargs)
        super().__init__(**kwargs)
        base = default_location(self) if location is None else location
        options = LightningOptions(
            base, settings, arguments, location is None if files is None else files, location is None
        )
        self._waypost = _mixed(self._package_name, SavesMixin, "callbacks.Checkpoint")(options)
        if why := lightning_limits.why_not_taken_over(self, base if location is None else None):
            lightning_limits.warn_left_to_lightning(self, why)
            return
        settings.check(base)
        connector = "trainer.connectors.checkpoint_connector._CheckpointConnector"
        self._checkpoint_connector = _mixed(self._package_name, ConnectorMixin, connector)(self)
        self.callbacks.append(self._waypost)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_package_name" in vars(cls):
            stock = cls._lightning("trainer.trainer.Trainer").fit

            @wraps(stock)  # LightningCLI reads its signature.
            def fit(self: TrainerMixin, *args: Any, **kwargs: Any) -> None:
                ckpt_path = inspect.signature(stock).bind(self, *args, **kwargs).arguments.get("ckpt_path")
                with self._in_its_run(ckpt_path or self.ckpt_path) if self._first_of_ours() is cls else nullcontext():
                    super(cls, self).fit(*args, **kwargs)

            cls.fit = fit

    @contextmanager
    def _in_its_run(self, ckpt_path: Any) -> Iterator[None]:
        """The run is chosen here, since a launcher may start new processes for each call of `fit`."""
        saves = getattr(self, "_waypost", None)
        with ExitStack() as stack:
            if saves is not None and saves in self.callbacks and not lightning_limits.is_tuning(self):
                if not saves.fit_number:
                    options = saves.options
                    # An adopted script goes on from its own files, and a file may as well be another run's.
                    asks = bool(ckpt_path) and not (options.is_adopted or os.path.isfile(ckpt_path))
                    saves.location, ended = place_call(options.location, options.settings, asks_to_resume=asks)
                    stack.callback(ended)
                    if options.is_announced:
                        adopting.announce(self, os.fspath(saves.location))
                stack.enter_context(saves.counting_a_fit())
            yield

    @classmethod
    def _first_of_ours(cls) -> type:
        """Under `waypost adopt`, a script's own Waypost `Trainer` has the adopted class behind it."""
        return next(each for each in cls.__mro__ if "_package_name" in vars(each))

    @classmethod
    def _lightning(cls, path: str) -> Any:
        return _look_up(cls._package_name, path)

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return [each for each in super().checkpoint_callbacks if not isinstance(each, SavesMixin)]


def _look_up(package: str, path: str) -> Any:
    module, _, name = f"{package}.{path}".rpartition(".")
    with seams.importing(package.partition(".")[0]):
        if (found := getattr(importlib.import_module(module), name, None)) is None:
            raise ImportError(f"{module}.{name} is gone")
    return found


@cache
def _mixed(package: str, mixin: type, base: str) -> type:
    def reduce(self: object, _: int) -> tuple[Any, ...]:
        return _blank, (package, mixin, base), self.__getstate__()

    name = f"Waypost{mixin.__name__.removesuffix('Mixin')}"
    return type(name, (mixin, _look_up(package, base)), {"__reduce_ex__": reduce, "__module__": mixin.__module__})


def _blank(package: str, mixin: type, base: str) -> Any:
    return object.__new__(_mixed(package, mixin, base))
