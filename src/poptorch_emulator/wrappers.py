"""The classes that a training executor gives the user's model and weights, so that touching them pulls the weights."""

import copy
import weakref
from collections import OrderedDict
from itertools import chain
from typing import TYPE_CHECKING, Any, Dict, Tuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .errors import createPoptorchError

if TYPE_CHECKING:
    from .executor import PoplarExecutor

_PULLING_ATTRIBUTES = ("_parameters", "_buffers", "forward")
# PopTorch remembers these for good, so any later compile wraps a destroyed executor's tensors again.
_former_wrappers = WeakIdKeyDictionary()


def is_wrapped(instance: Any) -> bool:
    return "_is_poptorch_wrapper" in vars(type(instance))


def _unwrapped_copy(instance: Any) -> Any:
    wrapper = type(instance)
    instance.__class__ = wrapper.__base__
    try:
        return copy.copy(instance)
    finally:
        instance.__class__ = wrapper


def restore_wrapper(instance: Any) -> Any:
    if instance in _former_wrappers:
        instance.__class__ = _former_wrappers[instance]
    return instance


def _reduce(instance: Any) -> Tuple[Any, ...]:
    """A shallow copy gets the class back, and so the tie to the training executor. A pickle does not."""
    if isinstance(instance, Tensor):
        instance.shape  # noqa: B018 - pulls the weights
    duplicate = _unwrapped_copy(instance)
    _former_wrappers[duplicate] = type(instance)
    return restore_wrapper, (duplicate,)


def wrap(model: nn.Module, executor: "PoplarExecutor") -> None:
    owner = weakref.ref(executor)

    def pull(_: Any = None) -> bool:
        alive = owner()
        return alive is not None and alive.copyWeightsToHostIfNeeded()

    def tensor_attribute(self: Tensor, name: str) -> Any:
        pull()
        return object.__getattribute__(self, name)

    def parameter_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pull()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def buffer_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pull()
        return Tensor.__torch_function__.__func__(cls, func, (), args, kwargs)  # type: ignore[attr-defined]

    def model_attribute(self: nn.Module, name: str) -> Any:
        if name == "_host_weights_version":
            return getattr(owner(), name, None)
        if name in _PULLING_ATTRIBUTES:
            pull()
        return object.__getattribute__(self, name)

    def missing_model_attribute(self: nn.Module, name: str) -> Any:
        found = model_class.__getattr__(self, name)
        if isinstance(found, nn.Parameter):
            pull()
        return found

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Dict[str, Any]:
        state = model_class.state_dict(self, *args, **kwargs)
        return OrderedDict((key, _unwrapped_copy(item) if is_wrapped(item) else item) for key, item in state.items())

    def destroy(self: nn.Module) -> None:
        alive = owner()
        if alive is not None:
            alive.destroy()

    def derive(base: type, name: str, **members: Any) -> type:
        derived = type(name, (base,), {"_is_poptorch_wrapper": True, **members})
        derived.__reduce_ex__ = lambda self, protocol: _reduce(self)  # type: ignore[method-assign, assignment, misc]
        return derived

    model_class = type(model)
    for buffer in model.buffers():
        if type(buffer) is not Tensor:
            raise createPoptorchError(f"All buffers must be an instance of torch.Tensor, but one is a {type(buffer)}.")
    for tensors, base, name, function in (
        (model.parameters(), nn.Parameter, "PoptorchParameter", parameter_function),
        (model.buffers(), Tensor, "PoptorchBuffer", buffer_function),
    ):
        wrapper = derive(base, name, __getattribute__=tensor_attribute, __torch_function__=classmethod(function))
        for tensor in tensors:
            tensor.__class__ = wrapper
    model.__class__ = derive(
        model_class,
        f"Poptorch{model_class.__name__}",
        __getattribute__=model_attribute,
        __getattr__=missing_model_attribute,
        copyWeightsToHostIfNeeded=pull,
        state_dict=state_dict,
        destroy=destroy,
    )


def unwrap(model: nn.Module) -> None:
    for instance in [*chain(model.buffers(), model.parameters()), model]:
        if is_wrapped(instance):
            wrapper = type(instance)
            instance.__class__ = wrapper.__base__  # type: ignore[assignment]
            _former_wrappers[instance] = wrapper


def rewrap(model: nn.Module) -> None:
    for instance in [*chain(model.buffers(), model.parameters()), model]:
        restore_wrapper(instance)
