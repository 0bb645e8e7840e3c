"""Takes the loss scale off the gradients of a whole step, and makes them NaN if float16 was too small on the way.

An overflow may saturate at 65,504, which later operators turn into any number. So it is the size of each float16
gradient of the backward pass that tells, and not whether the last one is finite.
"""

from typing import Any, List, Optional, Set, Tuple

import torch
from torch import Tensor

from ..tape.autograd import unscaled
from ..tape.derivatives import Derivative
from ..tape.graph import NUMBER, Call, Form, Graph, Node, Operand, Value, ancestors


def fits(limit: float, earlier: Any, *tensors: Tensor) -> Tensor:
    """Passes on the earlier verdict if all lie within the limit, and else gives NaN."""
    peaks = torch.stack([each.detach().abs().amax().float() for each in tensors])
    return torch.where((peaks < limit).all(), earlier, torch.nan)


def in_float32(gradient: Tensor, scale: Any, verdict: Any) -> Tensor:
    return (gradient.float() / (verdict * scale)).contiguous()


def _call(func: Any, arguments: List[Any], form: Form) -> Value:
    operands = [each for each in arguments if isinstance(each, Value)]
    marked = [Operand(operands.index(each)) if isinstance(each, Value) else each for each in arguments]
    return Call(func, (tuple(marked), {}), operands, [form], operands[0].node.place).results[0]


def as_float32(graph: Graph, value: Value) -> Value:
    if value.form.dtype == torch.float:
        return value
    return graph.once((as_float32, value), lambda: _unscaled(value, 1.0, 1.0).node).results[0]


def _unscaled(gradient: Value, scale: Any, verdict: Any) -> Value:
    form = Form.of(torch.empty(gradient.form.shape, device="meta"), 0, gradient.form.requires_grad)
    return _call(in_float32, [gradient, scale, verdict], form)


class Unscaling:
    """Serves one backward pass. Each gradient is float32, where no scale is needed to keep it from vanishing."""

    def __init__(self, graph: Graph, limit: Optional[float]) -> None:
        """Without a ``limit``, nothing is watched."""
        self._graph, self._limit = graph, limit
        self._seen: Set[Node] = set()
        self._verdict: Optional[Value] = None  # on all that has been seen

    def __call__(self, gradient: Value) -> Value:
        if self._limit is None:
            return as_float32(self._graph, gradient)
        node = self._graph.once((Unscaling, gradient, self._verdict, self._limit), self._node_for, gradient)
        last = node.operands[-1]
        self._verdict = last if getattr(last.node, "func", None) is fits else None
        return node.results[0]

    def _node_for(self, gradient: Value) -> Node:
        scaled, scale = _before_unscaling(gradient)
        verdict, watched = self._verdict or 1.0, self._float16_on_the_way(scaled)
        if watched:
            verdict = _call(fits, [self._limit, verdict, *watched], NUMBER)
        return _unscaled(scaled, scale, verdict).node

    def _float16_on_the_way(self, gradient: Value) -> List[Value]:
        nodes = ancestors([gradient], lambda value: value.node in self._seen)
        self._seen.update(nodes)
        found = [gradient] if gradient.form.dtype == torch.half else []
        for node in nodes:
            if isinstance(node, Derivative):
                found += [each for each in node.operands[len(node.of.operands) : -1] if each.form.dtype == torch.half]
                casts = (node.casts.get(index) for index in node.wanted)
                found += [each for each, cast in zip(node.results, casts) if cast == torch.half]
        return [each for each in dict.fromkeys(found) if each.form.size]


def _before_unscaling(gradient: Value) -> Tuple[Value, Any]:
    """The tape's own unscaling rounds to the weight's type."""
    node = gradient.node
    return (node.operands[0], node.operands[1]) if isinstance(node, Call) and node.func is unscaled else (gradient, 1.0)
