"""How a value is found that Python asks for before its step's call, as ``.item()`` does."""

from typing import Protocol

from ..tape.graph import Value
from ..tape.step import Step
from .recorded import RecordedStep


class Reader(Protocol):
    """Gets values from the device without copying the weights. What it cannot get, the host computes."""

    def begin(self, step: Step) -> None:
        """Notes that a step is about to run."""

    def serve(self, step: Step, wanted: Value) -> None:
        """Puts among the step's known values what the device can tell of ``wanted``."""

    def finish(self, step: Step, recorded: RecordedStep) -> None:
        """Notes that a step has ended and has its plan."""

    def forget_guesses(self) -> None:
        """Notes that the weights or the batches to come are no longer what an early call has taken."""

    def before_flush(self) -> None:
        """Notes that the pending steps are about to be run. An early call may have done that already."""
