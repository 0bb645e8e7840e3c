"""A pipeline copies activations between IPUs, but never a weight."""

from collections import defaultdict
from typing import Dict, List, Set

from ..errors import Error, warn_of_difference
from .gradient_flow import differentiable
from .graph import Graph, Node, Value


def check_weights_stay_put(graph: Graph, training: bool, trainable: List[Value]) -> None:
    names = {value: name for name, value in graph.weights.items()}
    uses = _uses(graph)
    with_gradient, returned = differentiable(graph, trainable), _reaching_outputs(graph)
    for weight, nodes in uses.items():
        places: Dict[int, str] = {}
        if training and weight not in trainable and with_gradient.intersection(nodes, returned):
            # PopTorch detaches it ahead of all blocks. What leads to an output then reads that activation.
            places[0] = "where PopTorch detaches every buffer and frozen weight that meets a gradient"
            nodes = [node for node in nodes if node not in returned or node.name == "detach" or _changes(node, weight)]
        for node in nodes:
            assert node.placement is not None
            places.setdefault(node.placement.ipu, node.location)
            if len(places) > 1:
                found = " and ".join(f"IPU {ipu} ({where})" for ipu, where in places.items())
                raise Error(
                    f"Can not copy variable tensor {names[weight]} between virtual graphs when pipelining: it is used"
                    f" on {found}. Put all its uses in stages on one IPU.",
                    location=node.location,
                )


def warn_of_recomputed_buffers(graph: Graph, trainable: List[Value]) -> None:
    """Each stage but the last computes its forward pass again for the backward pass, some micro-batches later."""
    with_gradient, written = differentiable(graph, trainable), graph.written_storages()
    last_stage = max(node.placement.stage for node in graph.nodes if node.placement is not None)
    unkept = {value: name for name, value in graph.weights.items() if value.storage in written}
    for node in graph.nodes:
        name = next((unkept[value] for value in node.operands if value in unkept), None)
        if name is None or node.is_batch_norm or node.placement is None or node.placement.stage == last_stage:
            continue
        if node in with_gradient:
            warn_of_difference(
                node.location,
                f"computes this line again for its gradient, when later micro-batches have changed the buffer {name}",
                "Read the buffer once, through `poptorch.recomputationCheckpoint`.",
            )
            return
        unkept.update({value: name for value in node.results if value not in graph.checkpoints})


def _changes(node: Node, weight: Value) -> bool:
    return not node.is_batch_norm and any(value.storage == weight.storage for value in node.writes)


def _uses(graph: Graph) -> Dict[Value, List[Node]]:
    """PopART removes what only passes a tensor on, so the users of such a copy use the weight."""
    weight_of = {value: value for value in graph.weights.values()}
    by_storage = {value.storage: value for value in weight_of}
    uses: Dict[Value, List[Node]] = defaultdict(list)
    for node in graph.nodes:
        operands = node.operands
        is_copy = node.name in ("alias", "clone", "expand", "view") and node.results[0].shape == operands[0].shape
        if is_copy and operands[0] in weight_of:
            weight_of[node.results[0]] = weight_of[operands[0]]
            continue
        changed = [by_storage[value.storage] for value in node.writes if value.storage in by_storage]
        for weight in (*changed, *(weight_of[value] for value in operands if value in weight_of)):
            uses[weight].append(node)
        for value in () if node.is_batch_norm else node.writes:  # from here on it stands for a computed value
            weight_of.pop(value, None)
    return uses


def _reaching_outputs(graph: Graph) -> Set[Node]:
    needed, nodes = set(graph.outputs), set()
    for node in reversed(graph.nodes):
        if not needed.isdisjoint((*node.results, *node.writes)):
            nodes.add(node)
            needed.update(node.operands)
    return nodes
