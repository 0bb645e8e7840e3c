"""The recorded program: ATen operators on values that may share storage."""

from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Set, Tuple

import torch
from torch import Tensor

from ..execution import Placement

_DENSE_VIEWS = {"_unsafe_view", "permute", "squeeze", "t", "transpose", "unsqueeze", "view"}


@dataclass(eq=False)
class Value:
    index: int
    storage: int  #: equal for values that are views of each other


@dataclass(eq=False)
class Node:
    op: Callable
    args: Tuple[Any, ...]
    kwargs: Dict[str, Any]
    outputs: List[Optional[Value]]  #: flattened; ``None`` where the operator returned nothing new
    returns_sequence: bool
    writes: List[Value]
    location: str = ""
    placement: Optional[Placement] = None  #: ``None`` after a block has ended
    loss: str = ""  #: the loss function of which this node is the marker
    hidden_from_autograd: bool = False
    lowered_whole: bool = False  #: part of a function that PopTorch handles before torch can decompose it

    @property
    def reads(self) -> List[Value]:
        return list(leaves((self.args, self.kwargs), Value))

    @property
    def results(self) -> List[Value]:
        return [value for value in self.outputs if value is not None]

    @property
    def name(self) -> str:
        return getattr(self.op, "__name__", "").split(".")[0]

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ())

    @property
    def reshapes_in_place(self) -> bool:
        return torch.Tag.inplace_view in getattr(self.op, "tags", ())

    @property
    def is_dense_view(self) -> bool:
        """It shows each element once, so a conversion keeps its strides."""
        return self.name in _DENSE_VIEWS and not any(isinstance(each, torch.dtype) for each in self.args)

    @property
    def reads_only_shapes(self) -> bool:
        return self.name.endswith("_like") or self.name.startswith("new_")


@dataclass
class Graph:
    nodes: List[Node] = field(default_factory=list)
    inputs: List[Value] = field(default_factory=list)
    weights: Dict[str, Value] = field(default_factory=dict)
    constants: Dict[Value, Tensor] = field(default_factory=dict)
    outputs: List[Value] = field(default_factory=list)
    origins: Dict[Value, str] = field(default_factory=dict)  #: the line that made a constant
    from_subgraphs: List[Value] = field(default_factory=list)  #: the results of loops and branches

    def values(self) -> List[Value]:
        computed = (value for node in self.nodes for value in node.results)
        return [*self.inputs, *self.weights.values(), *self.constants, *computed]

    def replace_values(self, same_as: Dict[Value, Value]) -> None:
        """Makes everything read ``same_as[value]`` in place of ``value``."""

        def resolve(tree: Any) -> Any:
            return substitute(tree, Value, lambda value: same_as.get(value, value))

        for node in self.nodes:
            node.args, node.kwargs, node.writes = resolve((node.args, node.kwargs, node.writes))
        self.outputs = resolve(self.outputs)

    def written_storages(self) -> Set[int]:
        return {value.storage for node in self.nodes for value in node.writes}

    def prune(self, keep: Callable[[Node], bool] = lambda node: False) -> None:
        """Drops the nodes that reach no output, and change no weight or input."""
        needed = set(self.outputs)
        storages = {value.storage for value in (*self.outputs, *self.inputs, *self.weights.values())}
        live = []
        for node in reversed(self.nodes):
            if keep(node) or needed.intersection(node.results) or any(v.storage in storages for v in node.writes):
                live.append(node)
                needed.update(node.reads)
                storages.update(value.storage for value in node.reads)
        self.nodes = live[::-1]

    def dependents(self, sources: Iterable[Value]) -> List[Node]:
        """The nodes that the contents of ``sources`` flow into."""
        reached = {value.storage for value in sources}
        found = []
        for node in self.nodes:
            if any(value.storage in reached for value in node.reads):
                found.append(node)
                reached.update(value.storage for value in (*node.results, *node.writes))
        return found


def leaves(tree: Any, kind: type) -> Iterator[Any]:
    """Yields the instances of ``kind`` among an operator's arguments or results."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item, kind)


def substitute(tree: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """Copies an operator's arguments, with each instance of ``kind`` replaced."""
    if isinstance(tree, kind):
        return replace(tree)
    if type(tree) in (list, tuple):
        return type(tree)(substitute(item, kind, replace) for item in tree)
    if type(tree) is dict:
        return {key: substitute(item, kind, replace) for key, item in tree.items()}
    return tree


def as_list(result: Any) -> List[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def replay(node: Node, tensors: Dict[Value, Tensor], run: Callable) -> None:
    """Runs ``node`` as ``run(op, args, kwargs)`` on ``tensors``, and adds its results to them."""
    args, kwargs = substitute((node.args, node.kwargs), Value, tensors.__getitem__)
    results = as_list(run(node.op, args, kwargs))
    tensors.update({value: tensor for value, tensor in zip(node.outputs, results) if value is not None})
