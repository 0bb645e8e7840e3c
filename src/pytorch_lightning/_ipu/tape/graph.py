"""What steps compute from the weights: torch calls without side effects, each known by its function and operands.

Equal calls of two steps are one node. So a step is matched call by call, and two steps that want the same values have
the same graph.
"""

import copy
from contextlib import nullcontext
from enum import Enum
from itertools import count
from typing import Any, Callable, Dict, Hashable, Iterable, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, function_name, substitute, tensors_in
from ..base.errors import Line
from ..base.private import OpOverloadPacket, no_dispatch

_ORDER = count()


class TensorMetadata(NamedTuple):
    """All about a tensor but its values."""

    shape: Tuple[int, ...]
    dtype: torch.dtype
    stride: Tuple[int, ...]
    offset: int = 0
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: Tensor, offset: int = 0, requires_grad: bool = False) -> "TensorMetadata":
        return cls(tensor.shape, tensor.dtype, tensor.stride(), offset, requires_grad)

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def span(self) -> int:
        """The elements of memory from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride)) if self.size else 0

    def dense(self) -> "TensorMetadata":
        """Of a copy."""
        twin = torch.empty_strided(self.shape, self.stride, device="meta").clone()
        return self._replace(stride=twin.stride(), offset=0)


NUMBER = TensorMetadata((), torch.float, ())


class Kind(Enum):
    CALL = "call"
    WEIGHT = "weight"
    INPUT = "input"  #: a tensor from the host
    NUMBER = "number"  #: a Python number


class Operand:
    """Marks a place in a call's arguments or results."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Limits(NamedTuple):
    """What torch accepts as an index."""

    allowed: range
    ignored: Optional[int] = None


class Cut(NamedTuple):
    """The call at which a tail begins, and why the host has to compute it."""

    reason: str
    name: str
    line: Optional[Line]


class Block(NamedTuple):
    """A ``poptorch.Block``, or the like."""

    identity: Hashable
    ipu: Optional[int]
    begin: Callable[[], Any]  #: begins it in PopTorch's trace


class Place:
    """The blocks that a step has begun so far."""

    def __init__(self, blocks: Tuple[Block, ...] = ()) -> None:
        self.blocks = blocks
        self._followers: Dict[Hashable, Place] = {}

    def then(self, block: Block) -> "Place":
        if block.identity not in self._followers:
            self._followers[block.identity] = Place((*self.blocks, block))
        return self._followers[block.identity]


class Value:
    """One result of a node."""

    __slots__ = ("form", "node", "template")

    def __init__(self, node: "Node", form: TensorMetadata) -> None:
        self.node, self.form = node, form
        self.template: Optional[Tensor] = None  #: what its stand-ins are made from


class Node:
    """A call, or a leaf. Its results are the new tensors that the call returns, then those that it changed in place."""

    def __init__(
        self, kind: Kind, forms: Iterable[TensorMetadata], place: Optional[Place] = None, name: str = ""
    ) -> None:
        self.kind, self.name, self.place, self.order = kind, name, place or Place(), next(_ORDER)
        self.results = [Value(self, form) for form in forms]
        self.operands: List[Value] = []
        self.line: Optional[Line] = None
        #: For an input or a number: what it has been in all steps, if programs may hold that as a constant.
        self.constant: Any = None
        self.follows_weights, self.follows_inputs = kind is Kind.WEIGHT, kind is Kind.INPUT
        self.follows_gradient = False
        self.decided_at: Optional[Line] = None  #: where the step has branched on a tensor just before it
        self.cut: Optional[Cut] = None  #: set if it belongs to a tail, which no program holds


