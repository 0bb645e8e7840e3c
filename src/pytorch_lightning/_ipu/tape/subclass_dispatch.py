"""Runs the handlers of the user's subclasses of ``Tensor`` as on the CPU, and records the torch calls that they make.

An instance with values of the device is a *wrapper*: it has the user's class and attributes, and the tracker knows the
stand-in behind it.
"""

from typing import Any, Callable, Tuple

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, map_tensors, tensors_in
from ..base.private import (
    are_subclasses_enabled,
    make_subclass,
    no_dispatch,
    without_modes,
    without_subclasses,
)
from .protocol import RecorderProtocol
from .stand_ins import StandIn
from .tracking.wrappers import add_wrapper


def without_wrappers(recorder: RecorderProtocol, tree: Any) -> Any:
    """Returns the tree with each wrapper replaced by the stand-in behind it."""
    behind = recorder.tracker.wrappers
    return map_tensors(tree, lambda each: behind[id(each)][1] if id(each) in behind else each)


def dispatch(
    recorder: RecorderProtocol, func: Callable, kinds: Tuple[type, ...], args: Arguments, kwargs: Keywords
) -> Any:
    """Makes a torch call that may have instances of ``kinds``, or wrappers, among its arguments."""
    if are_subclasses_enabled():
        for kind in kinds:
            with recorder.functions:
                result = kind.__torch_function__(func, kinds, args, kwargs)  # type: ignore[attr-defined]
            if result is not NotImplemented:
                return result
    behind = recorder.tracker.wrappers
    wrappers = {}  # by the identity of the stand-in behind each
    for tensor in tensors_in((args, kwargs)):
        if id(tensor) in behind:
            _, inner = behind[id(tensor)]
            wrappers[id(inner)] = tensor
    if not wrappers:
        return recorder.functions.__torch_function__(func, None, args, kwargs)
    args, kwargs = without_wrappers(recorder, (args, kwargs))
    result = recorder.functions.__torch_function__(func, None, args, kwargs)
    with without_modes():
        for wrapper in wrappers.values():
            _, inner = behind[id(wrapper)]
            _update_wrapper(wrapper, inner)
    return map_tensors(result, lambda each: wrappers.get(id(each), each))


def _update_wrapper(wrapper: Tensor, inner: Tensor) -> None:
    """Makes the wrapper follow a call in place, which may have changed the shape or ``requires_grad`` of ``inner``.

    The call may also have turned ``inner`` into a real tensor.
    """
    if type(inner) is not StandIn or wrapper.shape != inner.shape:
        wrapper.data = inner
    if wrapper.is_leaf:
        wrapper.requires_grad = inner.requires_grad


def as_subclass(recorder: RecorderProtocol, stock: Callable, tensor: Tensor, cls: type) -> Tensor:
    """Takes the place of ``Tensor.as_subclass`` in a step, since torch's own fails beneath a dispatch mode."""
    with without_modes():
        if recorder.tracker.is_on_device(tensor):
            return _wrapped(recorder, recorder.record(Tensor.view, "view", (tensor, tensor.shape), {}), cls)
        with no_dispatch():
            made = stock(tensor, cls)
    recorder.tracker.log.add_operator(torch.ops.aten.alias.default, (tensor,), {}, made)
    return made


def make_instance(
    recorder: RecorderProtocol, stock: Callable, cls: type, data: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Takes the place of ``Tensor._make_subclass`` in a step.

    torch's own would take a stand-in's blank memory.
    """
    with without_subclasses():
        if not recorder.tracker.is_on_device(data):
            made = stock(cls, data, *args, **kwargs)
            recorder.tracker.log.add_operator(torch.ops.aten.detach.default, (data,), {}, made)
            return made
        inner: Any = data.detach().requires_grad_(args[0] if args else kwargs.get("require_grad", False))
    with without_modes():
        return _wrapped(recorder, inner, cls)


def _wrapped(recorder: RecorderProtocol, inner: StandIn, cls: type) -> Tensor:
    """Returns an instance of ``cls`` with the stand-in behind it."""
    if cls in (Tensor, StandIn):
        return inner
    wrapper = make_subclass(cls, inner.handle.value.template, inner.requires_grad)
    add_wrapper(recorder.tracker.wrappers, wrapper, inner)
    return wrapper
