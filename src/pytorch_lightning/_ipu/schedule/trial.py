"""Serves the reads of a whole step, whose program can be called without changing anything."""

from typing import Any, Dict, Optional

from ..base.errors import refusal
from ..base.interrupts import uninterrupted
from ..device.whole_step_cache import WholeStepCache, leading_to
from ..tape.derivatives import SumOfReplicas
from ..tape.graph import Kind, Value, ancestors
from ..tape.plan import Plan
from ..tape.step import Step
from .caller import Caller
from .recorded import RecordedStep
from .row_packing import ONE_REPLICA, RowPacking, are_equal


class _Trial:
    """The slot of a step in a call that changes nothing. The inputs that the step has yet to show are examples."""

    def __init__(self, plan: Plan, step: Step, examples: Dict[Value, Any], numbers: Dict[Value, float]) -> None:
        self.plan, self.step, self.halved = plan, step, step.halved
        promised = step.promised.keys() - step.crossings.keys()
        shown = {leaf: step.leaf(leaf) for leaf in plan.leaves if leaf in step.known or leaf in promised}
        self.known: Dict[Value, Any] = {**examples, **shown, **numbers}

    def leaf(self, value: Value) -> Any:
        return self.known[value]

    def give(self, wanted: Value) -> bool:
        """Gives the step the outputs for ``wanted`` if they came from its own inputs, and tells whether they did."""
        outputs = leading_to(wanted, self.plan.outputs)
        leaves = (node.results[0] for node in ancestors(outputs or ()) if node.kind in (Kind.INPUT, Kind.NUMBER))
        if outputs is None or not all(are_equal(self.step.leaf(leaf), self.known[leaf]) for leaf in leaves):
            return False
        self.step.known.update({output: self.known[output] for output in outputs})
        return True


class TrialReader:
    """The ``Reader`` of whole steps.

    It runs the earlier steps first, and then tries the reading step on a program that has given the value before.
    """

    def __init__(self, caller: Caller, cache: WholeStepCache, packing: RowPacking) -> None:
        self._caller, self._cache, self._packing = caller, cache, packing
        self._trial: Optional[_Trial] = None

    def begin(self, step: Step) -> None:
        self._trial = None

    def serve(self, step: Step, wanted: Value) -> None:
        self._packing.settle()
        if not step.is_running and step not in self._caller.backlog.pending:
            return
        needed = ancestors([wanted], step.known.__contains__) if self._packing.are_steps_parallel else []
        if any(isinstance(node, SumOfReplicas) for node in needed):
            raise refusal(
                "This value follows from the gradients of all replicas, and their batches are yet to come. Log or keep"
                " the tensor itself, and read it after the last of them, when `batch_idx + 1` is a multiple of"
                f" {self._packing.geometry.input_groups}. Or: {ONE_REPLICA}"
            )
        if step.crossings:
            for node in ancestors([wanted], step.known.__contains__):
                if node.kind is Kind.INPUT and node.results[0] in step.crossings:
                    step.leaf(node.results[0])  # computes the crossing, so that the trial has it
        if self._trial is None or self._trial.step is not step or not self._trial.give(wanted):
            self._try(step, wanted)

    @uninterrupted
    def _try(self, step: Step, wanted: Value) -> None:
        """Makes a call that changes nothing, if some program can give ``wanted``. It never compiles."""
        found = self._cache.giving(wanted)
        if found is not None:
            program, variant = found
            plan = self._caller.plans.get(None, variant.writes, variant.outputs, step)
            spare = _Trial(plan, step, variant.examples, {self._packing.gradients.share: 0.0})
            self._trial = _Trial(plan, step, variant.examples, {})
            spares = [spare] * (self._packing.geometry.input_groups - 1)
            self._caller.call(program, [self._trial, *spares], commits=False)
            self._trial.give(wanted)

    def finish(self, step: Step, recorded: RecordedStep) -> None:
        """Does nothing, since a trial needs no earlier step as its pattern."""

    def forget_guesses(self) -> None:
        self._trial = None

    def before_flush(self) -> None:
        self._trial = None
