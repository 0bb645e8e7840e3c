"""Steps whose Python has run, until the device has given them their values."""

from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor, nn

from ...utilities.exceptions import MisconfigurationException
from ..base.calls import find, substitute
from ..base.errors import refusal
from ..base.interrupts import uninterrupted
from ..base.modes import plain_torch
from ..base.patching import shadowed
from ..base.private import without_subclasses
from ..device import crosscheck
from ..device.cache import Needs, ProgramCache
from ..device.code import Slot
from ..device.device import Device
from ..device.program import Program
from ..device.weights import Weights
from ..lowering.lower import CannotLower
from ..tape.graph import Kind, Value, ancestors
from ..tape.patches import without_torch_compile
from ..tape.plan import SMALL, Plan
from ..tape.recorder import Recorder
from ..tape.script import Script, forms_of
from ..tape.stand_ins import StandIn
from ..tape.step import HAVE_NO_CPU_FORM, Effect, Step, resolved
from .forecast import Forecaster
from .static import StaticStep, result_template


class Job(NamedTuple):
    """One batch, and the Python to run for it."""

    batch: Any
    halved: Dict[int, Tensor]  #: tensors of the batch that have been cast already, by their identity
    run: Callable[[], Tuple[Any, Optional[Tensor]]]  #: gives the step's result, and the loss for PopART
    upcoming: Callable[[int], Optional[List[Any]]]  #: at most so many of the next batches, if they can be foreseen
    may_skip_python: bool = False
    starts_epoch: bool = False
    is_remainder: bool = False  #: whether it holds the few samples that are left of a loader
    on_repeat: Callable[[Step], None] = lambda step: None  #: makes up for the Python that was skipped


