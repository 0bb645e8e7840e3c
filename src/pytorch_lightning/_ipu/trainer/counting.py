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
    """Advances Lightning's counts right after a device call, while signals still wait.

    The training loop makes it, for one fit. No checkpoint can then find new weights together with old counts.
    Lightning's loop tries to count the batch and to step the schedulers a moment later, and finds both done.
    """

    def __init__(self, trainer: "Trainer", queue: StepQueue, undo: ExitStack) -> None:
        self._trainer = trainer
        self._backlog = queue.backlog
        self._weights = queue.weights
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._stock_schedulers = self._loop.update_lr_schedulers
        self._stock_processed = self._loop.batch_progress.increment_processed
        self.is_counting = False  #: while it is set, the call has ended, however few batches it had
        self._updates_counted = self._backlog.updates_made
        self._count_before = 0  # Lightning's count of optimizer steps before the current call
        self._optimizer_steps = 0  # how many the current call adds to that
        # For each interval, Lightning's count of scheduler steps when the interval first came up in this batch.
        self._scheduler_marks: Dict[str, int] = {}
        undo.enter_context(shadowed(self._loop, update_lr_schedulers=self._step_schedulers))
        undo.enter_context(shadowed(self._loop.batch_progress, increment_processed=self.count_batch))

    def begin_batch(self) -> None:
        """Prepares for a new batch, and notes the counts so far if the batch is the first of its call."""
        self._scheduler_marks = {}
        if not self._backlog.steps:
            self._count_before = internals.count_updates(self._trainer)
            self._optimizer_steps = int(self._trainer.lightning_module.automatic_optimization)
            self._weights.note_step(self._loop.global_step)

    @contextmanager
    def counting_on_a_copy(self) -> Iterator[None]:
        """Has Lightning count a step's optimizer steps on a copy, and notes how many there are.

        The steps of one call make their updates together, so the call counts as many as the step that has the most.
        """
        with internals.with_draft_of_update_count(self._trainer):
            try:
                yield
            finally:
                made = internals.count_updates(self._trainer) - self._count_before
                self._optimizer_steps = max(self._optimizer_steps, made)

    def count_batch(self) -> None:
        """Counts the current batch as processed, unless it has been counted already."""
        progress = self._loop.batch_progress.current
        if progress.processed < progress.ready:
            self._stock_processed()

    def count_call(self) -> None:
        """Advances ``global_step`` and the schedulers, if the device has made an update since the last count."""
        if self._backlog.updates_made != self._updates_counted:
            finish([self._count])

    def count_batch_and_call(self) -> None:
        if self._backlog.updates_made != self._updates_counted:
            finish([self.count_batch, self._count])
        else:
            finish([self.count_batch])

    def _count(self) -> None:
        """Brings the counts up to the end of the call. It is safe to repeat after a failure."""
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
        """Takes the place of Lightning's ``update_lr_schedulers``, and steps the schedulers at most once a batch.

        A request for the plateau schedulers is always passed on.
        """
        if not self._trainer.lr_scheduler_configs:
            return
        begun = self._loop.scheduler_progress.total.ready
        if update_plateau_schedulers or self._scheduler_marks.setdefault(interval, begun) == begun:
            uninterrupted(self._stock_schedulers)(interval, update_plateau_schedulers)
