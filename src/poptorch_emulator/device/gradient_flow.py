"""Where PopART's backward pass goes, in a graph whose values share no memory."""

from typing import Iterable, Optional, Set

from ..errors import warn_of_failure
from .graph import Graph, Node, Value


def differentiable(graph: Graph, trainable: Iterable[Value]) -> Set[Node]:
    """The nodes whose results require a gradient to PopTorch, for which a ``detach`` passes the flag on."""
    values, nodes = set(trainable), set()
    for node in graph.nodes:
        made = [value for value in (*node.results, *node.writes) if value.dtype.is_floating_point]
        if made and not values.isdisjoint(node.operands):
            nodes.add(node)
            values.update(made)
        else:
            values.difference_update(made)
    return nodes


class GradientFlow:
    """Without a loss, nothing flows."""

    def __init__(self, graph: Graph, loss: Optional[Node], trainable: Iterable[Value]) -> None:
        self._graph = graph
        self._nodes: Set[Node] = set()
        self._reach_loss: Set[Value] = set() if loss is None else set(loss.results[:1])
        self._get_gradient = set(self._reach_loss)
        candidates = differentiable(graph, trainable)
        for node in reversed(graph.nodes):
            made = (*node.results, *node.writes)
            if not self._reach_loss.isdisjoint(made):
                self._reach_loss.update(node.operands)
            if node in candidates and node.name != "detach" and not self._get_gradient.isdisjoint(made):
                self._nodes.add(node)
                self._get_gradient.update(value for value in node.operands if value.dtype.is_floating_point)

    def passes(self, node: Node) -> bool:
        return node in self._nodes

    def check_several_outputs(self) -> None:
        """PopART waits for a gradient from each output that has a path to the loss."""
        producers = {value: node for node in self._nodes for value in node.results}
        for node, groups in self._graph.several_outputs:
            on_path = [group for group in groups if not self._reach_loss.isdisjoint(group)]
            with_gradient = [
                group for group in on_path if any(v in self._get_gradient and v in producers for v in group)
            ]
            if 0 < len(with_gradient) < len(on_path):
                warn_of_failure(
                    node.location,
                    "cannot differentiate an operator with several outputs if one of them reaches the loss without a"
                    " gradient, as indices and detached values do",
                    "Take indices from the detached input, and the values by `gather`.",
                )
