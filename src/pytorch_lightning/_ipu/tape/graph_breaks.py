"""Makes the torch calls that cannot be nodes, since they look at values of the device or draw random numbers."""

import functools
import inspect
import types
from typing import Any, Callable

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, map_tensors, tensors_in
from ..base.modes import plain_torch
from ..base.private import (
    OpOverload,
    OpOverloadPacket,
)
from .protocol import RecorderProtocol
from .tail import are_apart


def run_off_the_tape(recorder: RecorderProtocol, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Makes a torch call that is a graph break, and returns what the step gets.

    Three ways are tried in turn. A Python function of torch's is recorded part by part. Then the operands that need no
    gradient are read, and the call is recorded again. At last all operands are read, and the host makes the call.
    """
    if inspect.isfunction(func) and "has_torch_function" in "".join(func.__code__.co_names):
        return recorder.step_into(func, args, kwargs)
    tracker = recorder.tracker
    on_device = [each for each in tensors_in((args, kwargs)) if tracker.is_on_device(each)]
    trained = {id(each) for each in on_device if torch.is_grad_enabled() and tracker.value(each).form.requires_grad}
    is_hidden = isinstance(func, (OpOverload, OpOverloadPacket))
    if 0 < len(trained) < len(set(map(id, on_device))):
        args, kwargs = map_tensors((args, kwargs), lambda each: each if id(each) in trained else recorder.read(each))
        return recorder.record(func, name, args, kwargs, is_hidden)

    read = {id(each): recorder.read(each).requires_grad_(id(each) in trained) for each in on_device}
    host_args, host_kwargs = map_tensors((args, kwargs), lambda each: read.get(id(each), each))
    rng_state = torch.get_rng_state() if trained else None
    result = func(*host_args, **host_kwargs)
    is_in_place = args and result is host_args[0] and result is not args[0] and name.endswith("_")
    if any(each.requires_grad for each in tensors_in(result)):
        # In a tail, the backward pass makes the call again. So the call must neither draw nor write.
        with plain_torch():
            is_repeatable = rng_state is not None and torch.equal(rng_state, torch.get_rng_state())
        if is_repeatable and not (is_in_place or is_hidden) and are_apart(result, list(read.values())):
            return recorder.tails.take_over(func, (args, kwargs), result)
        autograd = recorder.autograd
        result = map_tensors(result, lambda each: autograd.dead_end(each, name) if each.requires_grad else each)
    if is_in_place:
        return recorder.record(Tensor.copy_, "copy_", (args[0], result), {}, is_hidden)
    return result


@functools.lru_cache(maxsize=None)
def with_visible_calls(func: Any) -> Callable:
    """Returns a copy of one of torch's Python functions that does not hand itself to a function mode.

    The mode then sees the torch calls inside the function.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    switched_off = dict.fromkeys(checks, lambda *_: False)
    namespace = {**func.__globals__, **switched_off}
    if "overrides" in func.__code__.co_names:  # it spells out their module
        overrides = types.SimpleNamespace(**{**vars(torch.overrides), **switched_off})
        namespace["torch"] = types.SimpleNamespace(**{**vars(torch), "overrides": overrides})
    opened = types.FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, func.__closure__)
    opened.__kwdefaults__ = func.__kwdefaults__
    return opened
