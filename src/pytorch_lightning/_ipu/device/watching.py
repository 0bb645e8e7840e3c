"""The tensor subclass that notices when somebody uses the values of a weight."""

import sys
from typing import Any, Callable

from torch import Tensor, nn

from ..base.calls import function_name
from ..base.private import without_subclasses
from ..base.trust import trusted

_READS_NO_VALUES = {
    "__hash__", "__len__", "device", "dim", "dtype", "element_size", "grad", "grad_fn", "is_cuda", "is_floating_point",
    "is_leaf", "is_sparse", "layout", "ndim", "nelement", "numel", "requires_grad", "shape", "size",
}  # fmt: skip


def watching_subclass(plain: type, expose: Callable[[], None]) -> type:
    """Returns a subclass of ``plain``, with the same name, that calls ``expose`` before any use of the values."""

    def torch_function(cls: type, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) not in _READS_NO_VALUES and getattr(func, "__self__", None) is not Tensor.grad:
            expose()
        with without_subclasses():
            return func(*args, **(kwargs or {}))

    def after_exposing(name: str) -> Callable:
        def method(tensor: Tensor, *args: Any) -> Any:
            expose()
            return getattr(plain, name)(tensor, *args)

        return method

    @trusted
    def detach(tensor: Tensor) -> Tensor:
        # `nn.Parameter(weight)` has seen a subclass, and requires its `detach` to keep the type.
        if plain is nn.Parameter and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            expose()
            return nn.Parameter(tensor, requires_grad=False)
        return plain.detach(tensor)  # type: ignore[attr-defined]

    members = {name: after_exposing(name) for name in ("__deepcopy__", "__reduce_ex__")}
    members.update(__torch_function__=classmethod(torch_function), detach=detach)  # type: ignore[call-overload]
    return type(plain.__name__, (plain,), members)
