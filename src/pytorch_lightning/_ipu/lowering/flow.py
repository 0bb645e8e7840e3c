"""Given an IPU for each weight, finds a stage for each term: the work goes to the weights, as early as it can."""

from bisect import bisect_left
from collections import defaultdict
from typing import Collection, Dict, List, Optional, Sequence, Set

from ..tape.derivatives import Derivative
from ..tape.graph import Node
from .lower import Lowered
from .stages import Schedule, Stage, Store, stage_on
from .terms import Term

#: What these make of one weight stands for that weight.
_PREPARING = {"cast", "cat", "copy", "detach", "expand", "permute", "reshape", "same", "slice", "where"}


def terms_of(variants: Sequence[Lowered]) -> List[Term]:
    """Returns all that the variants compute, each after its operands."""
    found = {term for variant in variants for term in variant.terms() if term.place is not None}
    return sorted(found, key=lambda term: term.order)


def owner_of(name: str) -> str:
    """Returns the module's weight to which a whole step's gradient or state belongs. Any other owns itself."""
    kind, _, rest = name.partition(".")
    if kind == "_state":
        return rest.partition(".")[2].rpartition("/")[0].replace("/", ".")
    return rest.replace("/", ".") if kind == "_gradients" else name


class Flow:
    """Finds the stage of each term, given the *homes*, which are the IPUs of the weights.

    Stage ``i`` is on IPU ``i`` at first. Further stages are added where the work has to go back to a weight.
    """

    def __init__(self, terms: List[Term], homes: Dict[str, int], is_whole_step: bool) -> None:
        self.homes, self._is_whole_step = dict(homes), is_whole_step
        self.ipus = list(range(max(homes.values(), default=0) + 1))  #: of the stages
        self.stages: Dict[Term, int] = {}
        self.anchored: Set[Term] = set()  #: the terms that are computed from weights, and do not stand for one
        self._stages_on = {ipu: [ipu] for ipu in self.ipus}
        self._weights: Dict[Term, Term] = {}  # for each term that stands for a weight, that weight
        self._used: Set[str] = set()  # the weights whose homes are final
        self._calls: Dict[Optional[Node], int] = {}  # the IPU of each call on the tape
        for term in terms:
            self._visit(term)
        self._place_the_rest(terms)

    def ipu_of(self, term: Term) -> int:
        return self.ipus[self.stages[term]]

    def _visit(self, term: Term) -> None:
        """Places a term that follows from a weight. Any other is left for :meth:`_place_the_rest`."""
        weights = {each if each.op == "weight" else self._weights.get(each): None for each in term.operands}
        used = [each for each in weights if each is not None]
        activations = [each for each in term.operands if each in self.anchored]
        if not activations and len(used) == 1 and term.op in _PREPARING:
            self._weights[term] = used[0]
        elif used or activations:
            earliest = max((self.stages[each] for each in activations), default=0)
            ipu = self._with_weights(used, activations, earliest) if used else self._without_weights(term, activations)
            self.stages[term], self._calls[term.call] = self._stage_on(ipu, earliest), ipu
            self.anchored.add(term)

    def _with_weights(self, weights: List[Term], activations: List[Term], earliest: int) -> int:
        """Returns the IPU for a term that uses these weights, which is usually the home of the largest.

        Weights that are used for the first time move there.
        """
        largest, here = max(weights, key=lambda each: each.size), self.ipus[earliest]
        name = owner_of(largest.args[0])
        ipu = self.homes.setdefault(name, here)
        if self._stages_on[ipu][-1] < earliest and self._is_not_worth_a_stage(largest, name, activations):
            ipu = here
        for each in {owner_of(weight.args[0]) for weight in weights} - self._used:
            self.homes[each] = ipu
            self._used.add(each)
        return ipu

    def _is_not_worth_a_stage(self, weight: Term, name: str, activations: List[Term]) -> bool:
        """Tells whether the weight had better come to the work than the work go back to the weight."""
        if name not in self._used:  # such as the bias of a tied head, which can just as well live there
            return len(weight.shape) < 2
        is_small = weight.size < max(each.size for each in activations)
        return not self._is_whole_step and (is_small or len(self.ipus) >= 2 * len(self._stages_on))

    def _without_weights(self, term: Term, activations: List[Term]) -> int:
        """Returns the IPU for a term that uses only activations, which is usually that of the latest."""
        if self._is_whole_step and isinstance(term.call, Derivative) and term.call.of in self._calls:
            return self._calls[term.call.of]
        # A whole step sends a number, such as the factor of clipping, to the tensors that it scales.
        large = [each for each in activations if each.size > 1 and self._is_whole_step]
        return self.ipus[max(self.stages[each] for each in large or activations)]

    def _stage_on(self, ipu: int, earliest: int) -> int:
        """Returns the IPU's first stage from ``earliest`` on, and adds one if it has none."""
        stages = self._stages_on[ipu]
        if stages[-1] < earliest:
            stages.append(len(self.ipus))
            self.ipus.append(ipu)
        return stages[bisect_left(stages, earliest)]

    def _place_the_rest(self, terms: List[Term]) -> None:
        """Puts masks, random numbers and views of weights into the stage that first needs them."""
        needed: Dict[Term, int] = {}
        for term in reversed(terms):
            if term not in self.anchored:
                weight = self._weights.get(term)
                home = 0 if weight is None else self.homes.get(owner_of(weight.args[0]), 0)
                self.stages[term] = needed.get(term, home)
            for operand in term.operands:
                needed[operand] = min(needed.get(operand, len(self.ipus)), self.stages[term])


