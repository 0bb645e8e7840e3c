"""Binds a call to ``forward``'s signature, and holds later calls to the one that was compiled."""

import inspect
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Tuple

from torch import Tensor

from .errors import createPoptorchError
from .log import logger
from .structure import flattenTensorStructure, reconstructTensorStructure

if TYPE_CHECKING:
    from .options import Options


class Call(NamedTuple):
    names: List[str]  #: of the positional arguments
    args: Tuple[Any, ...]
    kwargs: Dict[str, Any]

    def tensors(self, compiled: "Call") -> List[Tensor]:
        return flattenTensorStructure((self.args, self.kwargs), (compiled.args, compiled.kwargs))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Call":
        changed = map(change, self.tensors(self))
        return Call(self.names, *reconstructTensorStructure((self.args, self.kwargs), changed))


class Binder:
    def __init__(self, forward: Callable) -> None:
        self._parameters = list(inspect.signature(forward).parameters.values())
        self._kinds = {parameter.kind for parameter in self._parameters}

    def bind(self, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Call:
        """Fills in the defaults, and makes positional whatever can be."""
        known = [parameter.name for parameter in self._parameters]
        if inspect.Parameter.VAR_POSITIONAL not in self._kinds:
            assert len(args) <= len(known), f"Too many arguments provided: expected {known}, but got {len(args)}."
        if inspect.Parameter.VAR_KEYWORD not in self._kinds:
            for name in kwargs:
                assert name in known, f"{name} is not a valid parameter. `forward` takes {known}."
        names: List[str] = []
        positional, named = list(args), dict(kwargs)
        for index, parameter in enumerate(self._parameters):
            name = parameter.name
            if parameter.kind is parameter.VAR_POSITIONAL:
                names += [f"*{name}[{offset}]" for offset in range(len(args) - index)]
            elif parameter.kind is parameter.VAR_KEYWORD:
                continue
            elif index < len(args) and parameter.kind is not parameter.KEYWORD_ONLY:
                assert name not in named, f"Parameter {name} was passed more than once."
                names.append(name)
            else:
                value = named.pop(name, parameter.default)
                if value is parameter.empty:
                    raise createPoptorchError(f"Mandatory parameter {name} missing from the call.")
                if parameter.kind is parameter.KEYWORD_ONLY:
                    named[name] = value
                else:
                    names.append(name)
                    positional.append(value)
        return Call(names, tuple(positional), named)


def first_micro_batch(call: Call, options: "Options") -> Call:
    iterations, steps = options.device_iterations, options.Training.gradient_accumulation
    groups = options.replication_factor // options.input_group_size
    parts = iterations * groups * steps
    if _holds_dictionary([*call.args, *call.kwargs.values()]):
        logger.warning("Dicts as inputs only have partial support: their keys are fixed when compiling.")

    def cut(tensor: Tensor) -> Tensor:
        rows = len(tensor) if tensor.dim() else 1
        assert rows % parts == 0, (
            f"Invalid batch dimension: in the input of shape {tuple(tensor.shape)} it is {rows}, but it must be a"
            f" multiple of deviceIterations ({iterations}) * replicas with their own input ({groups}) *"
            f" gradientAccumulation ({steps}) = {parts}. `poptorch.DataLoader` makes such batches."
        )
        if tensor.requires_grad:
            logger.warning("Input tensor has requires_grad=True set. It is detached: inputs get no gradient.")
        return tensor.detach()[: rows // parts] if tensor.dim() else tensor.detach()

    return call.map(cut)


def _holds_dictionary(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, (list, tuple)) and any(map(_holds_dictionary, value)))


def check_same(compiled: Call, given: Call) -> None:
    if len(compiled.args) != len(given.args):
        raise _mismatch("Number of positional arguments mismatch", f"{len(compiled.args)} arguments", len(given.args))
    for name, expected, actual in zip(compiled.names, compiled.args, given.args):
        _compare(name, expected, actual)
    _compare_keys("named arguments", compiled.kwargs, given.kwargs)
    for name, expected in compiled.kwargs.items():
        _compare(name, expected, given.kwargs[name])


def _compare(name: str, expected: Any, actual: Any) -> None:
    if type(expected) is not type(actual):
        raise _mismatch(f"Type mismatch for {name}", type(expected), type(actual))
    if isinstance(expected, Tensor):
        if expected.dtype != actual.dtype:
            raise _mismatch(f"Data type mismatch for {name}", expected.dtype, actual.dtype)
        if expected.shape != actual.shape:
            raise _mismatch(f"Shape mismatch for {name}", expected.shape, actual.shape)
    elif isinstance(expected, tuple):
        if len(expected) != len(actual):
            raise _mismatch(f"Length mismatch for {name}", f"{len(expected)} elements", len(actual))
        for index, pair in enumerate(zip(expected, actual)):
            _compare(f"{name}[{index}]", *pair)
    elif isinstance(expected, dict):
        _compare_keys(name, expected, actual)
        for key, item in expected.items():
            _compare(f"{name}[{key}]", item, actual[key])
    elif flattenTensorStructure(expected):  # of a list or a registered type, only the tensors are checked
        _compare(name, tuple(flattenTensorStructure(expected)), tuple(flattenTensorStructure(actual)))
    elif expected != actual:
        raise _mismatch(f"Value mismatch for {name}", expected, actual)


def _compare_keys(name: str, expected: Dict[Any, Any], actual: Dict[Any, Any]) -> None:
    if expected.keys() != actual.keys():
        differences = {"Unexpected": actual.keys() - expected.keys(), "Missing": expected.keys() - actual.keys()}
        details = [
            f"{kind} arguments: {', '.join(sorted(map(str, keys)))}" for kind, keys in differences.items() if keys
        ]
        raise _changed_inputs(f"Keys mismatch for {name}: {'. '.join(details)}")


def _mismatch(what: str, expected: Any, actual: Any) -> Exception:
    return _changed_inputs(f"{what}: expected {expected} but got {actual}")


def _changed_inputs(problem: str) -> Exception:
    return createPoptorchError(f"{problem}.\nAn executor never compiles again: other inputs need another executor.")
