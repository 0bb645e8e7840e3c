"""Packs training steps that make the update themselves. Their program has no optimizer: it changes buffers.

Each iteration of the program takes one row: a step for each replica, or one step that all replicas repeat.
"""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from ..base.errors import refusal
from ..base.interrupts import uninterrupted
from ..base.options import Geometry
from ..base.tensors import is_same
from ..device.program import Program
from ..device.weights import Weights
from ..device.whole_step_cache import WholeStepCache
from ..tape.derivatives import SumOfReplicas
from ..tape.graph import Call, Kind, Node, Value, ancestors
from ..tape.plan import Plan
from ..tape.step import Step
from ..update.gradients import Accumulation, Gradients
from ..update.host_state import HostState
from .caller import Caller
from .crossings import fill_crossings, leaf_or_blank, weights_before_tail

ONE_REPLICA = "Use one replica with a larger batch."


class Notes(NamedTuple):
    """What the packing has to know of a step, besides its plan."""

    accumulation: Accumulation
    creates_state: bool
    host_states: List[HostState]  #: of the optimizers before the step, in case the device never makes its update


def are_equal(first: Any, second: Any) -> bool:
    """Compares two inputs or two numbers."""
    return first is second or (is_same(first, second) if isinstance(first, Tensor) else first == second)


class ReplicaSlot:
    """One replica's place in a row. It runs the row's plan, with the inputs of its own step."""

    def __init__(self, plan: Plan, step: Step, leader: Step, numbers: Dict[Value, float], is_spare: bool) -> None:
        self.plan, self._step, self._leader, self._numbers = plan, step, leader, numbers
        self.known, self.halved, self.batch = {} if is_spare else step.known, step.halved, step.batch

    def leaf(self, value: Value) -> Any:
        if value in self._numbers:
            return self._numbers[value]
        step = self._step if value in self._step.plan.leaves else self._leader
        return leaf_or_blank(step, value) if step.crossings else step.leaf(value)


