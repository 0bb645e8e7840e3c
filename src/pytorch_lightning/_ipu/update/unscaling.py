"""Takes the loss scale off the gradients of a whole step, and makes them NaN if float16 was too small on the way.

An overflow may saturate at 65,504, which later operators turn into any number. So it is the size of each float16
gradient of the backward pass that tells, and not whether the last one is finite.
"""

from typing import Any, Callable, List, Optional, Set, Tuple

import torch
from torch import Tensor

from ..tape.autograd import unscaled
from ..tape.derivatives import Derivative
from ..tape.graph import NUMBER, Call, Graph, Node, Operand, TensorMetadata, Value, ancestors


def fits(limit: float, earlier: Any, *tensors: Tensor) -> Tensor:
    """Returns the ``earlier`` verdict unless one of the tensors has reached ``limit`` in size, and else NaN.

    A *verdict* is one while no gradient has overflowed, and NaN from then on. A tensor with an infinity or a NaN does
    not count: either a mask drops that element, or it reaches a weight's gradient and is found there.
    """
    peaks = torch.stack([each.detach().abs().amax().float() for each in tensors])
    return torch.where(((peaks >= limit) & (peaks < torch.inf)).any(), torch.nan, earlier)


def in_float32(gradient: Tensor, scale: Any, verdict: Any) -> Tensor:
    """Returns the gradient in float32 without the loss scale. It is all NaN if the verdict is."""
    return (gradient.float() / (verdict * scale)).contiguous()


def _new_call(func: Callable, arguments: List[Any], form: TensorMetadata) -> Value:
    """Returns the result of a new node that calls ``func``. The arguments that are no ``Value`` are constants."""
    operands = [each for each in arguments if isinstance(each, Value)]
    marked = [Operand(operands.index(each)) if isinstance(each, Value) else each for each in arguments]
    return Call(func, (tuple(marked), {}), operands, [form], operands[0].node.place).results[0]


def as_float32(graph: Graph, value: Value) -> Value:
    """Returns a value of the graph in float32."""
    if value.form.dtype == torch.float:
        return value
    return graph.once((as_float32, value), lambda: _unscaled_value(value, 1.0, 1.0).node).results[0]


def _unscaled_value(gradient: Value, scale: Any, verdict: Any) -> Value:
    form = TensorMetadata.of(torch.empty(gradient.form.shape, device="meta"), 0, gradient.form.requires_grad)
    return _new_call(in_float32, [gradient, scale, verdict], form)


class Unscaling:
    """Takes the loss scale off the gradients of one backward pass. Call it with each weight's gradient in turn.

    Each result is float32, where no scale is needed to keep it from vanishing. It is NaN if a float16 gradient has
    reached the limit on the way to it, or to an earlier result.
    """

    def __init__(self, graph: Graph, limit: Optional[float]) -> None:
        """Without a ``limit``, the gradients are only converted to float32."""
        self._graph, self._limit = graph, limit
        #: The nodes whose float16 gradients are watched already.
        self._seen: Set[Node] = set()
        #: The verdict on those gradients, or ``None`` while there are none.
        self._verdict: Optional[Value] = None

    def __call__(self, gradient: Value) -> Value:
        if self._limit is None:
            return as_float32(self._graph, gradient)
        node = self._graph.once((Unscaling, gradient, self._verdict, self._limit), self._node_for, gradient)
        # The node may come from an earlier step, so the verdict is read from its operands.
        last = node.operands[-1]
        self._verdict = last if getattr(last.node, "func", None) is fits else None
        return node.results[0]

    def _node_for(self, gradient: Value) -> Node:
        """Returns a new node that unscales the gradient, after checking the float16 gradients that lead to it."""
        scaled, scale = _before_unscaling(gradient)
        verdict = self._verdict or 1.0
        watched = self._float16_on_the_way(scaled)
        if watched:
            verdict = _new_call(fits, [self._limit, verdict, *watched], NUMBER)
        return _unscaled_value(scaled, scale, verdict).node

    def _float16_on_the_way(self, gradient: Value) -> List[Value]:
        """Returns the float16 gradients that ``gradient`` is derived from, except those that are watched already."""
        nodes = ancestors([gradient], lambda value: value.node in self._seen)
        self._seen.update(nodes)
        found = [gradient] if gradient.form.dtype == torch.half else []
        for node in nodes:
            if isinstance(node, Derivative):
                given = node.operands[len(node.of.operands) : -1]  # the gradients of the call's results
                found += [each for each in given if each.form.dtype == torch.half]
                casts = (node.casts.get(index) for index in node.wanted)
                found += [each for each, cast in zip(node.results, casts) if cast == torch.half]
        return [each for each in dict.fromkeys(found) if each.form.size]


def _before_unscaling(gradient: Value) -> Tuple[Value, Any]:
    """Returns the gradient as it was before the tape took the loss scale off, and that scale.

    The tape's own unscaling is of no use here, since it rounds to the weight's type.
    """
    node = gradient.node
    if isinstance(node, Call) and node.func is unscaled:
        return node.operands[0], node.operands[1]
    return gradient, 1.0
