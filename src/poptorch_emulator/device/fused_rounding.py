"""Where a float32 result is rounded to float16 only to be widened again, rounds it in its own memory instead.

The widened tensors can share that memory, since ``Widening`` reads none of them after a write to the float16 one, and
writes back whatever it changes in them.
"""

from collections import Counter, defaultdict
from typing import Dict, List, Set

import torch
from torch import Tensor

from .graph import Graph, Node, Value
from .half import EXACT, copy_rounded, narrow, round_nearest, widen


def round_in_place(tensor: Tensor) -> Tensor:
    return copy_rounded(tensor, tensor)


def _casts_to_float32(node: Node) -> bool:
    keeps_strides = node.kwargs.get("memory_format") in (None, torch.preserve_format)
    return node.name == "_to_copy" and node.kwargs.get("dtype") == torch.float and keeps_strides


class _Fusion:
    def __init__(self, graph: Graph, gradient_count: int) -> None:
        self._readers: Dict[int, List[Node]] = defaultdict(list)  # by storage
        for node in graph.nodes:
            for storage in {value.storage for value in node.reads}:
                self._readers[storage].append(node)
        views, outputs = Counter(value.storage for value in graph.values()), set(graph.outputs)
        computed = [value for node in graph.nodes if node.op is not widen for value in node.results]
        self._private = {value for value in computed if views[value.storage] == 1 and value not in outputs}
        boundary = len(graph.outputs) - gradient_count
        self._results = {value.storage for value in graph.outputs[:boundary]}
        self._gradients = {value.storage for value in graph.outputs[boundary:]}
        self.same_as: Dict[Value, Value] = {}
        self.dropped: Set[Node] = set()

    def fuse(self, rounding: Node) -> None:
        source, half = rounding.args[0], rounding.results[0]
        is_spare = rounding.op is narrow or self._readers[source.storage] == [rounding]
        if source not in self._private or not is_spare or half.storage in self._results:
            return
        uses = [node for node in self._readers[half.storage] if not node.is_dense_view]
        widened = {node.results[0] for node in uses if node.op is widen}
        if rounding.op is narrow:  # its source serves as the widened tensor too
            widened.add(source)
        write_backs = [node for node in uses if node.name == "copy_" and node.args[1] in widened]
        if not all(node.op is widen or node in write_backs or _casts_to_float32(node) for node in uses):
            return

        if rounding.op is narrow:
            self._bypass(rounding)
        else:
            rounding.op = round_in_place
        # A cast is a copy, which the model may change.
        is_read_once = len(uses) == 1 and half.storage not in self._gradients and rounding.op is not narrow
        for node in uses:
            if node in write_backs:
                self._round_after_write(node)
            elif node.op is widen or is_read_once:
                self._bypass(node)

    def _bypass(self, node: Node) -> None:
        self.same_as[node.results[0]] = self.same_as.get(node.args[0], node.args[0])
        self.dropped.add(node)

    def _round_after_write(self, write_back: Node) -> None:
        wide = write_back.args[1]
        if all(node.name in EXACT for node in self._readers[wide.storage] if wide in node.writes):
            self.dropped.add(write_back)
        write_back.op, write_back.args = round_in_place, write_back.args[:1]


def fuse_rounding(graph: Graph, gradient_count: int) -> None:
    """The last ``gradient_count`` outputs may come in float32."""
    fusion = _Fusion(graph, gradient_count)
    for node in graph.nodes:
        if node.op in (round_nearest, narrow):
            fusion.fuse(node)
    graph.nodes = [node for node in graph.nodes if node not in fusion.dropped]
    graph.replace_values(fusion.same_as)
