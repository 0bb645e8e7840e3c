"""Tells for which training batches Lightning's loop has work besides the step, such as a log or a checkpoint."""

import time
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ... import callbacks
from ..base.patching import shadowed
from ..schedule.backlog import Backlog
from . import hook_scan, internals

if TYPE_CHECKING:
    from ... import Trainer

_SECONDS_BETWEEN_DRAWINGS = 0.1


class Agenda:
    """Knows what is due after a device call, in a fit in which none of the user's hooks listens to the batches.

    The training loop makes one. A call after which nothing is due needs none of Lightning's loop.
    """

    def __init__(self, trainer: "Trainer", backlog: Backlog) -> None:
        self._trainer, self._backlog = trainer, backlog
        self._next_drawing = float("inf")  # the time from which the progress bar wants news

    def is_anything_due(self) -> bool:
        """Tells whether Lightning's loop has anything to do after the next call but to count it."""
        trainer = self._trainer
        step = trainer.global_step + 1
        is_last = 0 <= trainer.max_steps <= step
        if is_last or trainer.fast_dev_run or time.monotonic() >= self._next_drawing:  # type: ignore[attr-defined]
            return True
        # Several processes may meet in the loop, so all of them have to go through it for the same calls.
        if trainer.world_size > 1 or internals.is_log_due(trainer) or internals.validates_by_the_clock(trainer):
            return True
        if any(each.reduce_on_plateau and each.interval == "step" for each in trainer.lr_scheduler_configs):
            return True
        return any(_acts_after(callback, step) for callback in trainer.callbacks)  # type: ignore[attr-defined]

    def is_checkpoint_open(self) -> bool:
        """Tells whether a checkpoint was due at the last call and has not been saved.

        Its callback then tries again after each batch until the next call, since its monitored value may improve.
        """
        step = self._trainer.global_step
        found = (each for each in self._trainer.checkpoint_callbacks if isinstance(each, callbacks.ModelCheckpoint))
        return any(internals.has_yet_to_save(each, step) for each in found)

    @contextmanager
    def sparing_the_bar(self) -> Iterator[None]:
        """Has one of Lightning's own progress bars drawn only after a call, for the length of the block.

        Drawing a bar takes as long as a pod needs for a small batch, and the bar has no news in between.
        """
        bar = self._trainer.progress_bar_callback
        with ExitStack() as stack:
            if bar is not None and hook_scan.is_content_with_calls(bar.on_train_batch_end):
                self._next_drawing = 0.0
                stack.enter_context(shadowed(bar, on_train_batch_end=self._after_calls(bar, bar.on_train_batch_end)))
            yield

    def _after_calls(self, bar: Any, hook: Callable) -> Callable:
        @wraps(hook)
        def unless_steps_wait(trainer: "Trainer", module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
            if self._backlog.steps:
                return
            hook(trainer, module, outputs, batch, batch_idx)
            if (batch_idx + 1) % (bar.refresh_rate or 1) == 0:  # else it has not drawn
                self._next_drawing = time.monotonic() + _SECONDS_BETWEEN_DRAWINGS

        return unless_steps_wait


def _acts_after(callback: Any, step: int) -> bool:
    """Tells whether a checkpoint callback or a timer may act at the end of the batch that leads to this step."""
    if isinstance(callback, callbacks.ModelCheckpoint):
        return internals.may_save_after(callback, step)
    return isinstance(callback, callbacks.Timer)
