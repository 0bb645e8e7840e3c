"""Stepping outside of whatever intercepts torch's calls."""

from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, Callable, Iterator, TypeVar, cast

import torch
from torch.overrides import _pop_mode, _push_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_Function = TypeVar("_Function", bound=Callable)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its whole compiler for us


@contextmanager
def plain_torch() -> Iterator[None]:
    """Modes that are entered inside still work, as PopTorch's do."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


@contextmanager
def with_torch_functions() -> Iterator[None]:
    """Undoes ``DisableTorchFunction``. In torch 2.0 the guard acts for as long as it exists."""
    guard = torch._C._EnableTorchFunction()
    try:
        with guard if hasattr(guard, "__enter__") else nullcontext():
            yield
    finally:
        del guard


def in_plain_torch(function: _Function) -> _Function:
    """For work that a step may set off, and that is no part of it."""

    @wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        if not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()):
            return function(*args, **kwargs)
        with plain_torch():
            return function(*args, **kwargs)

    return cast(_Function, plain)
