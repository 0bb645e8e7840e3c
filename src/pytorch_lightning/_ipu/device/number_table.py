"""Gathers the Python numbers of a call's micro-batches, which cross as one tensor with a row for each."""

from typing import Any, Dict, List, Optional, Sequence, Tuple
from weakref import WeakKeyDictionary

from ..lowering.terms import Term
from ..tape.graph import Value
from ..tape.plan import Plan
from .slot import Slot


class NumberTable:
    """The numbers of one type that a program takes. An optimizer in a whole step has thousands of them."""

    def __init__(self, columns: Sequence[Tuple[int, Value, Term]], examples: List[Dict[Value, Any]]) -> None:
        """Takes a column for each number: its variant's position, its value and its term.

        ``examples`` has an entry for each variant, or a single one if the variants share their inputs.
        """
        self.terms = [term for _, _, term in columns]
        self._columns, self._is_shared = columns, len(examples) == 1
        self._examples = {position: examples[variant][value] for position, (variant, value, _) in enumerate(columns)}
        self._used: WeakKeyDictionary[Plan, List[Tuple[int, Value]]] = WeakKeyDictionary()

    def rows(self, slots: Sequence[Optional[Slot]], variants: Sequence[Optional[int]]) -> List[List[Any]]:
        """Returns a row for each slot. A number that a slot does not use is another slot's, or else an example."""
        if not self._columns:
            return [[] for _ in slots]
        given: List[Dict[int, Any]] = []
        for slot, variant in zip(slots, variants):
            if slot is None:
                given.append({})
            else:
                given.append({position: slot.leaf(value) for position, value in self._used_by(slot.plan, variant)})
        spare = dict(self._examples)
        for numbers in reversed(given):
            spare.update(numbers)
        return [list({**spare, **numbers}.values()) for numbers in given]

    def _used_by(self, plan: Plan, variant: Optional[int]) -> List[Tuple[int, Value]]:
        """Returns the position and the value of each column for which a step with this plan has a number."""
        if plan not in self._used:
            self._used[plan] = [
                (position, value)
                for position, (owner, value, _) in enumerate(self._columns)
                if (self._is_shared or owner == variant) and value in plan.leaves
            ]
        return self._used[plan]
