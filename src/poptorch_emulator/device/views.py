"""On the IPU no two tensors share memory. A view is a copy, and an in-place operator gives its target a new value.

PopTorch carries such a change to another tensor in two cases. ``copy_`` into slices of a computed tensor updates that
tensor. And one chain of changes to a weight or an input, through most views, is stored when the micro-batch ends.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Dict, List, NamedTuple, Set

import torch
from torch import Tensor

from ..errors import warn_of_difference, warn_of_failure
from .graph import Graph, Node, Value, node_beside, replay
from .recorder import call

aten = torch.ops.aten

_SELECTS = {"select", "unbind"}  # a slice, then a reshape
_SLICES = {*_SELECTS, "slice", "split", "unsafe_split"}
_RESHAPES = {"_unsafe_view", "squeeze", "unsqueeze", "view"}
_FOLLOWED_TO_WEIGHTS = {*_SLICES, *_RESHAPES, "detach", "permute", "t", "transpose"}
_UPDATE_SLICES = {"copy_", "exponential_", "normal_", "random_", "uniform_"}
# These become their plain forms before constants are folded. Other in-place operators on constants act as in torch.
_MADE_PLAIN = {"fill_", "index_fill_", "index_put_", "masked_fill_", "relu_", "zero_"}


def separate_views(graph: Graph) -> None:
    storages = _seen_through_two_tensors(graph)
    if storages:
        _Separation(graph, storages).run()


def _seen_through_two_tensors(graph: Graph) -> Set[int]:
    """The storages in which it matters: one tensor is changed, and an older one is used afterwards."""
    kept = (*graph.outputs, *graph.inputs, *graph.weights.values())
    last_use = {value: position for position, node in enumerate(graph.nodes) for value in node.reads}
    last_use.update(dict.fromkeys(kept, len(graph.nodes)))
    members: Dict[int, List[Value]] = defaultdict(list)
    for value in (*graph.inputs, *graph.weights.values(), *graph.constants):
        members[value.storage].append(value)
    found = set()
    for position, node in enumerate(graph.nodes):
        for target in _changed_by(node):
            family = members[target.storage]
            fills_view = node.name in _UPDATE_SLICES and target is not family[0]
            others = (other for other in family if other is not target or fills_view)
            if target.storage not in found and any(last_use.get(other, 0) > position for other in others):
                found.add(target.storage)
        for value in node.results:
            members[value.storage].append(value)
    # These address the storage itself, and PopTorch cannot lower them anyway.
    return found - {node.reads[0].storage for node in graph.nodes if node.name.startswith("as_strided")}


def _changed_by(node: Node) -> List[Value]:
    return [] if node.reshapes_in_place or node.is_batch_norm else node.writes


class _Link(NamedTuple):
    """How a view was made."""

    node: Node
    view: Value
    is_same_tensor: bool  #: ``.data``

    @property
    def source(self) -> Value:
        return self.node.reads[0]

    @property
    def is_slice(self) -> bool:
        return self.node.name in _SLICES and not self.is_strided

    @property
    def is_strided(self) -> bool:
        return self.node.name == "slice" and self.node.args[4:] not in ((), (1,))

    @property
    def is_reshape(self) -> bool:
        return self.node.name in _RESHAPES


class _Stamps:
    """Which write each element last saw: in torch, for each traced tensor, and in PopTorch, for each value."""

    def __init__(self) -> None:
        self.in_torch: Dict[Value, Tensor] = {}
        self.on_ipu: Dict[Value, Tensor] = {}
        self._lines = [""]
        self._reported: Set[str] = set()

    def start(self, root: Value) -> None:
        for stamps in (self.in_torch, self.on_ipu):
            stamps[root] = torch.empty_strided(root.shape, root.stride, dtype=torch.int32).zero_()

    def write(self, tensor: Value, old: Value, new: Value, location: str) -> None:
        self._lines.append(location)
        self.in_torch[tensor].fill_(len(self._lines) - 1)
        self.on_ipu[new] = self.on_ipu[old].clone().fill_(len(self._lines) - 1)

    def compare(self, tensor: Value, value: Value, reader: str) -> None:
        expected = self.in_torch[tensor]
        missed = expected[expected != self.on_ipu[value].reshape(expected.shape)]
        line = self._lines[int(missed.max())] if missed.numel() else None
        if line is not None and line not in self._reported:
            self._reported.add(line)
            warn_of_difference(
                line,
                f"hides this in-place change from {reader}, since a view, a `.detach()` or a dropout shares no memory"
                " with its source there",
                "Build the new tensor with `torch.cat` or `torch.where`, or use one tensor for both.",
            )


class _Separation:
    """A *tensor* is one that the model's Python held. A *value* is what it stands for at some point of the graph."""

    def __init__(self, graph: Graph, storages: Set[int]) -> None:
        self._graph, self._nodes, self._stamps = graph, graph.nodes, _Stamps()
        self._shared = {value for value in graph.values() if value.storage in storages}
        self._view_nodes = {node for node in graph.nodes if node.is_view}
        self._current: Dict[Value, Value] = {}  # by tensor
        self._tensors_of: Dict[Value, List[Value]] = {}  # by value
        self._links: Dict[Value, _Link] = {}
        self._updated: Set[Value] = set()  # the values that a write into slices has made
        self._varying = {*graph.inputs, *graph.weights.values(), *graph.from_subgraphs}
        self._names = {value: name for name, value in graph.weights.items()}
        #: For the value that a weight or an input will be given, that weight or input.
        self._stored = {value: value for value in (*graph.inputs, *self._names) if value in self._shared}
        for root in self._shared.intersection((*graph.inputs, *self._names, *graph.constants)):
            self._start(root)

    def run(self) -> None:
        graph = self._graph
        graph.nodes = []
        for node in self._nodes:
            self._add(node)
        for tensor in self._shared.intersection(graph.outputs):
            self._stamps.compare(tensor, self._current[tensor], "the outputs")
        graph.outputs = [self._current.get(tensor, tensor) for tensor in graph.outputs]
        for value, root in self._stored.items():
            self._stamps.compare(root, value, self._names.get(root, "the caller's input"))
            if value is not root:
                self._store(value, root)

    def _start(self, root: Value) -> None:
        self._stamps.start(root)
        self._current[root], self._tensors_of[root] = root, [root]

    def _emit(self, node: Node) -> Node:
        if node.is_random or not self._varying.isdisjoint(() if node.reads_only_shapes else node.reads):
            self._varying.update((*node.results, *node.writes))
        self._graph.nodes.append(node)
        return node

    def _copy(self, value: Value, neighbour: Node) -> Value:
        return self._emit(node_beside(neighbour, aten.clone.default, (value,), self._graph.new_value(value))).results[0]

    def _add(self, node: Node) -> None:
        if node.reads and node.reads[0] in self._shared and (node.reshapes_in_place or node in self._view_nodes):
            self._add_view(node)
            return
        for tensor in self._shared.intersection(node.operands):
            self._stamps.compare(tensor, self._current[tensor], node.location)
        targets = [(tensor, self._current[tensor]) for tensor in _changed_by(node) if tensor in self._shared]
        copies = {old: self._copy(old, node) for _, old in targets}
        node.replace_values(self._current)
        node.replace_values(copies)
        self._emit(node)
        for tensor, old in targets:
            self._stamps.write(tensor, old, copies[old], node.location)
            self._rebind(old, copies[old])
            self._carry(node, old, copies[old])
        for root in self._shared.intersection(node.results):
            self._start(root)

    def _add_view(self, node: Node) -> None:
        replay(node, self._stamps.in_torch, call)
        node.replace_values(self._current)
        replay(self._emit(node), self._stamps.on_ipu, call)
        source = node.reads[0]
        for view in node.results:
            view.storage, self._current[view] = source.storage, view
            self._links[view] = _Link(node, view, view in self._graph.same_tensors)
            self._tensors_of[view] = self._tensors_of[source] if view in self._graph.same_tensors else []
            self._tensors_of[view].append(view)

    def _rebind(self, old: Value, new: Value) -> None:
        tensors = self._tensors_of[old]
        self._tensors_of[new] = tensors[:]
        self._current.update(dict.fromkeys(tensors, new))
        tensors.clear()

    def _chain(self, value: Value) -> List[_Link]:
        link = self._links.get(value)
        return [] if link is None else [link, *self._chain(link.source)]

    def _carry(self, node: Node, old: Value, new: Value) -> None:
        """Takes a change as far as PopTorch does."""
        chain = self._chain(old)
        holder = chain[-1].source if chain else old
        is_followed = all(link.is_same_tensor or link.node.name in _FOLLOWED_TO_WEIGHTS for link in chain)
        chain = [link for link in chain if not link.is_same_tensor]
        if is_followed and holder in self._stored:
            self._carry_to_stored(node, chain, holder, new)
        elif new not in self._varying:
            if node.name not in _MADE_PLAIN:
                self._write_back(node, chain, new)
        elif old in self._varying and (node.name in _UPDATE_SLICES or node.name == "index_put_"):
            self._update_slices(node, chain, new)

    def _carry_to_stored(self, node: Node, chain: List[_Link], holder: Value, new: Value) -> None:
        root = self._stored.pop(holder)
        is_input = root not in self._names
        is_whole = all(link.node.name == "detach" or (is_input and link.is_reshape) for link in chain)
        is_assignment = node.name == "copy_" and all(link.is_slice or link.is_reshape for link in chain)
        # An input takes one assignment to a slice, if nothing else changes it.
        if holder in self._updated or not (is_whole or (is_input and is_assignment and holder is root)):
            warn_of_failure(
                node.location,
                f"cannot store a change to a slice or another view of {self._names.get(root, 'an input')}",
                "Build the whole new tensor, and `copy_` that.",
            )
        if not is_whole:
            new = self._write_back(node, chain, new)
            self._updated.add(new)
        self._stored[new] = root

    def _update_slices(self, node: Node, chain: List[_Link], new: Value) -> None:
        end = next((n for n, link in enumerate(chain) if not (link.is_slice or link.is_reshape)), len(chain))
        is_partial_put = node.name == "index_put_" and any(link.view.shape != link.source.shape for link in chain[:end])
        if is_partial_put or (end < len(chain) and chain[end].is_strided):
            what = "index tensors next to a partial slice" if is_partial_put else "a slice with a step"
            warn_of_failure(node.location, f"cannot assign to {what}", "Use `torch.where`.")
            self._write_back(node, chain, new)
            return
        may_repeat, written = node.name == "index_put_", new
        for link in chain[:end]:
            may_repeat |= link.is_reshape or link.node.name in _SELECTS
            new = self._merged(node, link, new)
            # PopTorch looks for the users of the tensor as it was before the first such write, and finds none.
            if link.is_slice and (may_repeat or link.source not in self._updated):
                self._rebind(link.source, new)
                self._updated.add(new)
        if any(link.is_slice and link.view.shape != link.source.shape for link in chain[:end]):
            self._stamps.on_ipu[written].zero_()  # from here on PopTorch takes the slice for its whole source

    def _write_back(self, node: Node, chain: List[_Link], new: Value) -> Value:
        for link in chain:
            new = self._merged(node, link, new)
            self._rebind(link.source, new)
        return new

    def _merged(self, node: Node, link: _Link, part: Value) -> Value:
        """The source of a view, with ``part`` in the view's place."""
        whole, on_ipu = self._copy(link.source, node), self._stamps.on_ipu
        outputs = [replace(self._graph.new_value(each), storage=whole.storage) for each in link.node.results]
        op = aten.alias.default if link.node.name == "detach" else link.node.op
        again = node_beside(node, op, (whole, *link.node.args[1:]), outputs[0])
        again.kwargs, again.outputs, again.returns_sequence = link.node.kwargs, [*outputs], link.node.returns_sequence
        window = outputs[link.node.results.index(link.view)]
        on_ipu[whole] = on_ipu[link.source].clone()
        replay(self._emit(again), on_ipu, call)
        replay(self._emit(node_beside(node, aten.copy_.default, (window, part))), on_ipu, call)
        if part in self._varying:
            self._varying.add(whole)
        return whole

    def _store(self, value: Value, root: Value) -> None:
        graph, last = self._graph, self._graph.nodes[-1]
        graph.outputs = [self._copy(each, last) if each.storage == root.storage else each for each in graph.outputs]
        shaped = replace(graph.new_value(root), storage=value.storage)
        self._emit(node_beside(last, aten.reshape.default, (value, list(root.shape)), shaped))
        self._emit(node_beside(last, aten.copy_.default, (root, shaped)))
