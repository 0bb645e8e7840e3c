"""Writes the operators that run into a graph."""

from functools import lru_cache
from typing import Any, Callable, Dict, List, Optional, Tuple

from torch import Tensor
from torch._ops import OpOverload

from .graph import Graph, Node, Value, as_list, leaves, substitute


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def bound_arguments(op: OpOverload, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Dict[str, Any]:
    return {**{declared.name: arg for declared, arg in zip(op._schema.arguments, args)}, **kwargs}


@lru_cache(maxsize=None)
def _written_names(op: OpOverload) -> List[str]:
    return [each.name for each in op._schema.arguments if each.alias_info is not None and each.alias_info.is_write]


def written_tensors(op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> List[Tensor]:
    """The arguments that ``op`` changes in place."""
    if not isinstance(op, OpOverload):
        return []
    names = _written_names(op)
    if op.__name__.startswith("native_batch_norm.") and bound_arguments(op, args, kwargs)["training"]:
        names = [*names, "running_mean", "running_var"]  # its schema keeps quiet about this
    given = bound_arguments(op, args, kwargs) if names else {}
    return leaves([given.get(name) for name in names], Tensor)


class Recorder:
    """Knows which tensor is which value. It keeps them all alive, so that their identities stay unique."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.tensors: Dict[Value, Tensor] = {}
        self._values: Dict[int, Value] = {}

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._values

    def declare(self, tensor: Tensor) -> Value:
        value = Value(len(self.tensors), storage_of(tensor), tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self._values[id(tensor)], self.tensors[value] = value, tensor
        return value

    def value_of(self, tensor: Tensor) -> Value:
        """A tensor that no recorded operator made is a constant."""
        value = self._values.get(id(tensor)) or self._same_view(tensor)
        if value is None:
            value = self.declare(tensor)
            self.graph.constants[value] = tensor.detach().clone()
        return value

    def _same_view(self, tensor: Tensor) -> Optional[Value]:
        # Autograd hands back saved tensors as new objects, without an operator that we could see.
        def geometry(each: Tensor) -> Tuple[Any, ...]:
            return each.storage_offset(), each.shape, each.stride(), each.dtype

        storage = storage_of(tensor)
        views = (value for value in self.tensors if value.storage == storage)
        return next((value for value in views if geometry(self.tensors[value]) == geometry(tensor)), None)

    def record(self, op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any], run: Callable) -> Any:
        """Adds a node for ``op``, whose result ``run(op, args, kwargs)`` computes."""
        operands, keywords = substitute((tuple(args), kwargs), Tensor, self.value_of)
        writes = [self.value_of(tensor) for tensor in written_tensors(op, args, kwargs)]
        result = run(op, args, kwargs)
        outputs = [
            self.declare(item) if isinstance(item, Tensor) and not self.knows(item) else None
            for item in as_list(result)
        ]
        self.graph.nodes.append(Node(op, operands, keywords, outputs, isinstance(result, (list, tuple)), writes))
        return result


def call(op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
    return op(*args, **kwargs)
