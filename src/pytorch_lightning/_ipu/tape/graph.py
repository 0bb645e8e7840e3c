"""The graph of what steps compute from the weights. Its nodes are torch calls without side effects, and leaves.

A call is known by its function and its operands, and equal calls of two steps are one node. So a step is matched call
by call, and two steps that want the same values have the same graph.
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
    """Holds all about a tensor but its contents. A variable of this type is called a *form*."""

    shape: Tuple[int, ...]
    dtype: torch.dtype
    stride: Tuple[int, ...]
    offset: int = 0
    requires_grad: bool = False

    @classmethod
    def of(cls, tensor: Tensor, offset: int = 0, requires_grad: bool = False) -> "TensorMetadata":
        return cls(tensor.shape, tensor.dtype, tensor.stride(), offset, requires_grad)

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> "TensorMetadata":
        return cls.of(torch.empty(shape, dtype=dtype, device="meta"), 0, requires_grad)

    def matches_but_for_gradient(self, other: "TensorMetadata") -> bool:
        """Tells whether both have the same shape, type, strides and offset."""
        return self[:-1] == other[:-1]

    @property
    def size(self) -> int:
        """Returns the number of elements."""
        return torch.Size(self.shape).numel()

    @property
    def span(self) -> int:
        """Returns how many elements of memory lie from the tensor's first to its last, both included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride)) if self.size else 0

    def dense(self) -> "TensorMetadata":
        """Returns the form that a ``clone`` of the tensor has."""
        twin = torch.empty_strided(self.shape, self.stride, device="meta").clone()
        return self._replace(stride=twin.stride(), offset=0)


#: The form of a Python float.
NUMBER = TensorMetadata((), torch.float, ())


class Kind(Enum):
    """Says what a node is. All kinds but ``CALL`` are leaves."""

    CALL = "call"
    WEIGHT = "weight"
    INPUT = "input"  #: a tensor from the host
    NUMBER = "number"  #: a Python number


class Operand:
    """Marks the place of a tensor or a number in a call's arguments, or in what the call returns."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Limits(NamedTuple):
    """Says which numbers torch accepts in a tensor of indices."""

    allowed: range
    ignored: Optional[int] = None  #: one more, such as the ``ignore_index`` of a loss


class Cut(NamedTuple):
    """Names the call at which a tail begins, and says why the host has to compute it."""

    reason: str
    name: str
    line: Optional[Line]


class Block(NamedTuple):
    """A part of the model that the user has placed on an IPU, as with ``poptorch.Block``."""

    identity: Hashable
    ipu: Optional[int]
    begin: Callable[[], Any]  #: begins it in PopTorch's trace


class Place:
    """The blocks that a step has begun so far.

    Steps that begin the same blocks get the same ``Place`` object, so it can be part of a call's key.
    """

    def __init__(self, blocks: Tuple[Block, ...] = ()) -> None:
        self.blocks = blocks
        self._followers: Dict[Hashable, Place] = {}

    def then(self, block: Block) -> "Place":
        """Returns the place after ``block`` has begun."""
        if block.identity not in self._followers:
            self._followers[block.identity] = Place((*self.blocks, block))
        return self._followers[block.identity]


class Value:
    """One result of a node. It has a form and no contents, since all steps share it."""

    __slots__ = ("form", "node", "template")

    def __init__(self, node: "Node", form: TensorMetadata) -> None:
        self.node, self.form = node, form
        self.template: Optional[Tensor] = None  #: what its stand-ins are made from


class Node:
    """A leaf of the graph, or the common part of a ``Call``.

    The results of a call are the new tensors that it returns, followed by the operands that it has changed in place.
    Nodes are compared by identity.
    """

    def __init__(
        self, kind: Kind, forms: Iterable[TensorMetadata], place: Optional[Place] = None, name: str = ""
    ) -> None:
        self.kind = kind
        self.name = name  #: of the weight or of the function
        self.place = place or Place()
        self.order = next(_ORDER)  #: it is larger than that of each operand's node
        self.results = [Value(self, form) for form in forms]
        self.operands: List[Value] = []
        self.line: Optional[Line] = None  #: the user's line that has made it
        #: For an input or a number: what it has been in all steps, if programs may hold that as a constant.
        self.constant: Any = None
        # Whether the node is, or is computed from, a weight, an input and a gradient.
        self.follows_weights = kind is Kind.WEIGHT
        self.follows_inputs = kind is Kind.INPUT
        self.follows_gradient = False
        self.decided_at: Optional[Line] = None  #: where the step has branched on a tensor just before it
        self.cut: Optional[Cut] = None  #: set if it belongs to a tail, which no program holds


class Call(Node):
    """A node that applies a torch function, or a function of ours, to its operands.

    A new call returns one new tensor and writes to nothing. For a step's own torch call, ``new_calls.py`` and
    ``shape_propagation.py`` find out what it really does, and complete the fields before the graph gets the node.
    """

    def __init__(
        self, func: Callable, arguments: Any, operands: List[Value], forms: Iterable[TensorMetadata], place: Place
    ) -> None:
        """Takes the positional and the named ``arguments``, with an ``Operand`` in the place of each operand."""
        super().__init__(Kind.CALL, forms, place, function_name(func))
        self.func, self.arguments, self.operands = func, arguments, operands
        self.casts: Dict[int, torch.dtype] = {}  #: the types that operands are cast to before the call
        self.writes: List[int] = []  #: the operands that it changes in place
        self.picks = list(range(len(self.results)))  #: where the new results are among the returned tensors
        #: What the step gets: an ``Operand`` counts through the results, and then through the operands.
        self.returns: Any = Operand(0)
        self.sources: Dict[int, int] = {}  #: for each result that is a view, the operand that it is a view of
        self.limits: Dict[int, Limits] = {}  #: for each operand that holds indices, which are valid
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
        """Returns the call's arguments for these operands, and the copies among them that it is going to change."""
        operands = list(operands)
        for index, dtype in self.casts.items():
            operands[index] = operands[index].to(dtype)
        for index in self.writes:
            operands[index] = operands[index].clone()
        args, kwargs = substitute(self.arguments, Operand, lambda operand: operands[operand.index])
        return args, kwargs, [operands[index] for index in self.writes]

    def in_float32(self) -> "Call":
        """Returns a copy of the node that casts no operand."""
        twin = copy.copy(self)
        twin.casts = {}
        return twin

    def run(self, operands: Sequence[Any]) -> List[Tensor]:
        """Makes the call on these tensors, and returns a tensor for each result. No operand is changed."""
        args, kwargs, changed = self.bind(operands)
        # Beneath a dispatch mode, PopTorch's own operators have no gradient.
        with no_dispatch() if self.is_poptorchs and isinstance(self.func, OpOverloadPacket) else nullcontext():
            returned = tensors_in(self.func(*args, **kwargs))
        return [*(returned[position] for position in self.picks), *changed]


