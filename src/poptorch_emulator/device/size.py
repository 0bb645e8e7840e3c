"""How large a traced program is, once PopTorch has worked out what depends on constants alone."""

import math
from collections import Counter

import torch

from ..traffic import ProgramSize
from .dtypes import visible_dtype
from .graph import Graph, Value

_PASS_THEIR_OPERAND_ON = {"alias", "clone", "detach"}
_PARTS = {"addmm": ["mm", "add"]}  # as PopART splits it when it reads the model


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * torch.empty(0, dtype=visible_dtype(value.dtype)).element_size()


def size_of(graph: Graph) -> ProgramSize:
    """A folded constant is dense, even if it was expanded from one number."""
    nodes = graph.unfolded()
    varying = {*graph.inputs, *graph.weights.values(), *(value for node in nodes for value in node.results)}
    varying.update(value for node in nodes if node.is_random for value in node.writes)  # such as dropout's mask
    constants = {value for node in nodes for value in node.operands if value not in varying}
    counted = [node for node in nodes if node.name not in _PASS_THEIR_OPERAND_ON]
    casts = [node for node in counted if node.name == "_to_copy" and node.reads[0].dtype == torch.half]
    widened = [value for node in casts for value in node.results if value.dtype == torch.float]
    operators = Counter(name for node in counted for name in _PARTS.get(node.name, [node.name.rstrip("_")]))
    return ProgramSize(operators, sum(map(_bytes, constants)), sum(map(_bytes, widened)))
