"""Runs the Python of torch's own optimizers for one weight in place of all that it treats alike.

These optimizers update each weight by itself, with numbers that follow from its group and its count of steps alone. So
of the weights that agree in those, one leads: the optimizer runs for it. Each follower gets the nodes that the
optimizer has made for it in an earlier step, with the leader's numbers.
"""

from contextlib import contextmanager
from typing import Any, Callable, Dict, Hashable, Iterator, List, NamedTuple, Optional, Set, Tuple

from torch import Tensor, optim

from ..base.calls import substitute
from ..base.modes import plain_torch
from ..base.private import has_step_hooks
from ..tape.graph import Call, Kind, Node, Operand, Value
from ..tape.recorder import Recorder
from .gradients import Gradients, WeightStore

_WEIGHT_BY_WEIGHT = (
    optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.RAdam, optim.RMSprop, optim.SGD,
)  # fmt: skip
_Values = Tuple[Value, ...]


class _Member(NamedTuple):
    """One weight with a gradient, as the optimizer finds it."""

    tensors: List[Tensor]  #: the weight, its gradient, and its state on the device
    values: _Values  #: of those tensors
    state: Dict[str, Any]
    team: Hashable  #: is equal for the weights that the optimizer treats alike


class _Formula(NamedTuple):
    """The nodes that lead from a member's values to its new ones."""

    outline: int  #: is equal for formulas that make the same calls on their own operands
    results: _Values
    numbers: List[Value]
    occurrences: Dict[int, int]  #: for each node, the identity of its list of equal nodes and its place in that list


def has_followers(optimizer: Any, step: Any) -> bool:
    """Tells whether ``step`` runs none but torch's own code, so that nobody can see which weights it gets."""
    if type(optimizer) not in _WEIGHT_BY_WEIGHT or has_step_hooks(optimizer):
        return False
    while step is not None:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            return False
        step = getattr(step, "__wrapped__", None)
    return not any(group.get("differentiable") for group in optimizer.param_groups)


