"""Runs TorchScript in a step. The recorder sees its operators from beneath torch's autograd, which runs as usual."""

from typing import Any, Callable

import torch
from torch import Tensor

from ..base.calls import find, substitute, tensors_in
from ..base.modes import plain_torch
from ..base.private import are_subclasses_enabled, base_of, forget_optimizations, without_subclasses
from .derivatives import is_leaf
from .recorder import Recorder
from .stand_ins import StandIn, make
from .subclass_dispatch import without_wrappers
from .subclasses import has_handler, is_users


class _History(torch.autograd.Function):
    """Makes a stand-in a result in torch's eyes. Otherwise it is a leaf there, which nothing may change in place."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, origin: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def run_script(recorder: Recorder, stock: Callable, script: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a TorchScript function or method, such that its operators are recorded one by one.

    Subclasses are switched off for that. Given one, TorchScript would hand us the whole call, without the weights
    inside.
    """
    tracker, results = recorder.tracker, []
    kinds = tuple(dict.fromkeys(filter(is_users, map(type, tensors_in((args, kwargs))))))
    if kinds and are_subclasses_enabled() and has_handler(kinds[0]):
        return kinds[0].__torch_function__(script, kinds, args, kwargs)  # type: ignore[attr-defined]
    args, kwargs = without_wrappers(recorder, (args, kwargs))
    with without_subclasses():
        with plain_torch():
            if torch.is_grad_enabled():
                for each in find((args, kwargs), StandIn):
                    if each.requires_grad and each.is_leaf and not is_leaf(tracker.value(each).node):
                        results.append(_History.apply(each.requires_grad_(False), torch.zeros((), requires_grad=True)))
        try:
            with torch.jit.optimized_execution(False):  # or it would fuse operators and derive them out of our sight
                forget_optimizations[type(script)](script)
                returned = stock(script, *args, **kwargs)
        finally:
            with plain_torch():
                for each in results:
                    each.detach_().requires_grad_()
                tracker.drop_torchs_histories()
        with plain_torch():
            return substitute(returned, StandIn, _as_a_leaf)


def _as_a_leaf(stand_in: StandIn) -> StandIn:
    """Returns a stand-in for the same tensor that has none of torch's own history."""
    if stand_in.is_leaf and base_of(stand_in) is None:
        return stand_in
    made = make(stand_in.handle, stand_in.requires_grad)
    made.handle.step.hold(made)
    return made
