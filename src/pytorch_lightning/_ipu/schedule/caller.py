"""Makes the device calls of one stage, and gives the steps their outputs."""

import time
from contextlib import contextmanager
from typing import Iterator, List, Optional, Sequence

from torch import Tensor

from ..base.modes import outside_autograd, plain_torch
from ..base.patching import shadowed
from ..batching.staging import Staging
from ..device import crosscheck
from ..device.cache import ProgramCache
from ..device.device import Device
from ..device.program import Program
from ..device.settings import CallRequirements
from ..device.slot import Slot
from ..device.weights import Weights
from ..lowering.lower import CannotLower
from ..tape.step import Step
from ..update.native import NativeUpdate
from .backlog import Backlog
from .paths import PathAdvice
from .plans import Plans

#: What the inputs of a wrong guess can raise before the device is called.
_BAD_GUESS = (CannotLower, IndexError, ValueError)


class Caller:
    """Makes the calls of one stage, and holds what the stage's queue, packing and reader share.

    Which steps share a call is for a ``Packing`` to say. The ``cache`` is replaced when the whole step takes over.
    """

    def __init__(self, cache: ProgramCache, weights: Weights, device: Device) -> None:
        self.cache, self.weights, self.device = cache, weights, device
        self.backlog, self.plans = Backlog(device), Plans()
        self.staging, self._paths = Staging(), PathAdvice()
        self.calls = 0
        self.device_seconds = 0.0

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Returns a context within which no torch call goes onto the tape, and no read leads to another call."""
        with plain_torch(), shadowed(self.backlog, is_calling=True), outside_autograd():
            yield

    def program_for(self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None) -> Optional[Program]:
        """Returns a program for these slots, and compiles one if need be.

        If the device cannot do one of their calls, it gives the waiting steps new plans, which leave that call to the
        host, and returns ``None``. The caller then has to pack them again.
        """
        compiles = len(self.cache.settings.compilations)
        try:
            program = self.cache.program_for(slots, needs)
            if len(self.cache.settings.compilations) > compiles:
                self._paths.note_compile(slots, self.cache.settings)
            return program
        except CannotLower as error:
            if all(node.suits_host for node in error.nodes):
                raise
            for node in error.nodes:
                node.suits_host = True
        self.plans.forget()
        for step in self.backlog.steps:
            step.plan = self.plans.get(step.plan.loss, step.plan.writes, step.plan.wanted, step)
        return None

    def call(
        self,
        program: Program,
        slots: Sequence[Optional[Slot]],
        update: Optional[NativeUpdate] = None,
        commits: bool = True,
    ) -> None:
        """Runs the program, and gives the slots their outputs. Without ``commits``, a whole step changes no weight."""
        slots = _filled(slots, program)
        self.staging.before_call(keeps_inputs=self.device.keeps_inputs)
        with outside_autograd():
            self._run(program, slots, program.code.inputs(slots, commits), update, commits, is_tentative=False)

    def call_on_a_guess(
        self,
        slots: Sequence[Optional[Slot]],
        needs: Optional[CallRequirements] = None,
        update: Optional[NativeUpdate] = None,
    ) -> int:
        """Makes a call in which some slots are guesses, and returns how many slots it has taken.

        That is 0 if the guess is of no use. An update that the call makes is tentative.
        """
        active = list(filter(None, slots))
        self.staging.before_call(keeps_inputs=True)
        if self.cache.find(active, needs) is None and len({slot.plan for slot in active}) > 1:
            return 0  # the steps themselves may never need this mixture compiled
        with outside_autograd():
            try:
                program = self.cache.program_for(active, needs, is_guess=True)
                taken = slots[: program.geometry.micro_batches]
                inputs = program.code.inputs(_filled(taken, program))
            except _BAD_GUESS:
                return 0
            self._run(program, _filled(taken, program), inputs, update, commits=True, is_tentative=update is not None)
        return len(taken)

    def _run(
        self,
        program: Program,
        slots: Sequence[Optional[Slot]],
        inputs: List[Tensor],
        update: Optional[NativeUpdate],
        commits: bool,
        is_tentative: bool,
    ) -> None:
        first = next(filter(None, slots))
        # Only a first call is compared with the host, and only if that takes no copy of the weights.
        should_check = not (program.is_checked or self.weights.is_stale)
        program.is_checked = True
        expected = crosscheck.on_host(first, self.weights.mirrors) if should_check else {}
        started = time.perf_counter()
        outputs = self.device.run(program, inputs, update, is_tentative, commits)
        self.device_seconds += time.perf_counter() - started
        self.calls += 1
        program.code.hand_out(outputs, slots)
        if expected:
            crosscheck.compare(expected, first, self.cache.settings.step_name)

    def compute_on_host(self, step: Step) -> None:
        """Computes on the host the outputs that the device would have given the step."""
        with self.calling():
            for output in step.plan.outputs:
                step.compute(output)
        step.drop_intermediates()


def _filled(slots: Sequence[Optional[Slot]], program: Program) -> List[Optional[Slot]]:
    """Returns the slots, followed by as many spare ones as the program has room for."""
    return [*slots, *[None] * (program.geometry.micro_batches - len(slots))]
