"""Tells the user, once, when the way in which a program is written keeps the device from its speed."""

import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Dict, Iterator, Set

from ...utilities.rank_zero import rank_zero_info
from ..base.errors import quoted
from ..schedule.queue import StepQueue
from .stages import Stages

_CALLS_IN_A_ROW = 4
_FIRST_STEPS = 32  # in which the proofs are made
_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE = 2.0, 0.25


@dataclass
class _Timing:
    """The time that one stage's steps on the tape have taken."""

    steps: int = 0
    python: float = 0.0  #: seconds in Python that could not be replayed
    device_before: float = 0.0  #: the device's seconds when the first steps were over


class CostReport:
    """Prints one line for each cost that a change to the user's program would save.

    Each line follows from a count of what has happened, never from a guess at what will.
    """

    def __init__(self, stages: Stages) -> None:
        self._weights, self._device = stages.weights, stages.device
        self._said: Set[str] = set()
        self._timings: Dict[str, _Timing] = {}
        self._copies = self._call_of_last_copy = self._calls_in_a_row = 0

    def _say(self, topic: str, line: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            rank_zero_info(f"IPU: {line}")

    def ignore_copies(self) -> None:
        """Disregards the copies of the weights so far, which had another cause than a batch, such as a validation."""
        self._copies = self._weights.copies

    def note_copies(self, where: str) -> None:
        """Reports it if the weights are copied for every update. ``where`` names the step or hook that has just run."""
        weights, calls = self._weights, self._device.training_calls
        if weights.copies == self._copies:
            return
        if calls != self._call_of_last_copy:
            self._calls_in_a_row = self._calls_in_a_row + 1 if calls == self._call_of_last_copy + 1 else 1
        self._copies, self._call_of_last_copy = weights.copies, calls
        if self._calls_in_a_row < _CALLS_IN_A_ROW:
            return
        if weights.has_unwatched_views:
            cause = "a NumPy array or a tensor subclass shares the memory of one. Keep a copy in its place"
        else:
            line = "" if weights.line_of_copy is None else f" at {weights.line_of_copy}"
            cause = (
                f"`{where}` needs them{line}: it uses a weight, or reads a value that could not be foreseen. To avoid"
                " that, do it less often, or log or keep the tensor itself"
            )
        self._say("copies", f"all weights are copied to the host for each update, because {cause}.")

    @contextmanager
    def timing_python(self, queue: StepQueue) -> Iterator[None]:
        """Times one step on the tape, and reports it if the device waits noticeably for such steps.

        Only the steps after the first few count, and none of the device's time.
        """
        caller, settings = queue.caller, queue.caller.cache.settings
        compiles = len(settings.compilations)
        started = time.perf_counter() - caller.device_seconds  # on a clock that stands while the device works
        yield
        obstacle, timing = queue.replayer.obstacle, self._timings.setdefault(settings.step_name, _Timing())
        timing.steps += 1
        if timing.steps <= _FIRST_STEPS:
            timing.device_before = caller.device_seconds
        elif obstacle is not None and compiles == len(settings.compilations):
            timing.python += time.perf_counter() - caller.device_seconds - started
            device = caller.device_seconds - timing.device_before
            if timing.python > max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * device) and device:
                self._say(
                    "python",
                    f"the device has waited {timing.python:.1f} s for the Python of `{settings.step_name}`, and worked"
                    f" for {device:.1f} s. That Python cannot be skipped, because {obstacle.reason}."
                    f"{quoted(obstacle.line)}",
                )

    @contextmanager
    def noticing_host_only(self, queue: StepQueue) -> Iterator[None]:
        """Encloses one evaluation, or all of training, and reports it if the device has never been called."""
        calls, queue.uses_weights_on_host = queue.caller.calls, False
        yield
        name = queue.caller.cache.settings.step_name
        if queue.uses_weights_on_host and queue.caller.calls == calls == 0 and not queue.recorder.decoding.is_expected:
            self._say(
                name,
                f"the host has computed every `{name}` so far, and the IPU none: each read a value in a way that could"
                " not be foreseen, or no update followed.",
            )
