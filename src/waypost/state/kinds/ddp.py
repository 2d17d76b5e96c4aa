"""What `DistributedDataParallel` learns as it trains.

After its first backward, it regroups the gradients into other buckets. The place of a number in its bucket decides in
which order the ranks' terms are added, and from three terms on that changes the rounding. A communication hook sees
whole buckets, on any number of ranks, and keeps its state by bucket. So a resumed DDP must begin with the buckets that
it had.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from waypost.errors import MismatchError
from waypost.format.keys import OWN_ITEM
from waypost.format.values import ENTRY
from waypost.run.reader import holders
from waypost.state import ddp_hooks, torch_ddp, torch_features, torch_fsdp, torch_private
from waypost.state.kinds.kind import Kind
from waypost.state.manifest import Captured, Copies
from waypost.state.module_view import ModuleView
from waypost.state.optimizer_view import groups_of
from waypost.state.phases import Finishing
from waypost.state.restorer import Restorer
from waypost.state.save_walk import SaveWalk

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_awaited: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
"""What was loaded for modules that the script has yet to wrap."""
_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
"""Those that are settled."""
_seen_ready: weakref.WeakKeyDictionary[Any, dict[int, None]] = weakref.WeakKeyDictionary()
"""For a static graph that was resumed before it had learned its order: the parameters, as their gradients came."""
_stepped_apart: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those under which an optimizer has stepped with gradients that were not averaged, as in local SGD."""
_AVERAGING_HOOKS = tuple(
    f"torch.distributed.algorithms.ddp_comm_hooks.{name}" for name in ("default_hooks", "powerSGD_hook")
)


