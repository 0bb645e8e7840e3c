"""Stepping outside of whatever intercepts torch's calls."""

from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, Callable, ContextManager, Iterator, TypeVar, cast

import torch

from .interrupts import signals_held
from .private import (
    count_dispatch_modes,
    count_function_modes,
    enable_modes,
    exclude_key,
    is_key_excluded,
    pop_function_mode,
    push_function_mode,
    without_dispatch_modes,
)

_Function = TypeVar("_Function", bound=Callable)
_AUTOGRAD_KEYS: Any = ("AutogradFunctionality", "ADInplaceOrView")
_NO_CHANGE = nullcontext()


def plain_torch() -> ContextManager:
    """Returns a context in which no current function mode or dispatch mode sees torch's calls.

    Modes that are entered inside the context still work, as PopTorch's must.
    """
    return _without_modes() if count_function_modes() or count_dispatch_modes() else _NO_CHANGE


@contextmanager
def _without_modes() -> Iterator[None]:
    with signals_held():  # Ctrl-C would leave the modes half restored
        modes = [pop_function_mode() for _ in range(count_function_modes())]
        try:
            with without_dispatch_modes():
                yield
        finally:
            for mode in reversed(modes):
                push_function_mode(mode)


@contextmanager
def with_torch_functions() -> Iterator[None]:
    """Undoes an enclosing ``DisableTorchFunction`` for the length of the block.

    In torch 2.0 the guard is no context manager, and acts for as long as it exists.
    """
    guard = enable_modes()
    try:
        with guard if hasattr(guard, "__enter__") else nullcontext():
            yield
    finally:
        del guard


@contextmanager
def with_autograd() -> Iterator[None]:
    """Switches autograd on again within a dispatch mode, which torch calls with autograd switched off."""
    keys = [key for key in _AUTOGRAD_KEYS if is_key_excluded(key)]
    try:
        for key in keys:
            exclude_key(key, False)
        yield
    finally:
        for key in keys:
            exclude_key(key, True)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def outside_autograd() -> ContextManager:
    """Returns a context in which new tensors have no history and are no inference tensors.

    Nesting these contexts costs nothing.
    """
    if torch.is_inference_mode_enabled():
        return _outside_inference_mode()
    return torch.no_grad() if torch.is_grad_enabled() else _NO_CHANGE


def in_plain_torch(function: _Function) -> _Function:
    """Decorates a function so that it runs within :func:`plain_torch`.

    This is for work that a step may set off, but that must not go onto the step's tape.
    """

    @wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        if not (count_function_modes() or count_dispatch_modes()):
            return function(*args, **kwargs)
        with plain_torch():
            return function(*args, **kwargs)

    return cast(_Function, plain)
