"""The update as the step's own work: torch's backward pass, the hooks and the optimizers all go onto the tape."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Collection, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ..base.errors import refusal
from ..base.imports import import_poptorch
from ..base.modes import plain_torch
from ..base.options import Geometry, for_whole_step
from ..base.private import without_subclasses
from ..device.whole_step_cache import WholeStepCache
from ..schedule.queue import StepQueue
from ..schedule.repeating import Offer
from ..schedule.row_packing import RowPacking, StepNotes
from ..schedule.trial import TrialReader
from ..tape.autograd import Pass
from ..tape.derivatives import SumOfReplicas
from ..tape.graph import Kind, Value, ancestors
from ..tape.plan import reached_by_gradient
from ..tape.step import Effect, Step
from ..update.attribute import own_gradient, set_own_gradient
from ..update.gradients import Accumulation, Gradients, number_leaf
from ..update.host_state import HostState
from ..update.kinds import NotNative
from ..update.loss_scale import LossScale
from ..update.optimizers import OptimizerSteps
from ..update.repetition import OptimizerRepetition, Rehearsal
from ..update.unscaling import Unscaling
from .update_protocol import DroppedGradients, Pattern

if TYPE_CHECKING:
    from ... import Trainer


def _weights_in(values: Sequence[Value]) -> Set[str]:
    """Returns the names of the weights that the values follow from."""
    return {node.name for node in ancestors(values) if node.kind is Kind.WEIGHT}


class _RecordedUpdate(NamedTuple):
    """What a later step needs in order to repeat the update of a recorded one."""

    repetition: OptimizerRepetition
    clipping: Any  #: the Trainer's flags for it
    reached: Set[str]  #: the weights that the step's backward pass reaches. No other has had a gradient
    accumulation: Accumulation
    is_finite: Optional[Value]  #: whether the gradients are, if the update checks that


class WholeStepUpdate:
    """The ``Update`` that puts the backward pass and the optimizer's own ``step`` onto the tape.

    ``Updates.switch`` makes it, at most once in a fit. Making it gives the queue the programs, the packing and the
    reader of whole steps.
    """

    runs_optimizer = True

    def __init__(
        self, trainer: "Trainer", queue: StepQueue, scale: LossScale, dropped: DroppedGradients, obstacle: NotNative
    ) -> None:
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, (torch.optim.LBFGS, torch.optim.SparseAdam)):
                raise MisconfigurationException(
                    f"`{type(optimizer).__name__}` cannot run on an IPU, whose program has fixed shapes and a fixed"
                    " length. Use another optimizer, such as Adam."
                )
        self._trainer, self._queue, self._recorder, self._weights = trainer, queue, queue.recorder, queue.weights
        self._scale, self._scale_leaf, self._dropped = scale, number_leaf(), dropped
        self._is_automatic = trainer.lightning_module.automatic_optimization
        caller, geometry = queue.caller, queue.packing.geometry
        self._options = caller.cache.settings.options
        settings = replace(caller.cache.settings, options=for_whole_step(self._options))
        self._cache = caller.cache = WholeStepCache(settings, self._weights, caller.device, obstacle)
        self._gradients = Gradients(self._weights, self._recorder, geometry.replicas > 1)
        self._packing = queue.packing = RowPacking(
            caller, self._cache, self._gradients, geometry, queue.packing.keeps_buffers, not self._is_automatic
        )
        queue.reader = TrialReader(caller, self._cache, self._packing)
        self._optimizers = OptimizerSteps(self._weights, self._recorder, self._gradients, self._packing.settle)
        self.needs_even_rows = not self._is_automatic and geometry.per_update > 1
        self._before: List[HostState] = []  # each optimizer's state on the host before the running step called it
        # The last update that checks for overflow, by the optimizer's identity.
        self._latest: Dict[int, Tuple[HostState, Step]] = {}
        self._is_finite: Optional[Value] = None  # the check of the latest update that has been recorded
        self._rehearsed: Tuple[HostState, List[Rehearsal]]  # from `may_repeat` until `repeat`

    def use_options(self, options: Any) -> None:
        self._options, self._packing.geometry = options, Geometry.of(options)
        self._cache.use_options(for_whole_step(options))
        self._gradients.begin(self._share())

    def _share(self) -> float:
        """Returns the factor for a replica's gradient in the sum. Lightning has divided an automatic loss already."""
        geometry = self._packing.geometry
        sums = self._options.Training.accumulation_and_replication_reduction_type == import_poptorch().ReductionType.Sum
        if geometry.replicas == 1:
            return 1.0
        factor: float = geometry.per_update if sums else 1
        if not self._is_automatic:
            factor /= geometry.per_update
        return factor * geometry.input_groups / geometry.replicas

    def adopt(self, lent: List[Tensor], zeroed: Collection[str], earlier: Dict[Step, List[Pass]]) -> None:
        """Takes over the gradients, and the steps that have been recorded for this update."""
        for name in zeroed:
            weight = self._weights.tensors[name]
            set_own_gradient(weight, torch.zeros(weight.shape, dtype=weight.dtype))
        for name in (*zeroed, *self._weights.names_of(lent)):
            self._gradients.lend(name)
        self._gradients.take_back()
        self._weights.refresh()
        self._weights.watch()
        self._gradients.begin(self._share())
        with self._recorder.paused():
            for step, passes in earlier.items():
                parts = self._recorder.autograd.run_for_finished(passes, self._scale_for(step))
                unscaling = Unscaling(self._recorder.tracker.graph, self._scale.limit)
                parts = {name: unscaling(part) for name, part in parts.items()}
                self._packing.rewrite(step, self._gradients.add_to_finished(step, parts))

    # One step

    def before_step(self) -> None:
        self._gradients.take_back()

    def begin(self, step: Step) -> None:
        self._before, self._optimizers.creates_state = [], False
        self._recorder.tracker.may_write = self._may_write
        self._packing.note(step, StepNotes(Accumulation({}, False), False, self._before))

    def _may_write(self, name: str, value: Value) -> bool:
        """Tells whether the replicas may all write this value to a weight without drifting apart.

        That holds for the shared weights. A buffer may get what is alike in all replicas, as a spectral norm's vectors
        are.
        """

        def is_alike() -> bool:
            nodes = ancestors([value], lambda each: isinstance(each.node, SumOfReplicas))
            return not any(node.kind is Kind.INPUT or getattr(node, "is_random", False) for node in nodes)

        if name in self._packing.shared_weights:
            return True
        return self._packing.are_steps_parallel and self._recorder.tracker.graph.once(("is alike", value), is_alike)

    def _move_used_statistics(self) -> None:
        """Moves the running statistics to the host if the step computes with any, so that replicas find the same."""
        tracker = self._recorder.tracker
        if tracker.writes_weights or not tracker.statistics:
            return
        others = [memory for name, memory in tracker.weight_memories.items() if name not in tracker.statistics]
        results = tuple(memory.value for memory in (*others, *tracker.step.on_host))
        if tracker.statistics.isdisjoint(tracker.graph.once((_weights_in, results), _weights_in, results)):
            return
        self._packing.settle()
        with without_subclasses():
            for name in sorted(tracker.statistics & self._weights.tensors.keys()):
                tracker.leave_on_host(name)
        tracker.statistics.clear()

    def finish(self) -> Optional[Tensor]:
        """Tells the packing what the step has done. PopART gets no loss.

        Steps that the replicas take together each start from the same optimizer, so all but the last are undone on the
        host.
        """
        step = self._recorder.tracker.step
        accumulation, repeater = self._gradients.finish(), self._queue.repeater
        self._packing.note(step, StepNotes(accumulation, self._optimizers.creates_state, self._before))
        self._move_used_statistics()
        if not (self._is_automatic or step.ends_update):
            for state in reversed(self._before):
                state.restore()
        if step.ends_update and repeater.offer is not None:
            repeater.offer = self._with_update(repeater.offer, step, accumulation)
        return None

    # Repeated steps

    def _with_update(self, offer: Offer, step: Step, accumulation: Accumulation) -> Optional[Offer]:
        """Extends the closure's offer to the update that the step has made, or withdraws it."""
        if self._queue.replayer.replayed is None:
            return None
        repetition, reached = self._optimizers.repetition(self._trainer.optimizers[0]), self._gradients.reached_in(step)
        if repetition is None or not self._gradients.has_none_but(reached):
            return None
        update = _RecordedUpdate(repetition, self._clipping(), reached, accumulation, self._is_finite)
        effects = int(self._is_finite is not None)
        return offer._replace(note=offer.note._replace(update=update), has_update=True, effects=effects)

    def _clipping(self) -> Any:
        return self._trainer.gradient_clip_val, self._trainer.gradient_clip_algorithm

    def may_repeat(self, step: Step, pattern: Pattern) -> bool:
        """Tells whether the step only adds to gradients, or makes an update that differs in its numbers alone."""
        update: Optional[_RecordedUpdate] = pattern.update
        if self._dropped.consumed or step.ends_update != (update is not None):
            return False
        if update is None:
            return True
        optimizer = update.repetition.optimizer
        is_alike = optimizer is self._trainer.optimizers[0] and update.clipping == self._clipping()
        if not (is_alike and self._gradients.has_none_but(update.reached)) or self._awaits_new_state(optimizer):
            return False
        with self._queue.rehearsing():
            self._recorder.tracker.may_write = self._may_write
            rehearsals = update.repetition.rehearse()
            if rehearsals is not None:
                self._rehearsed = HostState(optimizer, self._recorder.tracker.is_on_device), rehearsals
        return rehearsals is not None

    def repeat(self, step: Step, pattern: Pattern) -> None:
        self._scale_for(step)
        accumulation, update = self._gradients.add_again(step), pattern.update
        if update is None:
            self._packing.note(step, StepNotes(accumulation, False, []))
            return
        before, rehearsals = self._rehearsed
        self._packing.note(step, StepNotes(update.accumulation, False, [before]))
        update.repetition.apply(step, rehearsals)
        before.note_end()
        self._check_overflow(step, update.repetition.optimizer, before, update.is_finite)

    def end_call(self) -> None:
        """Does nothing, since the gradients stay in their buffers, as they would on the CPU."""

    def _scale_for(self, step: Step) -> Optional[Value]:
        """Gives the step the current loss scale as a number, and returns its leaf, or ``None`` if none is needed."""
        if not self._scale.is_needed:
            return None
        step.known[self._scale_leaf] = self._scale.value or 1.0
        return self._scale_leaf

    def backward(self, request: Pass) -> None:
        lost = {name for name in self._dropped.consumed if not self._gradients.has(name)}
        if lost and request.inputs is None:
            self._dropped.refuse_adding(lost & reached_by_gradient(list(request.seeds)))
        tracker = self._recorder.tracker
        unscaling = Unscaling(tracker.graph, self._scale.limit)
        self._recorder.autograd.run(
            request, self._scale_for(tracker.step), lambda weight, part: self._gradients.add(weight, unscaling(part))
        )
        self._gradients.after_backward()

    # The optimizer

    def clip(self, stock: Callable, optimizer: Any, norm: float) -> None:
        with self._recorder.resumed():
            stock(optimizer, norm)

    def step(self, optimizer: Any, stock: Any, closure: Optional[Callable]) -> Any:
        if self._awaits_new_state(optimizer):
            self._latest[id(optimizer)][1].run_effects()
        before = HostState(optimizer, self._recorder.tracker.is_on_device)
        self._before.append(before)
        result, self._is_finite = self._optimizers.step(optimizer, stock, closure, checks=self._scale.is_needed)
        before.note_end()
        self._check_overflow(self._recorder.tracker.step, optimizer, before, self._is_finite)
        return result

    def _check_overflow(self, step: Step, optimizer: Any, before: HostState, is_finite: Optional[Value]) -> None:
        """Has the step tell, once it has run, whether the device has skipped its update."""
        if is_finite is not None:
            self._latest[id(optimizer)] = before, step
            effect = partial(self._after_update, optimizer, before) if step.ends_update else lambda is_finite: ()
            step.effects.append(Effect(effect, ((is_finite,), {}), []))

    def _awaits_new_state(self, optimizer: Any) -> bool:
        """Tells whether an update needs the outcome of the last one, since that has created the optimizer's state.

        If an overflow has it skipped, this update has to create the state again.
        """
        if id(optimizer) not in self._latest:
            return False
        before, step = self._latest[id(optimizer)]
        is_alone = self._is_automatic or self._packing.geometry.per_update == 1
        return before.has_created and is_alone and not step.is_running

    def _after_update(self, optimizer: Any, before: HostState, is_finite: Tensor) -> Any:
        """Takes back the host's part of an update that the device has skipped, and lets the loss scale follow."""
        if not is_finite and self._latest[id(optimizer)][0] is before:
            before.restore(but=["lr"])
        elif not is_finite:
            before.decrement_steps()
        self._scale.note_update(bool(is_finite))
        return ()

    def before_state_use(self) -> None:
        """Does nothing, since the state is on the tape, and so always current."""

    # The gradients

    def clear(self, names: List[str], set_to_none: bool, dropped: Collection[str]) -> None:
        for name in names:
            weight = self._weights.tensors[name]
            had = self._gradients.has(name) or name in dropped or own_gradient(weight) is not None
            self._gradients.set(name, None)
            set_own_gradient(weight, None)
            if had and not set_to_none and self._queue.backlog.running is not None:
                self._gradients.set_zero(name)
            elif had and not set_to_none:
                with plain_torch():
                    set_own_gradient(weight, torch.zeros(weight.shape, dtype=weight.dtype))
                self._gradients.lend(name)

    def gradient_of(self, name: str) -> Optional[Tensor]:
        self._require_known(name)
        return self._gradients.get(name)

    def _require_known(self, name: str) -> None:
        """Refuses the use of a gradient that PopART has dropped before the whole step took over."""
        if name in self._dropped.unkept or not self._gradients.has(name):
            self._dropped.refuse_use(name)

    def set_gradient(self, name: str, gradient: Tensor) -> None:
        self._gradients.set(name, gradient)

    def before_read(self) -> None:
        """Does nothing, since the backward pass has run on the tape, so that the gradient is there."""

    def lend(self, name: str) -> None:
        self._require_known(name)
        self._weights.expose()
        if self._queue.backlog.pending:
            raise refusal(
                f"A hook uses the gradient of `{name}`, which is the mean over batches that the replicas are yet to"
                f" get. Use it only when `batch_idx + 1` is a multiple of {self._packing.geometry.input_groups}."
            )
        self._gradients.lend(name)

    def close(self) -> None:
        self._gradients.lend_all()
