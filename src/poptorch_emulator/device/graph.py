"""The recorded program: ATen operators on values that may share storage."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..execution import Placement

if TYPE_CHECKING:
    from .forms import Form

_OVERWRITES = {"copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_DENSE_VIEWS = {"_unsafe_view", "permute", "squeeze", "t", "transpose", "unsqueeze", "view"}


@dataclass(eq=False)
class Value:
    index: int
    storage: int  #: equal for values that are views of each other
    shape: Tuple[int, ...] = ()
    stride: Tuple[int, ...] = ()
    dtype: torch.dtype = torch.float

    @property
    def size(self) -> int:
        """About the bytes that it takes."""
        return 4 * math.prod(self.shape)

    @property
    def is_large(self) -> bool:
        """For a smaller one, a new tensor or a copy is as quick as any way around it."""
        return math.prod(self.shape) >= 1 << 12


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
    is_reduced_loss: bool = False  #: whether PopTorch's marker itself takes the mean or the sum
    hidden_from_autograd: bool = False
    forms: List["Form"] = field(default_factory=list)  #: the rows of the operator table that apply to it
    instead: Optional[Callable] = None  #: computes what PopTorch does, where that is not what ``op`` does

    @property
    def reads(self) -> List[Value]:
        return leaves((*self.args, self.kwargs), Value)

    @property
    def results(self) -> List[Value]:
        return [value for value in self.outputs if value is not None]

    @property
    def name(self) -> str:
        return getattr(self.op, "__name__", "").split(".")[0]

    @property
    def is_batch_norm(self) -> bool:
        return self.name == "native_batch_norm"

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

    @property
    def operands(self) -> List[Value]:
        """The values whose contents it uses."""
        if self.reads_only_shapes:
            return []
        if self.name in _OVERWRITES:
            return self.reads[1:]
        return leaves((self.args, {key: each for key, each in self.kwargs.items() if key != "out"}), Value)

    @property
    def is_view(self) -> bool:
        return bool(self.results and self.reads) and self.results[0].storage == self.reads[0].storage

    def replace_values(self, same_as: Dict[Value, Value]) -> None:
        arguments = self.args, self.kwargs, self.writes
        self.args, self.kwargs, self.writes = substitute(arguments, Value, lambda value: same_as.get(value, value))


class Outputs(NamedTuple):
    """The several outputs of one operator of PopART's. Torch may have several tensors for one of them."""

    node: Node
    groups: List[List[Value]]


@dataclass
class Graph:
    nodes: List[Node] = field(default_factory=list)
    inputs: List[Value] = field(default_factory=list)
    weights: Dict[str, Value] = field(default_factory=dict)
    constants: Dict[Value, Tensor] = field(default_factory=dict)
    outputs: List[Value] = field(default_factory=list)
    origins: Dict[Value, str] = field(default_factory=dict)  #: the line that made a constant
    from_subgraphs: List[Value] = field(default_factory=list)  #: the results of loops and branches
    several_outputs: List[Outputs] = field(default_factory=list)
    same_tensors: Dict[Value, Value] = field(default_factory=dict)  #: the source of each ``.data``
    serialized_operands: List[Value] = field(default_factory=list)  #: of the serialized products
    checkpoints: List[Value] = field(default_factory=list)  #: what a pipeline keeps, and does not recompute
    added_values: int = 0

    def values(self) -> List[Value]:
        computed = (value for node in self.nodes for value in node.results)
        return [*self.inputs, *self.weights.values(), *self.constants, *computed]

    def replace_values(self, same_as: Dict[Value, Value]) -> None:
        """Makes everything read ``same_as[value]`` in place of ``value``."""
        for node in self.nodes:
            node.replace_values(same_as)
        self.outputs = [same_as.get(value, value) for value in self.outputs]

    def written_storages(self) -> Set[int]:
        return {value.storage for node in self.nodes for value in node.writes}

    def spent_values(self) -> List[List[Value]]:
        """For each node, the computed values that nothing needs after it."""
        last_use = {value: index for index, node in enumerate(self.nodes) for value in (*node.results, *node.reads)}
        kept = {*self.outputs, *self.constants, *self.inputs, *self.weights.values()}
        spent: List[List[Value]] = [[] for _ in self.nodes]
        for value, index in last_use.items():
            if value not in kept:
                spent[index].append(value)
        return spent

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

    def unfolded(self) -> List[Node]:
        """The nodes that are left once PopTorch has worked out what depends on constants alone."""
        varying = {value.storage for value in (*self.inputs, *self.weights.values(), *self.from_subgraphs)}
        found = []
        for node in self.nodes:
            is_fresh = node.is_random or not isinstance(node.op, OpOverload)
            if is_fresh or (not node.reads_only_shapes and any(value.storage in varying for value in node.reads)):
                found.append(node)
                varying.update(value.storage for value in (*node.results, *node.writes))
        return found

    def new_value(self, like: Value) -> Value:
        """One with a storage of its own."""
        self.added_values += 1
        return replace(like, index=-self.added_values, storage=-self.added_values)

    def dependents(self, sources: Iterable[Value]) -> List[Node]:
        """The nodes that the contents of ``sources`` flow into."""
        reached = {value.storage for value in sources}
        found = []
        for node in self.nodes:
            if any(value.storage in reached for value in node.reads):
                found.append(node)
                reached.update(value.storage for value in (*node.results, *node.writes))
        return found


def leaves(tree: Any, kind: Any) -> List[Any]:
    """The instances of ``kind`` among an operator's arguments or results."""
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, (list, tuple)) else (tree,):
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, (list, tuple, dict)) and item:
            found += leaves(item, kind)
    return found


def substitute(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Copies an operator's arguments, with each instance of ``kind`` replaced."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([substitute(item, kind, change) for item in tree])
    if type(tree) is dict:
        return {key: substitute(item, kind, change) for key, item in tree.items()}
    return tree


def node_beside(neighbour: Node, op: Callable, args: Tuple[Any, ...], result: Optional[Value] = None) -> Node:
    """A node that a pass adds, on the same line and IPU. Without a result, it changes its first argument."""
    writes = [args[0]] if result is None else []
    return Node(op, args, {}, [result], False, writes, neighbour.location, neighbour.placement)


def as_list(result: Any) -> List[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def replay(node: Node, tensors: Dict[Value, Tensor], run: Callable) -> None:
    """Runs ``node`` as ``run(op, args, kwargs)`` on ``tensors``, and adds its results to them."""
    args, kwargs = substitute((node.args, node.kwargs), Value, tensors.__getitem__)
    results = as_list(run(node.instead or node.op, args, kwargs))
    tensors.update({value: tensor for value, tensor in zip(node.outputs, results) if value is not None})
