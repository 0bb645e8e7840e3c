"""How waiting steps are packed into device calls. This is what differs between evaluation and the two updates."""

from itertools import islice
from typing import Dict, Hashable, List, Optional, Protocol, Sequence

from torch import Tensor

from ...utilities.rank_zero import rank_zero_info
from ..base.interrupts import uninterrupted
from ..base.options import Geometry
from ..device.slot import Slot
from ..tape.step import HAVE_NO_CPU_FORM, Step
from .caller import Caller


class Packing(Protocol):
    """Takes the pending steps of a backlog through the device, in their order."""

    #: Whether a program may change the module's buffers. If not, the host does it.
    keeps_buffers: bool
    #: Whether a program may change parameters.
    trains: bool
    #: Whether PopART derives the gradients.
    is_native: bool

    @property
    def geometry(self) -> Geometry:
        """Returns how many micro-batches a call takes."""

    def settle(self) -> None:
        """Runs the pending steps as far as that is possible without the batches that are yet to come."""

    def flush(self, is_last: bool) -> None:
        """Runs all pending steps. ``is_last`` tells whether they end the epoch."""

    def compile(self) -> None:
        """Compiles what the pending steps need, and runs nothing."""

    def abandon(self) -> None:
        """Takes back what the pending steps have done on the host, since the device will never run them."""

    def before_edit(self, names: List[str]) -> None:
        """Makes sure that the pending steps still find the old values of the weights that the host has changed."""

    def written_buffers(self) -> Dict[str, Tensor]:
        """Computes the buffers that pending steps have changed, as a hook is to find them."""

    def written_buffer(self, step: Step, name: str) -> Optional[Tensor]:
        """Computes a buffer as this step is to find it, if an earlier pending step has changed it."""


class GuessingPacking(Packing, Protocol):
    """A packing that can also make a call early, with guesses in the place of the steps that have not ended."""

    def room_for_guesses(self, step: Step) -> Optional[int]:
        """Returns how many batches after this step's such a call would take, or ``None`` if it cannot be made."""

    def call_early(self, step: Step, guesses: Sequence[Slot], is_complete: bool) -> int:
        """Returns how many guesses the call has taken. ``is_complete`` tells whether they fill all the room."""

    def keeps_guesses(self) -> bool:
        """Tells whether the results of the early call still count."""

    def confirm(self) -> bool:
        """Lets the early call count as that of the pending steps, and tells whether that was possible."""


class EvaluationPacking:
    """Packs steps that do not affect each other on the device, so that they may share calls in any way."""

    keeps_buffers = trains = is_native = False

    def __init__(self, caller: Caller) -> None:
        self._caller, self._backlog, self._cache = caller, caller.backlog, caller.cache
        self._period: Hashable = None
        self._compiles_before, self._has_told = self._count_compiles(), False

    @property
    def geometry(self) -> Geometry:
        """Returns the latest program's geometry, since a pipeline may take more batches than the options say."""
        return self._cache.programs[0].geometry if self._cache.programs else self._cache.geometry

    def is_due(self) -> bool:
        """Tells whether the steps fill a call, or have no reason to wait for one."""
        steps = self._backlog.steps
        return len(steps) >= self.geometry.micro_batches or steps[-1].edits_weights or not self._lacking()

    def _lacking(self) -> List[Step]:
        """Returns the steps that still need outputs of the device."""
        return [step for step in self._backlog.steps if step.lacks_outputs()]

    @uninterrupted
    def settle(self) -> None:
        caller = self._caller
        with caller.calling():
            waiting = self._lacking()
            while waiting:
                first = waiting[0]
                if self._is_for_host(first):
                    caller.compute_on_host(first)
                    del waiting[0]
                    continue
                program = caller.program_for([first])
                if program is None:
                    waiting = self._lacking()
                    continue
                alike = (step for step in waiting[1:] if self._may_join(step, first))
                steps = [first, *islice(alike, program.geometry.micro_batches - 1)]
                caller.call(program, steps)
                waiting = [step for step in waiting if step not in steps]

    def _may_join(self, step: Step, first: Step) -> bool:
        is_alike = step.plan is first.plan or self._cache.find([step]) is self._cache.find([first])
        return is_alike and not step.awaits_others()

    def _is_for_host(self, step: Step) -> bool:
        """Tells whether the host is to compute a step that has no program, and says so once if compiles have run out.

        One small batch takes the host less time than a compile, and than two switches of programs in each epoch.
        """
        if not (step.is_remainder or self._has_all_programs()) or self._cache.find([step]) is not None:
            return False
        if any(node.name in (*HAVE_NO_CPU_FORM, "ipu_print_tensor") for node in step.plan.nodes):
            return False
        if not (step.is_remainder or self._has_told):
            self._has_told, settings = True, self._cache.settings
            rank_zero_info(
                f"IPU: `{settings.step_name}` has had its {settings.max_compiles} compiles, so the host computes the"
                " batches that fit none of those programs. Pad them to a few shapes, or raise"
                " `IPUStrategy(max_compiles=...)`."
            )
        return True

    def _has_all_programs(self) -> bool:
        """Tells whether another compile would end the run, or only push out a program that is still of use."""
        cache = self._cache
        period, most = cache.settings.period, cache.settings.max_compiles
        if period != self._period:
            self._period, self._compiles_before = period, self._count_compiles()
        if self._count_compiles() - self._compiles_before >= most:
            return True
        is_current = (not each.is_outdated(self._caller.weights) for each in cache.programs)
        return len(cache.programs) >= most and all(is_current)

    def _count_compiles(self) -> int:
        settings = self._cache.settings
        return sum(each.stage == settings.stage for each in settings.compilations)

    def flush(self, is_last: bool) -> None:
        self.settle()

    def compile(self) -> None:
        for step in self._lacking():
            while not self._is_for_host(step) and self._caller.program_for([step]) is None:
                pass  # the step has got a new plan

    def abandon(self) -> None:
        """Does nothing, since an evaluation step does nothing on the host that depends on its call."""

    def before_edit(self, names: List[str]) -> None:
        self.settle()

    def written_buffers(self) -> Dict[str, Tensor]:
        return {}

    def written_buffer(self, step: Step, name: str) -> Optional[Tensor]:
        return None

    def room_for_guesses(self, step: Step) -> Optional[int]:
        return min(step.later_batches, self.geometry.micro_batches - len(self._joining(step)) - step.is_running)

    def _joining(self, step: Step) -> List[Step]:
        """Returns the waiting steps that would share an early call for this step.

        A running step's call holds only guesses, since the earlier steps may need another program.
        """
        return [] if step.is_running else self._lacking()

    def call_early(self, step: Step, guesses: Sequence[Slot], is_complete: bool) -> int:
        earlier = self._joining(step)
        if not guesses or step.is_remainder or any(each.awaits_others() for each in earlier):
            return 0
        slots = [*earlier, *guesses]
        if self._has_all_programs() and self._cache.find(slots[:1]) is None:
            return 0
        alike = next((count for count, slot in enumerate(slots) if slot.plan is not slots[0].plan), len(slots))
        return max(self._caller.call_on_a_guess(slots[:alike]) - len(earlier), 0)

    def keeps_guesses(self) -> bool:
        return True

    def confirm(self) -> bool:
        """Always succeeds, since each step has taken its outputs from its own guess already."""
        return True
