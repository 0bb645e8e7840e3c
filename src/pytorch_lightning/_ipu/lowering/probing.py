"""Tells whether one call has a form on the device, before any program needs it."""

import copy
from typing import Dict, List, NamedTuple, Optional

from ..tape.graph import Call, Kind, Node, Value
from .lower import CannotLower, lower_together


class _LoneVariant(NamedTuple):
    """Takes the place of a program's variant, and wants only the results of one call."""

    outputs: List[Value]
    writes: Dict[str, Value]
    loss: Optional[Value] = None

    def roots(self) -> List[Value]:
        return self.outputs


def can_lower(node: Call) -> bool:
    """Tells whether the call can be lowered. Inputs take the place of the calls before it, so only it is tried."""
    alone = copy.copy(node)
    alone.operands = [
        Node(Kind.INPUT, [value.form]).results[0] if isinstance(value.node, Call) else value for value in node.operands
    ]
    alone.order = Node(Kind.INPUT, []).order  # after those inputs
    alone.results = [Value(alone, value.form) for value in node.results]
    try:
        lower_together([_LoneVariant(alone.results, {})])
    except CannotLower:
        return False
    return True
