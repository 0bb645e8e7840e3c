"""Spares a finished graph the copies and allocations that change no result. No other pass may follow this one."""

import math
from bisect import bisect_right
from collections import defaultdict
from typing import Dict, List, Set

import torch
from torch import Tensor
from torch._ops import OpOverload

from .fused_rounding import round_in_place
from .graph import Graph, Node, Value
from .half import CONVERSIONS, is_view
from .host_call import is_host_call
from .store_order import store_early

aten = torch.ops.aten
#: Their schemas do not tell that the results share the operand's memory.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
#: The form of each elementwise operator that takes the tensor for its result.
_WITH_OUT = {
    aten.add.Tensor: aten.add.out,
    aten.div.Tensor: aten.div.out,
    aten.mul.Tensor: aten.mul.out,
    aten.neg.default: aten.neg.out,
    aten.sqrt.default: aten.sqrt.out,
    aten.sub.Tensor: aten.sub.out,
}


def pick(condition: Tensor, first: Tensor, second: Tensor, first_fits: bool, second_fits: bool) -> Tensor:
    """Is ``torch.where`` for a condition of one element. It returns the chosen operand itself, if that fits."""
    chosen, fits = (first, first_fits) if condition.item() else (second, second_fits)
    return chosen if fits else torch.where(condition, first, second)


def take_over(weight: Tensor, source: Tensor) -> None:
    """Gives the weight the memory of ``source``, in place of a copy of its values."""
    if source is not weight:
        weight.set_(source)  # type: ignore[call-overload]


def _are_alike(first: Value, second: Value) -> bool:
    return (first.shape, first.stride, first.dtype) == (second.shape, second.stride, second.dtype)


