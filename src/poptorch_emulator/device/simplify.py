"""Removes work from a lowered graph without changing any result."""

from typing import Dict

from .graph import Graph, Node, Value, replay, substitute
from .half import round_stochastically
from .host_call import is_host_call
from .recorder import call

_FOLDED_BYTES_LIMIT = 1 << 20


def simplify(graph: Graph) -> None:
    _bypass_aliases(graph)
    _fold_constants(graph)
    graph.prune(keep=is_host_call)


def _bypass_aliases(graph: Graph) -> None:
    reshaped = {value.storage for node in graph.nodes if node.reshapes_in_place for value in node.writes}
    same_as: Dict[Value, Value] = {}
    producers: Dict[Value, Node] = {}

    def resolve(value: Value) -> Value:
        return same_as.get(value, value)

    for node in graph.nodes:
        node.args, node.kwargs = substitute((node.args, node.kwargs), Value, resolve)
        producers.update(dict.fromkeys(node.results, node))
        if node.name not in ("detach", "alias", "t") or not node.results or node.args[0].storage in reshaped:
            continue
        source, result = node.args[0], node.results[0]
        if node.name == "t":
            if source in producers and producers[source].name == "t":
                same_as[result] = producers[source].args[0]
        else:
            same_as[result] = source
    graph.outputs = list(map(resolve, graph.outputs))


def _fold_constants(graph: Graph) -> None:
    written = graph.written_storages()
    known = {value: tensor for value, tensor in graph.constants.items() if value.storage not in written}
    remaining = []
    for node in graph.nodes:
        is_pure = not (
            is_host_call(node)
            or node.op is round_stochastically
            or node.is_random
            or any(value.storage in written for value in (*node.writes, *node.results))
        )
        if is_pure and all(value in known for value in node.reads):
            replay(node, known, call)
            if all(known[value].untyped_storage().nbytes() <= _FOLDED_BYTES_LIMIT for value in node.results):
                graph.constants.update({value: known[value] for value in node.results})
                continue
            for value in node.results:
                del known[value]
        remaining.append(node)
    graph.nodes = remaining