def by_flow(variants: Sequence[Lowered], terms: List[Term], flow: Flow, checkpoints: Collection[Term] = ()) -> Schedule:
    """Returns the flow's stages, without the empty ones. PopTorch wants the IPUs numbered from 0 with no gap."""
    members: Dict[int, List[Term]] = defaultdict(list)
    for term in terms:
        members[flow.stages[term]].append(term)
    numbers = {ipu: number for number, ipu in enumerate(sorted({flow.ipus[stage] for stage in members}))}
    schedule = Schedule([Stage(None, [])], recomputes=any(variant.loss is not None for variant in variants))
    for stage in sorted(members):
        if numbers[flow.ipus[stage]] != schedule.stages[-1].ipu:
            schedule.stages.append(stage_on(numbers[flow.ipus[stage]]))
        schedule.stages[-1].terms.extend(members[stage])
    homes = schedule.homes()
    uses = [(schedule.stages[number].ipu, weight) for number, weight in schedule.uses()]
    schedule.passed_on = {weight.args[0] for ipu, weight in uses if ipu != homes[weight.args[0]]}
    _add_stores(schedule, variants, homes)
    if schedule.recomputes:
        statistics = set().union(*(variant.statistics for variant in variants))
        schedule.frozen = {weight.args[0] for _, weight in uses if not weight.has_gradient} - statistics
        schedule.checkpoints = set(checkpoints)
    return schedule


def _add_stores(schedule: Schedule, variants: Sequence[Lowered], homes: Dict[str, int]) -> None:
    """Has each weight written in a stage on its own IPU. On another, PopART would change a copy."""
    stages = schedule.stages
    numbers = {term: number for number, stage in enumerate(stages) for term in stage.terms}
    for count, variant in enumerate(variants):
        for name, term in variant.stores.items():
            made_in = stages[numbers[term]]
            home = homes.setdefault(name, made_in.ipu)
            stage = next((each for each in stages[numbers[term] :] if each.ipu == home), None)
            if stage is None:
                stage = stage_on(home)
                stages.append(stage)
            if stage is not made_in:
                term = Term("same", [term], term.shape, term.dtype, term.place, term.line)
                stage.terms.append(term)
            schedule.stores.setdefault(term, []).append(Store(name, count))