def ancestors(values: Iterable[Value], is_known: Callable[[Value], bool] = lambda _: False) -> List[Node]:
    """Returns the nodes that it takes to compute ``values``, each after those of its operands.

    The search stops at each value for which ``is_known`` holds.
    """
    found: Dict[Node, None] = {}
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value.node not in found and not is_known(value):
            found[value.node] = None
            waiting += value.node.operands
    return sorted(found, key=lambda node: node.order)


class Graph:
    """Holds the nodes of one stage's steps under their keys. It may outlast a run, together with its programs."""

    def __init__(self) -> None:
        self.start = Place()
        #: A step may make equal calls several times. The n-th of them is the n-th node in the list.
        self.nodes: Dict[Hashable, List[Any]] = {}
        self.weight_leaves: Dict[Hashable, Value] = {}
        self.offloads = True  #: whether the device takes over elementwise work on the batch
        self._limit = 20_000

    def once(self, key: Hashable, make: Callable, *args: Any) -> Any:
        """Returns ``make(*args)``, which is computed only the first time that any step asks for this key."""
        if key not in self.nodes:
            self.nodes[key] = [make(*args)]
        return self.nodes[key][0]

    def apply(self, func: Callable, operands: Sequence[Value], requires_grad: bool, *constants: Any) -> Value:
        """Returns the value of ``func(*operands, *constants)``, which is the same wherever a step asks for it.

        The function's result must be contiguous, and have the shape and the type of the first operand.
        """

        def make() -> Call:
            first = operands[0]
            form = TensorMetadata.contiguous(first.form.shape, first.form.dtype, requires_grad)
            arguments: Any = (*map(Operand, range(len(operands))), *constants), {}
            return Call(func, arguments, list(operands), [form], first.node.place)

        return self.once((func, *operands, requires_grad, constants), make).results[0]

    def is_overgrown(self) -> bool:
        """Tells whether it is time to prune.

        A tensor that grows with every step leaves nodes that no other step matches.
        """
        return len(self.nodes) > self._limit

    def prune(self, used: Iterable[Node]) -> None:
        """Forgets each key that has none of the ``used`` nodes."""
        kept = set(used)
        self.nodes = {
            key: nodes
            for key, nodes in self.nodes.items()
            if any(isinstance(node, Node) and node in kept for node in nodes)
        }
        self._limit = max(self._limit, 2 * len(self.nodes))
