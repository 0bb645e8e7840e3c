"""Keeps a float32 copy of each weight that float16 operators read, so that no micro-batch has to convert it."""

from collections import Counter
from itertools import count
from typing import Dict, Optional

import torch
from torch import Tensor

from .graph import Graph, Node, Value
from .half import round_nearest, slices, widen, write_rounded
from .host_call import is_host_call


def store(wide: Tensor, weight: Tensor) -> None:
    """Rounds new values in ``wide``, and gives them to the float16 ``weight`` too."""
    for source, target in slices(wide, weight):
        source.copy_(write_rounded(target, source))


def keep_weights_wide(graph: Graph, weights: Dict[str, Tensor]) -> Dict[str, Tensor]:
    """Returns the copies, which are constants of the graph. Whoever changes a weight must update its copy."""
    written, views = graph.written_storages(), Counter(value.storage for value in graph.values())
    indices = count(1 + max((value.index for value in graph.values()), default=0))
    copies = {
        name: Value(index, storage=-index)
        for (name, value), index in zip(graph.weights.items(), indices)
        if value.storage not in written and weights[name].is_floating_point()
    }
    wide_of: Dict[Value, Value] = {}  # for the values in float16
    once_rounded: Dict[Value, Value] = {}  # for those in float32
    for name, copy in copies.items():
        (wide_of if weights[name].dtype == torch.half else once_rounded)[graph.weights[name]] = copy

    nodes, same_as = [], {}
    for node in graph.nodes:
        nodes.append(node)
        source = _only_operand(node)
        if source is None or node.results[0].storage in written:
            continue
        result, known = node.results[0], wide_of if source in wide_of else once_rounded
        if source not in known:
            continue
        if node.op is round_nearest:
            wide_of[result] = known[source]
        elif node.op is widen and known is wide_of and views[result.storage] == 1 and result not in graph.outputs:
            same_as[result] = wide_of[source]
        elif node.is_dense_view:
            known[result] = Value(next(indices), known[source].storage)
            nodes.append(Node(node.op, (known[source], *node.args[1:]), node.kwargs, [known[result]], False, []))
    graph.nodes = nodes
    graph.replace_values(same_as)
    graph.prune(keep=is_host_call)

    read = {value for node in graph.nodes for value in node.reads}
    kept = {name: torch.empty(weights[name].shape, dtype=torch.float) for name, copy in copies.items() if copy in read}
    graph.constants.update({copies[name]: tensor for name, tensor in kept.items()})
    return kept


def _only_operand(node: Node) -> Optional[Value]:
    reads = node.reads
    return reads[0] if len(reads) == len(node.results) == 1 else None
