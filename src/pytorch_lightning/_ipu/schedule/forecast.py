"""Calls the device early, when a step or a hook asks for a value that depends on the weights.

A program runs whole steps, for several batches. So the rest of this step, and the steps of the batches to come, are
taken to go the way that most recent steps have gone. Each step is checked against that before it gets a value.
"""

from collections import Counter, deque
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, Deque, Dict, Iterator, List, Optional, Set

import torch
from torch import Tensor

from ..base.interrupts import uninterrupted
from ..base.tensors import is_same
from ..batching.lookahead import Lookahead
from ..tape.graph import Kind, Value, ancestors
from ..tape.plan import Plan
from ..tape.step import Step
from .caller import Caller
from .packing import GuessingPacking
from .recorded import RecordedStep

_REMEMBERED_STEPS = 8

GeneratorStates = Dict[torch.Generator, Tensor]


class Forecast:
    """A guess at a step, which takes the step's place in an early call. The call adds its outputs to ``known``."""

    def __init__(self, plan: Plan, leaves: Dict[Value, Any]) -> None:
        self.plan, self.known = plan, leaves
        self.halved: Dict[Value, Tensor] = {}
        self._checked: Set[Value] = set()  # the leaves that the real step has matched

    def leaf(self, value: Value) -> Any:
        return self.known[value]

    def holds_for(self, step: Step) -> bool:
        """Tells whether the step has had the same inputs, as far as it has come."""
        for leaf in self.plan.leaves:
            if leaf not in self._checked and (leaf in step.known or leaf in step.promised):
                actual, expected = step.leaf(leaf), self.known[leaf]
                if leaf.node.kind is Kind.INPUT:  # a repeated step may have only the float16 copy that is sent
                    is_equal = actual is expected or is_same(actual, expected.to(actual.dtype))
                else:
                    is_equal = actual == expected
                if not is_equal:
                    return False
                if leaf.node.kind is Kind.INPUT and actual.dtype == expected.dtype:
                    step.known[leaf] = expected  # so the step's own, if that is only lent, is never copied
                self._checked.add(leaf)
        return True

    def covers(self, plan: Plan) -> bool:
        """Tells whether its call has done all that a step with this plan needs."""
        is_same_update = plan.loss is self.plan.loss and plan.writes == self.plan.writes
        has_outputs = all(each in self.known for each in plan.outputs)
        return is_same_update and has_outputs and self._checked.issuperset(plan.leaves)


