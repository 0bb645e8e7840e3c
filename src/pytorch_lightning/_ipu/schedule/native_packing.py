"""Packs training steps whose update PopART makes. Each iteration of the program takes the steps of one update."""

import math
from functools import partial
from typing import Any, Dict, List, Optional, Sequence

from torch import Tensor

from ...utilities.rank_zero import rank_zero_info
from ..base.interrupts import uninterrupted
from ..base.options import Geometry
from ..device.settings import CallRequirements
from ..device.slot import Slot
from ..tape.graph import Kind, Value
from ..tape.step import Step
from ..update import loss_scale
from ..update.kinds import NotNative
from ..update.native import NativeUpdate
from ..update.twin import awaiting_undampened_update
from .caller import Caller


class NativePacking:
    """Packs the steps of each update into one iteration of a training program.

    PopART cannot stop halfway through an update, so a step waits at least until the last one of its update. Updates
    that do not fit one call together each get a call with a single iteration.
    """

    trains = is_native = True

    def __init__(self, caller: Caller, update: NativeUpdate, keeps_buffers: bool) -> None:
        """Begins with the stage's geometry. ``keeps_buffers`` is off if the options make replicas share buffers."""
        self._caller, self._backlog, self._cache, self._weights = caller, caller.backlog, caller.cache, caller.weights
        self.update, self.keeps_buffers = update, keeps_buffers
        self.gives_infinities = False  #: whether a call has just shown that the device's overflows do not saturate
        self._is_first_call = True
        update.use_accumulation(self.geometry.accumulation)

    @property
    def geometry(self) -> Geometry:
        return self._cache.geometry

    def prepare(self) -> None:
        """Makes the first executor, or raises ``NotNative`` if the optimizer rules out several device iterations."""
        update = self.update
        if self.geometry.device_iterations > 1 and awaiting_undampened_update(update.optimizer, update.recipe):
            raise NotNative(
                "torch's SGD leaves `dampening` out of its first update, which takes a call of its own",
                "Use `dampening=0` or `device_iterations=1`",
            )
        self._cache.prepare()

    def expect_batches(self, count: float, geometry: Geometry) -> None:
        """Tells the cache whether an epoch of ``count`` batches is so short that every update has spare slots.

        Then no program needs fused norms. Otherwise only the epoch's last update does without them.
        """
        self._cache.expects_spare_slots = count <= geometry.per_update - geometry.input_groups

    # Calls

    def _updates(self) -> List[List[Step]]:
        """Groups the pending steps by their update. The last group may be incomplete."""
        updates: List[List[Step]] = []
        for step in self._backlog.pending:
            if not updates or updates[-1][-1].ends_update:
                updates.append([])
            updates[-1].append(step)
        return updates

    @uninterrupted
    def settle(self) -> None:
        self._run_one_by_one([steps for steps in self._updates() if steps[-1].ends_update], is_last=False)

    @uninterrupted
    def flush(self, is_last: bool) -> None:
        updates = self._updates()
        if updates and updates[-1][-1].ends_update and self._fit_one_call(updates):
            self.update.follow_optimizer()
            self._train(self._backlog.pending, self.geometry, is_last)
        else:
            self._run_one_by_one(updates, is_last)

    def _run_one_by_one(self, updates: List[List[Step]], is_last: bool) -> None:
        """Gives each update a call of its own. The host computes the steps that no update follows.

        As on the CPU, the gradients of those steps come to nothing.
        """
        for steps in updates:
            self.update.follow_optimizer()
            if steps[-1].ends_update and any(map(self._has_gradient, steps)):
                self._train(steps, self.geometry._replace(device_iterations=1), is_last)
            else:
                self._run_on_host(steps)

    def _has_gradient(self, slot: Slot) -> bool:
        return not slot.plan.trained.isdisjoint(self.update.trained)

    def _fit_one_call(self, updates: Sequence[Sequence[Slot]]) -> bool:
        """Tells whether these updates can be the iterations of one call.

        Each iteration of a program moves all the weights that it trains, and takes no result of an earlier one.
        """
        geometry = self.geometry
        if len(updates) != geometry.device_iterations or any(len(each) != geometry.per_update for each in updates[:-1]):
            return False
        later = (slot for each in updates[1:] for slot in each if isinstance(slot, Step) and slot.promised)
        if any(step.crossings or step.awaits_others() for step in later):
            return False
        trained = {frozenset().union(*(plan.trained for plan in {slot.plan for slot in each})) for each in updates}
        return len(trained) == 1 and not trained.pop().isdisjoint(self.update.trained)

    def _active(self, slots: Sequence[Slot]) -> List[Optional[Slot]]:
        """Puts ``None`` in the place of each slot that wants nothing of the device."""
        working = {
            plan: bool(plan.writes) or not plan.trained.isdisjoint(self.update.trained)
            for plan in {each.plan for each in slots}
        }
        return [
            slot if working[slot.plan] or not all(each in slot.known for each in slot.plan.outputs) else None
            for slot in slots
        ]

    def _needs(self, active: Sequence[Optional[Slot]], geometry: Geometry, is_last: bool = False) -> CallRequirements:
        """Returns what a call asks of its program. Only the first replica's spare slots count, as its buffers do."""
        first_replicas = [*active, *[None] * (geometry.micro_batches - len(active))][:: geometry.input_groups]
        return CallRequirements(geometry, any(slot is None for slot in first_replicas), is_last)

    def _train(self, steps: Sequence[Step], geometry: Geometry, is_last: bool) -> None:
        """Makes one training call with these steps, which are the first of the pending ones."""
        caller, program = self._caller, None
        done = self._backlog.done + len(steps)
        with caller.calling():
            while program is None:
                active = self._active(steps)
                program = caller.program_for(list(filter(None, active)), self._needs(active, geometry, is_last))
            self._backlog.expect(len(steps))
            caller.call(program, active, self.update)
        self._backlog.advance_to(done)
        self._after_call(steps[-1], geometry.device_iterations)

    def _after_call(self, step: Step, updates: int) -> None:
        """Looks for overflow after a call in float16, and lets the loss scale follow. ``step`` is the call's last."""
        if not self._weights.may_overflow:
            return
        if self._is_first_call:
            self._is_first_call = False
            self.gives_infinities = self._cache.programs[0].code.saturates is False
            if self.gives_infinities and self._caller.device.take_back_overflow():
                rank_zero_info(f"IPU: the first {updates} update(s) are skipped, since their gradients overflow")
                return
        loss = 0.0 if step.plan.loss is None else float(step.known.get(step.plan.loss, 0.0))
        if not math.isfinite(loss):
            self._weights.pull()  # it refuses weights that an overflow has ruined
        self.update.follow_gradients(updates, loss, partial(self._measure_scale, step))

    def _measure_scale(self, step: Step) -> Optional[float]:
        """Has the host work out a loss scale from this step's gradients, with the current weights."""
        weights = self._weights

        def leaf(value: Value) -> Any:
            return weights.mirrors[value.node.name] if value.node.kind is Kind.WEIGHT else step.leaf(value)

        weights.pull()
        with self._caller.calling():
            return None if step.plan.loss is None else loss_scale.measure(leaf, [step.plan.loss])

    def _run_on_host(self, steps: Sequence[Step]) -> None:
        """Computes the outputs of steps that train nothing, and gives the module the buffers that they write."""
        for step in steps:
            self._caller.compute_on_host(step)
        written = self._written_by(steps[:: self.geometry.input_groups])
        self._backlog.advance_to(self._backlog.done + len(steps))
        if written:
            self._weights.pull()
            self._weights.write(written)
            self._weights.accept_edits(list(written))

    def compile(self) -> None:
        steps = self._backlog.pending
        needs = self._needs(steps[:1] * self.geometry.micro_batches, self.geometry)
        while any(map(self._has_gradient, steps)) and self._caller.program_for(steps, needs) is None:
            pass  # the steps have got new plans

    def abandon(self) -> None:
        """Does nothing, since the host has no part in PopART's update."""

    # Weights between the steps of a call

    def before_edit(self, names: List[str]) -> None:
        """Leaves on the host each edited buffer that the pending steps read, so that later steps take it as an input.

        Raises ``NotNative`` if the edited weight is one that the device changes too.
        """
        plans = {step.plan for step in self._backlog.pending}
        used = {node.name for plan in plans for node in plan.nodes if node.kind is Kind.WEIGHT}.intersection(names)
        for name in sorted(used):
            weight = self._weights.tensors.get(name)
            is_changed_by_device = weight is None or weight.requires_grad or name in self._weights.changed_on_device
            if is_changed_by_device or any(name in plan.writes for plan in plans):
                raise NotNative(
                    f"a hook changes `{name}` between two batches of one update",
                    "Change it only after a batch that ends an update",
                )
        for name in used:
            self._weights.leave_on_host(name)

    def written_buffers(self) -> Dict[str, Tensor]:
        """Computes the buffers that the first replica's pending steps write, since those are the module's."""
        return self._written_by(self._backlog.pending[:: self.geometry.input_groups])

    def written_buffer(self, step: Step, name: str) -> Optional[Tensor]:
        pending, replicas = self._backlog.pending, self.geometry.input_groups
        position = pending.index(step) if step in pending else len(pending)
        earlier = [each for each in pending[position % replicas : position : replicas] if name in each.plan.writes]
        if earlier and earlier[-1].plan.writes[name] in earlier[-1].known:
            return earlier[-1].known[earlier[-1].plan.writes[name]]
        return self._written_by(earlier).get(name)

    def _written_by(self, steps: Sequence[Step]) -> Dict[str, Tensor]:
        """Computes on the host the last value that these steps give to each buffer."""
        written = {}
        with self._caller.calling():
            for step in steps:  # in order, so that none has to ask for more than one step back
                written.update({name: step.compute(value) for name, value in step.plan.writes.items()})
        return {name: values for name, values in written.items() if name in self._weights.tensors}

    # Guesses

    def room_for_guesses(self, step: Step) -> Optional[int]:
        return None if self._backlog.done or not self._caller.device.can_take_back else step.later_batches

    def call_early(self, step: Step, guesses: Sequence[Slot], is_complete: bool) -> int:
        slots, per_update = [*self._backlog.steps, *guesses], self.geometry.per_update
        self.update.follow_optimizer()
        updates = [slots[start : start + per_update] for start in range(0, len(slots), per_update)]
        if not (is_complete and self._fit_one_call(updates)):
            return 0
        active = self._active(slots)
        taken = self._caller.call_on_a_guess(active, self._needs(active, self.geometry), self.update)
        return len(guesses) if taken else 0

    def keeps_guesses(self) -> bool:
        """Tells whether the early call still stands. Its later iterations are wrong once the settings have changed."""
        return self._caller.device.is_tentative and not self.update.has_unsent_settings

    def confirm(self) -> bool:
        backlog, updates = self._backlog, self._updates()
        self.update.follow_optimizer()
        if backlog.done or not (updates[-1][-1].ends_update and self._fit_one_call(updates)):
            return False
        backlog.expect(len(backlog.steps))
        if not self._caller.device.confirm(self.update):
            backlog.advance_to(0)
            return False
        backlog.advance_to(len(backlog.steps))
        self._after_call(backlog.steps[-1], self.geometry.device_iterations)
        return True
