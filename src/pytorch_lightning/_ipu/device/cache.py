"""The programs of one stage: finds the one for a call, or compiles it."""

import time
from typing import Any, Collection, List, Optional, Sequence

from ..base import placement
from ..base.interrupts import announcing
from ..base.options import Geometry
from ..tape.plan import Plan
from ..update import native
from ..update.native import NativeUpdate
from ..update.twin import Recipe
from . import memory
from .code import Code, variants_for
from .device import Device
from .executors import ExecutorFactory
from .explaining import CompileReporter
from .layout import Layout, Planner
from .lockstep import Lockstep
from .program import Program
from .settings import CallRequirements, StageSettings
from .slot import Slot
from .weights import Weights


class ProgramCache:
    """Holds the compiled programs of one stage, and compiles another when none of them serves a call.

    The Trainer's side makes one for each queue. With an ``update``, its programs train with PopART's optimizer, and
    each call brings its ``CallRequirements``. Without one, they are inference programs. A compile retires the programs
    that are outdated or replaced, and the least recently used beyond ``max_compiles``.
    """

    def __init__(
        self,
        settings: StageSettings,
        weights: Weights,
        device: Device,
        update: Optional[NativeUpdate],
        lockstep: Optional[Lockstep],
    ) -> None:
        self.settings, self._weights, self._device, self._update = settings, weights, device, update
        self.programs: List[Program] = []  #: the most recently used comes first
        self.geometry = Geometry.of(settings.options)
        self.expects_spare_slots = False  #: whether no update of the epoch is full, so that fused norms are of no use
        self._executors = ExecutorFactory(settings, weights, lockstep)
        self._reporter = CompileReporter(settings, weights)

    def prepare(self) -> None:
        """Gives the strategy an uncompiled executor, since hooks may look at it before the first batch."""
        self.settings.executors[self.settings.stage] = self._executors.prepare(self._optimizer, self._recipe).executor

    def retire_all(self) -> None:
        """Destroys all programs, once the host has what they have trained."""
        while self.programs:
            self._device.retire(self.programs[-1])
            self.programs.pop()

    @property
    def _optimizer(self) -> Any:
        return None if self._update is None else self._update.optimizer

    @property
    def _recipe(self) -> Optional[Recipe]:
        return None if self._update is None else self._update.recipe

    def use_options(self, options: Any) -> None:
        """Makes these the options of all later compiles."""
        self.settings.options, self.geometry = options, Geometry.of(options)

    def program_for(
        self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None, is_guess: bool = False
    ) -> Program:
        """Returns a program that serves all of these slots, and compiles one if there is none.

        A compile for a guess does not count towards ``max_compiles``, since a guess must never end a run.
        """
        program = self.find(slots, needs) or self._compile(slots, needs, is_guess)
        if program is not self.programs[0]:
            self.programs.remove(program)
            self.programs.insert(0, program)
        self.settings.executors[self.settings.stage] = program.executor
        return program

    def find(self, slots: Sequence[Slot], needs: Optional[CallRequirements] = None) -> Optional[Program]:
        """Returns the fastest of the programs that serve all of these slots, or ``None``.

        That is the one with the fewest variants, since the device computes each of them, and then one with fused norms.
        """
        plans = dict.fromkeys(slot.plan for slot in slots)
        found = [program for program in self.programs if self._serves(program, plans, needs)]
        return min(found, key=lambda each: (len(each.code.variants), each.code.masks_norms), default=None)

    def _serves(self, program: Program, plans: Collection[Plan], needs: Optional[CallRequirements]) -> bool:
        code = program.code
        if any(code.variant_of(plan) is None for plan in plans) or program.is_outdated(self._weights):
            return False
        if needs is None:
            return True
        return (
            program.geometry == needs.geometry
            and not (needs.has_spare_slots and code.has_fused_norms)
            and program.follows(self._optimizer, self._recipe)
            # PopART moves every weight that a program trains, also one that no step of this call uses.
            and (len(code.variants) == 1 or code.trained == set().union(*(plan.trained for plan in plans)))
        )

    def _compile(self, slots: Sequence[Slot], needs: Optional[CallRequirements], is_guess: bool) -> Program:
        """Compiles a program for these slots. All checks come before the attached program has to give up the IPUs."""
        started = time.perf_counter()
        settings, optimizer, recipe = self.settings, self._optimizer, self._recipe
        geometry = self.geometry if needs is None else needs.geometry
        code = self._code(slots, needs)
        reason = self._reporter.reason(code, slots, needs, self.programs, optimizer, recipe)
        if not is_guess:
            self._reporter.count(reason)
            self._reporter.advise_on_shapes(slots)
        layout = self._layout(code, geometry)
        schedule = layout.schedule
        uncompiled = self._executors.executor_for(code, layout, geometry, optimizer, recipe)
        loss_factor = 1.0 if recipe is None else native.loss_factor(recipe, settings.options)
        program = Program(uncompiled, code, schedule, loss_factor)
        self._weights.require_own_memory(program.changed_weights)
        placement.check_pipeline(schedule.ipus, program.executor.options, recipe is not None)
        placement.check_ipus(schedule.ipus, program.executor.options, needs_hardware=not settings.compiles_only)
        inputs = code.inputs([slots[0]] * program.geometry.micro_batches)
        memory.report(schedule, code, program, is_first=not self.programs, step_name=settings.step_name)
        self._device.vacate()
        self._retire_for(program)
        with announcing("IPU: stopping when this compile has ended. Press Ctrl-C again in a moment to stop at once."):
            self._device.compile(program, inputs)
        self.programs.insert(0, program)
        self._reporter.note_compiled(code, slots, reason, time.perf_counter() - started)
        return program

    def _code(self, slots: Sequence[Slot], needs: Optional[CallRequirements]) -> Code:
        """Returns what a new program for these slots is to compute."""
        if needs is None:
            return Code(variants_for(slots, []), [], is_masked=False, masks_norms=False, is_whole_step=False)
        variants = variants_for(slots, [each for program in self.programs for each in program.code.variants])
        masks_norms = needs.has_spare_slots or self.expects_spare_slots
        trained = self._recipe.trained  # type: ignore[union-attr]
        return Code(variants, trained, needs.geometry.micro_batches > 1, masks_norms, is_whole_step=False)

    def _layout(self, code: Code, geometry: Geometry) -> Layout:
        """Chooses the IPUs for this code, and tells the user what is new about the choice."""
        settings = self.settings
        planner = Planner(code, self._recipe, settings.options, geometry, settings.has_own_iterations)
        layout = planner.layout(settings.ipus_per_replica, needs_hardware=not settings.compiles_only)
        self._reporter.show_remarks(layout.remarks)
        return layout

    def _retire_for(self, new: Program) -> None:
        """Retires the programs that ``new`` replaces, the outdated ones, and those for which there is no room."""
        for position, old in reversed(list(enumerate(self.programs))):
            if self._replaces(new, old) or old.is_outdated(self._weights) or position >= self.settings.max_compiles - 1:
                self.programs.remove(old)
                self._device.retire(old)

    def _replaces(self, new: Program, old: Program) -> bool:
        """Tells whether a new training program does all that the old one does, and no more slowly."""
        variants = old.code.variants
        return (
            new.twin is not None
            and (old.geometry, old.recipe, len(variants)) == (new.geometry, new.recipe, len(new.code.variants))
            and all(any(each.is_like(variant) for each in new.code.variants) for variant in variants)
            and not (new.code.masks_norms and old.code.has_fused_norms)
        )
