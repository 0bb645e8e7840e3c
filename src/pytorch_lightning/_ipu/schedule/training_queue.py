"""Training steps, which share their calls in the order of the batches."""

import math
from contextlib import contextmanager
from typing import Any, Iterator, List, Sequence

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_info
from ..base.errors import users_line
from ..base.interrupts import uninterrupted
from ..base.patching import shadowed
from ..device.cache import Needs, ProgramCache
from ..device.device import Device
from ..device.weights import Weights
from ..tape.graph import Kind, Value
from ..tape.recorder import Recorder
from ..tape.step import Step
from ..tape.tracker import is_same
from ..update.kinds import NotNative
from ..update.native import NativeUpdate
from ..update.twin import awaiting_undampened_update
from .queue import Job, StepQueue


class TrainingQueue(StepQueue):
    _trains_weights = _is_native = True

    def __init__(
        self,
        cache: ProgramCache,
        weights: Weights,
        device: Device,
        recorder: Recorder,
        name: str,
        update: NativeUpdate,
        may_keep_buffers: bool,
    ) -> None:
        """``may_keep_buffers`` is off if replicas would each change their own."""
        super().__init__(cache, weights, device, recorder, name)
        self.update, self.may_keep_buffers = update, may_keep_buffers
        self.trained = 0  # how many of the waiting steps
        self._host_reads = self._last_reader = 0

    def prepare(self) -> None:
        update = self.update
        if self.geometry.device_iterations > 1 and awaiting_undampened_update(update.optimizer, update.recipe):
            raise NotNative(
                "torch's SGD leaves `dampening` out of its first update, which takes a call of its own",
                "Use `dampening=0` or `device_iterations=1`",
            )
        super().prepare()

    def hand_over(self) -> None:
        """Makes the updates whose steps are complete, and leaves the optimizer's state with the host."""
        self._run_whole_updates()
        self._cache.retire_all()

    def abandon(self) -> None:
        """The host has had no part in an update that the device never makes."""

    def follow_options(self) -> None:
        self.geometry = self._cache.geometry()

    def expect_batches(self, count: float) -> None:
        """If the epoch's last update will have spare slots, the first program is made to take that too."""
        spare = -count % self.geometry.per_update if count < math.inf else 0
        self._cache.expects_spare_slots = spare >= self.geometry.input_groups

    def _writes_weights(self) -> bool:
        return self.may_keep_buffers

    def _follow_weights(self) -> None:
        super()._follow_weights()
        self.update.follow_weights(has_gradients=len(self.waiting) > self.trained)

    def _before_edit(self, names: List[str]) -> None:
        """The waiting steps have used the old values. A buffer becomes an input, so that each step has its own."""
        plans = [step.plan for step in self.waiting[self.trained :]]
        used = {node.name for plan in plans for node in plan.nodes if node.kind is Kind.WEIGHT}
        for name in used.intersection(names):
            if self._is_devices(name) or any(name in plan.writes for plan in plans):
                raise MisconfigurationException(
                    f"A hook changes `{name}` between two batches of one update, but the IPU runs the"
                    f" {self.geometry.micro_batches} batches of a call together. Change it in `on_train_batch_end`, or"
                    " before the first batch of a call."
                )
            self.weights.leave_on_host(name)

    def _is_devices(self, name: str) -> bool:
        weight = self.weights.tensors.get(name)
        return weight is None or weight.requires_grad or name in self.weights.changed_on_device

    # Values that a step asks for

    def _holds(self, step: Step) -> bool:
        return self.device.is_tentative and super()._holds(step)

    def _note_hit(self) -> None:
        """Only the whole call can be one."""

    @uninterrupted
    def _call_ahead(self, step: Step, wanted: Value, job: Job) -> None:
        if self._forecaster.is_resting or self.trained or not self.device.can_take_back:
            return
        later = job.upcoming(self.geometry.micro_batches - len(self.waiting) - 1)
        forecasts = [] if later is None else self._forecaster.predict(step, wanted, later)
        slots: List[Any] = [*self.waiting, *forecasts]
        if later is None or len(forecasts) <= len(later) or self.trained or not self._is_one_call(slots):
            return
        self.update.follow_optimizer()
        active = self._active(slots)
        program = self._cache.program_for(list(filter(None, active)), self._needs(active, self.geometry))
        self._call(program, active, update=self.update, is_tentative=True)
        self._forecaster.adopt(forecasts)

    def _prepare_host(self, step: Step, wanted: Value) -> None:
        self._run_whole_updates()
        self._host_reads += step.is_running and self._count != self._last_reader
        self._last_reader = self._count
        if self._host_reads == 4 * self.geometry.micro_batches:
            self._host_reads += 1
            rank_zero_info(
                f"IPU: `{self.name}` needs a value of the device at {users_line()}, and cannot foresee what follows."
                " So the host computes it, which copies the weights for each update. To avoid that, log or keep the"
                " tensor itself, and read it in `on_train_batch_end`."
            )

    def weight(self, step: Step, name: str) -> Tensor:
        """Earlier steps of its replica may have changed a buffer."""
        position = self.waiting.index(step) if step in self.waiting else len(self.waiting)
        for earlier in self.waiting[self.trained : position][::-1][
            self.geometry.input_groups - 1 :: self.geometry.input_groups
        ]:
            if name in earlier.plan.writes:
                return earlier.compute(earlier.plan.writes[name])
        return super().weight(step, name)

    # Calls

    def _trains(self, slot: Any) -> bool:
        return not slot.plan.trained.isdisjoint(self.update.trained)

    def _active(self, slots: Sequence[Any]) -> List[Any]:
        """``None`` for each that wants nothing of the device."""
        return [
            slot
            if self._trains(slot) or slot.plan.writes or not all(each in slot.known for each in slot.plan.outputs)
            else None
            for slot in slots
        ]

    def _updates_in(self, slots: Sequence[Any]) -> List[Sequence[Any]]:
        return [
            slots[start : start + self.geometry.per_update] for start in range(0, len(slots), self.geometry.per_update)
        ]

    def _is_one_call(self, slots: Sequence[Any]) -> bool:
        """Each iteration of a program moves all the weights that it trains."""
        are_alike = all(slot.plan is slots[0].plan and not getattr(slot, "promised", None) for slot in slots)
        if are_alike and len(slots) == self.geometry.micro_batches:
            return self._trains(slots[0])
        updates = self._updates_in(slots)
        if len(updates) != self.geometry.device_iterations or not all(any(map(self._trains, each)) for each in updates):
            return False
        if any(isinstance(slot, Step) and slot.awaits_others() for each in updates[1:] for slot in each):
            return False
        return (
            len(updates) == 1
            or len({frozenset().union(*(slot.plan.trained for slot in each)) for each in updates}) == 1
        )

    def _needs(self, active: Sequence[Any], geometry: Any, is_last: bool = False) -> Needs:
        first_replicas = [*active, *[None] * (geometry.micro_batches - len(active))][:: geometry.input_groups]
        return Needs(geometry, any(slot is None for slot in first_replicas), is_last)

    def _train(self, steps: Sequence[Step], geometry: Any, is_last: bool) -> None:
        program = None
        with shadowed(self, is_calling=True):
            while program is None:
                active = self._active(steps)
                program = self._program_for(list(filter(None, active)), self._needs(active, geometry, is_last))
            self._call(program, active, update=self.update)

    def _on_host(self, steps: Sequence[Step]) -> None:
        """For steps that no update follows."""
        for step in steps:
            self._compute_on_host(step)
        for name, values in self._written_by(steps).items():
            self.weights.tensors[name].data.copy_(values)
        if any(step.plan.writes for step in steps):
            self.weights.refresh()

    def _written_by(self, steps: Sequence[Step]) -> Any:
        latest = {
            name: (step, value)
            for step in steps[:: self.geometry.input_groups]
            for name, value in step.plan.writes.items()
        }
        return {name: step.compute(value) for name, (step, value) in latest.items() if name in self.weights.tensors}

    def _run_updates(self, count: int, is_last: bool = False) -> None:
        """Of the next ``count`` steps, one by one."""
        self.update.follow_optimizer()
        for steps in self._updates_in(self.waiting[self.trained : self.trained + count]):
            if any(map(self._trains, steps)):
                self._train(steps, self.geometry._replace(device_iterations=1), is_last)
            else:
                self._on_host(steps)
            self.trained += len(steps)

    @uninterrupted
    def _run_whole_updates(self) -> None:
        count = (len(self.waiting) - self.trained) // self.geometry.per_update * self.geometry.per_update
        if count:
            self._run_updates(count)

    @uninterrupted
    def train(self, is_last: bool) -> None:
        """Makes the updates of all waiting steps."""
        self.update.follow_optimizer()
        if self.device.is_tentative and self._forecaster.current is not None:
            if self._forecaster.is_used_up and self.device.confirm(self.update):
                self._forecaster.misses, self.trained = 0, len(self.waiting)
                return
            self._miss()
        if not self.trained and self._is_one_call(self.waiting):
            self._train(self.waiting, self.geometry, is_last)
        else:
            self._run_updates(len(self.waiting), is_last)
        self.trained = len(self.waiting)

    @uninterrupted
    def run(self) -> None:
        """The run stops short of the next update. As on the CPU, the last steps' gradients come to nothing."""
        self._run_whole_updates()
        self._on_host(self.waiting[self.trained :])
        self.trained = len(self.waiting)

    def deliver(self) -> None:
        losses = (step.known.get(step.plan.loss) for step in self.waiting[-1:] if step.plan.loss is not None)
        if self.recorder.precision != "32-true" and not all(each is None or math.isfinite(each) for each in losses):
            self.weights.pull()  # it refuses weights that an overflow has ruined
        self.trained = 0
        super().deliver()

    def compile(self) -> None:
        """Compiles a call of the waiting steps, and runs nothing."""
        needs = self._needs(self.waiting[:1] * self.geometry.micro_batches, self.geometry)
        if any(map(self._trains, self.waiting)):
            _ = self._program_for(self.waiting, needs) or self._program_for(self.waiting, needs)
        self.waiting = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For hooks or a validation between two batches of a call. They find the CPU's weights and buffers."""
        self._run_whole_updates()
        pending, tensors = self.waiting[self.trained :], self.weights.tensors
        shown = self._written_by(pending)
        before = {name: each.detach().clone() for name, each in tensors.items() if pending}
        try:
            self._set_buffers(shown)
            yield
            now = self.weights.tensors
            expected = {name: each for name, each in {**before, **shown}.items() if name in now}
            self._before_edit([name for name, each in expected.items() if not is_same(now[name].detach(), each)])
        finally:
            self._set_buffers({name: before[name] for name in shown})
        self.weights.refresh()

    def _set_buffers(self, values: Any) -> None:
        with torch.no_grad():
            for name in values.keys() & self.weights.tensors.keys():
                self.weights.tensors[name].copy_(values[name])
