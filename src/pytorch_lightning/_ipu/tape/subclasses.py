"""The user's subclasses of ``Tensor``. Their handlers run as on the CPU, and the calls that they make are recorded.

An instance with values of the device is a shell: it has the user's class and attributes, and the tracker knows the
stand-in behind it.
"""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Callable, Dict, Tuple

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, map_tensors, tensors_in
from ..base.private import (
    DispatchMode,
    are_subclasses_enabled,
    current_dispatch_mode,
    make_subclass,
    no_dispatch,
    without_modes,
    without_subclasses,
)
from .stand_ins import StandIn

if TYPE_CHECKING:
    from .recorder import Recorder

_OWN_PACKAGE = __name__.rsplit(".", 2)[0]


def is_users(kind: type) -> bool:
    """Stand-ins and watched weights have classes of ours."""
    is_ours = kind in (Tensor, torch.nn.Parameter) or kind.__module__.startswith(_OWN_PACKAGE)
    return issubclass(kind, Tensor) and not is_ours


def has_handler(kind: Any) -> bool:
    """A subclass may switch it off, as ``nn.Parameter`` does."""
    return kind.__torch_function__ is not torch.nn.Parameter.__torch_function__


def without_shells(recorder: "Recorder", tree: Any) -> Any:
    behind = recorder.tracker.shells
    return map_tensors(tree, lambda each: behind[id(each)][1] if id(each) in behind else each)


def as_plain(tensor: Tensor) -> Tensor:
    """A subclass may override any method, and PopTorch takes none."""
    if type(tensor) is Tensor:
        return tensor
    with without_modes(), no_dispatch():
        return torch.detach(tensor)


class UsersClasses(Dict[Tuple[type, ...], Tuple[type, ...]]):
    """Remembers which of the classes in a call are the user's."""

    def __missing__(self, kinds: Tuple[type, ...]) -> Tuple[type, ...]:
        self[kinds] = tuple(filter(is_users, kinds))
        return self[kinds]


def call(recorder: "Recorder", func: Callable, kinds: Tuple[type, ...], args: Arguments, kwargs: Keywords) -> Any:
    """Makes a call that may have instances of ``kinds``, or shells, among its arguments."""
    for kind in kinds if are_subclasses_enabled() else ():
        with recorder.functions:
            result = kind.__torch_function__(func, kinds, args, kwargs)  # type: ignore[attr-defined]
        if result is not NotImplemented:
            return result
    behind = recorder.tracker.shells
    shells = {id(behind[id(each)][1]): each for each in tensors_in((args, kwargs)) if id(each) in behind}
    if not shells:
        return recorder.functions.__torch_function__(func, None, args, kwargs)
    args, kwargs = without_shells(recorder, (args, kwargs))
    result = recorder.functions.__torch_function__(func, None, args, kwargs)
    with without_modes():
        for shell in shells.values():
            _follow(shell, behind[id(shell)][1])
    return map_tensors(result, lambda each: shells.get(id(each), each))


def _follow(shell: Tensor, inner: Tensor) -> None:
    """A call in place may have changed the shape or the flag, or have made the tensor a real one."""
    if type(inner) is not StandIn or shell.shape != inner.shape:
        shell.data = inner
    if shell.is_leaf:
        shell.requires_grad = inner.requires_grad


def with_real_values(stock: Callable) -> Callable:
    """Wraps a constructor for hooks. torch's own takes a tensor's memory as it is, and fails beneath a hook's mode."""

    def construct(*args: Any, **kwargs: Any) -> Tensor:
        for tensor in tensors_in(args):
            if type(tensor).__module__.startswith(_OWN_PACKAGE):
                tensor.data_ptr()  # a stand-in or a watched weight gets its values
        with no_dispatch() if isinstance(current_dispatch_mode(), DispatchMode) else nullcontext():
            return stock(*args, **kwargs)

    return construct


def as_subclass(recorder: "Recorder", stock: Callable, tensor: Tensor, cls: type) -> Tensor:
    """torch's own fails beneath a dispatch mode."""
    with without_modes():
        if recorder.tracker.is_on_device(tensor):
            return _dressed(recorder, recorder.record(Tensor.view, "view", (tensor, tensor.shape), {}), cls)
        with no_dispatch():
            made = stock(tensor, cls)
    recorder.tracker.log.add_operator(torch.ops.aten.alias.default, (tensor,), {}, made)
    return made


def make_instance(recorder: "Recorder", stock: Callable, cls: type, data: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For the constructor that detaches ``data``. torch's own would take a stand-in's blank memory."""
    with without_subclasses():
        if not recorder.tracker.is_on_device(data):
            made = stock(cls, data, *args, **kwargs)
            recorder.tracker.log.add_operator(torch.ops.aten.detach.default, (data,), {}, made)
            return made
        inner: Any = data.detach().requires_grad_(args[0] if args else kwargs.get("require_grad", False))
    with without_modes():
        return _dressed(recorder, inner, cls)


def _dressed(recorder: "Recorder", inner: StandIn, cls: type) -> Tensor:
    if cls in (Tensor, StandIn):
        return inner
    shell = make_subclass(cls, inner.handle.value.template, inner.requires_grad)
    recorder.tracker.add_shell(shell, inner)
    return shell
