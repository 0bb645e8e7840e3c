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
from ..device.code import Variant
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


class StepNotes(NamedTuple):
    """What the packing has to know of a step, besides its plan."""

    accumulation: Accumulation
    creates_state: bool  #: whether it is the update that creates an optimizer's state
    host_states: List[HostState]  #: of the optimizers before the step, in case the device never makes its update


class _Comparison(NamedTuple):
    """How the plan of a step relates to the plan of its row's leader."""

    unshared: Set[str]  #: the weights that it writes and that the replicas share, or that the leader writes otherwise
    common: List[Value]  #: its inputs and numbers that must equal the leader's


def are_equal(first: Any, second: Any) -> bool:
    """Compares two inputs or two numbers."""
    return first is second or (is_same(first, second) if isinstance(first, Tensor) else first == second)


class ReplicaSlot:
    """One replica's place in a row. It runs the row's plan, with the inputs of its own step.

    The *leader* is the row's last step, and gives the inputs that the own step lacks. ``numbers`` override both. A
    spare slot repeats the leader, and its outputs are dropped.
    """

    def __init__(self, plan: Plan, step: Step, leader: Step, numbers: Dict[Value, float], is_spare: bool) -> None:
        self.plan, self._step, self._leader, self._numbers = plan, step, leader, numbers
        self.known = {} if is_spare else step.known
        self.halved, self.batch = step.halved, step.batch

    def leaf(self, value: Value) -> Any:
        if value in self._numbers:
            return self._numbers[value]
        step = self._step if value in self._step.plan.leaves else self._leader
        return leaf_or_blank(step, value) if step.crossings else step.leaf(value)


