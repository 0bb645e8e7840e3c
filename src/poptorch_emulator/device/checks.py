"""What PopTorch refuses in a traced graph, given the options."""

import functools
import math
import operator
from typing import TYPE_CHECKING, Dict, Hashable, List, Set

from torch import Tensor

from ..errors import Error
from ..popart_options import scales_loss_automatically
from .graph import Graph, Node, Value
from .pipelined_weights import check_weights_stay_put, warn_of_recomputed_buffers

if TYPE_CHECKING:
    from ..options import Options

_PIPELINED = 0
_LARGEST_MESSAGE = 2**31 - 1
_GATHERS = ("embedding", "gather", "index", "index_select")


def _ipu_of_each_node(graph: Graph) -> List[int]:
    ipus = []
    for node in graph.nodes:
        if node.placement is None:
            raise Error(
                f"No active Block for aten::{node.name}: once a model uses `poptorch.Block`, every later operation"
                " must be inside one.",
                location=node.location,
            )
        ipus.append(node.placement.ipu)
    return ipus


def ipus_per_replica(graph: Graph) -> int:
    return max(_ipu_of_each_node(graph), default=0) + 1


def check_pipeline(graph: Graph, options: "Options", training: bool, trainable: List[Value]) -> None:
    ipus = _ipu_of_each_node(graph)
    stages = 1 + sum(before != after for before, after in zip(ipus, ipus[1:]))
    if stages > 1 and options.toDict()["execution_mode"] == _PIPELINED:
        _check_pipeline_depth(stages, options, training)
        _check_stage_order(graph)
        check_weights_stay_put(graph, training, trainable)
        if training:
            warn_of_recomputed_buffers(graph, trainable)


def _check_pipeline_depth(stages: int, options: "Options", training: bool) -> None:
    if training:
        setter, given, least = "Training.gradientAccumulation", options.Training.gradient_accumulation, 2 * stages - 1
    else:
        setter, given, least = "deviceIterations", options.device_iterations, stages
    if given < least:
        raise Error(
            f"poptorch.Options().{setter} must be greater than or equal to the number of pipeline stages ({least})"
            f" when using poptorch.PipelinedExecution, but it is {given}."
            + (" The backward pass has its own stages." if training else "")
        )


def _check_stage_order(graph: Graph) -> None:
    produced_in: Dict[int, int] = {}
    for node in graph.dependents(graph.inputs):
        assert node.placement is not None
        stage = node.placement.stage
        latest = max(produced_in.get(value.index, 0) for value in node.reads)
        if latest > stage:
            raise Error(
                f"Pipeline stage {stage} uses a tensor of the later stage {latest}. To return to an earlier IPU, use"
                " `poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement)`.",
                location=node.location,
            )
        produced_in.update({value.index: stage for value in node.results})


def check_loss_scaling(has_half_gradient: bool, options: "Options", training: bool) -> None:
    if not scales_loss_automatically(options):
        return
    if not training:
        raise Error("Automatic loss scaling is only compatible with training. Give this executor options without it.")
    if not has_half_gradient:
        raise Error(
            "Automatic loss scaling watches the float16 gradients. No tracked gradient tensors of type fp16 exist in"
            " this model: compute in float16, or leave `Training.setAutomaticLossScaling` off."
        )


def check_model_size(weights: Dict[str, Tensor], options: "Options") -> None:
    size = sum(tensor.numel() * tensor.element_size() for tensor in weights.values())
    if size > _LARGEST_MESSAGE and not options._Popart.options.get("saveInitializersToFile"):
        raise Error(
            f"The weights take {size} bytes, and an ONNX model is one protobuf message of at most {_LARGEST_MESSAGE}."
            ' Set `options._Popart.set("saveInitializersToFile", path)`.'
        )


def check_buffer_updates(graph: Graph, buffers: Set[str], options: "Options") -> None:
    if options.replication_factor == 1 or not options.broadcast_buffers:
        return
    names = {value.storage: name for name, value in graph.weights.items() if name in buffers}
    for node in graph.nodes:
        changed = [names[value.storage] for value in node.writes if value.storage in names]
        if changed and not node.is_batch_norm:
            raise Error(
                f"PopTorch does not support broadcasting buffers, and the buffer {changed[0]} is changed in place with"
                f" {options.replication_factor} replicas. If each replica may keep its own copy, set"
                " `poptorch.Options().broadcastBuffers(False)`.",
                location=node.location,
            )


def check_write_order(graph: Graph) -> None:
    """In inference PopART schedules by data alone. A write that a reader does not lead to may come before it."""
    names = {value.storage: name for name, value in graph.weights.items()}
    written = names.keys() & graph.written_storages()
    readers: Dict[int, int] = {}  # for each weight, a bit for each node that has read its current values
    history: Dict[int, int] = {}  # for each storage, those of the nodes that have led to its contents
    for position, node in enumerate(graph.nodes if written else ()):
        before = functools.reduce(operator.or_, (history.get(value.storage, 0) for value in node.operands), 0)
        for storage in written.intersection(value.storage for value in node.writes):
            unordered = readers.pop(storage, 0) & ~before
            if unordered:
                raise Error(
                    f"Nothing orders this write to the buffer {names[storage]} after its use at"
                    f" {graph.nodes[unordered.bit_length() - 1].location}. PopART sees to that only in training, so the"
                    " use may get either value. Read the buffer once, into a copy that the new value also depends on.",
                    location=node.location,
                )
        if not (node.is_view and not node.writes):
            own = written.intersection(value.storage for value in node.operands) - {v.storage for v in node.writes}
            readers.update({storage: readers.get(storage, 0) | 1 << position for storage in own})
            before |= (1 << position) if own else 0
        for value in (*node.results, *node.writes):
            history[value.storage] = history.get(value.storage, 0) | before


def check_joined_gathers(graph: Graph) -> None:
    """PopTorch joins the gathers that follow equally many others. It compares shapes that it has not yet worked out."""
    depths: Dict[int, int] = {}  # by storage
    first: Dict[Hashable, Node] = {}

    def sizes(node: Node) -> Hashable:
        source, index = node.reads[:2]
        along = node.args[1] % max(len(index.shape), 1)
        return math.prod(source.shape), index.shape[along : along + 1] + index.shape[:along] + index.shape[along + 1 :]

    for node in graph.nodes:
        depth = max((depths.get(value.storage, 0) for value in node.reads), default=0) + (node.name in _GATHERS)
        depths.update({value.storage: depth for value in (*node.results, *node.writes)})
        if node.name == "gather" and 0 not in node.reads[1].stride:  # with an expanded index it is an `index_select`
            other = first.setdefault((depth, node.reads[0].dtype, node.placement), node)
            if sizes(other) != sizes(node):
                raise Error(
                    f"PopTorch joins this `gather` with the one at {other.location}, and fails since their shapes"
                    " differ. Write one of them as an `index_select` of the flattened tensor.",
                    location=node.location,
                )