class StepQueue:
    """Evaluation. The steps do not affect each other on the device, so they may share calls in any way."""

    _trains_weights, _is_native, _forecasts = False, False, True

    def __init__(self, cache: ProgramCache, weights: Weights, device: Device, recorder: Recorder, name: str) -> None:
        self._cache, self.weights, self.device, self.name = cache, weights, device, name
        self.recorder, self._forecaster = recorder, Forecaster()
        self.is_calling = False  # then what one step needs of another in the same call comes from the host
        self.running: Optional[Step] = None
        self.geometry = cache.geometry()
        self.waiting: List[Step] = []
        self._plans: Dict[Hashable, Plan] = {}
        self._static: List[StaticStep] = []
        self._count = self._generation = 0
        self._job: Optional[Job] = None
        self._has_edits = False
        self._remainder: Optional[Step] = None

    def add(self, job: Job) -> Any:
        """Returns the step's result, with stand-ins."""
        is_untouched = self.weights.is_untouched()
        if not is_untouched:
            self._follow_weights()
        static = self._static_for(job.batch) if job.may_skip_python else None
        if static is not None and is_untouched and not (job.starts_epoch or self._is_check_due()):
            step = self._repeated(static, job.batch)
            job.on_repeat(step)
            return static.result_of(step)
        step, self._job = Step(self, job.batch, self.waiting[-1] if self.waiting else None), job
        self._count, self.running = self._count + 1, step
        try:
            result = self._record(step, job, static)
        finally:
            step.is_running, self._job, self.running = False, None, None
        self.waiting.append(step)
        self._remainder = step if job.is_remainder else self._remainder
        return result

    def repeat(self, batch: Any) -> Optional[Step]:
        """Adds a step without its Python, if that may be left out. Only its call's first looks at the weights."""
        static = None if self._is_check_due() else self._static_for(batch)
        if static is None or not (self.waiting or self.weights.is_untouched()):
            return None
        return self._repeated(static, batch)

    def _is_check_due(self) -> bool:
        """At the steps 1, 2, 4, 8 and so on."""
        return not self._count & (self._count + 1)

    def _static_for(self, batch: Any) -> Optional[StaticStep]:
        forms = forms_of(batch) if self._static else None
        return next((each for each in self._static if each.script.forms == forms), None)

    def _repeated(self, static: StaticStep, batch: Any) -> Step:
        step = Step(self, batch, self.waiting[-1] if self.waiting else None)
        static.repeat(step)
        step.is_running, self._count = False, self._count + 1
        self.waiting.append(step)
        return step

    def _follow_weights(self) -> None:
        self.weights.refresh(self._before_edit)
        self.weights.watch()

    def _before_edit(self, names: List[str]) -> None:
        self.run()

    def _writes_weights(self) -> bool:
        return False

    @uninterrupted  # torch's stacks of modes do not survive an exception at just any line
    def _record(self, step: Step, job: Job, static: Optional[StaticStep]) -> Any:
        recorder, tracker = self.recorder, self.recorder.tracker
        if tracker.graph.is_overgrown() and not self.waiting:
            tracker.graph.prune(node for program in self._cache.programs for node in program.code.nodes)
            self._forget_plans()
        if self._generation != self.weights.generation:
            self._generation = self.weights.generation
            tracker.follow_weights()
        tracker.begin(step, job.halved, self._writes_weights())
        recorder.is_native = self._is_native
        self._forecaster.begin()
        holders = self.weights.count_holders()
        try:
            with without_torch_compile(), recorder.recording():
                result, loss = job.run()
                loss = recorder.template(loss, "operand")
                self._follow_rebinding(holders)
        finally:
            recorder.autograd.reset()
        is_own = step.supplier is self  # another queue may have taken over
        with without_subclasses():
            returned = result_template(result, job.batch, recorder.template) if job.may_skip_python and is_own else None
            for_forecast = Script(tracker.log, step.known) if step.reads and is_own and self._forecasts else None
            for_repeat = returned and Script(tracker.log)
            step.draws, writes, kept = tracker.log.draws(), tracker.weight_writes(), tracker.end()
        if not self._trains_weights:
            step.effects += [Effect(self._edit_weight, ((name, value), {}), []) for name, value in writes.items()]
            self._has_edits, writes = bool(writes), {}
        wanted = [*kept, *step.reads, *find([each.arguments for each in (*step.effects, *step.logs)], Value)]
        wanted += [] if loss is None else [loss]  # for the checks against the host and against overflow
        step.plan = self._plan(loss, writes, wanted, step)
        self._check_forecast(step)
        if for_forecast is not None:
            self._forecaster.learn(step, for_forecast)
        if step.reads:
            step.drop_intermediates()
        if returned is not None and for_repeat is not None:
            keeps_more = not {*kept} <= {*find(returned.leaves, Value), *wanted[len(kept) :]}
            outlives = (
                self._has_edits or step.reads or step.on_host or keeps_more or step.carried - step.effect_results()
            )
            self._check_static(static, StaticStep(step, for_repeat, returned), may_repeat=not outlives)
        return result

    def _edit_weight(self, name: str, values: Tensor) -> Tuple[()]:
        """An inference program cannot change a parameter. So the host does, before the next step."""
        self.weights.tensors[name].data.copy_(values)
        return ()

    def _check_static(self, earlier: Optional[StaticStep], new: StaticStep, may_repeat: bool) -> None:
        difference = None if earlier is None else earlier.difference(new)
        if difference is not None:
            raise MisconfigurationException(
                f"`static_graph=True` lets the IPU skip the Python of `{self.name}`, but that is not the same for every"
                f" batch: in step {self._count}, {difference}. Leave `static_graph` out."
            )
        if earlier is None and may_repeat:
            self._static.append(new)

    def _follow_rebinding(self, holders: Dict[str, int]) -> None:
        """``self.total = self.total + x`` rebinds what the device keeps in one place, unless the old one is kept."""
        slots, tracker, writes = self.weights.rebound(), self.recorder.tracker, []
        now = self.weights.count_holders() if slots else {}
        for slot in slots:
            store, key, name = slot
            old, new = self.weights.tensors.get(name), slot.held()
            if isinstance(old, nn.Parameter):
                if type(new) is StandIn:
                    store[key] = old
                    raise refusal(f"The step replaces the parameter `{name}`. Do that in `on_train_batch_end`.")
            elif old is not None:
                viewed = new.handle.memory and new.handle.memory.weight if type(new) is StandIn else None
                if isinstance(self.weights.tensors.get(viewed or ""), nn.Parameter):
                    store[key] = old
                    raise refusal(f"The step makes the buffer `{name}` a view of `{viewed}`. Assign a `.clone()`.")
                is_alike = type(new) is StandIn and (new.shape, new.dtype) == (old.shape, old.dtype)
                if self._writes_weights() and is_alike and now[name] < holders.get(name, 0):
                    store[key] = old
                    writes.append((old, new.detach().clone() if viewed else new.detach()))
                else:
                    with self.recorder.paused():
                        tracker.leave_on_host(name)
        for old, new in writes:
            with self.recorder.paused():
                tracker.part_from_views(old)
            old.copy_(new)

    def _plan(self, loss: Optional[Value], writes: Dict[str, Value], wanted: Sequence[Value], step: Step) -> Plan:
        key = loss, *writes.items(), *wanted, frozenset(step.carried)
        if key not in self._plans:
            self._plans[key] = Plan(loss, writes, wanted, step.carried)
        return self._plans[key]

    def _forget_plans(self) -> None:
        self._plans.clear()
        self._static.clear()
        self._forecaster.forget()

    # Values that a step asks for

    def supply(self, step: Step, wanted: Value) -> None:
        plan = self._plan(None, {}, [wanted], step)
        if step.is_running and not (plan.leaves == {} and wanted.form.size > SMALL):  # all weights cost no more
            step.reads[wanted] = None
        if not (self.is_calling or self._is_cheap(step, wanted)):
            self._call_for(step, wanted, plan)

    def _call_for(self, step: Step, wanted: Value, plan: Plan) -> None:
        if step.is_running and wanted in step.reads and self._job is not None:
            if self._forecaster.current is not None and not self._holds(step):
                self._miss()
            if self._forecaster.current is None and self._forecaster.knows(wanted):
                self._call_ahead(step, wanted, self._job)
            self._forecaster.hand_over(step, wanted)
        if not all(output in step.known for output in plan.outputs):
            self._prepare_host(step, wanted)

    def _is_cheap(self, step: Step, value: Value) -> bool:
        """Whether it needs no weights but buffers that never change."""
        weights = self.weights
        names = [node.name for node in ancestors([value], step.known.__contains__) if node.kind is Kind.WEIGHT]
        return not any(
            name in weights.changed_on_device or isinstance(weights.tensors.get(name), nn.Parameter) for name in names
        )

    def _holds(self, step: Step) -> bool:
        return self._forecaster.current is not None and self._forecaster.current.holds_for(step)

    def _miss(self) -> None:
        self._forecaster.miss(self.geometry.micro_batches)

    @uninterrupted
    def _call_ahead(self, step: Step, wanted: Value, job: Job) -> None:
        later = [] if self._forecaster.is_resting else job.upcoming(self.geometry.micro_batches - 1)
        forecasts = self._forecaster.predict(step, wanted, later or [])
        if forecasts:
            program = self._cache.program_for(forecasts)
            self._call(program, forecasts[: program.geometry.micro_batches])
            self._forecaster.adopt(forecasts[: program.geometry.micro_batches])

    def _prepare_host(self, step: Step, wanted: Value) -> None:
        """Before the host computes ``wanted`` itself."""
        if step in self.waiting:
            self.run()

    def _check_forecast(self, step: Step) -> None:
        forecast = self._forecaster.current
        if forecast is not None and self._holds(step) and forecast.covers(step.plan):
            step.known.update({value: forecast.known[value] for value in step.plan.outputs if value not in step.known})
            self._note_hit()
        elif forecast is not None:
            self._miss()

    def _note_hit(self) -> None:
        self._forecaster.misses = 0

    def weight(self, step: Step, name: str) -> Tensor:
        if name in self.weights.changed_on_device:
            self.weights.pull()
        return self.weights.mirrors[name]

    def view_of(self, name: str) -> Tensor:
        self.weights.pull()
        return self.weights.tensors[name].data

    def call_outside_step(self, func: Callable, args: Any, kwargs: Any) -> Any:
        args, kwargs = substitute((args, kwargs), StandIn, resolved)
        return func(*args, **kwargs)

    def note_result(self, tensor: Tensor) -> None:
        self.recorder.tracker.results[id(tensor)] = tensor

    # Calls

    def _lacking(self) -> List[Step]:
        return [step for step in self.waiting if not all(output in step.known for output in step.plan.outputs)]

    def is_due(self) -> bool:
        latest = self._cache.programs[:1]
        slots = (latest[0].geometry if latest else self.geometry).micro_batches
        return len(self.waiting) >= slots or self._has_edits or not self._lacking()

    def _program_for(self, steps: Sequence[Slot], needs: Optional[Needs] = None) -> Optional[Program]:
        """``None`` if the steps have new plans, which leave to the host what the device cannot do."""
        try:
            return self._cache.program_for(steps, needs)
        except CannotLower as error:
            if all(node.suits_host for node in error.nodes):
                raise
            for node in error.nodes:
                node.suits_host = True
        self._forget_plans()
        for step in self.waiting:
            step.plan = self._plan(step.plan.loss, step.plan.writes, step.plan.wanted, step)
        return None

    def _call(self, program: Program, slots: Sequence[Optional[Slot]], **how: Any) -> None:
        slots = [*slots, *[None] * (program.geometry.micro_batches - len(slots))]
        with torch.inference_mode(False), torch.no_grad():
            inputs, first = program.code.inputs(slots, how.get("commits", True)), next(filter(None, slots))
            is_new, program.is_checked = not (program.is_checked or self.weights.is_stale), True
            expected = crosscheck.on_host(first, self.weights.mirrors) if is_new else {}
            program.code.hand_out(self.device.run(program, inputs, **how), slots)
            if expected:
                crosscheck.compare(expected, first, self.name)

    @uninterrupted
    def run(self) -> None:
        """Gives all waiting steps their outputs."""
        with plain_torch(), shadowed(self, is_calling=True):
            while self._lacking():
                first, *later = self._lacking()
                if self._is_for_host(first):
                    self._compute_on_host(first)
                    continue
                program = self._program_for([first])
                if program is not None:
                    alike = [step for step in later if not step.awaits_others() and self._cache.find([step]) is program]
                    self._call(program, [first, *alike][: program.geometry.micro_batches])

    def _is_for_host(self, step: Step) -> bool:
        """One small batch takes the host less time than a compile, and than two switches of programs in each epoch."""
        needs_device = (node.name in (*HAVE_NO_CPU_FORM, "ipu_print_tensor") for node in step.plan.nodes)
        return step is self._remainder and self._cache.find([step]) is None and not any(needs_device)

    def _compute_on_host(self, step: Step) -> None:
        with shadowed(self, is_calling=True):
            for output in step.plan.outputs:
                step.compute(output)
        step.drop_intermediates()

    def compile(self) -> None:
        """Compiles what the waiting steps need, and runs nothing."""
        for step in self._lacking():
            _ = self._is_for_host(step) or self._program_for([step]) or self._program_for([step])
        self.waiting = []

    def prepare(self) -> None:
        self._cache.prepare()

    @uninterrupted
    def deliver(self) -> None:
        """Turns the stand-ins of the waiting steps into real tensors."""
        steps, self.waiting, self._remainder = self.waiting, [], None
        for step in steps:
            step.deliver()
