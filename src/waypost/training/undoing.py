"""Undoing what a script's code does to the state when that code has to run a second time.

A job that resumes inside an epoch runs the code at the epoch's top again. The small things that such code usually
changes are copied, and put back. A digest of the whole state then shows whether anything else has changed.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
import xxhash

from waypost.data import draws
from waypost.device import Device
from waypost.saving.device_digests import device_digests
from waypost.state import memory, schedulers
from waypost.state.capture import capture
from waypost.state.optimizer_view import groups_of, is_optimizer_like, options_of, parameters_of, put_option
from waypost.state.survey import Behind, find
from waypost.training.core import Core


def streams_of(core: Core) -> draws.Streams:
    """The global ones, and those of the state."""
    return draws.shared_streams(on_devices=True) | draws.own_streams(find(core.state, object))


class Undo:
    """Make it and call it on every rank."""

    def __init__(self, core: Core, load_again: Callable[[], None]) -> None:
        self._core, self._load_again = core, load_again
        self._digest, self._steps = self._digest_now(), list[Callable[[], object]]()
        state = core.state
        for each in (find(state, object) | Behind(state).objects).values():
            if is_optimizer_like(each):
                for group in groups_of(each):
                    self._steps.append(partial(_put_options, group, schedulers.plain_settings(options_of(group))))
                self._steps += [partial(setattr, one, "grad", one.grad) for one in parameters_of([each]) if one.is_leaf]
            elif scheduler := schedulers.as_scheduler(each):
                places, settings = schedulers.places_of(scheduler), schedulers.settings_of(scheduler)
                self._steps += [
                    partial(_put_options, places[at][0], {places[at][1]: settings[at]})
                    for at in places
                    if at in settings
                ]
        numbers = {name: value for name, value in state.items() if type(value) in (int, float, bool)}
        self._steps.append(partial(state.update, numbers))
        self._steps.append(partial(draws.give, streams := streams_of(core), draws.take(streams)))

    def __call__(self) -> None:
        self._put_back()
        with self._core.ranks.operation("resume()") as operation:
            has_changed = operation.agree(self._digest_now() != self._digest, any, types=(bool, bool))
        if has_changed:
            self._load_again()
        self._put_back()

    def _put_back(self) -> None:
        for step in self._steps:
            step()

    def _digest_now(self) -> bytes:
        core, digest = self._core, xxhash.xxh3_128()
        with draws.undrawn(draws.shared_streams()):
            captured = capture(core.state, core.ranks.job().members, rng=False, tracker=core.tracker)
        for key, text in captured.values.items():
            digest.update(key.encode() + text)
        on_devices = list[torch.Tensor]()
        for tensor in captured.tensors:
            if Device.of(tensor):
                on_devices.append(tensor)
            elif tensor.numel():
                is_as_it_lies = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
                digest.update(memory.bytes_of(tensor.detach() if is_as_it_lies else memory.raw_copy(tensor)))
        digest.update(b"".join(device_digests(on_devices) if on_devices else ()))
        return digest.digest()


def _put_options(owner: dict[str, object], options: dict[str, object]) -> None:
    now = schedulers.plain_settings({name: owner.get(name) for name in options})
    for name, value in options.items():
        if name not in now or now[name] != value:
            owner[name] = put_option(owner.get(name), copy.deepcopy(value), {})
