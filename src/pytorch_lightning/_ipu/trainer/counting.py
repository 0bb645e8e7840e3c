"""Moves ``global_step`` and the schedulers once for each device call, and only when the device has made it."""

from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Dict, Iterator

from ..base.interrupts import finish, uninterrupted
from ..base.patching import shadowed
from ..schedule.queue import StepQueue
from . import internals

if TYPE_CHECKING:
    from ... import Trainer


class CallCounter:
    """Counts a call together with the call itself, while signals wait. So no checkpoint can find the two apart.

    Lightning's loop goes on to do the same a moment later, and finds it done.
    """

    def __init__(self, trainer: "Trainer", queue: StepQueue, undo: ExitStack) -> None:
        self._trainer, self._backlog, self._weights = trainer, queue.backlog, queue.weights
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._stock_schedulers, self._stock_processed = (
            self._loop.update_lr_schedulers,
            self._loop.batch_progress.increment_processed,
        )
        self.is_counting = False  #: while it is set, the call has ended, however few batches it had
        self._updates_counted = self._backlog.updates_made
        self._count_before = self._optimizer_steps = 0
        self._scheduler_marks: Dict[str, int] = {}
        undo.enter_context(shadowed(self._loop, update_lr_schedulers=self._step_schedulers))
        undo.enter_context(shadowed(self._loop.batch_progress, increment_processed=self.count_batch))

    def begin_batch(self) -> None:
        self._scheduler_marks = {}
        if not self._backlog.steps:
            self._count_before = internals.count_updates(self._trainer)
            self._optimizer_steps = int(self._trainer.lightning_module.automatic_optimization)
            self._weights.note_step(self._loop.global_step)

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Lightning counts a step's optimizer calls on a copy. The replicas' steps make the same ones together."""
        with internals.with_draft_of_update_count(self._trainer):
            try:
                yield
            finally:
                made = internals.count_updates(self._trainer) - self._count_before
                self._optimizer_steps = max(self._optimizer_steps, made)

    def count_batch(self) -> None:
        progress = self._loop.batch_progress.current
        if progress.processed < progress.ready:
            self._stock_processed()

    def count_call(self) -> None:
        """Does nothing unless the device has made an update since the last count."""
        if self._backlog.updates_made != self._updates_counted:
            finish([self._count])

    def count_batch_and_call(self) -> None:
        has_updated = self._backlog.updates_made != self._updates_counted
        finish([self.count_batch, self._count] if has_updated else [self.count_batch])

    def _count(self) -> None:
        trainer = self._trainer
        while internals.count_updates(trainer) < self._count_before + self._optimizer_steps:
            internals.count_optimizer_step(trainer)
        self._weights.note_step(self._loop.global_step)
        if trainer.lr_scheduler_configs:
            with shadowed(self, is_counting=True):
                self._step_schedulers("step", False)
                if internals.is_last_training_batch(trainer):
                    self._step_schedulers("epoch", False)
        self._updates_counted = self._backlog.updates_made

    def _step_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if not self._trainer.lr_scheduler_configs:
            return
        begun = self._loop.scheduler_progress.total.ready
        if update_plateau_schedulers or self._scheduler_marks.setdefault(interval, begun) == begun:
            uninterrupted(self._stock_schedulers)(interval, update_plateau_schedulers)