@cache
def watch_for_wrappers() -> None:
    """Many scripts put only `ddp.module` in their state, and nothing leads from there to its wrapper."""
    kinds = [DistributedDataParallel, *DistributedDataParallel.__subclasses__()]
    _wrappers.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def _note_wrapper(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and module is not None:
        _wrappers.add(parent)
        for loaded in [each for each in _awaited if each is module or _begin_alike(each, module)]:
            _put(parent, _awaited.pop(loaded))  # The constructor undoes `syncs_buffers`, having synced them anyway.


def _begin_alike(one: nn.Module, other: nn.Module) -> bool:
    first = next(one.parameters(), None)
    return first is not None and first is next(other.parameters(), None)


def wrapped(view: ModuleView) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each submodule with its prefix, and its wrapper or None.

    A wrapper around more than the view, such as its compiled form or a model that it is the first part of, counts too.
    """
    watch_for_wrappers()
    around = {id(each.module): each for each in list(_wrappers) if torch_ddp.has_reducer(each)}
    inside = {id(module) for _, module in view.submodules}
    wider = [each for at, each in around.items() if at not in inside and _begin_alike(view.module, each.module)]
    for prefix, module in view.submodules:
        if isinstance(module, DistributedDataParallel):
            around[id(module.module)] = module if torch_ddp.has_reducer(module) else None
        else:
            yield prefix, module, around.get(id(module), wider[0] if wider and not prefix else None)


def note_settings(_: object) -> None:
    watch_for_wrappers()
    for ddp in filter(torch_ddp.has_reducer, list(_wrappers)):
        ddp_hooks.note_settings(ddp)


def _minds_buckets(ddp: Any) -> bool:
    """Where gradients are views of the buckets, their alignment decides how a GPU adds up their norm."""
    return ddp.process_group.size() > 2 or ddp.gradient_as_bucket_view or bool(torch_ddp.hooks(ddp))


def _order(ddp: Any) -> list[int] | None:
    if _seen_ready.get(ddp):
        _orders[ddp] = list(_seen_ready.pop(ddp) | dict.fromkeys(range(len(torch_ddp.reduced_parameters(ddp)))))
    if ddp in _orders or not _minds_buckets(ddp) or (ddp.find_unused_parameters and not ddp.static_graph):
        return _orders.get(ddp)
    order = torch_ddp.bucket_order(ddp)
    if order and torch_ddp.has_regrouped(ddp):
        _orders[ddp] = order
    return order


def save(walk: SaveWalk) -> None:
    for key, view in walk.names.views + walk.behind.views:
        _save(walk, key, view)


def _save(walk: SaveWalk, key: str, view: ModuleView) -> None:
    watch_for_wrappers()
    if not (_wrappers or view.instances(DistributedDataParallel)):
        return
    for prefix, _, ddp in wrapped(view):
        if ddp is None or (not _minds_buckets(ddp) and ddp.require_forward_param_sync):
            continue
        try:
            ranks = dist.get_process_group_ranks(ddp.process_group)
        except (ValueError, KeyError):  # The wrapper is left from a group that has been destroyed.
            continue
        torch_ddp.require_buckets(ddp)
        order = _order(ddp)
        gradients = [p.grad for p in ddp.parameters() if p.grad is not None] if ddp.gradient_as_bucket_view else []
        saved = {
            "rank": dist.get_rank(),
            "first": ranks[0],
            "size": len(ranks),
            "order": order,
            # A static graph learns its order only in its second backward.
            "learns_next": bool(ddp.static_graph and order is None and torch_ddp.has_stepped(ddp)),
            # DDP divides a view of a bucket by the number of ranks, and multiplies any other gradient by its inverse.
            "has_views": any(map(torch_private.is_view, gradients)) or bool(gradients and order and ddp not in _orders),
            # After a forward without gradients or without a sync, the next one leaves each rank its own buffers.
            "syncs_buffers": ddp.require_forward_param_sync,
        }
        walk.own("ddp", f"{key}/{view.name(prefix + 'buckets')}", saved)
        if hook := ddp_hooks.saved_form(ddp):
            walk.own("hooks", f"{key}/{view.name(prefix + 'comm_hook')}", {"rank": dist.get_rank(), **hook})


def optimizer_stepped(optimizer: Any) -> None:
    for ddp in list(_wrappers) if _wrappers else ():
        if not getattr(ddp, "require_forward_param_sync", True) and ddp not in _stepped_apart:
            held = {id(parameter) for group in groups_of(optimizer) for parameter in group["params"]}
            if any(id(parameter) in held for parameter in ddp.parameters()):
                _stepped_apart.add(ddp)


def note_copies(walk: SaveWalk, captured: Captured) -> None:
    if len(walk.members) > 1 and not walk.is_early:
        captured.copies = _copies([view for _, view in walk.names.views + walk.behind.views])


def _copies(views: Sequence[ModuleView]) -> list[Copies]:
    """What DDP and HSDP keep equal. Buffers are not among it, nor is anything under a method that lets ranks drift."""
    wrappers = {*_wrappers, *(each for view in views for _, each in view.instances(DistributedDataParallel))}
    held: dict[Any, list[Any]] = {}
    for ddp in wrappers:
        is_synced = torch_ddp.has_reducer(ddp) and ddp not in _stepped_apart
        if is_synced and all(_averages(hook) for hook, _ in torch_ddp.hooks(ddp)):
            held.setdefault(ddp.process_group, []).extend(torch_ddp.managed_parameters(ddp))
    for _, module in (pair for view in views for pair in view.instances(torch_features.FSDP)):
        for group, parameters in torch_fsdp.replicated(module):
            held.setdefault(group, []).extend(parameters)
    found = []
    for group, parameters in held.items():
        with suppress(ValueError, KeyError, RuntimeError):  # The group has been destroyed.
            if len(ranks := tuple(dist.get_process_group_ranks(group))) > 1:
                found.append(
                    Copies(ranks, set(map(torch.Tensor.data_ptr, torch_private.local_tensors(parameters))) - {0})
                )
    return found


def _averages(hook: Any) -> bool:
    """Of any other hook, nothing says that it gives all ranks the same gradient."""
    is_wrapper = "<locals>" in getattr(hook, "__qualname__", "")
    return getattr(hook, "__module__", None) in _AVERAGING_HOOKS and not is_wrapper


def restore(restorer: Restorer) -> None:
    for key, view in () if restorer.terms.weights_only else restorer.names.views + restorer.behind.views:
        _restore(restorer, key, view)


def _restore(restorer: Restorer, key: str, view: ModuleView) -> None:
    start = f"{OWN_ITEM}/ddp/{key}"
    if not restorer.keys_at(start):
        return
    for prefix, module, ddp in wrapped(view):
        stored, name = f"{start}/{view.name(prefix + 'buckets')}", f"{key}/{view.name(prefix + 'comm_hook')}"
        if stored not in restorer.source.entries:
            continue
        hook = f"{OWN_ITEM}/hooks/{name}"
        allowed = restorer.terms.allow_extra  # A pattern for the whole item does not mean its hook.
        has_hook = hook in restorer.source.entries and (allowed.covers(key) or not allowed.covers(name))
        if restorer.same_world:
            saved = _as_saved(restorer, stored, hook if has_hook else None)
        else:
            saved = _resized(restorer, stored, hook) if has_hook else None
        if saved is None:
            continue
        saved["name"] = name
        if ddp:
            torch_ddp.require_buckets(ddp)
            if saved["hook"] and ddp_hooks.has_other_buckets(ddp, saved["hook"]):
                restorer.findings.problems.append(_other_buckets(name))
        restorer.then(
            partial(_put, ddp, saved) if ddp else partial(_awaited.__setitem__, module, saved), Finishing.OPTIMIZERS
        )


def _as_saved(restorer: Restorer, stored: str, hook: str | None) -> dict[str, Any] | None:
    members, rank = restorer.terms.members, restorer.terms.rank
    if rank not in (ranks := holders(restorer.source, stored)):
        return None
    first = restorer.read_now(ENTRY, stored, as_rank=rank)["first"]
    if first not in members or members.index(first) not in ranks:
        return None
    # All take their first rank's, and only if all saved one: ranks that differed would add up other numbers.
    saved: dict[str, Any] = restorer.read_now(ENTRY, stored, as_rank=members.index(first))
    has_hook = hook is not None and rank in holders(restorer.source, hook)
    own = restorer.read_now(ENTRY, hook, as_rank=rank) if hook and has_hook else None
    return saved | {"holders": {members[each] for each in ranks}, "hook": own}


def _resized(restorer: Restorer, stored: str, hook: str) -> dict[str, Any]:
    """The sums differ anyway on another number of ranks, but a hook's state still needs its buckets."""
    ranks = sorted(holders(restorer.source, hook))
    saved: dict[str, Any] = restorer.read_now(ENTRY, stored, as_rank=ranks[0])
    restorer.findings.merged.append(hook)
    united = ddp_hooks.united(restorer.read_now(ENTRY, hook, as_rank=rank) for rank in ranks)
    return saved | {"first": None, "holders": set(restorer.terms.members), "hook": united, "syncs_buffers": True}


def _other_buckets(name: str) -> str:
    return (
        f"{name}, the state of DDP's communication hook, was saved for other buckets; give DDP the parameters, "
        f"bucket_cap_mb and find_unused_parameters that it had, or let the hook begin anew with allow_extra=[{name!r}]"
    )


def _is_as_saved(ddp: Any, saved: dict[str, Any]) -> bool:
    """Whether all ranks of its group have loaded this, as they must for any to use it."""
    ranks = dist.get_process_group_ranks(ddp.process_group)
    is_same = saved["first"] is None or (ranks[0], len(ranks)) == (saved["first"], saved["size"])
    return is_same and bool(saved["holders"].issuperset(ranks))


def _put(ddp: Any, saved: dict[str, Any]) -> None:
    """Most of its work waits for the next forward, by when DDP is whole and the gradients are back."""
    hooks = []

    def put_hook() -> None:
        if saved["hook"] and ddp_hooks.has_other_buckets(ddp, saved["hook"]):
            raise MismatchError(f"{_other_buckets(saved['name'])}.")
        if saved["hook"] and ddp_hooks.put(ddp, saved["hook"]):
            saved["hook"] = None

    def before() -> None:
        torch_ddp.require_buckets(ddp)  # One that was built after the load has not been checked.
        if not _is_as_saved(ddp, saved):
            _orders.pop(ddp, None)
            return
        put_hook()  # If it was registered after the load.
        regroups = ddp.static_graph or not ddp.find_unused_parameters
        if (saved["order"] and regroups) or saved["has_views"]:
            torch_ddp.reorder(ddp, saved["order"] if regroups else None)
        elif saved["learns_next"] and ddp.static_graph:
            learned = _seen_ready[ddp] = {}
            for index, parameter in enumerate(torch_ddp.reduced_parameters(ddp)):
                hooks.append(parameter.register_post_accumulate_grad_hook(partial(_note_ready, learned, index)))
            torch_ddp.around_next_forward(ddp, regroup, lambda: None)

    def after() -> None:
        for parameter in ddp.parameters() if ddp.gradient_as_bucket_view and not saved["has_views"] else ():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()

    def regroup() -> None:
        for hook in hooks:
            hook.remove()
        torch_ddp.reorder(ddp, _order(ddp))

    if torch_ddp.has_reducer(ddp) and _is_as_saved(ddp, saved):
        put_hook()
    ddp.require_forward_param_sync = saved["syncs_buffers"]
    if saved["order"]:
        _orders[ddp] = saved["order"]
    torch_ddp.around_next_forward(ddp, before, after)


def _note_ready(order: dict[int, None], index: int, _: object) -> None:
    order.setdefault(index)


KIND = Kind(
    save_rest=save,
    annotate=note_copies,
    restore_rest=restore,
    before_training=note_settings,
    optimizer_stepped=optimizer_stepped,
)
