"""Training steps that make the update themselves. Their program has no loss and no optimizer: it changes buffers.

Each iteration of the program takes one row: a step for each replica, or one step that all replicas repeat.
"""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from torch import Tensor, nn

from ..base.errors import refusal
from ..base.interrupts import uninterrupted
from ..base.modes import plain_torch
from ..base.patching import shadowed
from ..device.weights import Weights
from ..device.whole_step_cache import WholeStepCache, leading_to
from ..tape.derivatives import SumOfReplicas
from ..tape.graph import Call, Kind, Node, Value, ancestors
from ..tape.plan import Plan
from ..tape.step import Step
from ..tape.tracker import is_same
from ..update.gradients import Accumulation, Gradients
from .queue import Job, StepQueue
from .training_queue import TrainingQueue

_ONE_REPLICA = "Use one replica with a larger batch."


class Notes(NamedTuple):
    """What the queue has to know of a step, besides its plan."""

    accumulation: Accumulation
    ends_update: bool
    creates_state: bool
    undo: Callable[[], None]  #: for the host's part of an update that the device never makes


class Seat:
    """One replica's place in a row. It runs the row's plan, with the inputs of its own step."""

    def __init__(self, plan: Plan, step: Step, leader: Step, numbers: Dict[Value, float], is_spare: bool) -> None:
        self.plan, self._step, self._leader, self._numbers = plan, step, leader, numbers
        self.known, self.halved, self.batch = {} if is_spare else step.known, step.halved, step.batch

    def leaf(self, value: Value) -> Any:
        if value in self._numbers:
            return self._numbers[value]
        return (self._step if value in self._step.plan.leaves else self._leader).leaf(value)


class _Trial:
    """A running step in a call that changes nothing. What it has yet to show is taken from an example."""

    def __init__(self, plan: Plan, step: Step, examples: Dict[Value, Any], numbers: Dict[Value, float]) -> None:
        self.plan, self.step, self.halved = plan, step, step.halved
        shown = {leaf: step.leaf(leaf) for leaf in plan.leaves if leaf in step.known or leaf in step.promised}
        self.known: Dict[Value, Any] = {**examples, **shown, **numbers}

    def leaf(self, value: Value) -> Any:
        return self.known[value]

    def give(self, wanted: Value) -> bool:
        """Hands the step the outputs that ``wanted`` follows from, if they came from the step's own inputs."""
        outputs = leading_to(wanted, self.plan.outputs)
        leaves = (node.results[0] for node in ancestors(outputs or ()) if node.kind in (Kind.INPUT, Kind.NUMBER))
        if outputs is None or not all(_are_equal(self.step.leaf(leaf), self.known[leaf]) for leaf in leaves):
            return False
        self.step.known.update({output: self.known[output] for output in outputs})
        return True


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or (is_same(first, second) if isinstance(first, Tensor) else first == second)


