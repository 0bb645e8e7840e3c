"""Takes training batches without Lightning's loop, as long as nobody could tell the difference."""

from typing import TYPE_CHECKING, Any, Optional, Protocol, Tuple

from ..base.interrupts import uninterrupted
from ..base.options import Geometry
from ..schedule.queue import StepQueue
from ..tape.step import Step
from . import internals
from .agenda import Agenda
from .closure import PlainClosure
from .counting import CallCounter
from .log_folding import BatchContext

if TYPE_CHECKING:
    from ... import Trainer


class Updater(Protocol):
    """The part of the ``TrainingLoop`` that a shortcut uses."""

    @property
    def geometry(self) -> Geometry: ...

    def refuse_changes(self) -> None: ...

    def update_after(self, step: Step) -> None: ...


class _Fetched:
    """Gives Lightning's loop a batch that has been taken from its fetcher already."""

    def __init__(self, item: Any, done: bool) -> None:
        self._item, self.done = item, done

    def __next__(self) -> Any:
        return self._item


class Shortcut:
    """Fetches, repeats and counts the batches of a fit in which no hook listens to them.

    The training loop makes one. It takes a batch only if its step can be repeated and no validation follows. It takes
    the last batch of a call only if the ``agenda`` has nothing for that call either.
    """

    def __init__(
        self, trainer: "Trainer", queue: StepQueue, closure: PlainClosure, counter: CallCounter, updater: Updater
    ) -> None:
        self._trainer, self._queue, self._closure = trainer, queue, closure
        self._counter, self._updater = counter, updater
        self._progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        self.agenda = Agenda(trainer, queue.backlog)
        #: Whether the last step of the latest call could be repeated.
        self.takes_call_ends = False

    def take_batches(self, fetcher: Any) -> Optional[Any]:
        """Takes as many batches as possible, and returns the fetcher from which Lightning is to take the next one.

        Returns ``None`` if the Trainer has been told to stop. Lightning then has to end the last batch as its own.
        """
        calls = self._queue.caller.calls
        try:
            while self._queue.repeater and not self._is_stopping():
                count, rest_of_call = self._count_batches(fetcher)
                for taken in range(1, count + 1):
                    item = next(fetcher)
                    if fetcher.done or self._is_stopping() or not self._take(item[0], rest_of_call - taken):
                        return _Fetched(item, fetcher.done)
                if count < rest_of_call:
                    break
                if self._is_stopping():
                    internals.send_training_logs(self._trainer)
                    return None
                internals.end_counting_update(self._trainer)
            return fetcher
        finally:
            if calls != self._queue.caller.calls:
                internals.publish_logs(self._trainer)

    def _is_stopping(self) -> bool:
        return self._trainer.should_stop or self._trainer.received_sigterm

    def _count_batches(self, fetcher: Any) -> Tuple[int, int]:
        """Prepares for the rest of the current call. Returns how many of its batches to take, and how many it has."""
        size = self._queue.staging.rows = self._updater.geometry.micro_batches
        rest_of_call = size - self._progress.current.ready % size
        count = rest_of_call if self.takes_call_ends and not self.agenda.is_anything_due() else rest_of_call - 1
        if rest_of_call > 1 and self.agenda.is_checkpoint_open():
            count = 0
        if count:
            count = min(count, internals.count_uneventful_batches(self._trainer, fetcher))
        if count:
            self._counter.begin_batch()
        return count, rest_of_call

    def _take(self, batch: Any, later_batches: int) -> bool:
        """Repeats and counts one batch, and tells whether that was possible."""
        if batch is None:
            return False
        trainer, queue = self._trainer, self._queue
        if not queue.repeater.is_loader_plain:
            queue.repeater.note_users_python()
        batch_idx, per_update = self._progress.current.ready, queue.packing.geometry.per_update
        batch = trainer.strategy.batch_to_device(batch)
        step = queue.new_step(batch)
        step.context = BatchContext(batch, None, not internals.is_between_batches(trainer))
        step.ends_update, step.later_batches = (batch_idx + 1) % per_update == 0, later_batches
        if not later_batches:
            return self._end_call(step, batch_idx, per_update)
        if self._closure.repeat(step, (batch,), batch_idx, per_update) is None:
            return False
        internals.count_whole_batch(trainer, self._progress, step.batch, None)
        return True

    @uninterrupted
    def _end_call(self, step: Step, batch_idx: int, per_update: int) -> bool:
        """Repeats the last step of a call and has the device run, and tells whether that was possible."""
        self._updater.refuse_changes()
        if self._closure.repeat(step, (step.batch,), batch_idx, per_update) is None:
            return False
        internals.begin_counting_batch(self._trainer, self._progress, step.batch)
        self._updater.update_after(step)
        self._progress.increment_completed()
        self._queue.repeater.note_users_python()  # a scheduler's or a metric's, and Lightning's counts have moved too
        return True
