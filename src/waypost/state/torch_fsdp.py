"""FSDP2's private parts: its groups of parameters, and the gradients that it holds while its syncs are off.

Such a gradient waits on the *leaf*, the unsharded parameter that autograd sees. Up to 2.14, torch keeps a gradient that
is wider than its leaf beside the leaf instead. Under HSDP, a group can also hold a *partial*: its gradients end to end,
reduced over the shards but not yet over the replicas.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from waypost.errors import MismatchError
from waypost.state import torch_features as features

_WAITING = features.FSDP_WAITING_GROUP
_BESIDE, _LAYOUT = "unsharded_accumulated_grad", "_partial_reduce_output_layout"
_KNOWN = (_BESIDE, _LAYOUT, "_partial_reduce_output")
_SETTINGS = {type(None), bool, float, torch.dtype}
_ABOUT_GRADIENTS = re.compile("grad|partial|accum")


class Holder(NamedTuple):
    """One place where FSDP2 keeps something of an unfinished accumulation."""

    kind: str
    parameter: torch.Tensor
    """The sharded parameter under whose name it is stored."""
    value: Any
    put: Callable[[Any], None]
    check: Callable[[], None]
    """Raises unless `put` could put a value back."""


def groups(module: Any) -> list[Any]:
    """The groups of parameters that FSDP2 reduces together for this very module, which is an `FSDPModule`."""
    features.FSDP.require(module)
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        found = state._fsdp_param_groups
    elif hasattr(state, "_fsdp_param_group") and not hasattr(type(state), "_fsdp_param_group"):
        found = filter(None, [state._fsdp_param_group])  # As a property, it stands for only the first of several.
    else:
        raise features.FSDP.refusal(f"{type(state).__name__}._fsdp_param_groups or _fsdp_param_group")
    for group in (found := list(found)):
        features.FSDP_GROUP.require(group)
        for held in group.fsdp_params[:1]:
            features.FSDP_PARAMETER.require(held)
        if _is_replicated(group):
            features.HSDP.require(group)
    return found


def _is_replicated(group: Any) -> bool:
    return group.mesh_info.replicate_mesh_dim is not None


def replicated(module: Any) -> Iterator[tuple[Any, list[torch.Tensor]]]:
    """Under HSDP: the process group among which this very module's shards are replicated, and those parameters."""
    for group in filter(_is_replicated, groups(module)):
        yield group.mesh_info.replicate_process_group, [held.sharded_param for held in group.fsdp_params]


def holders(module: Any) -> Iterator[Holder]:
    """Those of this very module, in the order in which to fill them."""
    for group in groups(module):
        if not (members := group.fsdp_params):
            continue
        _require_leaves(type(members[0]))
        gradients, check = list(map(_gradient, members)), partial(_require_waiting, group)
        output = group._partial_reduce_output if _is_replicated(group) else None
        is_waiting = output is not None or any(each is not None for each in gradients)
        _refuse_unknown([group], is_waiting=is_waiting)
        _refuse_unknown(members, is_waiting=is_waiting)
        for held, gradient in zip(members, gradients, strict=True):
            yield Holder("unreduced", held.sharded_param, gradient, partial(_put_gradient, group, held), check)
        if _is_replicated(group):
            first, order = members[0].sharded_param, None
            if output is not None and _LAYOUT in vars(group):
                order = torch.tensor(list(map(members.index, vars(group)[_LAYOUT])), device="cpu")
            yield Holder("order", first, order, partial(_put_order, group), check)
            yield Holder("partial", first, output, partial(_put_partial, group), check)


def _require_leaves(kind: Any) -> None:
    """A parameter has no leaf before its first all-gather, so only FSDP2's own getter can confirm the leaf's name."""
    probe = object.__new__(kind)
    probe._unsharded_param = leaf = object()
    if getattr(probe, "unsharded_param", None) is not leaf:
        raise features.FSDP.refusal(f"{kind.__name__}._unsharded_param behind unsharded_param")


def _require_waiting(group: Any) -> None:
    _WAITING.require(group)
    features.FSDP_WAITING_PARAMETER.require(held := group.fsdp_params[0])
    if _BESIDE not in vars(held) and not hasattr(type(held), "unsharded_grad_dtype"):  # Its leaves take wide ones.
        raise _WAITING.refusal(f"{type(held).__name__}.{_BESIDE} or unsharded_grad_dtype")


