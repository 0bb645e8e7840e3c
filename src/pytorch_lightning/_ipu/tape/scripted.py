"""TorchScript in a step. The recorder sees its operators from beneath torch's autograd, which runs as usual."""

from typing import TYPE_CHECKING, Any, Callable

import torch
from torch import Tensor

from ..base.calls import find
from ..base.modes import plain_torch
from ..base.private import forget_optimizations, without_subclasses
from .derivatives import is_leaf
from .stand_ins import StandIn

if TYPE_CHECKING:
    from .recorder import Recorder


class _History(torch.autograd.Function):
    """To torch a stand-in is a leaf, which nothing may change in place. This makes it a result."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, origin: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor


def call(recorder: "Recorder", stock: Callable, script: Any, *args: Any, **kwargs: Any) -> Any:
    """Given a tensor subclass, TorchScript would hand us the whole call, without the weights inside."""
    tracker, results = recorder.tracker, []
    with without_subclasses():
        with plain_torch():
            for each in find((args, kwargs), StandIn) if torch.is_grad_enabled() else ():
                if each.requires_grad and each.is_leaf and not is_leaf(tracker.value(each).node):
                    results.append(_History.apply(each.requires_grad_(False), torch.zeros((), requires_grad=True)))
        try:
            with torch.jit.optimized_execution(False):  # or it would fuse operators and derive them out of our sight
                forget_optimizations[type(script)](script)
                return stock(script, *args, **kwargs)
        finally:
            with plain_torch():
                for each in results:
                    each.detach_().requires_grad_()
                tracker.drop_torchs_histories()
