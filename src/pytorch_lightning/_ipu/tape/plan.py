"""Decides which part of a step's graph the device computes. The host finishes the rest from the device's outputs."""

from typing import Collection, Dict, FrozenSet, Iterable, List, Optional, Set

import torch

from .derivatives import with_gradient
from .graph import Call, Kind, Node, Value, ancestors

#: Up to so many elements, a tensor costs next to nothing to send or to compute with on the host.
SMALL = 1024


class Plan:
    """Splits a step's graph between the device and the host. Steps that want the same values share one plan.

    The device takes whatever the loss needs, uses a weight, or is large. What remains is arithmetic on small results
    and on those of earlier steps. On the host that needs no compile when it changes, keeps its 64 bits, and sees the
    steps in order. The host also computes the tails, however large they are.
    """

    def __init__(
        self, loss: Optional[Value], writes: Dict[str, Value], wanted: Iterable[Value], carried: Collection[Value]
    ) -> None:
        """Plans for a loss, the new values of weights, and the values that the host wants.

        ``carried`` has the inputs that stem from results of the device.
        """
        self.loss, self.writes, self.wanted = loss, writes, list(wanted)
        losses = [] if loss is None else [loss]
        roots = [*losses, *writes.values()]
        nodes = ancestors([*roots, *self.wanted])
        varying = _from_weights(nodes)
        on_device = set(ancestors([*roots, *(node.results[0] for node in _heavy(nodes, varying, carried))]))
        on_device.update(node for node in nodes if node.kind is Kind.WEIGHT)
        needed = [*self.wanted, *(operand for node in nodes if node not in on_device for operand in node.operands)]
        #: The values that the device gives to the host.
        self.outputs = [value for value in dict.fromkeys(needed) if value.node in on_device and value.node in varying]
        #: The nodes that the program holds.
        self.nodes = ancestors([*roots, *self.outputs])
        #: The inputs and the numbers that the program takes, in order.
        self.leaves = dict.fromkeys(node.results[0] for node in self.nodes if node.kind in (Kind.INPUT, Kind.NUMBER))
        uses = [
            (each, node.casts.get(index))
            for node in self.nodes
            if isinstance(node, Call)
            for index, each in enumerate(node.operands)
        ]
        #: The inputs that float16 operators take.
        self.halved = {value for value, cast in uses if cast == torch.half and value in self.leaves}
        #: All inputs that the device or the host needs for the step.
        self.inputs = {node.results[0] for node in nodes if node.kind is Kind.INPUT}
        whole = (each for node in nodes if isinstance(node, Call) for each in _not_halved(node))
        #: The halved inputs that nothing takes in full precision.
        self.only_halved = self.halved.difference(whole, self.wanted, roots)
        #: The names of the weights that the loss has a gradient for.
        self.trained = reached_by_gradient(losses)


def _not_halved(node: Call) -> List[Value]:
    """Returns the operands that the call does not cast to float16."""
    return [operand for index, operand in enumerate(node.operands) if node.casts.get(index) != torch.half]


def _from_weights(nodes: List[Node]) -> Set[Node]:
    """Returns the nodes that follow from a weight, from dropout or from an operation of PopTorch's."""
    found: Set[Node] = set()
    for node in nodes:
        is_source = node.kind is Kind.WEIGHT or (isinstance(node, Call) and (node.is_poptorchs or node.is_random))
        if is_source or any(operand.node in found for operand in node.operands):
            found.add(node)
    return found


def _heavy(nodes: List[Node], varying: Set[Node], carried: Collection[Value]) -> List[Node]:
    """Returns the calls that the device is to compute even if no loss and no write needs them."""
    heavy: List[Node] = []
    for_host = {value.node for value in carried}
    for node in nodes:
        if not isinstance(node, Call) or not node.results or node.cut is not None:
            continue
        uses_weight = any(operand.node.kind is Kind.WEIGHT for operand in node.operands)
        if node.is_random or node.is_poptorchs or (uses_weight and not node.suits_host):
            heavy.append(node)
        elif (
            node.suits_host
            or node.results[0].form.dtype == torch.double
            or any(operand.node in for_host for operand in node.operands)
        ):
            for_host.add(node)
        elif node in varying and (_is_loss(node.name) or _is_large(node)):  # a loss is many operators in one
            heavy.append(node)
    return heavy


def _is_large(node: Call) -> bool:
    return any(value.form.size > SMALL for value in (*node.operands, *node.results))


def _is_loss(name: str) -> bool:
    return name.endswith(("_loss", "cross_entropy", "cross_entropy_with_logits"))


def reached_by_gradient(roots: List[Value]) -> FrozenSet[str]:
    """Returns the names of the weights that get a gradient from ``roots``."""
    return frozenset(node.name for node in with_gradient(roots) if node.kind is Kind.WEIGHT)
