"""Rules for the parts of autograd's interface that are methods and attributes of a tensor."""

import inspect
from typing import Any

from ...base.calls import Arguments, Keywords
from ...base.errors import refusal
from ..derivatives import is_leaf
from ..protocol import RecorderProtocol
from ..stand_ins import StandIn
from .registry import rule


@rule("requires_grad_ requires_grad= _is_param=")
def _set_flag(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    result = func(*args, **kwargs)
    if type(args[0]) is StandIn:
        recorder.tracker.follow_flag(args[0])
    return result


@rule("backward grad grad=")
def _gradient(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Handles ``backward``, ``autograd.grad``, and reading or setting a tensor's ``.grad``."""
    if inspect.isfunction(func):  # torch's own Python leads to the engine
        if kwargs.get("is_grads_batched"):
            raise refusal("`is_grads_batched=True` has no form on an IPU. Call `autograd.grad` once for each.")
        return recorder.step_into(func, args, kwargs)
    holder = recorder.autograd.gradient_holder
    if recorder.tracker.is_weight(args[0]):
        return holder.gradient_of(*args) if name == "grad" else holder.set_gradient(*args)
    holder.before_read()
    return func(*args, **kwargs)


class _OpaqueFunction:
    """The ``grad_fn`` of a stand-in. It has a name, and refuses any other use."""

    def __init__(self, call: str) -> None:
        self._call = call

    def name(self) -> str:
        return f"the gradient of {self._call}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise refusal(
            f"`grad_fn.{name}` needs torch's own graph, which a step on the IPU has not. Use `register_hook`."
        )


@rule("grad_fn")
def _gradient_function(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Returns a tensor's ``grad_fn``.

    That of a custom function is its context, on which a module's backward hooks hang.
    """
    if type(args[0]) is not StandIn:
        return func(*args)
    value = recorder.tracker.value(args[0])
    if not value.form.requires_grad or is_leaf(value.node):
        return None
    return recorder.autograd.functions.get(value.node) or _OpaqueFunction(value.node.name)


@rule("is_leaf")
def _is_leaf(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> bool:
    return _gradient_function(recorder, func, name, args, kwargs) is None if type(args[0]) is StandIn else func(*args)


@rule("register_hook retain_grad")
def _hook(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    tensor = args[0]
    if type(tensor) is not StandIn or not tensor.requires_grad:
        return func(*args, **kwargs)
    autograd = recorder.autograd
    return autograd.retain_gradient(tensor) if name == "retain_grad" else autograd.register_hook(*args, **kwargs)