class _SharedWeights:
    """Those that are the same in all replicas: parameters, gradients and optimizer state."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __contains__(self, name: Any) -> bool:
        return name in self._weights.added or isinstance(self._weights.tensors.get(name), nn.Parameter)


class WholeStepQueue(StepQueue):
    """It takes over from the native queue, in the middle of a step if need be.

    With ``are_steps_parallel``, as in manual optimization, the steps of a row each make the same update, from the mean
    of their gradients. Otherwise only the last makes one, and a row is merely a faster way to take them in turn.
    """

    _trains_weights, _forecasts = True, False

    def __init__(self, native: TrainingQueue, cache: WholeStepCache, are_steps_parallel: bool) -> None:
        recorder = native.recorder
        super().__init__(cache, native.weights, native.device, recorder, native.name)
        self.geometry, self.waiting, self._plans = native.geometry, native.waiting, native._plans
        self._native, self._whole_cache, self._may_keep_buffers = native, cache, native.may_keep_buffers
        self.shared_weights = _SharedWeights(self.weights)
        self._are_steps_parallel, self._done = are_steps_parallel and self.geometry.input_groups > 1, native.trained
        self.gradients = Gradients(self.weights, recorder, self.geometry.replicas > 1)
        self._notes: Dict[Step, Notes] = {}
        self._local: Dict[Plan, List[Node]] = {}
        self._trial: Optional[_Trial] = None
        self._in_flight: Optional[Tuple[int, int]] = None  # the device's count of calls, and `_done` after the next
        for step in (*self.waiting, *filter(None, [native.running])):
            step.supplier = self

    def follow_options(self) -> None:
        self._native.follow_options()
        self.geometry = self._native.geometry

    def expect_batches(self, count: float) -> None:
        """One program takes any number of rows."""

    def note(self, step: Step, notes: Notes) -> None:
        self._notes[step] = notes

    def rewrite(self, step: Step, accumulation: Accumulation) -> None:
        """For a waiting step whose loss was meant for PopART."""
        step.plan = self._plan(None, {**step.plan.writes, **accumulation.sums}, step.plan.wanted, step)
        self.note(step, Notes(accumulation, False, False, lambda: None))

    def add(self, job: Job) -> Any:
        self._trial = None
        return super().add(job._replace(may_skip_python=False))

    def _writes_weights(self) -> bool:
        return self._may_keep_buffers

    def _before_edit(self, names: List[str]) -> None:
        self.settle()
        used = {node.name for step in self.waiting[self._done :] for node in step.plan.nodes}
        for name in used.intersection(names):
            raise refusal(
                f"A hook changes `{name}` between two batches that the replicas take at the same time. Change it in"
                " `on_train_batch_end`."
            )

    def _forget_plans(self) -> None:
        super()._forget_plans()
        self._local.clear()

    def is_alike_in_replicas(self, value: Value) -> bool:
        """As a spectral norm's vectors are, which follow from the weights alone."""

        def is_alike() -> bool:
            nodes = ancestors([value], lambda each: isinstance(each.node, SumOfReplicas))
            return not any(node.kind is Kind.INPUT or getattr(node, "is_random", False) for node in nodes)

        return self._are_steps_parallel and self.recorder.tracker.graph.once(("is alike", value), is_alike)

    # Values that a step asks for

    def _call_for(self, step: Step, wanted: Value, plan: Plan) -> None:
        if not step.is_running:
            return self.settle()
        if self._are_steps_parallel and any(isinstance(node, SumOfReplicas) for node in ancestors([wanted])):
            raise refusal(
                "The step reads a value that follows from the gradients of all replicas, and their batches are yet to"
                f" come. Log or keep the tensor itself, and read it in `on_train_batch_end`. Or: {_ONE_REPLICA}"
            )
        self.settle()
        if self._trial is None or not self._trial.give(wanted):
            self._try(step, wanted)
        return None

    @uninterrupted
    def _try(self, step: Step, wanted: Value) -> None:
        found = self._whole_cache.giving(wanted)
        if found is not None:
            program, variant = found
            own = self._plan(None, variant.writes, variant.outputs, step)
            spare = _Trial(own, step, variant.examples, {self.gradients.share: 0.0})
            self._trial = _Trial(own, step, variant.examples, {})
            self._call(program, [self._trial, *[spare] * (self.geometry.input_groups - 1)], commits=False)
            self._trial.give(wanted)

    def _is_cheap(self, step: Step, value: Value) -> bool:
        written = {name for each in self.waiting[self._done :] for name in each.plan.writes}
        nodes = ancestors([value], step.known.__contains__) if written else ()
        return super()._is_cheap(step, value) and not any(node.name in written for node in nodes)

    # Rows

    def _before_exchange(self, plan: Plan) -> List[Node]:
        """What the update takes from the replica itself, past the sum of the gradients."""
        if plan not in self._local:
            shared = self.shared_weights
            roots = [value for name, value in plan.writes.items() if name in shared]
            nodes = ancestors(roots, lambda value: isinstance(value.node, SumOfReplicas))
            for node in nodes:
                if isinstance(node, Call) and node.is_random:
                    raise refusal(
                        f"The update itself depends on dropout, which differs in each replica. {_ONE_REPLICA}",
                        node.line,
                    )
            self._local[plan] = [node for node in nodes if node.kind in (Kind.INPUT, Kind.NUMBER)]
        return self._local[plan]

    def _differing_input(self, step: Step, leader: Step) -> Optional[Node]:
        leaves = (node.results[0] for node in self._before_exchange(leader.plan))
        own = (leaf for leaf in leaves if leaf in step.plan.leaves and leaf not in self.gradients.keeps)
        return next((leaf.node for leaf in own if not _are_equal(step.leaf(leaf), leader.leaf(leaf))), None)

    def _may_share_row(self, steps: Sequence[Step], leader: Step) -> bool:
        """Whether ``steps`` only add to the gradients, and ``leader`` adds in the same way."""
        sums, shared = self._notes[leader].accumulation.sums, self.shared_weights
        keeps = [leaf for leaf in leader.plan.leaves if leaf in self.gradients.keeps]

        def only_adds(step: Step) -> bool:
            others = [(name, value) for name, value in step.plan.writes.items() if name not in sums]
            return (
                self._notes[step].accumulation == (sums, True)
                and all(name not in shared and leader.plan.writes.get(name) is value for name, value in others)
                and self._differing_input(step, leader) is None
            )

        return (
            bool(sums)
            and not leader.awaits_others()
            and all(map(only_adds, steps))
            and all(step.known.get(keep) for step in (*steps[1:], leader) for keep in keeps)
        )

    def _check_parallel(self, steps: Sequence[Step]) -> None:
        for step in steps[:-1]:
            if step.plan.writes != steps[-1].plan.writes:
                new = next((node for node in steps[-1].plan.nodes if node not in {*step.plan.nodes}), None)
                raise refusal(
                    "The replicas make each update together, but `training_step` does not do the same for their"
                    f" batches. Decide by `self.global_step`, which they share, not by `batch_idx`. {_ONE_REPLICA}",
                    None if new is None else new.line,
                )
            differing = self._differing_input(step, steps[-1])
            if differing is not None:
                raise refusal(
                    f"The update takes a value that differs between replicas, which would drift apart. {_ONE_REPLICA}",
                    differing.line,
                )

    def _next_row(self, steps: Sequence[Step], takes_part: bool) -> Sequence[Step]:
        """``takes_part`` tells whether a row of parallel steps may be left short."""
        if self._are_steps_parallel:
            if not (takes_part or self._notes[steps[-1]].ends_update):
                return []
            self._check_parallel(steps)
            return steps
        count = 1
        while count < len(steps) and self._may_share_row(steps[:count], steps[count]):
            count += 1
        return steps[:count]

    def _seats(self, row: Sequence[Step]) -> List[Seat]:
        leader, gradients = row[-1], self.gradients
        plan = leader.plan
        if self.geometry.replicas > 1:
            self._before_exchange(plan)
        if any(step.plan.wanted != plan.wanted for step in row):
            plan = self._plan(None, plan.writes, [*dict.fromkeys(v for step in row for v in step.plan.wanted)], leader)
        keeps = {leaf: row[0].known[leaf] for leaf in plan.leaves if leaf in gradients.keeps} if row[1:] else {}
        others = {leaf: step.leaf(leaf) for step in row for leaf in step.plan.leaves if leaf not in leader.plan.leaves}
        seats = [
            Seat(plan, step, leader, {**{k: v for k, v in others.items() if k not in step.plan.leaves}, **keeps}, False)
            for step in row
        ]
        spare = Seat(plan, leader, leader, {**others, **keeps, gradients.share: 0.0}, True)
        return [*seats, *[spare] * (self.geometry.input_groups - len(row))]

    def _next_rows(self, takes_part: bool) -> List[Sequence[Step]]:
        """As many as one call can take."""
        rows: List[Sequence[Step]] = []
        start, most = self._done, self.geometry.device_iterations * self.geometry.accumulation
        while start < len(self.waiting) and len(rows) < most:
            steps = self.waiting[start : start + self.geometry.input_groups]
            if rows and any(step.awaits_others() for step in steps):
                break
            row = self._next_row(steps, takes_part)
            if not row:
                break
            rows.append(row)
            start += len(row)
        return rows

    def _program_of(self, rows: List[Sequence[Step]]) -> Tuple[Any, List[Seat]]:
        """No program if none is needed, or the steps have got new plans."""
        seats = [seat for row in rows for seat in self._seats(row)]
        passing: Set[Plan] = {row[-1].plan for row in rows if self._notes[row[-1]].creates_state}
        self._whole_cache.expect_once(passing)
        return self._program_for(seats), seats

    def _run_rows(self, takes_part: bool) -> None:
        with plain_torch(), shadowed(self, is_calling=True):
            for rows in iter(lambda: self._next_rows(takes_part), []):
                done = self._done + sum(map(len, rows))
                if any(step.plan.writes or step.plan.outputs for row in rows for step in row):
                    program, seats = self._program_of(rows)
                    if program is None:
                        continue
                    self._in_flight = self.device.training_calls, done
                    self._call(program, seats)
                self._done, self._trial = done, None

    @uninterrupted
    def settle(self) -> None:
        """Runs the waiting steps, but for those whose replicas are yet to get their batches."""
        self._run_rows(takes_part=False)

    @uninterrupted
    def train(self, is_last: bool = False) -> None:
        self._run_rows(takes_part=True)

    run = train

    def deliver(self) -> None:
        self._done, self._in_flight = 0, None
        self._notes.clear()
        super().deliver()

    def abandon(self) -> None:
        """The run ends with steps that the device has not made."""
        if self._in_flight is not None and self._in_flight[0] != self.device.training_calls:
            self._done = max(self._done, self._in_flight[1])
        done = {*self.waiting[: self._done]}
        for step in reversed(list(self._notes)):
            if step not in done:
                self._notes[step].undo()
                del self._notes[step]
        del self.waiting[self._done :]

    def compile(self) -> None:
        """Compiles a call of the waiting steps, and runs nothing."""
        while self.waiting and self._program_of(self._next_rows(True))[0] is None:
            pass
        self.abandon()
        self.waiting = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.settle()
        yield