class Call(Node):
    def __init__(
        self, func: Callable, arguments: Any, operands: List[Value], forms: Iterable[TensorMetadata], place: Place
    ) -> None:
        """``arguments`` are the positional and the named ones, with an ``Operand`` for each of ``operands``."""
        super().__init__(Kind.CALL, forms, place, function_name(func))
        self.func, self.arguments, self.operands = func, arguments, operands
        self.casts: Dict[int, torch.dtype] = {}  #: of operands, before the call
        self.writes: List[int] = []  #: the operands that it changes in place
        self.picks = list(range(len(self.results)))  #: where the new results are among the returned tensors
        #: What the step gets: an ``Operand`` counts through the results, and then through the operands.
        self.returns: Any = Operand(0)
        self.sources: Dict[int, int] = {}  #: for each result that is a view, the operand that it is a view of
        self.limits: Dict[int, Limits] = {}  #: of the operands that are indices
        self.is_random = False
        self.needs_widening = False  #: set once the host has failed to run it as it is
        self.origin: Call = self  #: the call whose random numbers it draws
        self.is_poptorchs = False
        self.suits_host = False  #: whether the device would be inexact, or need a compile for each batch
        self.is_superseded = False  #: whether later steps are to take a twin of it that begins a tail
        for operand in operands:
            self.follows_weights |= operand.node.follows_weights
            self.follows_inputs |= operand.node.follows_inputs
            self.follows_gradient |= operand.node.follows_gradient
            self.cut = self.cut or operand.node.cut

    def bind(self, operands: Sequence[Any]) -> Tuple[Arguments, Keywords, List[Tensor]]:
        """The call's arguments, and the copies among them that it is going to change."""
        operands = list(operands)
        for index, dtype in self.casts.items():
            operands[index] = operands[index].to(dtype)
        for index in self.writes:
            operands[index] = operands[index].clone()
        args, kwargs = substitute(self.arguments, Operand, lambda operand: operands[operand.index])
        return args, kwargs, [operands[index] for index in self.writes]

    def in_float32(self) -> "Call":
        twin = copy.copy(self)
        twin.casts = {}
        return twin

    def run(self, operands: Sequence[Any]) -> List[Tensor]:
        args, kwargs, changed = self.bind(operands)
        # Beneath a dispatch mode, PopTorch's own operators have no gradient.
        with no_dispatch() if self.is_poptorchs and isinstance(self.func, OpOverloadPacket) else nullcontext():
            returned = tensors_in(self.func(*args, **kwargs))
        return [*(returned[position] for position in self.picks), *changed]


def ancestors(values: Iterable[Value], is_known: Callable[[Value], bool] = lambda _: False) -> List[Node]:
    """The nodes that it takes to compute ``values``, each after those of its operands."""
    found: Dict[Node, None] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value.node not in found and not is_known(value):
            found[value.node] = None
            waiting += value.node.operands
    return sorted(found, key=lambda node: node.order)


class Graph:
    """The nodes of one stage's steps."""

    def __init__(self) -> None:
        self.start = Place()
        #: A step may make equal calls several times. The n-th of them is the n-th node in the list.
        self.nodes: Dict[Hashable, List[Any]] = {}
        self.weight_leaves: Dict[Hashable, Value] = {}
        self.offloads = True  #: whether the device takes over elementwise work on the batch
        self._limit = 20_000

    def once(self, key: Hashable, make: Callable, *args: Any) -> Any:
        """A node of our own that is the same wherever a step asks for it."""
        if key not in self.nodes:
            self.nodes[key] = [make(*args)]
        return self.nodes[key][0]

    def call(self, func: Callable, operands: Sequence[Value], requires_grad: bool, *constants: Any) -> Value:
        """For a function whose result is contiguous, and has the shape and the type of its first operand."""

        def make() -> Call:
            first = operands[0]
            form = TensorMetadata.of(
                torch.empty(first.form.shape, dtype=first.form.dtype, device="meta"), 0, requires_grad
            )
            arguments: Any = (*map(Operand, range(len(operands))), *constants), {}
            return Call(func, arguments, list(operands), [form], first.node.place)

        return self.once((func, *operands, requires_grad, constants), make).results[0]

    def is_overgrown(self) -> bool:
        """A tensor that grows with every step leaves nodes that no other step matches."""
        return len(self.nodes) > self._limit

    def prune(self, used: Iterable[Node]) -> None:
        kept = set(used)
        self.nodes = {
            key: nodes
            for key, nodes in self.nodes.items()
            if any(isinstance(node, Node) and node in kept for node in nodes)
        }
        self._limit = max(self._limit, 2 * len(self.nodes))
