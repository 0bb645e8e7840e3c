"""Tells the user's subclasses of ``Tensor`` from torch's classes and from ours."""

from contextlib import nullcontext
from typing import Any, Callable, Dict, Tuple

import torch
from torch import Tensor

from ..base.calls import tensors_in
from ..base.private import (
    DispatchMode,
    current_dispatch_mode,
    no_dispatch,
    without_modes,
)

_OWN_PACKAGE = __name__.rsplit(".", 2)[0]


def is_users(kind: type) -> bool:
    """Tells whether this is a user's subclass of ``Tensor``. Stand-ins and watched weights have classes of ours."""
    is_ours = kind in (Tensor, torch.nn.Parameter) or kind.__module__.startswith(_OWN_PACKAGE)
    return issubclass(kind, Tensor) and not is_ours


def has_handler(kind: Any) -> bool:
    """Tells whether a subclass has a ``__torch_function__``. It may switch that off, as ``nn.Parameter`` does."""
    return kind.__torch_function__ is not torch.nn.Parameter.__torch_function__


def as_plain(tensor: Tensor) -> Tensor:
    """Returns a plain ``Tensor`` on the same memory. A subclass may override any method, and PopTorch takes none."""
    if type(tensor) is Tensor:
        return tensor
    with without_modes(), no_dispatch():
        return torch.detach(tensor)


class UsersClasses(Dict[Tuple[type, ...], Tuple[type, ...]]):
    """Remembers which of the classes in a call are the user's."""

    def __missing__(self, kinds: Tuple[type, ...]) -> Tuple[type, ...]:
        self[kinds] = tuple(filter(is_users, kinds))
        return self[kinds]


def with_real_values(stock: Callable) -> Callable:
    """Wraps ``as_subclass`` or ``_make_subclass`` for use outside a step, as in a hook.

    torch's own function takes a tensor's memory as it is, and fails beneath a hook's dispatch mode.
    """

    def construct(*args: Any, **kwargs: Any) -> Tensor:
        for tensor in tensors_in(args):
            if type(tensor).__module__.startswith(_OWN_PACKAGE):
                tensor.data_ptr()  # a stand-in or a watched weight gets its values
        with no_dispatch() if isinstance(current_dispatch_mode(), DispatchMode) else nullcontext():
            return stock(*args, **kwargs)

    return construct
