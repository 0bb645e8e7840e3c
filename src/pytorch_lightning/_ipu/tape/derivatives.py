"""The backward pass over a graph. Each call's gradient is one more node, so it can be computed, lowered and derived."""

from typing import Any, Callable, Collection, Dict, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor

from .graph import Call, Graph, Kind, Node, TensorMetadata, Value, ancestors

#: Takes the gradients of a node's results and gives those of its operands, or ``None`` to leave that to the graph.
OwnRule = Callable[[Call, Dict[int, Value]], Optional[Dict[int, Value]]]


def as_leaf(tensor: Tensor) -> Tensor:
    """Marks the start of a history in the graph. Its result collects a gradient, as a weight does."""
    return tensor.detach()


def summed(first: Tensor, second: Tensor) -> Tensor:
    return (first + second).contiguous()


def is_leaf(node: Node) -> bool:
    """Tells whether histories begin at this node."""
    return node.kind is Kind.WEIGHT or (isinstance(node, Call) and node.func is as_leaf)


def gradient_form(value: Value, requires_grad: bool = False) -> TensorMetadata:
    """Returns the form of the value's gradient, which is always contiguous."""
    return TensorMetadata.contiguous(value.form.shape, value.form.dtype, requires_grad)


class Derivative(Call):
    """A node that computes the gradients of some operands of the call ``of``.

    Its own operands are those of that call, then the gradients of the results at the positions ``given``, and at last
    the call's first result. It has a result for each operand at the positions ``wanted``.
    """

    def __init__(self, of: Call, gradients: Dict[int, Value], wanted: Tuple[int, ...], keeps_graph: bool) -> None:
        forms = [gradient_form(of.operands[index], keeps_graph) for index in wanted]
        operands = [*of.operands, *gradients.values(), of.results[0]]
        super().__init__(of.func, None, operands, forms, of.place)
        self.of = of
        self.given = tuple(gradients)
        self.wanted = wanted
        self.follows_gradient = True
        self.name = f"the gradient of {of.name}"
        self.line, self.origin = of.line, of.origin
        self.casts, self.is_random, self.suits_host = of.casts, of.is_random, of.suits_host

    def in_float32(self) -> Call:
        twin: Any = super().in_float32()
        twin.of = self.of.in_float32()
        return twin

    def run(self, operands: Sequence[Any]) -> List[Tensor]:
        """Makes the call again, and has torch's autograd derive it."""
        is_derived_again, count = torch.is_grad_enabled(), len(self.of.operands)
        with torch.enable_grad():
            inputs = list(operands[:count])
            for index in self.wanted:
                tensor = inputs[index]
                has_history = is_derived_again and tensor.requires_grad
                inputs[index] = tensor.clone() if has_history else tensor.detach().clone().requires_grad_()
            results = self.of.run(inputs)
            pairs = [(results[index], gradient) for index, gradient in zip(self.given, operands[count:])]
            pairs = [(result, gradient) for result, gradient in pairs if result.requires_grad]
            wanted: List[Tensor] = [inputs[index] for index in self.wanted]
            found: Sequence[Optional[Tensor]] = [None] * len(wanted)
            if pairs:
                outputs, gradients = zip(*pairs)
                found = torch.autograd.grad(outputs, wanted, gradients, None, is_derived_again, allow_unused=True)
            return [
                (torch.zeros_like(tensor) if each is None else each.to_dense()).contiguous()
                for tensor, each in zip(wanted, found)
            ]


class SumOfReplicas(Call):
    """A node that adds up each of its operands over the replicas.

    Its last operand is the replica's share, by which the others are multiplied. The host takes the micro-batches in
    turn, and so has nothing to add.
    """

    def __init__(self, parts: List[Value], share: Value) -> None:
        super().__init__(torch.sum, None, [*parts, share], map(gradient_form, parts), parts[0].node.place)

    def run(self, operands: Sequence[Any]) -> List[Tensor]:
        return [part * operands[-1] for part in operands[:-1]]


def add(graph: Graph, first: Optional[Value], second: Value) -> Value:
    """Returns the sum of two gradients, of which the first may be missing."""
    if first is None:
        return second
    return graph.apply(summed, [first, second], first.form.requires_grad or second.form.requires_grad)


def with_gradient(values: Collection[Value]) -> List[Node]:
    """Returns the nodes that the gradient of ``values`` passes through."""
    return ancestors(values, lambda value: not value.form.requires_grad)


def _leading_to_targets(nodes: List[Node], is_target: Callable[[Value], bool]) -> Set[Value]:
    """Returns the results of ``nodes`` that are targets, or whose gradient reaches one."""
    leading: Set[Value] = set()
    for node in nodes:
        passes_on = not is_leaf(node) and not leading.isdisjoint(node.operands)
        leading.update(value for value in node.results if value.form.requires_grad and (passes_on or is_target(value)))
    return leading


def propagate(
    graph: Graph,
    seeds: Dict[Value, Value],
    is_target: Callable[[Value], bool],
    keeps_graph: bool = False,
    adjust: Callable[[Value, Value], Value] = lambda value, gradient: gradient,
    own_rule: OwnRule = lambda node, gradients: None,
    cross: Optional[Callable[[Value, Value], Value]] = None,
    is_view: Callable[[Node], bool] = lambda node: False,
) -> Dict[Value, Value]:
    """Adds the backward pass from ``seeds`` to the graph, and returns the gradient of each target that it reaches.

    ``seeds`` has each root with its gradient. ``adjust`` gets each value with its complete gradient, and returns the
    gradient to go on with. ``cross`` gets a value of the trunk and all of its gradient that a tail gives, and returns
    an input in the place of that gradient. A tail's gradient passes the nodes that are ``is_view`` before it crosses.
    """
    nodes = with_gradient(seeds)
    leads_to_target = _leading_to_targets(nodes, is_target)
    gradients = dict(seeds)  # the sums so far
    found: Dict[Value, Value] = {}
    from_tail: Dict[Value, Value] = {}
    for node in reversed(nodes):
        for value in node.results:
            if cross is None or value not in from_tail:
                continue
            if is_view(node) and value not in gradients and not is_target(value):
                # The host takes it on to the viewed tensor, which has one crossing whichever views a step takes.
                gradients[value] = from_tail.pop(value)
            else:
                gradients[value] = add(graph, gradients.get(value), cross(value, from_tail.pop(value)))
        given = {
            index: adjust(value, gradients.pop(value))
            for index, value in enumerate(node.results)
            if value in gradients and value in leads_to_target
        }
        found.update({node.results[index]: each for index, each in given.items() if is_target(node.results[index])})
        operands = node.operands[:-1] if isinstance(node, Derivative) else node.operands
        wanted = tuple(index for index, value in enumerate(operands) if value in leads_to_target)
        if not (given and wanted and isinstance(node, Call)):
            continue
        passed = own_rule(node, given)
        if passed is None:
            key = Derivative, node, *given.items(), wanted, keeps_graph
            passed = dict(zip(wanted, graph.once(key, Derivative, node, given, wanted, keeps_graph).results))
        for index, gradient in passed.items():
            crosses = cross is not None and gradient.node.cut is not None and operands[index].node.cut is None
            sums = from_tail if crosses else gradients
            sums[operands[index]] = add(graph, sums.get(operands[index]), gradient)
    return found
