"""Lightning's loops for validation, testing and prediction, for an IPU that takes several batches in one call."""

from contextlib import ExitStack
from copy import copy
from typing import TYPE_CHECKING, Any, Callable, List, Sequence, Tuple

from ...trainer.states import RunningStage
from ..base.patching import shadowed
from . import internals
from .steps import Deferred, StepRunner, Ticket

if TYPE_CHECKING:
    from ... import Trainer

_BATCH_END_HOOKS = {
    RunningStage.VALIDATING: "on_validation_batch_end",
    RunningStage.TESTING: "on_test_batch_end",
    RunningStage.PREDICTING: "on_predict_batch_end",
}


class EvaluationLoop:
    """A batch leaves the loop after its step. It has its logs and its batch-end hooks once the device has run."""

    def __init__(self, trainer: "Trainer", stage: RunningStage, runner: StepRunner, undo: ExitStack) -> None:
        self._trainer, self._stage, self._runner, self._queue = trainer, stage, runner, runner.queues[stage]
        self._loop, self._predicts = internals.loop_of(trainer, stage), stage is RunningStage.PREDICTING
        self._waiting: List[Tuple[Ticket, Any]] = []  # each with the indices of its samples
        self._place = 0, 0
        per_batch, at_end = internals.PREDICTION_METHODS if self._predicts else internals.EVALUATION_METHODS
        self._stock_batch: Callable = getattr(self._loop, per_batch)
        self._stock_end: Callable = getattr(self._loop, at_end)
        undo.enter_context(shadowed(self._loop, **{per_batch: self._run_batch, at_end: self._end_loader}))

    def _run_batch(self, batch: Any, batch_idx: int, dataloader_idx: int, *args: Any) -> None:
        if dataloader_idx != self._place[1]:
            self._finish_call(0)
        self._place = batch_idx, dataloader_idx
        try:
            self._stock_batch(batch, batch_idx, dataloader_idx, *args)
        except Deferred:
            internals.leave_batch(self._trainer, self._loop)

    def _end_loader(self) -> Any:
        self._finish_call(0)
        return self._stock_end()

    def step(self, arguments: Sequence[Any]) -> Any:
        ticket = self._runner.evaluate(self._queue, self._stage, arguments, self._place)
        indices = self._loop.current_batch_indices if self._predicts else None
        if not self._queue.is_due():
            # The next step may fill the same container again.
            result = copy(ticket.result) if type(ticket.result) in (dict, list) else ticket.result
            self._waiting.append((ticket._replace(result=result), indices))
            raise Deferred
        had_earlier = bool(self._waiting)
        self._finish_call(1)
        if had_earlier:
            self._enter(ticket, indices)
        self._runner.replay_logs(ticket, self._stage)
        return ticket.result

    def _named_loader(self, ticket: Ticket) -> List[int]:
        """Hooks get the loader's index only if there are several."""
        is_named = self._loop.num_dataloaders > 1 and (
            self._predicts
            or internals.mode_of(internals.combined_loader_of(self._trainer, self._stage)) == "sequential"
        )
        return [ticket.dataloader_idx] * is_named

    def _enter(self, ticket: Ticket, indices: Any) -> None:
        if self._predicts:
            self._loop.current_batch_indices = indices
        else:
            internals.enter_batch(self._trainer, ticket.step.batch, next(iter(self._named_loader(ticket)), None))

    def _finish_call(self, later: int) -> None:
        """``later`` batches have been started since the last that waits."""
        trainer, waiting, self._waiting = self._trainer, self._waiting, []
        self._queue.run()
        self._queue.deliver()
        for count, (ticket, indices) in enumerate(waiting):
            self._enter(ticket, indices)
            self._runner.replay_logs(ticket, self._stage)
            arguments = ticket.result, ticket.step.batch, ticket.batch_idx, *self._named_loader(ticket)
            with internals.rewound(self._loop.batch_progress, len(waiting) - 1 - count + later):
                internals.end_batch(trainer, _BATCH_END_HOOKS[self._stage], *arguments)
                if self._predicts:
                    internals.keep_prediction(trainer, ticket.result, ticket.dataloader_idx)
                else:
                    internals.log_evaluation_step(trainer, self._loop, ticket.dataloader_idx)
