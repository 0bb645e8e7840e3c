"""Where a float32 result is rounded to float16 only to be widened again, rounds it in its own memory instead."""

from collections import Counter, defaultdict
from typing import Dict, List

import torch
from torch import Tensor

from .graph import Graph, Node, Value, substitute
from .half import round_nearest, widen

_SLICE = 1 << 16  # elements, so that the float16 copy stays in the cache


def round_in_place(tensor: Tensor) -> Tensor:
    is_large = tensor.numel() > _SLICE and tensor.is_contiguous()
    for part in tensor.view(-1).split(_SLICE) if is_large else (tensor,):
        part.copy_(part.half())
    return tensor


def _widens(node: Node) -> bool:
    return node.op is widen or (node.name == "_to_copy" and node.kwargs.get("dtype") == torch.float)


def fuse_rounding(graph: Graph, gradient_count: int) -> None:
    """The last ``gradient_count`` outputs may come in float32."""
    readers: Dict[Value, List[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.reads:
            readers[value].append(node)
    computed = [value for node in graph.nodes for value in node.results]
    views = Counter(v.storage for v in (*computed, *graph.inputs, *graph.weights.values(), *graph.constants))
    private = {value for value in computed if views[value.storage] == 1 and value not in graph.outputs}
    boundary = len(graph.outputs) - gradient_count
    results, gradients = set(graph.outputs[:boundary]), set(graph.outputs[boundary:])

    same_as: Dict[Value, Value] = {}
    for node in graph.nodes:
        if node.op is not round_nearest:
            continue
        source, half = node.args[0], node.results[0]
        uses = len(readers[half]) + (half in gradients)
        is_only_widened = uses == 1 and half not in results and all(map(_widens, readers[half]))
        if source in private and readers[source] == [node] and is_only_widened:
            node.op = round_in_place
            same_as.update({reader.results[0]: half for reader in readers[half]})
    graph.nodes = [node for node in graph.nodes if not any(value in same_as for value in node.results)]
    for node in graph.nodes:
        node.args, node.kwargs = substitute((node.args, node.kwargs), Value, lambda value: same_as.get(value, value))
    graph.outputs = [same_as.get(value, value) for value in graph.outputs]
