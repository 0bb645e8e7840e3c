"""Gathers the Python numbers of a call's micro-batches, which cross as one tensor with a row for each."""

from typing import Any, Dict, List, Optional, Sequence, Tuple
from weakref import WeakKeyDictionary

import numpy as np

from ..lowering.terms import Term
from ..tape.graph import Value
from ..tape.plan import Plan
from .slot import Slot


class NumberTable:
    """The numbers of one type that a program takes. An optimizer in a whole step has thousands of them."""

    def __init__(
        self, columns: Sequence[Tuple[int, Value, Term]], examples: List[Dict[Value, Any]], dtype: Any
    ) -> None:
        """Takes a column for each number: its variant's position, its value and its term.

        ``examples`` has an entry for each variant, or a single one if the variants share their inputs. ``dtype``
        is NumPy's type for the numbers.
        """
        self.terms = [term for _, _, term in columns]
        self._columns, self._is_shared = columns, len(examples) == 1
        self._examples = np.array([examples[variant][value] for variant, value, _ in columns], dtype)
        self._used: WeakKeyDictionary[Plan, Tuple[np.ndarray, List[Value]]] = WeakKeyDictionary()

    def rows(self, slots: Sequence[Optional[Slot]], variants: Sequence[Optional[int]]) -> np.ndarray:
        """Returns a row for each slot. A number that a slot does not use is another slot's, or else an example."""
        rows = np.empty((len(slots), len(self._columns)), self._examples.dtype)
        given = []
        for row, (slot, variant) in enumerate(zip(slots, variants)):
            if slot is not None:
                positions, values = self._used_by(slot.plan, variant)
                given.append((row, positions, np.array(list(map(slot.leaf, values)), rows.dtype)))
        spare = self._examples.copy()
        for _, positions, numbers in reversed(given):
            spare[positions] = numbers
        rows[:] = spare
        for row, positions, numbers in given:
            rows[row, positions] = numbers
        return rows

    def _used_by(self, plan: Plan, variant: Optional[int]) -> Tuple[np.ndarray, List[Value]]:
        """Returns the positions and the values of the columns for which a step with this plan has a number."""
        if plan not in self._used:
            used = {
                position: value
                for position, (owner, value, _) in enumerate(self._columns)
                if (self._is_shared or owner == variant) and value in plan.leaves
            }
            self._used[plan] = np.array(list(used), np.intp), list(used.values())
        return self._used[plan]
