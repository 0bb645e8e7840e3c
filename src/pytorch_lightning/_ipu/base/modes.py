"""Stepping outside of whatever intercepts torch's calls."""

from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, Callable, ContextManager, Iterator, TypeVar, cast

import torch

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
_AUTOGRAD: Any = ("AutogradFunctionality", "ADInplaceOrView")
_NO_CHANGE = nullcontext()


@contextmanager
def plain_torch() -> Iterator[None]:
    """Modes that are entered inside still work, as PopTorch's do."""
    modes = [pop_function_mode() for _ in range(count_function_modes())]
    try:
        with without_dispatch_modes():
            yield
    finally:
        for mode in reversed(modes):
            push_function_mode(mode)


@contextmanager
def with_torch_functions() -> Iterator[None]:
    """Undoes ``DisableTorchFunction``. In torch 2.0 the guard acts for as long as it exists."""
    guard = enable_modes()
    try:
        with guard if hasattr(guard, "__enter__") else nullcontext():
            yield
    finally:
        del guard


@contextmanager
def with_autograd() -> Iterator[None]:
    """For work within a dispatch mode, which torch calls with autograd switched off."""
    keys = [key for key in _AUTOGRAD if is_key_excluded(key)]
    try:
        for key in keys:
            exclude_key(key, False)
        yield
    finally:
        for key in keys:
            exclude_key(key, True)


@contextmanager
def _outside_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def outside_autograd() -> ContextManager:
    """Within it, new tensors are ordinary ones without a history. It costs nothing within another."""
    return _outside_autograd() if torch.is_grad_enabled() or torch.is_inference_mode_enabled() else _NO_CHANGE


def in_plain_torch(function: _Function) -> _Function:
    """For work that a step may set off, and that is no part of it."""

    @wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        if not (count_function_modes() or count_dispatch_modes()):
            return function(*args, **kwargs)
        with plain_torch():
            return function(*args, **kwargs)

    return cast(_Function, plain)
