"""PopART stores batch norm's new statistics when a training micro-batch ends, and only those of the last call."""

from typing import Dict, List

import torch

from ..errors import warn_of_difference
from .graph import Graph, Node, Value, node_beside

_WAY_OUT = "Update the buffers yourself, with `copy_`, and normalize without them."


def follow_running_statistics(graph: Graph, training: bool) -> None:
    weights = {value.storage for value in graph.weights.values()}
    last_writer = {value.storage: node for node in graph.nodes if node.is_batch_norm for value in node.writes}
    last_reader = {value.storage: node for node in graph.nodes for value in node.operands}
    returned = {value.storage for value in graph.outputs}
    nodes: List[Node] = []
    old_values: Dict[Value, Value] = {}

    def copy_of(value: Value, node: Node) -> Value:
        nodes.append(node_beside(node, torch.ops.aten.clone.default, (value,), graph.new_value(value)))
        return nodes[-1].results[0]

    for node in graph.nodes:
        node.replace_values(old_values)
        scratch, fault = {}, ""
        for value in node.writes if node.is_batch_norm else ():
            is_read_later = last_reader[value.storage] is not node or value.storage in returned
            if value.storage not in weights:
                scratch[value] = copy_of(value, node)
                fault = "updates running statistics only if they are buffers themselves" * is_read_later
            elif not training:
                scratch[value] = copy_of(value, node)
                fault = "advances batch norm's running statistics only in a training executor"
            elif last_writer[value.storage] is not node:
                scratch[value] = copy_of(value, node)
                fault = "keeps the running statistics of only the last call of a batch norm that is called again"
            elif is_read_later:
                old_values[value] = copy_of(value, node)
                fault = "shows batch norm's new running statistics only to the next micro-batch"
        node.replace_values(scratch)
        if fault:
            warn_of_difference(node.location, fault, _WAY_OUT)
        nodes.append(node)
    graph.nodes, graph.outputs = nodes, [old_values.get(value, value) for value in graph.outputs]