class _SharedWeights:
    """The names of the weights that are the same in all replicas: parameters, gradients and optimizer state."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def __contains__(self, name: Any) -> bool:
        return name in self._weights.added or isinstance(self._weights.tensors.get(name), nn.Parameter)


class RowPacking:
    """Packs whole steps into rows, and rows into calls.

    It takes over from the native packing, in the middle of a step if need be. With ``are_steps_parallel``, as in manual
    optimization, the steps of a row each make the same update, from the mean of their gradients. Otherwise only the
    last, the row's *leader*, makes one, and a row is merely a faster way to take them in turn.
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
        """Takes the ``geometry`` of the training options. The program has an iteration for each of their rows."""
        self._caller, self._backlog, self._cache = caller, caller.backlog, cache
        self.gradients, self.geometry, self.keeps_buffers = gradients, geometry, keeps_buffers
        self.are_steps_parallel = is_manual and geometry.input_groups > 1
        self.shared_weights = _SharedWeights(caller.weights)
        self._notes: WeakKeyDictionary[Step, StepNotes] = WeakKeyDictionary()
        self._keeps: WeakKeyDictionary[Plan, List[Value]] = WeakKeyDictionary()  # remembers `_keeps_of`
        self._local: WeakKeyDictionary[Plan, Dict[Value, None]] = WeakKeyDictionary()  # remembers `_before_exchange`
        self._comparisons: WeakKeyDictionary[Plan, Any] = WeakKeyDictionary()  # remembers `_compare`

    def note(self, step: Step, notes: StepNotes) -> None:
        self._notes[step] = notes

    def rewrite(self, step: Step, accumulation: Accumulation) -> None:
        """Gives a waiting step, whose loss was meant for PopART, the job of adding to the gradients."""
        writes = {**step.plan.writes, **accumulation.sums}
        step.plan = self._caller.plans.get(None, writes, step.plan.wanted, step)
        self.note(step, StepNotes(accumulation, False, []))

    # Rows

    def _before_exchange(self, plan: Plan) -> Dict[Value, None]:
        """Returns the inputs and numbers that reach the shared weights other than through the sum of the gradients.

        They must be equal in all replicas, so dropout on that way is refused.
        """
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

    def _compare(self, plan: Plan, leading: Plan) -> _Comparison:
        """Returns what follows for a step with ``plan`` from sharing a row with a leader that has ``leading``."""
        if leading not in self._comparisons:
            self._comparisons[leading] = WeakKeyDictionary()
        known = self._comparisons[leading]
        if plan not in known:
            shared = self.shared_weights
            unshared = {
                name for name, value in plan.writes.items() if name in shared or leading.writes.get(name) is not value
            }
            common = [leaf for leaf in self._before_exchange(leading) if leaf in plan.leaves]
            known[plan] = _Comparison(unshared, common)
        return known[plan]

    def _differing_input(self, step: Step, leader: Step) -> Optional[Node]:
        """Returns an input or a number of the update in which the step differs from the leader, or ``None``."""
        common = self._compare(step.plan, leader.plan).common
        return next((leaf.node for leaf in common if not are_equal(step.leaf(leaf), leader.leaf(leaf))), None)

    def _may_share_row(self, steps: Sequence[Step], leader: Step) -> bool:
        """Tells whether ``steps`` only add to the gradients, and ``leader`` adds in the same way."""
        sums, keeps = self._notes[leader].accumulation.sums, self._keeps_of(leader.plan)

        def only_adds(step: Step) -> bool:
            return (
                self._notes[step].accumulation == (sums, True)
                and self._compare(step.plan, leader.plan).unshared <= sums.keys()
                and self._differing_input(step, leader) is None
            )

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
        """Refuses parallel steps that would not make the same update."""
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

    def _next_row(self, steps: Sequence[Step], allows_short_rows: bool) -> Sequence[Step]:
        """Returns as many of these steps as can share a row. Parallel steps may have to wait, which gives none."""
        if self.are_steps_parallel:
            if not (allows_short_rows or steps[-1].ends_update):
                return []
            self._check_parallel(steps)
            return steps
        count = 1
        while count < len(steps) and self._may_share_row(steps[:count], steps[count]):
            count += 1
        return steps[:count]

    def _slots_of(self, row: Sequence[Step]) -> List[ReplicaSlot]:
        """Returns a slot for each replica. All have the leader's plan, with the outputs that any of the steps wants."""
        leader = row[-1]
        plan = leader.plan
        if self.geometry.replicas > 1:
            self._before_exchange(plan)  # for its refusal
        if any(step.plan.wanted != plan.wanted for step in row):
            wanted = dict.fromkeys(value for step in row for value in step.plan.wanted)
            plan = self._caller.plans.get(None, plan.writes, list(wanted), leader)
        # The row adds to the gradients, or replaces them, as its first step would.
        keeps = {leaf: row[0].known[leaf] for leaf in self._keeps_of(plan)} if len(row) > 1 else {}
        unlike = [step for step in row if step.plan is not leader.plan]
        others = {
            leaf: step.leaf(leaf) for step in unlike for leaf in step.plan.leaves if leaf not in leader.plan.leaves
        }
        slots = []
        for step in row:
            borrowed = {leaf: each for leaf, each in others.items() if leaf not in step.plan.leaves}
            slots.append(ReplicaSlot(plan, step, leader, {**borrowed, **keeps}, is_spare=False))
        spare = ReplicaSlot(plan, leader, leader, {**others, **keeps, self.gradients.share: 0.0}, is_spare=True)
        return slots + [spare] * (self.geometry.input_groups - len(row))

    def _next_rows(self, allows_short_rows: bool) -> List[Sequence[Step]]:
        """Returns the rows of pending steps that the next call can take."""
        rows: List[Sequence[Step]] = []
        start, most = self._backlog.done, self.geometry.device_iterations * self.geometry.accumulation
        while start < len(self._backlog.steps) and len(rows) < most:
            steps = self._backlog.steps[start : start + self.geometry.input_groups]
            if rows and any(step.awaits_others() or self._tail_awaits(step, rows) for step in steps):
                break
            row = self._next_row(steps, allows_short_rows)
            if not row:
                break
            rows.append(row)
            start += len(row)
        return rows

    @staticmethod
    def _tail_awaits(step: Step, rows: List[Sequence[Step]]) -> bool:
        """Tells whether the step's tail needs a weight that these rows write.

        A tail gets its inputs from a call that changes nothing, so it would miss those writes.
        """
        needed = weights_before_tail(step) if step.crossings else set()
        return bool(needed) and any(not needed.isdisjoint(row[-1].plan.writes) for row in rows)

    def _fill_crossings(self, rows: List[Sequence[Step]], slots: List[ReplicaSlot], program: Program) -> None:
        size = self.geometry.input_groups
        places = ((count * size + place, step) for count, row in enumerate(rows) for place, step in enumerate(row))
        fill_crossings(self._caller, program, slots, {place: step for place, step in places if step.crossings})

    def _superseded(self) -> List[Variant]:
        """Returns the variants that have been compiled for shapes which a tail takes now."""
        variants = (each for program in self._cache.programs for each in program.code.variants)
        return [each for each in variants if any(getattr(node, "is_superseded", 0) for node in ancestors(each.roots()))]

    def _slots_and_program(self, rows: List[Sequence[Step]]) -> Tuple[List[ReplicaSlot], Optional[Program]]:
        """Returns the slots of these rows, and their program, which is ``None`` if the steps have got new plans."""
        slots = [slot for row in rows for slot in self._slots_of(row)]
        transient: Set[Plan] = {row[-1].plan for row in rows if self._notes[row[-1]].creates_state}
        self._cache.expect_once(transient)
        if any(row[-1].crossings for row in rows) and self._cache.find(slots) is None:
            self._cache.expect_once(self._superseded())
        return slots, self._caller.program_for(slots)

    def _run_rows(self, allows_short_rows: bool) -> None:
        """Makes calls until no pending step is left that can run."""
        backlog = self._backlog
        with self._caller.calling():
            while rows := self._next_rows(allows_short_rows):
                count = sum(map(len, rows))
                done = backlog.done + count
                if any(step.plan.writes or step.plan.outputs for row in rows for step in row):
                    slots, program = self._slots_and_program(rows)
                    if program is None:
                        continue
                    self._fill_crossings(rows, slots, program)
                    backlog.expect(count)
                    self._caller.call(program, slots)
                backlog.advance_to(done)

    @uninterrupted
    def settle(self) -> None:
        self._run_rows(allows_short_rows=False)

    @uninterrupted
    def flush(self, is_last: bool) -> None:
        self._run_rows(allows_short_rows=True)

    def compile(self) -> None:
        program = None
        while self._backlog.pending and program is None:
            _, program = self._slots_and_program(self._next_rows(allows_short_rows=True))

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
        name = min(used.intersection(names), default=None)
        if name is not None:
            raise refusal(
                f"A hook changes `{name}` between two batches that the replicas take at the same time. Change it only"
                f" after the last of them, when `batch_idx + 1` is a multiple of {self.geometry.input_groups}."
            )

    def written_buffers(self) -> Dict[str, Tensor]:
        """Returns none, since all steps have been settled, but for those that the replicas take at the same time."""
        return {}

    def written_buffer(self, step: Step, name: str) -> Optional[Tensor]:
        return None
