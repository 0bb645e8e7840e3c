"""Notices any use of a weight's ``.grad``, or of an optimizer's ``.state``, while a fit runs."""

import inspect
import sys
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Callable, Iterator, List, Optional, Protocol

import torch
from torch import Tensor, nn

from ..base.errors import OWN_FOLDER
from ..base.patching import wrapped
from ..base.private import convert_module, without_modes
from ..tape import recorder

_STOCK: Any = Tensor.grad


class Holder(Protocol):
    def holds(self, weight: Tensor) -> bool: ...

    def lend(self, weight: Tensor) -> None:
        """Makes the weight's own ``.grad`` the true one, until the next step."""

    def clear(self, weights: List[Tensor], set_to_none: bool) -> None: ...

    def before_state_use(self, optimizer: Any) -> None: ...


_HOLDERS: List[Holder] = []


def own_gradient(weight: Tensor) -> Optional[Tensor]:
    with without_modes():
        return _STOCK.__get__(weight)


def set_own_gradient(weight: Tensor, gradient: Optional[Tensor]) -> None:
    with without_modes():
        _STOCK.__set__(weight, gradient)


def _holder_of(weight: Tensor) -> Optional[Holder]:
    return next((holder for holder in _HOLDERS if holder.holds(weight)), None)


def _get(weight: Tensor) -> Optional[Tensor]:
    """A step's recorder sees the stock attribute. Moving a module is no use of its gradients."""
    holder = _holder_of(weight) if recorder.active() is None else None
    if holder is not None and sys._getframe(1).f_code is not convert_module.__code__:
        holder.lend(weight)
    return _STOCK.__get__(weight)


def _set(weight: Tensor, gradient: Optional[Tensor] = None) -> None:
    holder = _holder_of(weight) if recorder.active() is None else None
    if holder is not None:
        holder.clear([weight], True)
        if gradient is not None:
            holder.lend(weight)
    _STOCK.__set__(weight, gradient)


def _get_state(optimizer: Any) -> Any:
    if not sys._getframe(1).f_code.co_filename.startswith(OWN_FOLDER):
        for holder in _HOLDERS:
            holder.before_state_use(optimizer)
    if "state" not in vars(optimizer):
        raise AttributeError("state")  # a wrapper looks further
    return vars(optimizer)["state"]


def _set_state(optimizer: Any, state: Any) -> None:
    vars(optimizer)["state"] = state


def _clearing(parameters_of: Callable[[Any], Any]) -> Callable:
    """torch's own ``zero_grad`` would look at each gradient first."""

    def wrap(stock: Callable) -> Callable:
        @wraps(stock)
        def zero_grad(owner: Any, set_to_none: bool = True) -> None:
            parameters, active = list(parameters_of(owner)), recorder.active()
            holder = next(filter(None, map(_holder_of, parameters)), None)
            if holder is None or (active is not None and active.autograd.keeper is not holder):
                return stock(owner, set_to_none)
            holder.clear([each for each in parameters if holder.holds(each)], set_to_none)
            for each in parameters:
                if not holder.holds(each) and each.grad is not None:
                    each.grad = None if set_to_none else torch.zeros_like(each.grad)
            return None

        return zero_grad

    return wrap


def _with_stock_zero_grad() -> List[type]:
    """In torch 2.0, ``torch.compile`` gives each optimizer a copy of its own."""
    kinds = [each for each in vars(torch.optim).values() if isinstance(each, type) and "zero_grad" in vars(each)]
    stock = inspect.unwrap(torch.optim.Optimizer.zero_grad)
    return [kind for kind in kinds if inspect.unwrap(vars(kind)["zero_grad"]) is stock]


@contextmanager
def following(holder: Holder) -> Iterator[None]:
    in_groups = lambda optimizer: (each for group in optimizer.param_groups for each in group["params"])
    with ExitStack() as stack:
        _HOLDERS.append(holder)
        stack.callback(_HOLDERS.remove, holder)
        stack.enter_context(wrapped(nn.Parameter, "grad", lambda _: property(_get, _set, _set)))
        stack.enter_context(wrapped(torch.optim.Optimizer, "state", lambda _: property(_get_state, _set_state)))
        stack.enter_context(wrapped(nn.Module, "zero_grad", _clearing(nn.Module.parameters)))
        for kind in _with_stock_zero_grad():
            stack.enter_context(wrapped(kind, "zero_grad", _clearing(in_groups)))
        yield