class _Reuse:
    """Knows when each storage is written, and when it is last read. A position is that of a node in the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._weights = set(graph.weights.values())
        self._writes: Dict[int, List[int]] = defaultdict(list)
        self._last_read: Dict[int, float] = defaultdict(int)
        self._last_read_of_view: Dict[int, float] = defaultdict(int)  # for the weights
        self._made_at: Dict[Value, int] = {}
        self._fresh: Set[Value] = set()  # the results that fill a new storage
        self._left_alone: Set[int] = set()  # the storages that are used in a way that this pass does not follow
        self._owners: Dict[int, Set[int]] = {}  # for the storage of each `pick`, those that it may really be
        for position, node in enumerate(graph.nodes):
            self._note(position, node)
        for value in graph.outputs:
            self._last_read[value.storage] = self._last_read_of_view[value.storage] = math.inf

    def _note(self, position: int, node: Node) -> None:
        reads = node.reads
        for value in reads:
            self._last_read[value.storage] = position
            if value not in self._weights:
                self._last_read_of_view[value.storage] = position
        for value in node.writes:
            self._writes[value.storage].append(position)
        self._made_at.update(dict.fromkeys(node.results, position))
        if node.op is round_in_place or node.reshapes_in_place or node.name.startswith("as_strided"):
            self._left_alone.update(value.storage for value in (*reads, *node.results))
        elif isinstance(node.op, OpOverload) or node.op in CONVERSIONS:
            is_new = len(node.outputs) == 1 and not node.is_view and not node.writes
            self._fresh.update(node.results if is_new else ())

    def _is_whole(self, value: Value) -> bool:
        """Tells whether the value is all of its storage. A view could be aligned otherwise than its copy."""
        is_own = value in self._fresh or value in self._weights or self._is_pick(value)
        return is_own and value.storage not in self._left_alone

    def _is_pick(self, value: Value) -> bool:
        return value in self._made_at and self._graph.nodes[self._made_at[value]].op is pick

    def _owners_of(self, value: Value) -> Set[int]:
        return self._owners.get(value.storage, {value.storage})

    def _may_stand_for(self, source: Value, copy: Value, since: int) -> bool:
        """Tells whether the readers of ``copy`` would find the same values in ``source``, as read at ``since``."""
        end = self._last_read[copy.storage]
        is_only_read = not self._writes[copy.storage] and copy.storage not in self._left_alone and end != math.inf
        if not (is_only_read and self._is_whole(source) and _are_alike(source, copy)):
            return False
        for storage in self._owners_of(source):
            writes = self._writes[storage]
            for position in writes[bisect_right(writes, since) : bisect_right(writes, end)]:
                if position < end or not self._stores(self._graph.nodes[position], copy):
                    return False
        return True

    def _stores(self, node: Node, source: Value) -> bool:
        """Tells whether the node copies ``source`` to a whole weight."""
        if node.op is not aten.copy_.default or node.args[1] is not source:
            return False
        return node.args[0] in self._weights and self._is_whole(node.args[0]) and _are_alike(node.args[0], source)

    def _extend_life(self, source: Value, copy: Value) -> None:
        for storage in self._owners_of(source):
            self._last_read[storage] = max(self._last_read[storage], self._last_read[copy.storage])

    def drop_copies(self) -> None:
        """Has readers take the original in place of a clone or a double negation."""
        nodes = self._graph.nodes
        same_as: Dict[Value, Value] = {}
        for position, node in enumerate(nodes):
            node.replace_values(same_as)
            since = position
            if node.op is aten.neg.default and not self._writes[node.args[0].storage]:
                since = self._made_at.get(node.args[0], position)
                if since == position or nodes[since].op is not aten.neg.default or not self._is_whole(node.args[0]):
                    continue
            elif node.op is not aten.clone.default:
                continue
            source, copy = nodes[since].args[0], node.results[0]
            if self._may_stand_for(source, copy, since):
                same_as[copy] = source

    def pick_operands(self) -> None:
        """Has a ``where`` that goes all one way return its operand."""
        for position, node in enumerate(self._graph.nodes):
            if node.op is aten.where.self and not node.kwargs and len(node.reads) == 3:
                self._pick(position, node)

    def _pick(self, position: int, node: Node) -> None:
        (condition, *choices), result = node.args, node.results[0]
        if math.prod(condition.shape) != 1:
            return
        fits = [self._may_stand_for(choice, result, position) for choice in choices]
        if any(fits):
            node.op, node.args = pick, (*node.args, *fits)
            self._fresh.discard(result)
            owners = self._owners[result.storage] = {result.storage}
            for choice in (each for each, is_fit in zip(choices, fits) if is_fit):
                owners |= self._owners_of(choice)
                self._extend_life(choice, result)

    def hand_results_to_weights(self) -> None:
        """A weight's last write takes over a result that nothing changes afterwards, and that no other weight gets."""
        taken = {value.storage for value in self._weights}
        for position, node in enumerate(self._graph.nodes):
            if not (node.op is aten.copy_.default and self._stores(node, node.args[1])):
                continue
            weight, source = node.args[:2]
            is_last = self._writes[weight.storage][-1] == position >= self._last_read_of_view[weight.storage]
            others = self._owners_of(source) - {weight.storage}
            if not (is_last and weight.is_large and self._is_whole(source) and others.isdisjoint(taken)):
                continue
            if all(self._last_read[each] != math.inf and not self._writes[each] for each in others):
                node.op, node.args = take_over, (weight, source)
                taken |= others
                self._last_read.update(dict.fromkeys(others, math.inf))

    def compute_in_place(self) -> None:
        """An elementwise operator puts its result into an operand that nothing reads afterwards."""
        for position, node in enumerate(self._graph.nodes):
            if node.op not in _WITH_OUT or not node.results[0].is_large or node.results[0].dtype != torch.float:
                continue
            for operand in node.reads:
                is_spent = operand in self._fresh and self._last_read[operand.storage] == position
                overlaps = any(each is not operand and operand.storage in self._owners_of(each) for each in node.reads)
                if is_spent and not overlaps and self._is_whole(operand) and _are_alike(operand, node.results[0]):
                    node.op, node.kwargs = _WITH_OUT[node.op], {**node.kwargs, "out": operand}
                    break


def _follow_storages(graph: Graph) -> None:
    """Brings each value's storage up to date, since other passes have replaced operands."""
    for node in graph.nodes:
        if node.op is round_in_place:
            node.writes = node.reads
        if node.op is round_in_place or node.name in _UNDECLARED_VIEWS or is_view(node.op):
            for value in node.results:
                value.storage = node.reads[0].storage


def reuse_memory(graph: Graph) -> None:
    _follow_storages(graph)
    _Reuse(graph).drop_copies()
    _follow_storages(graph)
    graph.prune(keep=is_host_call)
    store_early(graph)
    reuse = _Reuse(graph)
    reuse.pick_operands()
    reuse.hand_results_to_weights()
    reuse.compute_in_place()