def _refuse_unknown(owners: list[Any], *, is_waiting: bool) -> None:
    """A new torch may keep every part and add another, without which the known ones mean something else."""
    attributes: list[Any] = list(map(vars, owners))
    fullest = max(attributes, key=len)
    for name in _unknown_names(tuple(fullest)):
        values = list(map(dict.get, attributes, itertools.repeat(name)))
        for value in () if set(map(type, values)) <= _SETTINGS else values:
            first = next(iter(value), None) if isinstance(value, list | tuple) else value
            if isinstance(first, torch.Tensor) or (is_waiting and isinstance(value, dict) and value):
                raise _WAITING.refusal(f"{type(owners[0]).__name__}.{name}", "keeps something unknown in")


@lru_cache(maxsize=64)
def _unknown_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _ABOUT_GRADIENTS.search(name) and name not in _KNOWN]


def _gradient(held: Any) -> Any:
    own = vars(held)
    if (beside := own.get(_BESIDE)) is not None or "_unsharded_param" not in own:
        return beside
    return held._unsharded_param.grad


def _put_gradient(group: Any, held: Any, gradient: Any) -> None:
    if gradient is not None:
        gradient = gradient.to(group.device)  # Not the sharded parameter's, which may be offloaded.
        _stand_in_for_leaves(group, gradient.dtype)
        if "init_unsharded_param" in vars(held):
            held._unsharded_param = nn.Parameter(gradient.detach())  # It has the gradient's form, and takes no memory.
        if "_post_backward_pending" in vars(group):
            group._post_backward_pending = True
    _give(held, gradient)


def _give(held: Any, gradient: Any) -> None:
    """Where FSDP2 would have left it, since the place decides in which order the next terms are added."""
    own, leaf = vars(held), vars(held).get("_unsharded_param")
    beside = None
    if gradient is not None and _BESIDE not in own:
        gradient = gradient.to(getattr(leaf, "grad_dtype", None) or gradient.dtype)  # As saved by an older torch.
    elif gradient is not None and gradient.dtype != held._unsharded_param.dtype:
        beside, gradient = gradient, None
    if _BESIDE in own:
        own[_BESIDE] = beside
    if leaf is not None:
        leaf.grad = gradient


def _stand_in_for_leaves(group: Any, dtype: torch.dtype) -> None:
    """FSDP2 makes the leaves in the group's first all-gather, and a load may start no collective.

    Until then, stand-ins hold the gradients. FSDP2 reduces theirs too, if the group is not used before the next sync.
    """
    if "_unsharded_param" in vars(group.fsdp_params[0]):
        return
    for held in group.fsdp_params:
        like = torch.zeros((), dtype=dtype, device=group.device).expand(held._orig_size)
        if (spec := getattr(held, "_unsharded_dtensor_spec", None)) and not getattr(held, "is_spmd_types", False):
            like = features.DTENSOR.find().from_local(
                like, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride
            )
        held._unsharded_param = nn.Parameter(like, held.sharded_param.requires_grad)
        held.init_unsharded_param = partial(_replace_stand_in, held)
        held.to_unsharded = partial(_refuse_stand_in, held)


def _replace_stand_in(held: Any, *arguments: Any, **options: Any) -> None:
    gradient = _gradient(held)
    del held._unsharded_param, held.init_unsharded_param, held.to_unsharded
    held.init_unsharded_param(*arguments, **options)
    _give(held, gradient)


def _refuse_stand_in(held: Any, *_: Any, **__: Any) -> None:
    """FSDP2 is about to compute with the stand-in, as if that were the parameter."""
    raise _WAITING.refusal(f"{type(held).__name__}.init_unsharded_param", "no longer calls")


def _put_order(group: Any, order: torch.Tensor | None) -> None:
    """Which parameters the partial covers. From 2.15 on, torch takes a partial that has no layout for zeros."""
    if _LAYOUT in vars(group):
        _lay_out(group, [] if order is None else [group.fsdp_params[index] for index in order.tolist()])


def _lay_out(group: Any, members: list[Any]) -> None:
    sizes = [held.padded_sharded_param_size.numel() for held in members]
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    vars(group)[_LAYOUT] = dict(zip(members, spans, strict=True))


def _put_partial(group: Any, output: torch.Tensor | None) -> None:
    group._partial_reduce_output = output if output is None else output.to(group.device)
    if output is None or _LAYOUT not in vars(group):
        return
    _stand_in_for_leaves(group, output.dtype)
    if not vars(group)[_LAYOUT]:  # An older torch has saved it, and kept no order.
        _lay_out(group, [held for held in group.fsdp_params if held.sharded_param.requires_grad])
    if sum(size for _, size in vars(group)[_LAYOUT].values()) != output.numel():
        raise MismatchError(
            "The checkpoint holds gradients that HSDP had not finished adding up, and does not say of which "
            "parameters. Resume with the torch that saved it, and save after an optimizer step before upgrading."
        )
