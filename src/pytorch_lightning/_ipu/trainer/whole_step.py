"""The update as the step's own work: torch's backward pass, the hooks and the optimizers all go onto the tape."""

from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Collection, Dict, List, Optional, Tuple

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ..base.imports import import_poptorch
from ..base.modes import plain_torch
from ..schedule.whole_step_queue import Notes, WholeStepQueue
from ..tape.autograd import Pass
from ..tape.graph import Value
from ..tape.step import Effect, Step
from ..update.attribute import own_gradient, set_own_gradient
from ..update.gradients import Accumulation, number_leaf
from ..update.host_state import HostState
from ..update.loss_scale import LossScale
from ..update.optimizers import OptimizerSteps

if TYPE_CHECKING:
    from ... import Trainer


class WholeStep:
    """Call its methods with the recorder paused."""

    def __init__(self, trainer: "Trainer", queue: WholeStepQueue, scale: LossScale) -> None:
        self._trainer, self.queue, self._scale = trainer, queue, scale
        self._recorder, self._weights, self.gradients = queue.recorder, queue.weights, queue.gradients
        self._optimizers = OptimizerSteps(self._weights, self._recorder, self.gradients, queue.settle)
        self._is_automatic, self._scale_leaf = trainer.lightning_module.automatic_optimization, number_leaf()
        self._before: List[HostState] = []
        self._ends_update = True
        self._latest: Dict[int, Tuple[HostState, Step]] = {}
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, (torch.optim.LBFGS, torch.optim.SparseAdam)):
                raise MisconfigurationException(
                    f"`{type(optimizer).__name__}` cannot run on an IPU, whose program has fixed shapes and a fixed"
                    " length. Use another optimizer, such as Adam."
                )

    def _factor(self) -> float:
        """Lightning has divided an automatic step's loss already."""
        geometry, options = self.queue.geometry, self._trainer.strategy.training_opts  # type: ignore[attr-defined]
        sums = options.Training.accumulation_and_replication_reduction_type == import_poptorch().ReductionType.Sum
        return (geometry.per_update if sums else 1) / (1 if self._is_automatic else geometry.per_update)

    def adopt(self, lent: List[Tensor], zeroed: Collection[str], earlier: Dict[Step, List[Pass]]) -> None:
        """Takes over the gradients, and the steps that have been recorded for this update."""
        for name in zeroed:
            weight = self._weights.tensors[name]
            set_own_gradient(weight, torch.zeros(weight.shape, dtype=weight.dtype))
        for name in (*zeroed, *(self._weights.names[id(weight)] for weight in lent)):
            self.gradients.lend(name)
        self.gradients.take_back()
        self._weights.refresh()
        self._weights.watch()
        self._share = self._factor() * self.queue.geometry.input_groups / self.queue.geometry.replicas
        self.gradients.begin(self._share if self.queue.geometry.replicas > 1 else 1.0)
        with self._recorder.paused():
            for step, passes in earlier.items():
                parts = self._recorder.autograd.run_for_finished(passes, self._scale_for(step))
                self.queue.rewrite(step, self.gradients.add_to_finished(step, parts))

    def begin(self, ends_update: bool) -> None:
        self._before, self._ends_update, self._optimizers.creates_state = [], ends_update, False
        self._recorder.tracker.may_write = lambda name, value: (
            name in self.queue.shared_weights or self.queue.is_alike_in_replicas(value)
        )
        self.queue.note(self._recorder.tracker.step, self._notes(Accumulation({}, False)))

    def _notes(self, accumulation: Accumulation) -> Notes:
        return Notes(accumulation, self._ends_update, self._optimizers.creates_state, partial(_restore, self._before))

    def finish(self) -> None:
        """Of the steps that the replicas take together, each starts from the same optimizer."""
        self.queue.note(self._recorder.tracker.step, self._notes(self.gradients.finish()))
        if not (self._is_automatic or self._ends_update):
            _restore(self._before)

    def _scale_for(self, step: Step) -> Optional[Value]:
        if not self._scale.is_needed:
            return None
        step.known[self._scale_leaf] = self._scale.value or 1.0
        return self._scale_leaf

    def backward(self, request: Pass) -> None:
        self._recorder.autograd.run(request, self._scale_for(self._recorder.tracker.step), self.gradients.add)
        self.gradients.after_backward()

    def call(self, function: Callable, *args: Any) -> Any:
        with self._recorder.resumed():
            return function(*args)

    def step(self, optimizer: Any, stock: Callable, closure: Optional[Callable]) -> Any:
        self._await_new_state(optimizer)
        before, step = HostState(optimizer, self._recorder.tracker.is_on_device), self._recorder.tracker.step
        self._before.append(before)
        result, is_finite = self._optimizers.step(optimizer, stock, closure, checks=self._scale.is_needed)
        before.note_end()
        if is_finite is not None:
            self._latest[id(optimizer)] = before, step
            effect = partial(self._after_update, optimizer, before) if self._ends_update else lambda is_finite: ()
            step.effects.append(Effect(effect, ((is_finite,), {}), []))
        return result

    def _await_new_state(self, optimizer: Any) -> None:
        """If the update that has made it is skipped, this one has to make it again."""
        before, step = self._latest.get(id(optimizer), (None, None))
        is_alone = self._is_automatic or self.queue.geometry.per_update == 1
        if before is not None and step is not None and before.has_created and is_alone and not step.is_running:
            step.run_effects()

    def _after_update(self, optimizer: Any, before: HostState, is_finite: Tensor) -> Any:
        if not is_finite:
            before.restore(but=["lr"]) if self._latest[id(optimizer)][0] is before else before.uncount()
        self._scale.note_update(bool(is_finite))
        return ()

    def clear(self, names: List[str], set_to_none: bool, dropped: Collection[str], is_in_step: bool) -> None:
        """``dropped`` are those that had a gradient which PopART has not kept."""
        for name in names:
            weight = self._weights.tensors[name]
            had = self.gradients.has(name) or name in dropped or own_gradient(weight) is not None
            self.gradients.set(name, None)
            set_own_gradient(weight, None)
            if had and not set_to_none and is_in_step:
                self.gradients.set_zero(name)
            elif had and not set_to_none:
                with plain_torch():
                    set_own_gradient(weight, torch.zeros(weight.shape, dtype=weight.dtype))
                self.gradients.lend(name)

    def lend(self, name: str) -> None:
        self.queue.settle()
        self.gradients.lend(name)


def _restore(states: List[HostState]) -> None:
    for state in reversed(states):
        state.restore()
