"""Gives steps that want the same values the same ``Plan`` object, so that programs can know them by identity."""

from typing import Dict, Hashable, Optional, Sequence

from ..tape.graph import Value
from ..tape.plan import Plan
from ..tape.step import Step


class Plans:
    """The plans of one stage. Whoever keeps one also keeps the ``generation`` in which it was made."""

    def __init__(self) -> None:
        self._plans: Dict[Hashable, Plan] = {}
        self.generation = 0

    def get(self, loss: Optional[Value], writes: Dict[str, Value], wanted: Sequence[Value], step: Step) -> Plan:
        """Returns the plan for these values, which is the same object as for any earlier step that wanted them."""
        key = loss, *writes.items(), *wanted, frozenset(step.carried)
        if key not in self._plans:
            self._plans[key] = Plan(loss, writes, wanted, step.carried)
        return self._plans[key]

    def forget(self) -> None:
        """Drops all plans, since the graph or the host's share of it has changed."""
        self._plans.clear()
        self.generation += 1
