"""Annotations that only guide the compiler. Their arguments are checked, and they change no value."""

from contextlib import nullcontext
from functools import wraps
from typing import Any, Callable, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .device.graph import leaves
from .device.tracer import Tracer
from .enums import MatMulSerializationMode, MultiConvPlanType, OverlapMode
from .errors import createPoptorchError
from .structure import flattenTensorStructure, reconstructTensorStructure

_Function = TypeVar("_Function", bound=Callable)


def operator(function: _Function) -> _Function:
    """PopTorch's operations are torch operators. So outside its own trace, a function mode or a subclass sees them."""

    @wraps(function)
    def overridable(*args: Any, **kwargs: Any) -> Any:
        tensors = leaves((args, kwargs), Tensor)
        if Tracer.current is None and has_torch_function(tensors):
            return handle_torch_function(overridable, tensors, *args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, overridable)


def require_tensor(function: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise createPoptorchError(f"{function} must take a torch.tensor argument, not a {type(value)}.")
    return value


@operator
def nop(tensor: Tensor) -> Tensor:
    require_tensor("nop", tensor)
    return tensor.clone() if Tracer.current is None else Tracer.current.record_whole("nop", {"x": tensor}, tensor.clone)


@operator
def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    return require_tensor("set_available_memory", tensor).clone()


@operator
def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    OverlapMode(mode)
    return reconstructTensorStructure(input_tensors, map(torch.clone, flattenTensorStructure(input_tensors)))


@operator
def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    return set_overlap_for_input(output_tensors, mode)


@operator
def recomputationCheckpoint(*tensors: Any) -> Any:
    several = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors
    if not all(isinstance(tensor, Tensor) for tensor in several):
        raise ValueError(f"All inputs must be tensors, but they are {[type(each) for each in several]}.")
    copies = type(several)(map(torch.clone, several))
    if Tracer.current is not None:
        Tracer.current.graph.checkpoints += Tracer.current.values_of(copies)
    return copies[0] if several is tensors and len(copies) == 1 else copies


@operator
def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    assert isinstance(mode, MatMulSerializationMode), f"mode must be a MatMulSerializationMode, not {mode!r}"
    assert isinstance(factor, int), f"factor must be an integer, not {factor!r}"
    assert isinstance(keep_precision, bool), f"keep_precision must be a bool, not {keep_precision!r}"
    if Tracer.current is not None and mode != MatMulSerializationMode.Disabled:
        Tracer.current.graph.serialized_operands += Tracer.current.values_of([lhs, rhs])
    return torch.matmul(lhs, rhs)


class NameScope(nullcontext):
    def __init__(self, name: str) -> None:
        assert isinstance(name, str), f"The name of a NameScope must be a string, not {name!r}"
        super().__init__()
        self.name = name


class Attribute(nullcontext):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__()


class MultiConv(nullcontext):
    def __init__(self) -> None:
        super().__init__()

    def _accept(self, name: str, value: Any, kind: type) -> "MultiConv":
        items = value if isinstance(value, (list, tuple)) and value else [value]
        assert value is None or all(isinstance(item, kind) for item in items), f"Invalid {name}: {value!r}"
        return self

    def availableMemoryProportions(self, value: Any) -> "MultiConv":
        return self._accept("available memory proportion", value, float)

    def partialsTypes(self, value: Any) -> "MultiConv":
        if not set(value if isinstance(value, (list, tuple)) else [value]) <= {torch.float, torch.half}:
            raise ValueError(f"Invalid partials types {value!r}. Use torch.float or torch.half.")
        return self

    def enableConvDithering(self, value: Any) -> "MultiConv":
        return self._accept("dithering flag", value, bool)

    def planType(self, value: MultiConvPlanType) -> "MultiConv":
        return self._accept("plan type", value, MultiConvPlanType)

    def perConvReservedTiles(self, value: int) -> "MultiConv":
        return self._accept("number of tiles", value, int)

    def cycleBackOff(self, value: float) -> "MultiConv":
        return self._accept("cycle back-off", value, float)