class Followers:
    """Remembers the formulas of one stage's weights. Call its methods with the recorder paused."""

    def __init__(self, weights: WeightStore, recorder: Recorder, gradients: Gradients) -> None:
        self._weights, self._recorder, self._tracker, self._gradients = weights, recorder, recorder.tracker, gradients
        self._formulas: Dict[_Values, Dict[_Values, Optional[_Formula]]] = {}  # by the old values, then by the new
        self._outlines: Dict[Hashable, int] = {}
        self._nodes: Any = None  # the graph's, for which the formulas hold
        self._places: Dict[int, Tuple[int, int]] = {}  # of the nodes in the graph's lists

    @contextmanager
    def left_out(self, optimizer: Any) -> Iterator[None]:
        """Within it the optimizer has only the leaders. The followers get their update at its end."""
        if self._nodes is not self._tracker.graph.nodes:  # it has been pruned
            self._nodes, self._formulas, self._places = self._tracker.graph.nodes, {}, {}
        with plain_torch():
            members = self._members(optimizer)
        leaders: Dict[Hashable, _Member] = {}
        followers: List[_Member] = []
        others: List[_Member] = []
        for member in members:
            is_follower = leaders.setdefault(member.team, member) is not member and member.values in self._formulas
            (followers if is_follower else others).append(member)
        hidden = _weights_of(followers)
        with _choosing(optimizer, lambda weight: id(weight) not in hidden):
            yield
        formulas = {id(member): self._learn(member) for member in others}
        with plain_torch():
            lost = [each for each in followers if not self._follow(each, leaders[each.team], formulas)]
        if lost:
            shown = _weights_of(lost)
            with _choosing(optimizer, lambda weight: id(weight) in shown), self._recorder.resumed():
                type(optimizer).step(optimizer)
            for member in lost:
                self._learn(member)

    def _members(self, optimizer: Any) -> List[_Member]:
        """Leaves out the weights that have more than a count of steps on the host."""
        tracker, members = self._tracker, []
        for number, group in enumerate(optimizer.param_groups):
            for weight in group["params"]:
                name = self._weights.names.get(id(weight))
                gradient = None if name is None else self._gradients.get(name)
                state = optimizer.state.get(weight, {})
                held = [item for key, item in state.items() if key != "step" and item is not None]
                if gradient is not None and all(map(tracker.is_weight, held)):
                    tensors = [weight, gradient, *held]
                    team = number, weight.dtype, len(held), *state, float(state.get("step", 0))
                    members.append(_Member(tensors, tuple(map(tracker.value, tensors)), state, team))
        return members

    def _follow(self, member: _Member, leader: _Member, formulas: Dict[int, Optional[_Formula]]) -> bool:
        """Gives a follower the update of its leader, and tells whether it has a formula for that."""
        tracker, leading = self._tracker, formulas[id(leader)]
        known = (each for each in self._formulas[member.values].values() if each is not None)
        formula = leading and next((each for each in known if each.outline == leading.outline), None)
        if leading is None or formula is None or not tracker.take_occurrences(formula.occurrences):
            return False
        for leaf, source in zip(formula.numbers, leading.numbers):
            tracker.give_number(leaf, tracker.step.known[source])
        for tensor, old, new in zip(member.tensors, member.values, formula.results):
            if new is not old:
                tracker.repeat_write(tensor, new)
        if isinstance(member.state.get("step"), Tensor):
            member.state["step"].copy_(leader.state["step"])
        elif "step" in member.state:
            member.state["step"] = leader.state["step"]
        return True

    def _learn(self, member: _Member) -> Optional[_Formula]:
        """Returns what the optimizer has just done for the member, unless that has used or made other tensors."""
        weight, gradient, *_ = member.tensors
        held = [item for key, item in member.state.items() if key != "step" and item is not None]
        results = tuple(map(self._tracker.value, (weight, gradient, *held)))
        if len(results) != len(member.values) or results[1] is not member.values[1]:
            return None
        if any(new is not old for new, old in zip(held, member.tensors[2:])):
            return None
        known = self._formulas.setdefault(member.values, {})
        if results not in known:
            known[results] = self._formula(member.values, results)
        return known[results]

    def _formula(self, values: _Values, results: _Values) -> Optional[_Formula]:
        names: Dict[Value, Hashable] = {value: position for position, value in enumerate(values)}
        calls: List[Hashable] = []
        numbers: List[Value] = []
        nodes: List[Node] = []

        def name_of(value: Value) -> Hashable:
            node = value.node
            if value not in names and node.kind is Kind.NUMBER:
                names[value] = "number", len(numbers), value.form.dtype
                numbers.append(value)
            elif value not in names and isinstance(node, Call):
                arguments = repr(substitute(node.arguments, Operand, lambda operand: f"%{operand.index}"))
                calls.append((node.func, arguments, *map(name_of, node.operands)))
                nodes.append(node)
                names.update({each: ("call", len(calls), index) for index, each in enumerate(node.results)})
            return names[value]

        try:
            outline = (*map(name_of, results), *calls)
        except KeyError:  # an input, or another weight
            return None
        occurrences = dict(map(self._place_of, nodes))
        if len(occurrences) < len(nodes):
            return None
        return _Formula(self._outlines.setdefault(outline, len(self._outlines)), results, numbers, occurrences)

    def _place_of(self, node: Node) -> Tuple[int, int]:
        if id(node) not in self._places:
            lists = self._nodes.values()
            self._places = {id(each): (id(equal), place) for equal in lists for place, each in enumerate(equal)}
        return self._places[id(node)]


def _weights_of(members: List[_Member]) -> Set[int]:
    return {id(member.tensors[0]) for member in members}


@contextmanager
def _choosing(optimizer: Any, is_chosen: Callable[[Tensor], bool]) -> Iterator[None]:
    """Within it the optimizer's groups have only the chosen weights."""
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, weights in groups:
            group["params"] = list(filter(is_chosen, weights))
        yield
    finally:
        for group, weights in groups:
            group["params"] = weights
