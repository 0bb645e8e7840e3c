"""Keeps Lightning's count of updates, and its schedulers, with the device's weights when a batch is cut short."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, Dict, Optional

from . import internals
from .interrupts import SignalHold, finish, uninterrupted
from .patching import shadowed

if TYPE_CHECKING:
    from .. import Trainer


class WholeUpdates:
    """On the device a step is the update, and Lightning counts it and steps the schedulers only afterwards.

    Signals wait from the step until then. After any other exception in between, the counting is made up for before
    a callback hears of the exception.
    """

    def __init__(self, trainer: "Trainer", count_calls: Callable[[], int], undo: ExitStack) -> None:
        """``count_calls`` tells how many training steps the device has made."""
        self._trainer, self._count_calls = trainer, count_calls
        loop: Any = trainer.fit_loop.epoch_loop
        self._loop = loop
        self._advance, self._update_schedulers = loop.advance, loop.update_lr_schedulers
        self._hold = SignalHold()
        self._calls_before: Optional[int] = None  # while a step is not yet accounted for
        self._global_step_before = 0
        self._scheduler_steps_before: Dict[str, int] = {}
        undo.enter_context(shadowed(loop, advance=self._run_batch, update_lr_schedulers=self._step_schedulers))

    def begin_step(self) -> None:
        if self._calls_before is None:
            self._global_step_before, self._scheduler_steps_before = self._loop.global_step, {}
            self._hold, self._calls_before = SignalHold(), self._count_calls()
        self._hold.begin()

    def _run_batch(self, *args: Any) -> None:
        try:
            self._advance(*args)
        except BaseException:
            if self._calls_before is not None:
                finish([self._make_up, self._end_step])
            raise

    def _step_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if self._calls_before is not None:
            self._scheduler_steps_before[interval] = self._loop.scheduler_progress.total.ready
            self._update_schedulers(interval, update_plateau_schedulers)
            if interval == "epoch" or not internals.is_last_training_batch(self._trainer):
                self._end_step()
        elif self._trainer.lr_scheduler_configs:
            uninterrupted(self._update_schedulers)(interval, update_plateau_schedulers)

    def _make_up(self) -> None:
        loop = self._loop
        if self._calls_before == self._count_calls():
            return
        if loop.global_step == self._global_step_before:
            internals.count_optimizer_step(self._trainer)
        if loop.batch_progress.current.processed < loop.batch_progress.current.started:
            loop.batch_progress.increment_processed()
        for interval in ("step", "epoch") if internals.is_last_training_batch(self._trainer) else ("step",):
            begun = loop.scheduler_progress.total.ready
            if self._scheduler_steps_before.setdefault(interval, begun) == begun:
                self._update_schedulers(interval, False)

    def _end_step(self) -> None:
        self._hold.end()
        self._calls_before = None
