"""Defers what hooks compute from the stand-ins of a step that waits for the device. The host computes that later."""

from typing import Any, Callable, List

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, function_name, map_tensors, tensors_in
from ..base.modes import in_plain_torch
from ..base.private import without_subclasses
from ..base.storages import storage_id
from . import stand_ins
from .graph import Call, Kind, Node, Operand, Place, TensorMetadata, Value
from .layouts import zeros_of
from .stand_ins import Handle, Memory, StandIn
from .step import Step, is_temporary, resolved

# Each of these gives one tensor whose shape follows from its operands' shapes. None draws, and none fails for a value.
_CAN_WAIT = {
    "__abs__", "__add__", "__and__", "__eq__", "__ge__", "__getitem__", "__gt__", "__invert__", "__le__", "__lt__",
    "__mul__", "__ne__", "__neg__", "__or__", "__pow__", "__radd__", "__rdiv__", "__rmul__", "__rsub__", "__rtruediv__",
    "__sub__", "__truediv__", "abs", "add", "all", "amax", "amin", "any", "argmax", "argmin", "bool", "cat", "clamp",
    "clone", "contiguous", "cpu", "data", "detach", "div", "double", "eq", "exp", "flatten", "float", "ge", "gt",
    "half", "int", "isfinite", "isnan", "le", "log", "log_softmax", "long", "lt", "max", "maximum", "mean", "min",
    "minimum", "mul", "ne", "neg", "norm", "permute", "pow", "reshape", "round", "sigmoid", "softmax", "sqrt", "square",
    "squeeze", "stack", "std", "sub", "sum", "t", "tanh", "to", "transpose", "unsqueeze", "var", "view", "where",
}  # fmt: skip
_CHANGE_THE_FIRST = {"__iadd__", "__imul__", "__isub__", "__itruediv__", "add_", "div_", "mul_", "sub_"}


class Epilogue:
    """Adds to a step whose Python has ended. The nodes that it makes are that step's own, and are in no program."""

    def __init__(self, step: Step) -> None:
        self.step = step

    def template(self, tree: Any) -> Any:
        """Returns the tree with a ``Value`` for each tensor, as the tensor is now."""
        return map_tensors(tree, self._value)

    @in_plain_torch
    def _value(self, tensor: Tensor) -> Value:
        if _is_waiting(tensor):
            earlier, value = tensor.handle.step, tensor.handle.value  # type: ignore[attr-defined]
            return value if earlier is self.step else self.promise(value.form, earlier.owe(value, self.step))
        values = (resolved(tensor) if type(tensor) is StandIn else tensor).detach().clone()
        value = Node(Kind.INPUT, [TensorMetadata.of(values)]).results[0]
        self.step.known[value] = values
        return value

    def promise(self, form: TensorMetadata, find: Callable[[], Any]) -> Value:
        """Returns an input whose values ``find`` gives, or puts among the step's known ones."""
        value = Node(Kind.INPUT, [form._replace(requires_grad=False)]).results[0]
        self.step.promised[value] = find
        return value

    def stand_in(self, value: Value) -> StandIn:
        """Returns a new stand-in for a value of the step."""
        made = stand_ins.make(Handle(self.step, value), False)
        self.step.hold(made)
        return made

    @in_plain_torch
    def defer(self, func: Callable, args: Arguments, kwargs: Keywords) -> Any:
        """Returns a stand-in for the result, or ``NotImplemented`` if the call needs the values now."""
        name, operands = function_name(func), tensors_in((args, kwargs))
        with without_subclasses():
            if not (_can_wait(name, args, operands) and "out" not in kwargs):
                return NotImplemented
            examples = {id(each): _example(each) for each in operands}
            example_args, example_kwargs = map_tensors((args, kwargs), lambda each: examples[id(each)])
            try:
                result = func(*example_args, **example_kwargs)
            except Exception:  # with the real values, it fails as on the CPU
                return NotImplemented
            if type(result) is not Tensor:
                return NotImplemented
            if name in _CHANGE_THE_FIRST:
                return self._change(func, (args, kwargs), operands)
            source = next((each for each in operands if storage_id(examples[id(each)]) == storage_id(result)), None)
            if source is not None and result is examples[id(source)]:
                return source
            if source is not None and not (type(source) is StandIn and source.handle.step is self.step):
                return NotImplemented
            form = TensorMetadata.of(result, int(result.storage_offset()))
            made = self.stand_in(self._node(func, (args, kwargs), operands, form).results[0])
            if isinstance(source, StandIn):  # the result is a view
                memory = source.handle.memory or Memory(self.step, source.handle.value)
                source.handle.memory = made.handle.memory = memory
                source.handle.base = made.handle.base = memory.value
            return made

    def _node(self, func: Callable, arguments: Any, operands: List[Tensor], form: TensorMetadata) -> Call:
        positions = iter(range(len(operands)))
        template = map_tensors(arguments, lambda _: Operand(next(positions)))
        return Call(func, template, list(map(self._value, operands)), [form], Place())

    def _change(self, func: Callable, arguments: Any, operands: List[Any]) -> Tensor:
        """Defers a call that changes its first operand in place, and returns that operand."""
        target = operands[0]
        node = self._node(func, arguments, operands, target.handle.value.form._replace(requires_grad=False))
        node.writes, node.picks = [0], []
        if target.handle.step is not self.step:
            self.step.hold(target)
        target.handle = Handle(self.step, node.results[0])
        return target


def _is_waiting(tensor: Tensor) -> bool:
    """Tells whether the tensor is a stand-in of a step that has ended.

    A view of a weight or of a real tensor does not count, since its values may change before the device has run.
    """
    if type(tensor) is not StandIn:
        return False
    handle = tensor.handle
    return not handle.step.is_running and (handle.memory is None or is_temporary(handle.memory))


def _can_wait(name: str, args: Arguments, operands: List[Tensor]) -> bool:
    """Tells whether the call would give the same result after the device has run."""
    if not all(_is_waiting(each) or (type(each) is Tensor and not each.requires_grad) for each in operands):
        return False
    if name in _CHANGE_THE_FIRST:
        return type(args[0]) is StandIn and args[0].handle.memory is None
    if name == "__getitem__":
        return len(operands) == 1 and operands[0] is args[0]
    return name in _CAN_WAIT and not (name == "where" and len(args) == 1)


def _example(tensor: Tensor) -> Tensor:
    """Returns zeros in the place of a stand-in, for shape propagation."""
    with torch.inference_mode(False):
        return zeros_of(tensor.handle.value.form) if type(tensor) is StandIn else tensor
