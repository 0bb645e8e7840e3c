"""Picks the value that PopTorch differentiates. What ``forward`` returns has no say in it."""

from typing import Dict, FrozenSet, List, Set

from ..errors import Error, warn_of_difference, warn_of_failure
from .graph import Graph, Node, Value

IDENTITY_LOSS = "identity_loss"
_SET_SHAPE = {"mean", "squeeze", "sum", "view"}
_COPIES = {"clone", "detach", "alias", "view", "_to_copy", "unsqueeze", "squeeze"}


def select_loss(graph: Graph) -> Node:
    """The one loss marker whose value flows into no other."""
    upstream: Dict[int, FrozenSet[Node]] = {}
    surplus: Set[Node] = set()
    for node in graph.nodes:
        markers = frozenset().union(*(upstream.get(value.storage, ()) for value in node.reads))
        if node.loss:
            surplus |= markers
            markers = frozenset([node])
        upstream.update({value.storage: markers for value in (*node.results, *node.writes)})
    final = [node for node in graph.nodes if node.loss and node not in surplus]
    if not final:
        raise Error(
            "Couldn't find a loss in graph: no result of a torch loss function or of `poptorch.identity_loss` reaches"
            " the model's outputs. Wrap the value to train in `poptorch.identity_loss`, and return it."
        )
    if len(final) > 1:
        found = ", ".join(f"{node.loss} ({node.location})" for node in final)
        raise Error(
            f"Multiple independent losses found in graph: {found}. Combine them into one value, and wrap that in"
            " `poptorch.identity_loss`."
        )
    return final[0]


def warn_if_not_returned(graph: Graph, loss: Node, differentiable_scalars: List[Value]) -> None:
    """Warns where the outputs suggest that the user meant to train something else."""
    if loss.loss == IDENTITY_LOSS:
        return
    copies = {loss.results[0]}
    for node in graph.nodes[graph.nodes.index(loss) + 1 :]:
        copies.difference_update(node.writes)
        if node.name in _COPIES and node.reads[0] in copies:
            copies.update(node.results)
    rivals = [value for value in differentiable_scalars if value not in copies]
    earlier = {value for node in graph.nodes[: graph.nodes.index(loss)] for value in node.results}
    if copies.isdisjoint(graph.outputs) or any(v not in earlier or loss not in graph.dependents([v]) for v in rivals):
        warn_of_difference(
            loss.location,
            f"trains the result of {loss.loss} alone, although the model returns another value",
            "Wrap the value to train in `poptorch.identity_loss`.",
        )


def check_scalar_buffers(graph: Graph, loss: Node) -> None:
    """A reduced loss other than the trained one has the shape ``(1,)`` on the device, and arithmetic keeps that."""
    buffers = {value: name for name, value in graph.weights.items()}
    vectors: Dict[Value, Node] = {}  # scalars to torch, and the nodes that wrote them
    for node in graph.nodes:
        is_vector = node.is_reduced_loss and node is not loss
        is_vector |= node.name not in _SET_SHAPE and any(value in vectors for value in node.operands)
        for value in (*node.results, *node.writes):
            if is_vector and not value.shape:
                vectors[value] = node
            else:
                vectors.pop(value, None)
    for value in filter(buffers.__contains__, vectors):
        warn_of_failure(
            vectors[value].location,
            f"gives this loss the shape (1,), and cannot store that in the scalar buffer {buffers[value]}",
            "Use `loss.reshape(())`.",
        )