class _SharedWeights:
    """Those that are the same in all replicas: parameters, gradients and optimizer state."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __contains__(self, name: Any) -> bool:
        return name in self._weights.added or isinstance(self._weights.tensors.get(name), nn.Parameter)


class RowPacking:
    """It takes over from the native packing, in the middle of a step if need be.

    With ``are_steps_parallel``, as in manual optimization, the steps of a row each make the same update, from the mean
    of their gradients. Otherwise only the last makes one, and a row is merely a faster way to take them in turn.
    """

    trains, is_native = True, False

    def __init__(
        self,
        caller: Caller,
        cache: WholeStepCache,
        gradients: Gradients,
        geometry: Geometry,
        keeps_buffers: bool,
        is_manual: bool,
    ) -> None:
        """``geometry`` is that of the training options. The program has an iteration for each of their rows."""
        self._caller, self._backlog, self._cache = caller, caller.backlog, cache
        self.gradients, self.geometry, self.keeps_buffers = gradients, geometry, keeps_buffers
        self.are_steps_parallel = is_manual and geometry.input_groups > 1
        self.shared_weights = _SharedWeights(caller.weights)
        self._notes: WeakKeyDictionary[Step, Notes] = WeakKeyDictionary()
        self._keeps: WeakKeyDictionary[Plan, List[Value]] = WeakKeyDictionary()
        self._local: WeakKeyDictionary[Plan, Dict[Value, None]] = WeakKeyDictionary()

    def note(self, step: Step, notes: Notes) -> None:
        self._notes[step] = notes

    def rewrite(self, step: Step, accumulation: Accumulation) -> None:
        """Gives a waiting step, whose loss was meant for PopART, the job of adding to the gradients."""
        writes = {**step.plan.writes, **accumulation.sums}
        step.plan = self._caller.plans.get(None, writes, step.plan.wanted, step)
        self.note(step, Notes(accumulation, False, []))

    # Rows

    def _before_exchange(self, plan: Plan) -> Dict[Value, None]:
        """What the update takes from the replica itself, past the sum of the gradients."""
        if plan not in self._local:
            shared = self.shared_weights
            roots = [value for name, value in plan.writes.items() if name in shared]
            nodes = ancestors(roots, lambda value: isinstance(value.node, SumOfReplicas))
            for node in nodes:
                if isinstance(node, Call) and node.is_random:
                    raise refusal(
                        f"The update itself depends on dropout, which differs in each replica. {ONE_REPLICA}",
                        node.line,
                    )
            leaves = (node.results[0] for node in nodes if node.kind in (Kind.INPUT, Kind.NUMBER))
            self._local[plan] = dict.fromkeys(leaf for leaf in leaves if leaf not in self.gradients.keeps)
        return self._local[plan]

    def _differing_input(self, step: Step, leader: Step) -> Optional[Node]:
        own = filter(step.plan.leaves.__contains__, self._before_exchange(leader.plan))
        return next((leaf.node for leaf in own if not are_equal(step.leaf(leaf), leader.leaf(leaf))), None)

    def _may_share_row(self, steps: Sequence[Step], leader: Step) -> bool:
        """Whether ``steps`` only add to the gradients, and ``leader`` adds in the same way."""
        sums, keeps = self._notes[leader].accumulation.sums, self._keeps_of(leader.plan)

        def only_adds(step: Step) -> bool:
            if self._notes[step].accumulation != (sums, True):
                return False
            others = [(name, step.plan.writes[name]) for name in step.plan.writes.keys() - sums.keys()]
            return all(
                name not in self.shared_weights and leader.plan.writes.get(name) is value for name, value in others
            ) and (self._differing_input(step, leader) is None)

        return (
            bool(sums)
            and not leader.awaits_others()
            and all(map(only_adds, steps))
            and all(all(map(step.known.get, keeps)) for step in (*steps[1:], leader))
        )

    def _keeps_of(self, plan: Plan) -> List[Value]:
        """Returns the plan's numbers that tell whether it adds to a gradient or replaces it."""
        if plan not in self._keeps:
            self._keeps[plan] = [leaf for leaf in plan.leaves if leaf in self.gradients.keeps]
        return self._keeps[plan]

    def _check_parallel(self, steps: Sequence[Step]) -> None:
        for step in steps[:-1]:
            if step.plan.writes != steps[-1].plan.writes:
                new = next((node for node in steps[-1].plan.nodes if node not in {*step.plan.nodes}), None)
                raise refusal(
                    "The replicas make each update together, but `training_step` does not do the same for their"
                    f" batches. Decide by `self.global_step`, which they share, not by `batch_idx`. {ONE_REPLICA}",
                    None if new is None else new.line,
                )
            differing = self._differing_input(step, steps[-1])
            if differing is not None:
                raise refusal(
                    f"The update takes a value that differs between replicas, which would drift apart. {ONE_REPLICA}",
                    differing.line,
                )

    def _next_row(self, steps: Sequence[Step], takes_part: bool) -> Sequence[Step]:
        """``takes_part`` tells whether a row of parallel steps may be left short."""
        if self.are_steps_parallel:
            if not (takes_part or steps[-1].ends_update):
                return []
            self._check_parallel(steps)
            return steps
        count = 1
        while count < len(steps) and self._may_share_row(steps[:count], steps[count]):
            count += 1
        return steps[:count]

    def _seats(self, row: Sequence[Step]) -> List[ReplicaSlot]:
        leader, gradients = row[-1], self.gradients
        plan = leader.plan
        if self.geometry.replicas > 1:
            self._before_exchange(plan)
        if any(step.plan.wanted != plan.wanted for step in row):
            plan = self._caller.plans.get(
                None, plan.writes, [*dict.fromkeys(v for step in row for v in step.plan.wanted)], leader
            )
        keeps = {leaf: row[0].known[leaf] for leaf in self._keeps_of(plan)} if row[1:] else {}
        others = {leaf: step.leaf(leaf) for step in row for leaf in step.plan.leaves.keys() - leader.plan.leaves.keys()}
        seats = [
            ReplicaSlot(
                plan, step, leader, {**{k: v for k, v in others.items() if k not in step.plan.leaves}, **keeps}, False
            )
            for step in row
        ]
        spare = ReplicaSlot(plan, leader, leader, {**others, **keeps, gradients.share: 0.0}, True)
        return [*seats, *[spare] * (self.geometry.input_groups - len(row))]

    def _next_rows(self, takes_part: bool) -> List[Sequence[Step]]:
        """As many as one call can take."""
        rows: List[Sequence[Step]] = []
        start, most = self._backlog.done, self.geometry.device_iterations * self.geometry.accumulation
        while start < len(self._backlog.steps) and len(rows) < most:
            steps = self._backlog.steps[start : start + self.geometry.input_groups]
            if rows and any(step.awaits_others() or self._tail_awaits(step, rows) for step in steps):
                break
            row = self._next_row(steps, takes_part)
            if not row:
                break
            rows.append(row)
            start += len(row)
        return rows

    @staticmethod
    def _tail_awaits(step: Step, rows: List[Sequence[Step]]) -> bool:
        """In a call that changes nothing, it would miss what these rows write to the weights that it needs."""
        needed = weights_before_tail(step) if step.crossings else set()
        return bool(needed) and any(not needed.isdisjoint(row[-1].plan.writes) for row in rows)

    def _fill_crossings(self, rows: List[Sequence[Step]], seats: List[ReplicaSlot], program: Program) -> None:
        size = self.geometry.input_groups
        places = ((count * size + place, step) for count, row in enumerate(rows) for place, step in enumerate(row))
        fill_crossings(self._caller, program, seats, {place: step for place, step in places if step.crossings})

    def _superseded(self) -> List[Any]:
        """Returns the variants that have been compiled for shapes which a tail takes now."""
        variants = (each for program in self._cache.programs for each in program.code.variants)
        return [each for each in variants if any(getattr(node, "is_superseded", 0) for node in ancestors(each.roots()))]

    def _seats_and_program(self, rows: List[Sequence[Step]]) -> Tuple[List[ReplicaSlot], Optional[Program]]:
        """There is no program if the steps have got new plans."""
        seats = [seat for row in rows for seat in self._seats(row)]
        passing: Set[Plan] = {row[-1].plan for row in rows if self._notes[row[-1]].creates_state}
        self._cache.expect_once(passing)
        if any(row[-1].crossings for row in rows) and self._cache.find(seats) is None:
            self._cache.expect_once(self._superseded())
        return seats, self._caller.program_for(seats)

    def _run_rows(self, takes_part: bool) -> None:
        backlog = self._backlog
        with self._caller.calling():
            for rows in iter(lambda: self._next_rows(takes_part), []):
                count = sum(map(len, rows))
                done = backlog.done + count
                if any(step.plan.writes or step.plan.outputs for row in rows for step in row):
                    seats, program = self._seats_and_program(rows)
                    if program is None:
                        continue
                    self._fill_crossings(rows, seats, program)
                    backlog.expect(count)
                    self._caller.call(program, seats)
                backlog.advance_to(done)

    @uninterrupted
    def settle(self) -> None:
        self._run_rows(takes_part=False)

    @uninterrupted
    def flush(self, is_last: bool) -> None:
        self._run_rows(takes_part=True)

    def compile(self) -> None:
        while self._backlog.pending and self._seats_and_program(self._next_rows(True))[1] is None:
            pass

    def abandon(self) -> None:
        done = {*self._backlog.steps[: self._backlog.done]}
        for step in reversed([*self._backlog.steps, *self._backlog.failed]):
            if step not in done and step in self._notes:
                for state in reversed(self._notes[step].host_states):
                    state.restore()
                del self._notes[step]

    def before_edit(self, names: List[str]) -> None:
        self.settle()
        used = {node.name for step in self._backlog.pending for node in step.plan.nodes}
        for name in sorted(used.intersection(names)):
            raise refusal(
                f"A hook changes `{name}` between two batches that the replicas take at the same time. Change it only"
                f" after the last of them, when `batch_idx + 1` is a multiple of {self.geometry.input_groups}."
            )

    def written_buffers(self) -> Dict[str, Tensor]:
        """All steps have been settled, but for those that the replicas take at the same time."""
        return {}

    def written_buffer(self, step: Step, name: str) -> Optional[Tensor]:
        return None
