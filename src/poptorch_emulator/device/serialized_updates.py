"""PopART slices the update of a weight whose gradient comes straight from a serialized product."""

from collections import Counter
from typing import List, Set

from ..errors import Error
from .graph import Graph, Value

_ON_THE_WAY = {"_to_copy", "_unsafe_view", "clone", "permute", "t", "transpose", "view"}


def sliced_weights(graph: Graph, trainable: List[Value]) -> Set[str]:
    """Those whose optimizer state goes by the name of a slice."""
    uses = Counter(value for node in graph.nodes for value in node.reads)
    producers = {value: node for node in graph.nodes for value in node.results}
    names = {value: name for name, value in graph.weights.items() if value in trainable}
    sliced = set()
    for operand in graph.serialized_operands:
        source = operand
        while uses[source] == 1 and source in producers and producers[source].name in _ON_THE_WAY:
            source = producers[source].reads[0]
        if source not in names or uses[source] != 1:
            continue
        if source.dtype != operand.dtype:
            raise Error(
                f"PopART drops the gradient of the cast between the weight {names[source]} and its serialized product,"
                " so the weight and its gradient differ in type. Join two slices of the weight with `torch.cat` first.",
                location=producers[operand].location,
            )
        sliced.add(names[source])
    return sliced
