"""Matches the calls of a running step with the nodes that earlier steps have made."""

from typing import Any, Callable, Dict, Hashable, List

from ..base.errors import users_line
from .graph import Call, Graph, Operand, TensorMetadata, Value


class Matcher:
    """Finds the nodes of the running step.

    The n-th call of a step with a certain key is the n-th node that the graph has under that key.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.place = graph, graph.start
        #: For each list of equal nodes, by its identity, how many the running step has used.
        self.counts: Dict[int, int] = {}

    def restart(self) -> None:
        """Begins to match a new step."""
        self.place, self.counts = self.graph.start, {}

    def find(self, key: Hashable) -> Any:
        """Returns what the same occurrence of ``key`` has been in an earlier step, or ``None``."""
        nodes = self.graph.nodes.get(key)
        if nodes is not None:
            count = self.counts.get(id(nodes), 0)
            if count < len(nodes):
                self.counts[id(nodes)] = count + 1
                return nodes[count]
        return None

    def add(self, key: Hashable, node: Any) -> Any:
        """Files what :meth:`find` has not found under ``key``, counts it as matched, and returns it."""
        nodes = self.graph.nodes.setdefault(key, [])
        nodes.append(node)
        self.counts[id(nodes)] = len(nodes)
        return node

    def take_occurrences(self, places: Dict[int, int]) -> bool:
        """Counts some nodes as matched if each is the next in its list, and tells whether that was so.

        ``places`` has the position of each node, by the identity of its list.
        """
        counts = self.counts
        if any(counts.get(key, 0) != place for key, place in places.items()):
            return False
        counts.update({key: place + 1 for key, place in places.items()})
        return True

    def derive(self, func: Callable, operands: List[Value], form: TensorMetadata, *constants: Any) -> Value:
        """Records ``func(*operands, *constants)`` for a function of ours, and returns the value.

        The result's form is given, so no shape propagation is needed.
        """
        key = (func, self.place, *operands, form, constants)
        node = self.find(key)
        if node is None:
            arguments: Any = (*map(Operand, range(len(operands))), *constants), {}
            node = self.add(key, Call(func, arguments, operands, [form], self.place))
            node.line = users_line()
        return node.results[0]
