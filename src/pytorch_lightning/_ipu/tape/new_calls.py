"""Makes the node for a torch call that no earlier step has made."""

import functools
from typing import Any, Callable, List, NamedTuple, Optional, Tuple, Union

import torch
from torch import Tensor

from ..base.calls import Arguments, Keywords, function_name, substitute
from ..base.errors import Line, users_line
from ..base.modes import plain_torch
from ..base.private import (
    owner_of,
)
from . import numbers, precision
from .graph import NUMBER, Call, Kind, Node, Operand, Value, ancestors
from .numbers import Number
from .protocol import RecorderProtocol
from .shape_propagation import GraphBreak, propagate_shapes
from .tracking.weights import DeviceWeights


class NewCall(NamedTuple):
    """A torch call for which the graph has no node yet."""

    func: Callable
    name: str
    arguments: Tuple[Arguments, Keywords]
    operands: List[Any]  #: the tensors and each ``Number`` among the arguments, in order
    values: List[Any]  #: the value of each operand, or ``None`` for a number
    autocasts: bool
    decided_at: Optional[Line]  #: where the step has branched on a tensor just before the call


def make_node(
    recorder: RecorderProtocol, weights: DeviceWeights, call: NewCall, holds_inputs: bool
) -> Union[Call, GraphBreak]:
    """Returns the call's node, or the reason why it can have none.

    With ``holds_inputs``, the node keeps the present values of its host tensors among its arguments.
    """
    step = recorder.tracker.step
    values = list(call.values)
    given: List[Any] = []  # the operands that the host knows, and `None` for the others
    for index, operand in enumerate(call.operands):
        if type(operand) is Number:
            values[index] = _number_leaf(call.name, operand.number, in_optimizer=recorder.note_state is not None)
            given.append(operand.number)
        else:
            given.append(step.known.get(values[index]) if values[index].node.kind is Kind.INPUT else None)
    positions = iter(range(len(values)))
    template = substitute(call.arguments, (Tensor, Number), lambda _: Operand(next(positions)))
    node = Call(call.func, template, values, [], recorder.tracker.place)
    node.line = users_line()
    node.is_poptorchs = describe_function(call.func)[1]
    node.decided_at = call.decided_at
    node.casts = precision.casts_for(call.name, values, recorder.precision, call.autocasts)
    with plain_torch():
        outcome = propagate_shapes(node, given, step.read, holds_inputs)
    if holds_inputs:
        held = {index: each for index, each in enumerate(given) if isinstance(each, Tensor)}
        node.arguments = substitute(template, Operand, lambda operand: held.get(operand.index, operand))
        node.suits_host = True
    if node.is_poptorchs and outcome is GraphBreak.NEEDS_DEVICE_VALUES:  # a marker, which has no result
        return node
    return _with_cut(recorder, weights, node) if outcome is node else outcome


@functools.lru_cache(maxsize=4096)
def describe_function(func: Callable) -> Tuple[str, bool]:
    """Returns the function's name, and whether it is one of PopTorch's operations."""
    return function_name(func), owner_of(func).startswith("poptorch")


def _number_leaf(name: str, number: Any, in_optimizer: bool) -> Value:
    dtype = torch.int if type(number) is int else torch.float
    leaf = Node(Kind.NUMBER, [NUMBER._replace(dtype=dtype)])
    leaf.constant = numbers.constant(name, number, in_optimizer)
    leaf.line = users_line()
    return leaf.results[0]


def _with_cut(recorder: RecorderProtocol, weights: DeviceWeights, node: Call) -> Union[Call, GraphBreak]:
    """Marks the node if a tail begins at it, and returns it.

    What follows from the batch and from buffers alone needs no tail. It is a graph break: the host computes it at once.
    """
    if node.cut is not None:
        if any(value.node.kind is Kind.WEIGHT for value in node.operands):
            recorder.tails.tell(node.cut)
        return node
    with plain_torch():
        node.cut = recorder.tails.cut_at(node)
    if node.cut is None or node.writes or any(value.form.requires_grad for value in node.results):
        return node

    def needs_device(ancestor: Node) -> bool:
        if ancestor.kind is Kind.WEIGHT:
            return isinstance(weights.tensors.get(ancestor.name), torch.nn.Parameter)
        is_random = isinstance(ancestor, Call) and ancestor.is_random
        return is_random or not recorder.tracker.step.carried.isdisjoint(ancestor.results)

    return node if any(map(needs_device, ancestors(node.operands))) else GraphBreak.NEEDS_DEVICE_VALUES
