"""Lightning's loops for validation, testing and prediction, for an IPU that takes several batches in one call."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, Sequence

from ...trainer.states import RunningStage
from ..base.interrupts import finish
from ..base.patching import shadowed
from ..batching.batches import count_samples
from ..tape.step import Step
from . import internals
from .log_folding import BatchContext
from .services import Services
from .stages import HOOKS

if TYPE_CHECKING:
    from ... import Trainer


class EvaluationLoop:
    """Lightning runs each batch from its start hooks to its end hooks. The step that fills a call also makes it."""

    def __init__(self, trainer: "Trainer", stage: RunningStage, services: Services, undo: ExitStack) -> None:
        self._trainer, self._stage, self._services = trainer, stage, services
        self._queue, self._packing = services.stages.evaluation_queue(stage)
        services.stages.queues[stage] = self._queue
        self._queue.caller.cache.prepare()
        self._loop = loop = internals.loop_of(trainer, stage)
        self._batch_idx = self._dataloader_idx = self._first_size = 0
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
        self._stock_batch(batch, batch_idx, dataloader_idx, *args)

    def enter_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        self._batch_idx, self._dataloader_idx = batch_idx, dataloader_idx
        if not batch_idx:
            self._finish_call()
            self._services.begin_loader(self._stage, self._queue, dataloader_idx)

    def _end_loader(self) -> Any:
        if self._queue.backlog.steps:
            self._finish_call()
            internals.publish_logs(self._trainer)
        return self._stock_end()

    def step(self, arguments: Sequence[Any]) -> Any:
        """Returns the step's result. Unless the batch is the last of its call, that holds stand-ins."""
        result = self.record(arguments)
        if self._packing.is_due():
            self._finish_call()
        return result

    def record(self, arguments: Sequence[Any]) -> Any:
        self._queue.follow_weights()
        step = self._new_step(arguments[0])
        with self._services.recording(self._queue, step):
            result = getattr(self._trainer.lightning_module, HOOKS[self._stage])(*arguments)
        return result  # noqa: RET504  # until here the variable keeps the stand-ins alive

    def _new_step(self, batch: Any) -> Step:
        step = self._queue.new_step(batch)
        if not self._batch_idx:
            self._first_size = count_samples(batch)
        later = internals.count_later_batches(self._trainer, self._stage, self._batch_idx, self._dataloader_idx)
        step.later_batches = int(min(later, self._packing.geometry.micro_batches))
        step.is_remainder = not later and count_samples(batch) < self._first_size
        step.context = None if self._stage is RunningStage.PREDICTING else BatchContext.current(self._trainer)
        return step

    def _finish_call(self) -> None:
        self._queue.flush()
        self._services.logging.show(self._queue.deliver())

    def compile(self) -> None:
        self._queue.compile()
