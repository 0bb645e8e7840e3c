"""Calls the device before a step has ended, when its Python asks for a value that depends on the weights.

A program runs whole steps, for several batches. So the rest of this step, and the steps of the batches to come, are
taken to be like the last one that read the same value. Each step is checked against that before it gets a value.
"""

from collections import deque
from typing import Any, Deque, Dict, List, NamedTuple, Optional, Set

import torch
from torch import Tensor

from ..tape.graph import Kind, Value, ancestors
from ..tape.plan import Plan
from ..tape.script import Script
from ..tape.step import Step
from ..tape.tracker import is_same


class _Guess(NamedTuple):
    plan: Plan
    script: Script
    numbers: Dict[Value, Any]


class Forecast:
    """Takes the place of a step in a call."""

    def __init__(self, plan: Plan, leaves: Dict[Value, Any]) -> None:
        self.plan, self.known = plan, leaves
        self.halved: Dict[Value, Tensor] = {}
        self._checked: Set[Value] = set()

    def leaf(self, value: Value) -> Any:
        return self.known[value]

    def holds_for(self, step: Step) -> bool:
        """As far as the step has come."""
        for leaf in self.plan.leaves:
            if leaf not in self._checked and (leaf in step.known or leaf in step.promised):
                actual, expected = step.leaf(leaf), self.known[leaf]
                if not (
                    actual is expected
                    or (is_same(actual, expected) if leaf.node.kind is Kind.INPUT else actual == expected)
                ):
                    return False
                self._checked.add(leaf)
        return True

    def covers(self, plan: Plan) -> bool:
        is_same_update = plan.loss is self.plan.loss and plan.writes == self.plan.writes
        return (
            is_same_update
            and self._checked.issuperset(plan.leaves)
            and all(each in self.known for each in plan.outputs)
        )


class Forecaster:
    def __init__(self) -> None:
        self.current: Optional[Forecast] = None
        self._ahead: Deque[Forecast] = deque()
        self._guesses: Dict[Value, _Guess] = {}
        self._draws = self._has_missed = False
        self._random_state: Optional[Tensor] = None
        self.misses = 0  #: in a row
        self._pause = 0

    @property
    def is_used_up(self) -> bool:
        return not self._ahead

    def begin(self) -> None:
        self.current = self._ahead.popleft() if self._ahead else None
        self._has_missed, self._pause = False, max(self._pause - 1, 0)
        self._random_state = torch.get_rng_state() if self._draws else None

    def miss(self, steps_per_call: int) -> None:
        """After several in a row it rests ever longer, since each costs more than it would have saved."""
        self.misses += 1
        self.current, self._has_missed = None, True
        self._ahead.clear()
        self._pause = steps_per_call * (2 ** min(self.misses, 12) if self.misses > 1 else 1)

    @property
    def is_resting(self) -> bool:
        return self._pause > 0

    def knows(self, wanted: Value) -> bool:
        return wanted in self._guesses

    def predict(self, step: Step, wanted: Value, batches: List[Any]) -> List[Forecast]:
        """For this step, and for as many of the later ``batches`` as it can."""
        plan, script, numbers = self._guesses[wanted]
        leaves = {leaf: step.leaf(leaf) for leaf in plan.leaves if leaf in step.known or leaf in step.promised}
        forecasts: List[Forecast] = []
        with torch.random.fork_rng(devices=[], enabled=script.draws):
            if script.draws and self._random_state is not None:
                torch.set_rng_state(self._random_state)
            for batch in (step.batch, *batches):
                leaves = {**numbers, **({} if forecasts else leaves)}
                if (script.draws and batches) or not all(leaf in leaves for leaf in plan.leaves):
                    leaves = {**_played(script, batch), **leaves}
                if not all(leaf in leaves for leaf in plan.leaves):
                    break
                forecasts.append(Forecast(plan, {leaf: leaves[leaf] for leaf in plan.leaves}))
        return forecasts

    def adopt(self, forecasts: List[Forecast]) -> None:
        """They have been through the device."""
        self.current, self._ahead = forecasts[0], deque(forecasts[1:])

    def hand_over(self, step: Step, wanted: Value) -> None:
        """Only what ``wanted`` needs: other outputs may depend on inputs that the step has yet to show."""
        outputs = {} if self.current is None else self.current.known

        def is_known(value: Value) -> bool:
            if value not in step.known and value in outputs:
                step.known[value] = outputs[value]
            return value in step.known

        ancestors([wanted], is_known)

    def learn(self, step: Step, script: Script) -> None:
        numbers = {leaf: step.known[leaf] for leaf in step.plan.leaves if leaf.node.kind is Kind.NUMBER}
        guess, self._draws = _Guess(step.plan, script, numbers), self._draws or script.draws
        for value in step.reads:
            if self._has_missed or value not in self._guesses or self._guesses[value].plan is step.plan:
                self._guesses[value] = guess

    def forget(self) -> None:
        self._guesses.clear()


def _played(script: Script, batch: Any) -> Dict[Value, Any]:
    try:
        return script.play(batch) if script.fits(batch) else {}
    except (RuntimeError, IndexError):  # its shapes followed from the values of another batch
        return {}
