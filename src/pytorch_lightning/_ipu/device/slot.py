"""What a program needs of each micro-batch of a call."""

from typing import Any, Dict, Protocol

from torch import Tensor

from ..tape.graph import Value
from ..tape.plan import Plan


class Slot(Protocol):
    """One micro-batch of a call. It is a step, or something that takes a step's place, such as a forecast."""

    plan: Plan
    known: Dict[Value, Any]  #: the call puts its outputs here
    halved: Dict[Value, Tensor]  #: the float16 copies that the host has made of some inputs

    def leaf(self, value: Value) -> Any:
        """Returns the tensor or the number for one of the plan's leaves."""
