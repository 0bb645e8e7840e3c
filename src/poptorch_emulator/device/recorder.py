"""Writes the operators that run into a graph."""

import weakref
from functools import lru_cache, partial
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

from .dtypes import device_copy, is_large, stored_dtype
from .graph import Graph, Node, Value, as_list, leaves, substitute
from .heap import Heap

aten = torch.ops.aten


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


def _geometry(tensor: Tensor) -> Tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _forget(known: Dict[int, Any], identity: int, reference: Any) -> None:
    known.pop(identity, None)


class Recorder:
    """Knows which tensor is which value. It keeps no tensor alive, so recording takes no more memory than running."""

    def __init__(self) -> None:
        self.graph = Graph()
        self._count = 0
        self._heap = Heap()
        self._known: Dict[int, Tuple[Value, weakref.ref]] = {}  # by the identity of each tensor that is alive
        self._views: Dict[int, Dict[Value, Tuple[Any, ...]]] = {}  # by storage, the geometry of each of its values
        self._addresses: List[StorageWeakRef] = []  # these keep a new storage from getting the number of a freed one
        self._borrowed: Set[int] = set()  # the storages whose memory is the host's
        self._negated: Dict[Value, Tensor] = {}  # for the negation of a borrowed tensor, that tensor

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known

    def living_tensors(self) -> Dict[Value, Tensor]:
        found = {value: reference() for value, reference in self._known.copy().values()}
        living = {value: tensor for value, tensor in found.items() if tensor is not None}
        for tensor in living.values():
            tensor._fix_weakref()  # torch's C++ may have been its only owner
        return living

    def example_of(self, weight: Tensor) -> Tensor:
        """Returns the tensor that stands for a host's weight while it is recorded.

        A large one borrows the host's memory. Writes to it are recorded, but leave its values as they are.
        """
        if not (weight.is_floating_point() and is_large(weight)):
            return device_copy(weight)
        stored_dtype(weight.dtype)  # refuses a type that the device lacks
        return self._borrow(weight)

    def _borrow(self, tensor: Tensor) -> Tensor:
        """Returns a tensor on the same memory, with a storage object of its own."""
        borrowed = torch.from_dlpack(tensor.detach().view(-1)).view(tensor.shape).data
        self._borrowed.add(storage_of(borrowed))
        return borrowed

    def declare(self, tensor: Tensor) -> Value:
        value = Value(self._count, storage_of(tensor), tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self._count += 1
        self._known[id(tensor)] = value, weakref.ref(tensor, partial(_forget, self._known, id(tensor)))
        if value.storage not in self._views:
            self._addresses.append(StorageWeakRef(tensor.untyped_storage()))
            self._heap.note(value.size)
        self._views.setdefault(value.storage, {})[value] = _geometry(tensor)
        return value

    def value_of(self, tensor: Tensor) -> Value:
        """A tensor that no recorded operator made is a constant."""
        value = self._known[id(tensor)][0] if self.knows(tensor) else self._same_view(tensor)
        if value is None:
            value = self.declare(tensor)
            self.graph.constants[value] = tensor.detach().clone()
        return value

    def _same_view(self, tensor: Tensor) -> Optional[Value]:
        # Autograd hands back saved tensors as new objects, without an operator that we could see.
        views, geometry = self._views.get(storage_of(tensor), {}), _geometry(tensor)
        return next((value for value in views if views[value] == geometry), None)

    def record(self, op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any], run: Callable) -> Any:
        """Adds a node for ``op``, whose result ``run(op, args, kwargs)`` computes."""
        operands, keywords = substitute((tuple(args), kwargs), Tensor, self.value_of)
        written = written_tensors(op, args, kwargs)
        node = Node(op, operands, keywords, [], False, list(map(self.value_of, written)))
        if node.reshapes_in_place:
            result = run(op, args, kwargs)
            for value, tensor in zip(node.writes, written):
                self._views[value.storage][value] = _geometry(tensor)
        elif op is aten.neg.default and operands[0] in self._negated:  # a common way to copy a weight
            result = self._borrow(self._negated[operands[0]])
        else:
            result = _sparing([each for each in written if storage_of(each) in self._borrowed], run, op, args, kwargs)
        node.returns_sequence = isinstance(result, (list, tuple))
        node.outputs = [
            self.declare(item) if isinstance(item, Tensor) and not self.knows(item) else None
            for item in as_list(result)
        ]
        if op is aten.neg.default and operands[0].storage in self._borrowed and args[0].is_contiguous():
            self._negated[node.results[0]] = args[0]
        for value in node.writes:
            self._negated.pop(value, None)
        self.graph.nodes.append(node)
        return result


def _sparing(spared: List[Tensor], run: Callable, op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
    """Runs ``op`` on copies of the ``spared`` tensors. Where it returns such a copy, the result has the original."""
    if not spared:
        return run(op, args, kwargs)
    copies = {id(tensor): tensor.clone() for tensor in spared}
    originals = {id(copies[id(tensor)]): tensor for tensor in spared}
    result = run(op, *substitute((args, kwargs), Tensor, lambda tensor: copies.get(id(tensor), tensor)))
    return substitute(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))


def call(op: Callable, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
    return op(*args, **kwargs)
