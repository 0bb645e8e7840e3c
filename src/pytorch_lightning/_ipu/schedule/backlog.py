"""The steps of one stage that have run their Python and have not been delivered."""

from typing import List, Optional, Tuple

from ..device.device import Device
from ..tape.step import Step


class Backlog:
    """Holds the steps in the order of their batches. The device has taken the first ``done`` of them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.steps: List[Step] = []
        self.running: Optional[Step] = None  #: the step whose Python is under way, which is not among ``steps`` yet
        self.failed: List[Step] = []  #: those whose Python has raised an exception
        self.is_calling = False  #: while it is set, whatever one step needs of another comes from the host
        self._done = self._delivered_updates = 0
        self._in_flight: Optional[Tuple[int, int]] = None  # the device's count of calls, and `done` after the next

    @property
    def done(self) -> int:
        """Returns how many of the steps the device has run.

        The number moves together with the device's own count of calls, so no exception can part the two.
        """
        if self._in_flight is not None:
            calls_before, done_after = self._in_flight
            if calls_before != self._device.training_calls:
                return max(self._done, done_after)
        return self._done

    @property
    def pending(self) -> List[Step]:
        """Returns the steps that the device has yet to run."""
        return self.steps[self.done :]

    @property
    def updates_made(self) -> int:
        """Returns the number of updates in this run that the device has made, or that had nothing to train."""
        return self._delivered_updates + sum(step.ends_update for step in self.steps[: self.done])

    def has_run(self, step: Step) -> bool:
        """Tells whether the device is done with a step that has been started."""
        return not (step.is_running or step in self.failed or step in self.pending)

    def expect(self, count: int) -> None:
        """Notes that the next training call takes ``count`` of the pending steps."""
        self._done, self._in_flight = self.done, (self._device.training_calls, self.done + count)

    def advance_to(self, done: int) -> None:
        """Notes that the first ``done`` steps have run, and that no call is expected."""
        self._done, self._in_flight = done, None

    def take_all(self) -> List[Step]:
        """Empties the backlog, and returns the steps that it held."""
        steps, updates = self.steps, self.updates_made
        # One statement, so that no exception can part the steps from their counts.
        self.steps, self._done, self._in_flight, self._delivered_updates = [], 0, None, updates
        self.failed = []
        return steps
