"""Lightning's loops for validation, testing and prediction, for an IPU that takes several batches in one call."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, Optional, Sequence, Tuple

from ...trainer.states import RunningStage
from ..base.interrupts import finish
from ..base.patching import shadowed
from ..batching.batches import batches_per_round, count_samples
from ..schedule.repeating import Offer
from ..tape.step import Step
from . import hook_scan, internals
from .log_folding import BatchContext
from .rounds import Rounds
from .services import Services
from .stages import HOOKS

if TYPE_CHECKING:
    from ... import Trainer


class EvaluationLoop:
    """Wraps Lightning's loop for one stage of evaluation, for the length of a ``Run``.

    Lightning runs each batch from its start hooks to its end hooks. The step that fills a call also makes it. Where
    nobody listens and the steps repeat, a round of several calls is run, logged and shown at once.
    """

    def __init__(self, trainer: "Trainer", stage: RunningStage, services: Services, undo: ExitStack) -> None:
        self._trainer, self._stage, self._services = trainer, stage, services
        self._queue, self._packing = services.stages.evaluation_queue(stage)
        services.stages.queues[stage] = self._queue
        self._queue.caller.cache.prepare()
        self._queue.recorder.rounds = Rounds(services.stages, stage, self._queue).off_the_tape
        self._loop = loop = internals.loop_of(trainer, stage)
        self._batch_idx = self._dataloader_idx = 0
        self._first_size = 0  # the samples in the loader's first batch
        self._may_skip_loop = False  # whether no hook listens to this loader's batches
        self._other_arguments: Sequence[Any] = ()  # what the step gets after its batch
        self._logged_index: Optional[int] = None  # of the loader, as Lightning's logging has it
        per_batch, at_end = (
            internals.PREDICTION_METHODS if stage is RunningStage.PREDICTING else internals.EVALUATION_METHODS
        )
        self._stock_run: Callable = loop.run
        self._stock_batch: Callable = getattr(loop, per_batch)
        self._stock_end: Callable = getattr(loop, at_end)
        undo.enter_context(shadowed(loop, run=self._run, **{per_batch: self._run_batch, at_end: self._end_loader}))

    def _run(self) -> Any:
        queue = self._queue
        queue.caller.cache.use_options(self._trainer.strategy.options_for(self._stage))  # type: ignore[attr-defined]
        try:
            with self._services.costs.noticing_host_only(queue):
                return self._stock_run()
        finally:
            finish([queue.abandon])

    def _run_batch(self, batch: Any, batch_idx: int, dataloader_idx: int, *args: Any) -> None:
        self.enter_batch(batch_idx, dataloader_idx)
        repeater = self._queue.repeater
        if not repeater.is_loader_plain:
            repeater.note_users_python()
        if not (self._is_uneventful() and self._repeat_without_loop(batch)):
            repeater.note_users_python()
            self._stock_batch(batch, batch_idx, dataloader_idx, *args)
            repeater.note_users_python()

    def _is_uneventful(self) -> bool:
        """Tells whether the batch needs nothing of Lightning's loop. The last of each round goes through it."""
        if not (self._may_skip_loop and self._batch_idx and self._queue.repeater) or self._trainer.received_sigterm:
            return False
        is_last = len(self._queue.backlog.steps) + 1 >= self._queue.staging.rows or not self._count_later_batches()
        return not (is_last or self._services.logging.has_step_values)

    def _repeat_without_loop(self, batch: Any) -> bool:
        """Repeats the step and counts the batch without Lightning's loop, and tells whether that was possible."""
        trainer = self._trainer
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=self._dataloader_idx)
        step = self._queue.new_step(batch)
        step.context = None if trainer.predicting else BatchContext(batch, self._logged_index, False)
        found = self._repeat(step, (batch, *self._other_arguments))
        if found is not None:
            internals.count_whole_batch(trainer, self._loop.batch_progress, step.batch, self._logged_index)
            internals.note_evaluated_batch(trainer, self._loop, self._dataloader_idx, found[0])
        return found is not None

    def _repeat(self, step: Step, arguments: Sequence[Any]) -> Optional[Tuple[Any]]:
        """Fills the step without the tape, and returns its result in a tuple of one, or ``None`` if it cannot."""
        for match in self._queue.repeater.matches(arguments):
            found = self._queue.repeater.fill(step, match, self._services.caster.halves())
            if found is not None:
                self._queue.add_repeated(step, match)
                return found
        return None

    def enter_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        """Notes which batch is next. At a loader's first, it ends the call before and looks at the hooks again."""
        self._batch_idx, self._dataloader_idx = batch_idx, dataloader_idx
        if not batch_idx:
            self._finish_call()
            self._services.begin_loader(self._stage, self._queue, dataloader_idx, self._count_later_batches() + 1)
            is_watched = hook_scan.watches_evaluation(self._trainer, HOOKS[self._stage])
            self._may_skip_loop = not (is_watched or self._services.has_transfer_hooks)

    def _count_later_batches(self) -> float:
        return internals.count_later_batches(self._trainer, self._stage, self._batch_idx, self._dataloader_idx)

    def _end_loader(self) -> Any:
        """Runs the steps that still wait, before Lightning ends a loader."""
        if self._queue.backlog.steps:
            self._finish_call()
            internals.publish_logs(self._trainer)
        return self._stock_end()

    def step(self, arguments: Sequence[Any]) -> Any:
        """Queues a step, makes the call if that is due, and returns the step's result.

        Unless the batch is the last of its call, the result holds stand-ins.
        """
        with getattr(self._trainer.precision_plugin, hook_scan.STEP_CONTEXTS[HOOKS[self._stage]])():
            result = self.record(arguments)
        if self._packing.is_due():
            self._finish_call()
        return result

    def record(self, arguments: Sequence[Any]) -> Any:
        """Adds a step to the queue, by repeating an earlier one or on the tape, and returns its result."""
        self._queue.follow_weights()
        step = self._new_step(arguments[0])
        found = self._repeat(step, arguments)
        self._other_arguments = arguments[1:]
        if found is not None:
            return found[0]
        with self._services.recording(self._queue, step):
            result = self._queue.replayer.call_step(self._trainer.lightning_module, HOOKS[self._stage], arguments)
            self._queue.repeater.offer = Offer(result, None)
        return result

    def _new_step(self, batch: Any) -> Step:
        step, per_call = self._queue.new_step(batch), self._packing.geometry.micro_batches
        if not self._batch_idx:
            self._first_size = count_samples(batch)
            self._queue.staging.rows = batches_per_round(per_call, batch) if self._may_skip_loop else per_call
        later = self._count_later_batches()
        step.later_batches = int(min(later, per_call))
        step.is_remainder = not later and count_samples(batch) < self._first_size
        if self._stage is not RunningStage.PREDICTING:
            step.context = BatchContext.current(self._trainer)
            self._logged_index = step.context.dataloader_idx
        return step

    def _finish_call(self) -> None:
        self._queue.flush()
        self._services.deliver(self._queue)

    def compile(self) -> None:
        """Compiles what the recorded steps need, and drops them."""
        self._queue.compile()
