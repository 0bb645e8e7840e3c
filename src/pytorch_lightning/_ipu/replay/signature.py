"""Describes the arguments of a call, so that calls which the Python cannot tell apart have equal descriptions."""

import collections
from enum import Enum
from functools import lru_cache
from types import FunctionType
from typing import Any, Dict, Hashable, List, Optional, Tuple

import numpy as np
import torch
from torch import Tensor, nn

from ..base import private
from ..tape.precision import is_autocast_off
from ..tape.stand_ins import StandIn
from ..tape.step import is_temporary
from ..tape.tracker import Tracker
from .knowledge import ATOMS, Unproven, is_written_in_c

_WITH_SIGNED_ZERO = {complex, float, np.float32, np.float64}  # described by their text, since `0.0 == -0.0`
_DEEPEST = 10
_LONGEST = 1000


def switches() -> Tuple[Any, ...]:
    """Returns the global state of torch that a call may look at, beginning with inference mode and CPU autocast."""
    return (
        torch.is_inference_mode_enabled(),
        private.is_cpu_autocast_enabled(),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled(),
        is_autocast_off(),
    )


@lru_cache(maxsize=1024)
def has_only_attributes(kind: type, *bases: type) -> bool:
    """Tells whether an instance has no state but its ``__dict__`` and what it holds as one of ``bases``."""
    own = (each for each in kind.__mro__ if each not in (object, *bases))
    is_plain = not any(is_written_in_c(each) or vars(each).get("__slots__") for each in own)
    return is_plain and bool(kind.__dictoffset__) and not hasattr(kind, "__del__")


class Signature:
    """Describes the arguments of one call in a hashable ``key``, or raises ``Unproven`` if it cannot.

    A stand-in counts by its value in the graph, a host tensor by its form, and a module, a function or a weight by its
    identity. Make a signature with the handlers of tensor subclasses switched off. Without a tracker, it takes no
    stand-ins.
    """

    def __init__(self, arguments: Any, tracker: Optional[Tracker]) -> None:
        self._tracker = tracker
        #: The tensors and the containers that can change, by their identity. They fill a region's first slots.
        self.found: Dict[int, Any] = {}
        self.shared: List[Any] = []  #: the objects that count by their identity
        self.key = self._describe(arguments, 0)

    def _describe(self, item: Any, depth: int) -> Any:
        kind: Any = type(item)
        if kind in ATOMS:
            return kind, repr(item) if kind in _WITH_SIGNED_ZERO else item
        if issubclass(kind, tuple) and not kind.__dictoffset__:
            return self._describe_all(kind, item, depth)
        if id(item) in self.found:
            return "the same as", list(self.found).index(id(item))
        is_weight = self._tracker is not None and self._tracker.is_weight(item)
        if is_weight or issubclass(kind, (Enum, FunctionType, nn.Module, type)):
            self.shared.append(item)
            return "the object", id(item)
        self.found[id(item)] = item
        if issubclass(kind, Tensor):
            return self._describe_stand_in(item) if kind is StandIn else self._describe_tensor(item)
        if kind is list:
            return self._describe_all(kind, item, depth)
        if kind is dict or kind is collections.OrderedDict:
            return self._describe_all(kind, [*item, *item.values()], depth)
        if has_only_attributes(kind):
            return kind, self._describe(vars(item), depth + 1)
        raise Unproven(f"it takes a `{kind.__name__}`")

    def _describe_all(self, kind: type, items: Any, depth: int) -> Hashable:
        if depth > _DEEPEST or len(items) > _LONGEST:
            raise Unproven(f"it takes a `{kind.__name__}` that is long or deeply nested")
        return (kind, *[self._describe(each, depth + 1) for each in items])

    def _describe_tensor(self, tensor: Tensor) -> Hashable:
        if type(tensor) is not Tensor or tensor.requires_grad or tensor.layout is not torch.strided or vars(tensor):
            raise Unproven("it takes a host tensor that is sparse, has a gradient, or has a class or attributes")
        offloaded = None if self._tracker is None else self._tracker.inputs.offloaded(tensor)
        return tensor.shape, tensor.dtype, tensor.stride(), offloaded

    def _describe_stand_in(self, stand_in: StandIn) -> Hashable:
        handle, tracker = stand_in.handle, self._tracker
        is_plain = handle.memory is None or (is_temporary(handle.memory) and handle.memory.link is None)
        is_plain &= len(vars(stand_in)) == 1 and (handle.alias is None or handle.alias.history is None)
        if tracker is None or handle.step is not tracker.step or not is_plain:
            raise Unproven("it takes a view of a weight, or a result of an earlier step")
        return tracker.value(stand_in), stand_in.requires_grad
