"""Lets the device do large elementwise work on the batch, such as turning bytes into normalized floats.

While a step's Python runs, the host makes such a call as always, and the call goes onto the tape as well. If its result
is then handed to the device, the graph's value takes its place. A replay leaves out what the host no longer needs.
"""

from typing import Any, Callable, Dict, List, Optional

import torch
from torch import Tensor

from ..base.calls import map_tensors, tensors_in
from ..base.private import no_dispatch
from .graph import Value
from .host_log import HostCall
from .inputs import OPERAND, Offloaded
from .plan import SMALL
from .tracker import Tracker

_VIEWS = {
    "__getitem__", "contiguous", "expand", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view",
}  # fmt: skip
_ELEMENTWISE = {
    "__add__", "__and__", "__div__", "__eq__", "__ge__", "__gt__", "__iadd__", "__idiv__", "__imul__", "__invert__",
    "__isub__", "__itruediv__", "__le__", "__lt__", "__mul__", "__ne__", "__neg__", "__or__", "__radd__", "__rmul__",
    "__rsub__", "__sub__", "__truediv__", "add", "add_", "bool", "clamp", "clamp_", "clone", "div", "div_", "eq",
    "flip", "float", "ge", "gt", "half", "le", "lt", "masked_fill", "masked_fill_", "mul", "mul_", "ne", "neg",
    "repeat", "sub", "sub_", "to", "type", "where",
}  # fmt: skip
#: The names of the calls that may be offloaded.
OFFLOADABLE = _VIEWS | _ELEMENTWISE
_BYTES_SENT = {torch.bool: 1, torch.uint8: 1, torch.int8: 1, torch.half: 2, torch.float: 4, torch.int: 4, torch.long: 4}
_RESULT_TYPES = (torch.bool, torch.half, torch.float)
_MUCH_WORK = 2**15  # elements, from which on a call is worth offloading although it saves no bytes
_FAR_FROM_OVERFLOW = 2**12


def has_fixed_shape(name: str, call: HostCall) -> bool:
    """Tells whether the call gives one tensor whose shape follows from its operands' shapes.

    Such a call must also fail for no values.
    """
    if name not in OFFLOADABLE or len(call.results) != 1 or "out" in call.kwargs or call.generators:
        return False
    if name == "__getitem__":
        index = call.args[1]
        return all(map(_takes_all, index if type(index) is tuple else (index,)))
    if name in _VIEWS or name in ("flip", "repeat"):
        return len(tensors_in((call.args, call.kwargs))) == 1
    return name != "where" or len(call.args) == 3


def _takes_all(item: Any) -> bool:
    """Tells whether this part of an index leaves out no element."""
    return item is None or item is Ellipsis or (type(item) is slice and item.start is item.stop is item.step is None)


class Offloader:
    """Decides for each host call whether the device is to make it too. Each ``Recorder`` makes one."""

    def __init__(self, tracker: Tracker, record: Callable, precision: str) -> None:
        """Takes ``record``, which makes a torch call as if the step had."""
        self._tracker, self._inputs, self._record, self._precision = tracker, tracker.inputs, record, precision

    def consider(self, name: str, call: HostCall, first: Optional[Offloaded]) -> None:
        """Records a call that the host has just made, if the device should compute its result too.

        ``first`` is the offloaded value of the first operand before the call, which may have changed that operand in
        place.
        """
        if not (call.results and call.results[0].numel() > SMALL and has_fixed_shape(name, call)):
            return
        result, operands = call.results[0], tensors_in((call.args, call.kwargs))
        is_plain = all(type(each) is Tensor and each.layout is torch.strided for each in (result, *operands))
        if not is_plain or result.dtype not in _RESULT_TYPES or result.requires_grad or result.is_meta:
            return
        if call.written and first is None:  # the operand's former values are lost
            return
        if not call.written and any(result is each for each in operands):  # the call has done nothing
            return
        offloaded = {id(each): self._inputs.offloaded(each) for each in operands}
        if call.written:
            offloaded[id(result)] = first
        with no_dispatch():
            cost = self._cost(name, result, operands, offloaded)
        if cost is not None:
            value = self._record_too(call, offloaded)
            is_alike = value.form.shape == result.shape and value.form.dtype == result.dtype
            if is_alike and self._is_safe_to_halve(value, result):
                self._inputs.note_offloaded(result, Offloaded(value, cost))

    def _cost(self, name: str, result: Tensor, operands: List[Tensor], offloaded: Dict[int, Any]) -> Optional[int]:
        """Returns the bytes that the device would need in place of the result, or ``None`` if that is no gain."""
        sent = [each for each in operands if offloaded[id(each)] is None]
        if any(each.dtype not in _BYTES_SENT for each in sent) or (name in _VIEWS and sent):
            return None
        varying = [each for each in sent if self._inputs.log.varies(each)]
        cost = sum(_distinct(each) * _BYTES_SENT[each.dtype] for each in varying if each.numel() > SMALL // 8)
        cost += sum(each.cost for each in offloaded.values() if each is not None)
        halves = result.dtype == torch.float and self._precision != "32-true"
        own = result.numel() * (2 if halves else result.element_size())
        wide = [each for each in sent if each.dtype == torch.long]
        if wide and (4 * cost > own or any(each.abs().max() > 2**24 for each in wide)):  # the device has 32 bits
            return None
        follows_batch = bool(varying) or len(sent) < len(operands)
        return cost if follows_batch and (cost < own or (cost == own and result.numel() >= _MUCH_WORK)) else None

    def _record_too(self, call: HostCall, offloaded: Dict[int, Any]) -> Value:
        """Puts the call onto the tape, and returns the value of its result."""

        def stand_in(tensor: Tensor) -> Tensor:
            known = offloaded[id(tensor)]
            if known is None and not tensor.dim():  # torch treats it as a number
                return tensor
            return self._tracker.stand_in(self._inputs.take(tensor, OPERAND) if known is None else known.value)

        args, kwargs = map_tensors((call.args, call.kwargs), stand_in)
        return self._tracker.value(self._record(call.func, *args, **kwargs))

    def _is_safe_to_halve(self, value: Value, result: Tensor) -> bool:
        """Tells whether the result has been far from float16's limit in the first step.

        The host checks its own casts to float16, so it keeps whatever has been large.
        """
        if result.dtype != torch.float or self._precision == "32-true":
            return True
        with no_dispatch():
            return self._tracker.graph.once((_is_moderate, value), _is_moderate, result)


def _is_moderate(tensor: Tensor) -> bool:
    return bool(tensor.abs().max() < _FAR_FROM_OVERFLOW)


def _distinct(tensor: Tensor) -> int:
    """Counts the elements of a tensor without those that ``expand`` has repeated."""
    return torch.Size(size for size, stride in zip(tensor.shape, tensor.stride()) if stride).numel()
