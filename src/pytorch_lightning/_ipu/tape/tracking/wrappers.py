"""A *wrapper* is an instance of a user's subclass of ``Tensor`` whose values are those of a stand-in."""

from typing import Any, Callable, Dict, Tuple
from weakref import ref

from torch import Tensor

from ..stand_ins import StandIn

#: By the identity of each wrapper: a weak reference to the wrapper, and the stand-in behind it.
Wrappers = Dict[int, Tuple[Callable[[], Any], Tensor]]


def add_wrapper(wrappers: Wrappers, wrapper: Tensor, inner: StandIn) -> None:
    """Notes that ``inner`` is behind ``wrapper``, for as long as the wrapper lives."""
    key = id(wrapper)
    wrappers[key] = ref(wrapper, lambda _: wrappers.pop(key, None)), inner


def dissolve_wrappers(wrappers: Wrappers) -> None:
    """Turns each wrapper into a stand-in, since outside a step nothing looks behind a wrapper."""
    while wrappers:
        _, (reference, inner) = wrappers.popitem()
        wrapper = reference()
        if wrapper is not None and type(inner) is StandIn:
            wrapper.own_class = type(wrapper)
            wrapper.__class__ = StandIn
            wrapper.handle = inner.handle
            inner.handle.step.hold(wrapper)
