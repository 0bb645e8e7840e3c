"""Notices any use of a weight's ``.grad``, or of an optimizer's ``.state``, while a fit runs."""

import inspect
import sys
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Callable, Iterator, List, Optional, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..base.errors import OWN_FOLDER
from ..base.patching import wrapped
from ..base.private import convert_module, without_modes
from ..tape import recorder

_STOCK_GRAD: Any = Tensor.grad


class Holder(Protocol):
    """A running fit, whose gradients and optimizer state are on the device. ``trainer/updates.py`` implements it."""

    def holds(self, weight: Tensor) -> bool:
        """Tells whether the weight belongs to this fit."""

    def lend(self, weight: Tensor) -> None:
        """Puts the true gradient into the weight's own ``.grad``, until the next step."""

    def clear(self, weights: List[Tensor], set_to_none: bool) -> None:
        """Does what ``zero_grad`` does to the gradients of these weights."""

    def before_state_use(self, optimizer: Optimizer) -> None:
        """Prepares for a use of ``optimizer.state``. The optimizer may belong to somebody else."""


#: The fits that are running in this process.
_HOLDERS: List[Holder] = []


def own_gradient(weight: Tensor) -> Optional[Tensor]:
    """Returns the ``.grad`` that the weight has on the host, without counting as a use of its gradient."""
    with without_modes():
        return _STOCK_GRAD.__get__(weight)


def set_own_gradient(weight: Tensor, gradient: Optional[Tensor]) -> None:
    """Sets the ``.grad`` that the weight has on the host, without telling the fit."""
    with without_modes():
        _STOCK_GRAD.__set__(weight, gradient)


def _holder_of(weight: Tensor) -> Optional[Holder]:
    return next((holder for holder in _HOLDERS if holder.holds(weight)), None)


def _get_grad(weight: Tensor) -> Optional[Tensor]:
    """Returns a parameter's ``.grad``, after its fit has put the true gradient there.

    Within a step the recorder handles the access instead. Moving a module does not count as a use.
    """
    holder = _holder_of(weight) if recorder.active() is None else None
    if holder is not None and sys._getframe(1).f_code is not convert_module.__code__:
        holder.lend(weight)
    return _STOCK_GRAD.__get__(weight)


def _set_grad(weight: Tensor, gradient: Optional[Tensor] = None) -> None:
    """Sets or deletes a parameter's ``.grad``. Between steps, that replaces the gradient on the device."""
    holder = _holder_of(weight) if recorder.active() is None else None
    if holder is not None:
        holder.clear([weight], set_to_none=True)
        if gradient is not None:
            holder.lend(weight)
    _STOCK_GRAD.__set__(weight, gradient)


def _get_state(optimizer: Optimizer) -> Any:
    """Returns an optimizer's ``state``, after telling the fits of the use, unless our own code asks."""
    if not sys._getframe(1).f_code.co_filename.startswith(OWN_FOLDER):
        for holder in _HOLDERS:
            holder.before_state_use(optimizer)
    if "state" not in vars(optimizer):
        raise AttributeError("state")  # an optimizer that wraps another then tries its `__getattr__`
    return vars(optimizer)["state"]


def _set_state(optimizer: Optimizer, state: Any) -> None:
    vars(optimizer)["state"] = state


def _zero_grad_wrapper(parameters_of: Callable[[Any], Any]) -> Callable:
    """Returns a wrapper for ``zero_grad``, which leaves the clearing to the fit that holds the weights.

    torch's own ``zero_grad`` looks at each gradient first, and that would count as a use.
    """

    def wrap(stock: Callable) -> Callable:
        @wraps(stock)
        def zero_grad(owner: Any, set_to_none: bool = True) -> None:
            parameters = list(parameters_of(owner))
            active = recorder.active()
            holder = next(filter(None, map(_holder_of, parameters)), None)
            if holder is None or (active is not None and active.autograd.gradient_holder is not holder):
                return stock(owner, set_to_none)
            holder.clear([each for each in parameters if holder.holds(each)], set_to_none)
            for each in parameters:
                if not holder.holds(each) and each.grad is not None:
                    each.grad = None if set_to_none else torch.zeros_like(each.grad)
            return None

        return zero_grad

    return wrap


def _optimizers_with_stock_zero_grad() -> List[type]:
    """Returns the classes that hold torch's ``zero_grad``. In torch 2.0, ``torch.compile`` gives each its own copy."""
    kinds = [each for each in vars(torch.optim).values() if isinstance(each, type) and "zero_grad" in vars(each)]
    stock = inspect.unwrap(Optimizer.zero_grad)
    return [kind for kind in kinds if inspect.unwrap(vars(kind)["zero_grad"]) is stock]


@contextmanager
def following(holder: Holder) -> Iterator[None]:
    """Within the block, tells ``holder`` of each use of its gradients and of any optimizer's state."""

    def in_groups(optimizer: Optimizer) -> Iterator[Tensor]:
        return (parameter for group in optimizer.param_groups for parameter in group["params"])

    with ExitStack() as stack:
        _HOLDERS.append(holder)
        stack.callback(_HOLDERS.remove, holder)
        stack.enter_context(wrapped(nn.Parameter, "grad", lambda _: property(_get_grad, _set_grad, _set_grad)))
        stack.enter_context(wrapped(Optimizer, "state", lambda _: property(_get_state, _set_state)))
        stack.enter_context(wrapped(nn.Module, "zero_grad", _zero_grad_wrapper(nn.Module.parameters)))
        for kind in _optimizers_with_stock_zero_grad():
            stack.enter_context(wrapped(kind, "zero_grad", _zero_grad_wrapper(in_groups)))
        yield