class Forecaster:
    """The ``Reader`` of evaluation and of native updates, which serves reads by forecasts.

    A wrong forecast, a *miss*, costs time: its call is taken back, and the host computes the value.
    """

    def __init__(self, caller: Caller, packing: GuessingPacking, lookahead: Lookahead) -> None:
        self._caller, self._packing, self._lookahead = caller, packing, lookahead
        self._recent: Deque[RecordedStep] = deque(maxlen=1)
        self._current: Optional[Forecast] = None  # of the running step
        self._ahead: Deque[Forecast] = deque()  # of the steps to come, which an early call has computed
        self._has_called = False  # whether an early call has been made for the pending steps
        self._states_at_start: GeneratorStates = {}  # as the running step found them
        self._generators: Set[torch.Generator] = set()  # those from which forecast steps draw on the host
        self._misses_in_a_row = self._steps_to_rest = 0

    def begin(self, step: Step) -> None:
        self._current = self._ahead.popleft() if self._ahead else None
        if self._current is not None:
            step.foreseen = self._current.known
        self._steps_to_rest = max(self._steps_to_rest - 1, 0)
        self._states_at_start = _states_of(self._generators)
        if self._has_called and self._current is None:
            self.forget_guesses()

    def serve(self, step: Step, wanted: Value) -> None:
        if self._recent.maxlen == 1:  # the first read: from now on it pays to remember
            self._recent = deque(self._recent, maxlen=_REMEMBERED_STEPS)
        if step.is_running:
            self._serve_running(step, wanted)
            return
        backlog = self._caller.backlog
        # A call must not come between a hook's edit of the weights and the next step, which takes it over.
        may_call = backlog.running is None and self._caller.weights.is_untouched()
        if may_call and step.lacks_outputs() and step in backlog.pending:
            self._call_early(backlog.steps[-1], self._usual())

    def _serve_running(self, step: Step, wanted: Value) -> None:
        if self._current is not None and not self._holds(self._current, step):
            self._miss()
        if self._current is None and wanted in step.reads:
            self._call_early(step, self._usual(reading=wanted))
        if self._current is not None:
            _hand_over(self._current, step, wanted)

    def finish(self, step: Step, recorded: RecordedStep) -> None:
        forecast, self._current, step.foreseen = self._current, None, {}
        if forecast is not None and self._holds(forecast, step) and forecast.covers(step.plan):
            step.known.update({value: forecast.known[value] for value in step.plan.outputs if value not in step.known})
        elif forecast is not None:
            self._miss()
        self._recent.append(recorded)

    def before_flush(self) -> None:
        """Lets the early call count as the call of the pending steps, if all of its forecasts have come true."""
        if not self._has_called or (self._ahead and not self._packing.trains):
            return
        if not self._ahead and self._packing.keeps_guesses() and self._packing.confirm():
            self._has_called, self._misses_in_a_row = False, 0
        else:
            self._miss()

    def _holds(self, forecast: Forecast, step: Step) -> bool:
        return self._packing.keeps_guesses() and forecast.holds_for(step)

    def forget_guesses(self) -> None:
        self._current, self._has_called = None, False
        self._ahead.clear()

    def _miss(self) -> None:
        """Drops the forecasts, and makes none for a while.

        After several misses in a row it rests ever longer, since each costs more than a hit would have saved.
        """
        self.forget_guesses()
        self._misses_in_a_row += 1
        self._steps_to_rest = 1
        if self._misses_in_a_row > 1:
            self._steps_to_rest = self._packing.geometry.micro_batches * 2 ** min(self._misses_in_a_row - 1, 12)

    def _usual(self, reading: Optional[Value] = None) -> Optional[RecordedStep]:
        """Returns the latest of the recent steps that went the commonest way, among those that read ``reading``."""
        generation = self._caller.plans.generation
        recent = [each for each in reversed(self._recent) if each.generation == generation]
        recent = [each for each in recent if reading is None or reading in each.reads]
        counts = Counter(each.plan for each in recent)
        return max(recent, key=lambda each: counts[each.plan], default=None)

    def _call_early(self, step: Step, usual: Optional[RecordedStep]) -> None:
        """Makes an early call if that is possible, with ``usual`` as the pattern for the steps that have not ended."""
        if usual is None or self._steps_to_rest:
            return
        room = self._packing.room_for_guesses(step)
        if room is not None:
            self._call_with(step, usual, self._lookahead.peek(room), room)

    @uninterrupted
    def _call_with(self, step: Step, usual: RecordedStep, batches: List[Any], room: int) -> None:
        forecasts = self._forecasts(step, usual, batches)
        is_complete = len(forecasts) == (room + 1 if step.is_running else room)
        taken = self._packing.call_early(step, forecasts, is_complete)
        if taken:
            self._has_called, self._ahead = True, deque(forecasts[:taken])
            self._current = self._ahead.popleft() if step.is_running else None

    def _forecasts(self, step: Step, usual: RecordedStep, batches: List[Any]) -> List[Forecast]:
        """Returns a forecast for the step if it is running, and then for each batch until one cannot be foreseen."""
        plan, generators = usual.plan, usual.preview.generators
        numbers = {leaf: number for leaf, number in usual.numbers.items() if leaf in plan.leaves}
        self._generators.update(generators)
        found: List[Dict[Value, Any]] = []
        with _generators_kept(generators):
            if step.is_running:
                shown = {leaf: step.leaf(leaf) for leaf in plan.leaves if leaf in step.known or leaf in step.promised}
                if generators and not generators <= self._states_at_start.keys():
                    return []
                _restore({each: self._states_at_start[each] for each in generators})
                is_needed = (generators and batches) or len({*numbers, *shown}) < len(plan.leaves)
                # Running the host work again also takes the generators to where the next batch will find them.
                foreseen = usual.inputs_for(step.batch) if is_needed else {}
                unseen = {leaf: tensor for leaf, tensor in foreseen.items() if leaf not in shown}
                found.append({**self._copies(unseen), **numbers, **shown})
            found += [{**self._copies(usual.inputs_for(batch)), **numbers} for batch in batches]
        complete = takewhile(lambda leaves: plan.leaves.keys() <= leaves.keys(), found)
        return [Forecast(plan, {leaf: leaves[leaf] for leaf in plan.leaves}) for leaves in complete]

    def _copies(self, inputs: Dict[Value, Tensor]) -> Dict[Value, Tensor]:
        """Returns copies that nobody will change. They lie beside the earlier steps' inputs, as the call takes them."""
        return {leaf: self._caller.staging.copy(leaf, tensor) for leaf, tensor in inputs.items()}


def _hand_over(forecast: Forecast, step: Step, wanted: Value) -> None:
    """Gives the step the forecast's values that ``wanted`` needs. Others may depend on inputs that are yet to come."""

    def is_known(value: Value) -> bool:
        if value not in step.known and value in forecast.known:
            step.known[value] = forecast.known[value]
        return value in step.known

    ancestors([wanted], is_known)


def _states_of(generators: Set[torch.Generator]) -> GeneratorStates:
    return {generator: generator.get_state() for generator in generators}


def _restore(states: GeneratorStates) -> None:
    for generator, state in states.items():
        generator.set_state(state)


@contextmanager
def _generators_kept(generators: Set[torch.Generator]) -> Iterator[None]:
    states = _states_of(generators)
    try:
        yield
    finally:
        _restore(states)
