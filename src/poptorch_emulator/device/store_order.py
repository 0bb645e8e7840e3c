"""Moves the cheap work that ends in a write to a large weight next to that write, and the write forward.

A program that updates its own weights may compute all new values first, and store them last. In this order each is
stored as soon as it can be, so only one weight's temporaries exist at a time. All other nodes keep their order.
"""

from collections import defaultdict
from typing import Callable, Dict, List, Set

import torch
from torch._ops import OpOverload

from .fused_rounding import round_in_place
from .graph import Graph, Node
from .half import CONVERSIONS

aten = torch.ops.aten
_CASTS_AND_REDUCTIONS = {"_to_copy", "amax", "sum"}


def _is_cheap(node: Node) -> bool:
    if node.op is round_in_place:
        return bool(node.results)
    if node.writes or node.is_random or not (isinstance(node.op, OpOverload) or node.op in CONVERSIONS):
        return False
    is_one_pass = torch.Tag.pointwise in getattr(node.op, "tags", ()) or node.name in _CASTS_AND_REDUCTIONS
    is_small = not any(value.is_large for value in (*node.reads, *node.results))
    return is_one_pass or is_small or node.is_view or node.op in CONVERSIONS


def _prerequisites(nodes: List[Node]) -> List[Set[int]]:
    """For each node, the positions of those that make or change what it uses, or use what it changes."""
    makers = {value: position for position, node in enumerate(nodes) for value in node.results}
    writers: Dict[int, int] = {}  # by storage, the latest
    readers: Dict[int, List[int]] = defaultdict(list)  # by storage, those since then
    found = []
    for position, node in enumerate(nodes):
        reads = node.reads
        earlier = {makers[value] for value in reads if value in makers}
        earlier.update(writers[value.storage] for value in reads if value.storage in writers)
        for value in reads:
            readers[value.storage].append(position)
        for value in node.writes:
            earlier.update(readers.pop(value.storage, ()))
            writers[value.storage] = position
        found.append(earlier - {position})
    return found


class _Order:
    """Builds the new order. It knows each node by its position in the old one."""

    def __init__(self, graph: Graph, stores: Set[int]) -> None:
        nodes, self._outputs = graph.nodes, set(graph.outputs)
        self._nodes, self._stores, self._prerequisites = nodes, stores, _prerequisites(nodes)
        self._movable = stores.union(position for position, node in enumerate(nodes) if _is_cheap(node))
        self._placed: Dict[int, None] = {}

    def _postponed(self) -> Set[int]:
        """The movable nodes that lead to nothing but stores."""
        postponed: Set[int] = set()
        needed_otherwise = {position for position, node in enumerate(self._nodes) if self._outputs & {*node.results}}
        for position in reversed(range(len(self._nodes))):
            if position in self._movable and position not in needed_otherwise:
                postponed.add(position)
            else:
                needed_otherwise |= self._prerequisites[position]
        return postponed

    def _stores_by_last_obstacle(self) -> Dict[int, List[int]]:
        """Groups the stores by the last node before them that cannot move, or by -1."""
        obstacles: List[int] = []
        for position, earlier in enumerate(self._prerequisites):
            is_movable = position in self._movable
            obstacles.append(max((obstacles[each] for each in earlier), default=-1) if is_movable else position)
        groups = defaultdict(list)
        for store in sorted(self._stores):
            groups[obstacles[store]].append(store)
        return groups

    def _missing(self, position: int, follows: Callable[[Node], bool] = lambda node: True) -> Set[int]:
        """The node and those of its prerequisites that have no place yet."""
        missing, waiting = {position}, [position]
        while waiting:
            for each in self._prerequisites[waiting.pop()] - missing:
                if each not in self._placed and follows(self._nodes[each]):
                    missing.add(each)
                    waiting.append(each)
        return missing

    def _place(self, position: int) -> None:
        self._placed.update(dict.fromkeys(sorted(self._missing(position))))

    def _start_of_work(self, store: int) -> int:
        """Stores that share large temporaries begin close to each other."""
        return min(self._missing(store, lambda node: any(value.is_large for value in node.results)))

    def nodes(self) -> List[Node]:
        postponed, stores = self._postponed(), self._stores_by_last_obstacle()
        for position in range(-1, len(self._nodes)):
            if position >= 0 and position not in postponed:
                self._place(position)
            for store in sorted(stores.get(position, ()), key=self._start_of_work):
                self._place(store)
        return [self._nodes[position] for position in self._placed]


def store_early(graph: Graph) -> None:
    weights = {value for value in graph.weights.values() if value.is_large}
    stores = {
        position
        for position, node in enumerate(graph.nodes)
        if node.op is aten.copy_.default and node.args[0] in weights
    }
    if stores:
        graph.nodes = _Order(graph, stores).nodes()
