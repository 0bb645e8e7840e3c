"""Device calls in the middle of an evaluation step, for a loop whose rounds all have the same shapes."""

from contextlib import contextmanager
from typing import Any, Callable, Iterator, Optional

from ...trainer.states import RunningStage
from ..base.interrupts import finish
from ..base.modes import plain_torch
from ..schedule.queue import StepQueue
from .stages import Stages


class Rounds:
    """Runs the rounds of a decoding loop on the device, in the middle of a step of the ``outer`` queue.

    Each round is a step of a queue of its own. So it matches the round before, and has that one's program.
    """

    def __init__(self, stages: Stages, stage: RunningStage, outer: StepQueue) -> None:
        self._stages, self._stage, self._outer = stages, stage, outer
        self._queue: Optional[StepQueue] = None

    @contextmanager
    def off_the_tape(self) -> Iterator[Callable]:
        """Gives a function that has the device compute ``function(batch)``. All else within it is plain torch."""
        self._outer.recorder.tracker.log.forbid_replay("it decodes")
        with plain_torch():
            yield self._call

    def _call(self, function: Callable, batch: Any) -> Any:
        if self._queue is None:
            self._queue, _ = self._stages.evaluation_queue(self._stage)
        queue = self._queue
        step = queue.new_step(batch)
        try:
            with queue.recording(step, {}):
                result = function(batch)
            queue.flush()
            queue.deliver()
        finally:
            finish([queue.abandon, step.release])
        return result
