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
    """Knows how to make a call. Which steps share one is for a ``Packing`` to say."""

    def __init__(self, cache: ProgramCache, weights: Weights, device: Device) -> None:
        self.cache, self.weights, self.device = cache, weights, device
        self.backlog, self.plans = Backlog(device), Plans()
        self.staging, self._paths = Staging(), PathAdvice()
        self.calls = 0
        self.device_seconds = 0.0

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Within it no torch call goes onto the tape, and no read leads to another call."""
        with plain_torch(), shadowed(self.backlog, is_calling=True), outside_autograd():
            yield

    def program_for(self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None) -> Optional[Program]:
        """Returns ``None`` if the steps have got new plans, which leave to the host what the device cannot do."""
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
        """Unless it ``commits``, a whole step's call changes no weight."""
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
        """Returns how many of the slots the call has taken: none if the guess is of no use. An update is tentative."""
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
            self._run(program, _filled(taken, program), inputs, update, True, is_tentative=update is not None)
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
        is_new, program.is_checked = not (program.is_checked or self.weights.is_stale), True
        expected = crosscheck.on_host(first, self.weights.mirrors) if is_new else {}
        started = time.perf_counter()
        outputs = self.device.run(program, inputs, update, is_tentative, commits)
        self.calls, self.device_seconds = self.calls + 1, self.device_seconds + time.perf_counter() - started
        program.code.hand_out(outputs, slots)
        if expected:
            crosscheck.compare(expected, first, self.cache.settings.step_name)

    def compute_on_host(self, step: Step) -> None:
        with self.calling():
            for output in step.plan.outputs:
                step.compute(output)
        step.drop_intermediates()


def _filled(slots: Sequence[Optional[Slot]], program: Program) -> List[Optional[Slot]]:
    return [*slots, *[None] * (program.geometry.micro_batches - len(slots))]
