"""Tells `LazyGradients` what the program is about to do. Torch has no hooks for these moments."""

import inspect
import re
import sys
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, Callable, Optional

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from .gradients import LazyGradients
from .patching import replace

# These read `.grad` only to throw it away.
_ZERO_GRAD = {inspect.unwrap(owner.zero_grad).__code__ for owner in (Module, Optimizer)}
# The names of a process group's collectives begin like this.
_COLLECTIVE = re.compile(r"_?(all|broadcast|reduce|gather|scatter|barrier|monitored_barrier)")


def intercept(gradients: LazyGradients, undo: ExitStack) -> None:
    """Patches `.grad`, `backward` and the collectives to report to `gradients`, until `undo` is closed."""
    # On the class, since a parameter of another type would lose torch's fast optimizers and change its pickle.
    replace(Parameter, "grad", _watched_grad(gradients, Parameter.grad), undo)
    replace(torch.autograd, "backward", _watched_backward(gradients, torch.autograd.backward), undo)
    # On the group, since callers may have imported the functions of `torch.distributed` by name.
    for name in list(filter(_COLLECTIVE.match, vars(dist.ProcessGroup))):
        replace(dist.ProcessGroup, name, _watched_collective(gradients, getattr(dist.ProcessGroup, name)), undo)
    # The one way in that no wrapper above covers: a compiled `training_step` reaches it through the strategy.
    replace(gradients, "average_together", _never_compiled(gradients.average_together), undo)


def _never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` out of the function and of all that it calls."""
    from torch._dynamo import disable  # slow to import

    return disable(function)


def _watched_grad(gradients: LazyGradients, grad: Any) -> property:
    @_never_compiled
    def read(parameter: Tensor) -> Optional[Tensor]:
        if sys._getframe(2).f_code in _ZERO_GRAD:  # the frame between is that of `_never_compiled`
            gradients.before_zeroing(parameter)
        else:
            gradients.before_read(parameter)
        return grad.__get__(parameter)

    @_never_compiled
    def assign(parameter: Tensor, gradient: Optional[Tensor] = None) -> None:
        gradients.before_assignment(parameter, gradient)
        grad.__set__(parameter, gradient)

    return property(read, assign, assign)


def _watched_backward(gradients: LazyGradients, backward: Callable[..., Any]) -> Callable[..., Any]:
    @_never_compiled
    @wraps(backward)
    def watched(*args: Any, **kwargs: Any) -> Any:
        return gradients.run_backward(partial(backward, *args, **kwargs))

    return watched


def _watched_collective(gradients: LazyGradients, collective: Callable[..., Any]) -> Callable[..., Any]:
    @_never_compiled
    def watched(group: Any, *args: Any, **kwargs: Any) -> Any:
        gradients.before_collective(group)
        return collective(group, *args, **kwargs)

    return watched
