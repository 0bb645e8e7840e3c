"""Runs the Python of torch's own optimizers for only one of the weights that they treat alike, to save time.

These optimizers update each weight by itself, with numbers that follow from its group and its count of steps alone. The
weights that agree in those form a *team*. The optimizer runs for the first of them, the *leader*. Each other is a
*follower*: it gets the nodes that the optimizer has made for it in an earlier step, its *formula*, with the leader's
numbers.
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

#: In these optimizers, no weight's update depends on another weight.
_WEIGHT_BY_WEIGHT = (
    optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.RAdam, optim.RMSprop, optim.SGD,
)  # fmt: skip
_Values = Tuple[Value, ...]


class _Member(NamedTuple):
    """One weight with a gradient, as the optimizer finds it."""

    tensors: List[Tensor]  #: the weight, its gradient, and its state on the device
    values: _Values  #: the values of those tensors on the tape, before the update
    state: Dict[str, Any]  #: the optimizer's state for the weight
    team: Hashable  #: a key that is equal for the weights that the optimizer treats alike


class Formula(NamedTuple):
    """The nodes that lead from a member's values to its new ones."""

    #: A number that is equal for formulas which make the same calls, each on its own operands.
    outline: int
    #: The new values of the member's tensors.
    results: _Values
    #: The leaves for the Python numbers that the calls take, such as the learning rate.
    numbers: List[Value]
    #: The graph keeps equal nodes in lists. For each node, this maps the ``id`` of its list to its index there.
    occurrences: Dict[int, int]


class Team(NamedTuple):
    """The weights that an update has treated alike. It holds no stand-in, so it may outlast that update's step."""

    leader: Tensor
    gradient: Value  #: the leader's
    formula: Formula  #: the leader's
    states: List[Dict[str, Any]]  #: the optimizer's state for each weight, beginning with the leader's
    leaves: List[Tuple[Value, ...]]  #: for each number of the formula, the leaf that it has for each weight


def has_followers(optimizer: Any, step: Any) -> bool:
    """Tells whether the optimizer can be run for the leaders alone.

    Its ``step`` has to run only torch's own code, so that nobody can see which weights it gets.
    """
    if type(optimizer) not in _WEIGHT_BY_WEIGHT or has_step_hooks(optimizer):
        return False
    while step is not None:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            return False
        step = getattr(step, "__wrapped__", None)
    return not any(group.get("differentiable") for group in optimizer.param_groups)


class Followers:
    """Learns the formulas of a fit's weights, and applies them to the followers.

    ``OptimizerSteps`` makes one. Call its methods with the recorder paused.
    """

    def __init__(self, weights: WeightStore, recorder: Recorder, gradients: Gradients) -> None:
        self._weights, self._recorder, self._tracker, self._gradients = weights, recorder, recorder.tracker, gradients
        #: The formulas by a member's old values, and then by its new ones. ``None`` marks an update that has none.
        self._formulas: Dict[_Values, Dict[_Values, Optional[Formula]]] = {}
        #: The number of each distinct sequence of calls.
        self._outlines: Dict[Hashable, int] = {}
        #: The graph's table of nodes for which the formulas hold. Pruning the graph replaces it.
        self._nodes: Dict[Hashable, List[Any]] = {}
        #: For the ``id`` of each node in that table, the ``id`` of its list and its index there.
        self._positions: Dict[int, Tuple[int, int]] = {}
        #: The teams of the latest update, if the optimizer has run for their leaders and for no other weight.
        self.teams: Optional[List[Team]] = None

    @contextmanager
    def left_out(self, optimizer: Any) -> Iterator[None]:
        """Hides the followers from the optimizer within the block, and gives them their update at its end.

        If no formula of a follower fits its leader's update, the optimizer runs once more for that follower.
        """
        if self._nodes is not self._tracker.graph.nodes:  # it has been pruned
            self._nodes = self._tracker.graph.nodes
            self._formulas, self._positions = {}, {}
        with plain_torch():
            members = self._members(optimizer)
        leaders: Dict[Hashable, _Member] = {}
        followers: List[_Member] = []
        others: List[_Member] = []
        for member in members:
            leader = leaders.setdefault(member.team, member)
            if member is not leader and member.values in self._formulas:
                followers.append(member)
            else:
                others.append(member)
        hidden = _weight_ids(followers)
        with _only_weights(optimizer, lambda weight: id(weight) not in hidden):
            yield
        formulas = {id(member): self._learn(optimizer, member) for member in others}
        with plain_torch():
            unserved = [each for each in followers if not self._follow(each, leaders[each.team], formulas)]
        if unserved:
            shown = _weight_ids(unserved)
            with _only_weights(optimizer, lambda weight: id(weight) in shown), self._recorder.resumed():
                type(optimizer).step(optimizer)
            for member in unserved:
                self._learn(optimizer, member)
        elif len(others) == len(leaders) and all(formulas.values()) and len(members) == self._count_updated(optimizer):
            self.teams = _teams_of(members, formulas)

    def _count_updated(self, optimizer: Any) -> int:
        """Counts the optimizer's weights that have a gradient, or that the device does not hold."""
        names = (self._weights.names.get(id(each)) for group in optimizer.param_groups for each in group["params"])
        return sum(name is None or self._gradients.has(name) for name in names)

    def _members(self, optimizer: Any) -> List[_Member]:
        """Returns the weights that have a gradient, and no state on the host other than their count of steps."""
        tracker = self._tracker
        members: List[_Member] = []
        for number, group in enumerate(optimizer.param_groups):
            for weight in group["params"]:
                name = self._weights.names.get(id(weight))
                gradient = None if name is None else self._gradients.get(name)
                state = optimizer.state.get(weight, {})
                held = held_in(state)
                if gradient is not None and all(map(tracker.is_weight, held)):
                    tensors = [weight, gradient, *held]
                    team = number, weight.dtype, len(held), *state, float(state.get("step", 0))
                    members.append(_Member(tensors, tuple(map(tracker.value, tensors)), state, team))
        is_any_listed_twice = len(_weight_ids(members)) < len(members)
        return [] if is_any_listed_twice else members

    def _follow(self, member: _Member, leader: _Member, formulas: Dict[int, Optional[Formula]]) -> bool:
        """Gives a follower the update of its leader if it has a formula for that, which it adds to ``formulas``."""
        tracker = self._tracker
        leading = formulas[id(leader)]
        if leading is None:
            return False
        known = (each for each in self._formulas[member.values].values() if each is not None)
        formula = next((each for each in known if each.outline == leading.outline), None)
        if formula is None or not tracker.take_occurrences(formula.occurrences):
            return False
        for leaf, source in zip(formula.numbers, leading.numbers):
            tracker.give_number(leaf, tracker.step.known[source])
        for tensor, old, new in zip(member.tensors, member.values, formula.results):
            if new is not old:
                tracker.repeat_write(tensor, new)
        follow_count(member.state, leader.state)
        formulas[id(member)] = formula
        return True

    def _learn(self, optimizer: Any, member: _Member) -> Optional[Formula]:
        """Notes and returns the formula of the update that the optimizer has just made for a member.

        There is none if the update has changed the gradient, replaced a tensor of the state, or used other tensors.
        """
        weight, gradient, *_ = member.tensors
        held = held_in(optimizer.state.get(weight, {}))  # the update may have begun the state
        results = tuple(map(self._tracker.value, (weight, gradient, *held)))
        # Both tuples hold the weight, the gradient, and then the state.
        if len(results) != len(member.values) or results[1] is not member.values[1]:
            return None
        if any(new is not old for new, old in zip(held, member.tensors[2:])):
            return None
        known = self._formulas.setdefault(member.values, {})
        if results not in known:
            known[results] = self._make_formula(member.values, results)
        return known[results]

    def _make_formula(self, values: _Values, results: _Values) -> Optional[Formula]:
        """Returns the formula that leads from ``values`` to ``results``, or ``None`` if it could not be repeated."""
        names: Dict[Value, Hashable] = {value: position for position, value in enumerate(values)}
        calls: List[Hashable] = []
        numbers: List[Value] = []
        nodes: List[Node] = []

        def name_of(value: Value) -> Hashable:
            """Returns a name for the value that is the same in every member, and notes the nodes that lead to it."""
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
        except KeyError:  # the update depends on an input, or on another weight
            return None
        occurrences = dict(map(self._position_of, nodes))
        # Two of the nodes are in one list of equal nodes, which `occurrences` cannot express.
        if len(occurrences) < len(nodes):
            return None
        return Formula(self._outlines.setdefault(outline, len(self._outlines)), results, numbers, occurrences)

    def _position_of(self, node: Node) -> Tuple[int, int]:
        if id(node) not in self._positions:
            lists = self._nodes.values()
            self._positions = {id(each): (id(equal), index) for equal in lists for index, each in enumerate(equal)}
        return self._positions[id(node)]


def _teams_of(members: List[_Member], formulas: Dict[int, Any]) -> List[Team]:
    by_team: Dict[Hashable, List[_Member]] = {}
    for member in members:
        by_team.setdefault(member.team, []).append(member)
    teams = []
    for team in by_team.values():
        leader, leaves = team[0], list(zip(*(formulas[id(each)].numbers for each in team)))
        states = [each.state for each in team]
        teams.append(Team(leader.tensors[0], leader.values[1], formulas[id(leader)], states, leaves))
    return teams


def follow_count(state: Dict[str, Any], leading: Dict[str, Any]) -> None:
    """Gives one weight's state the count of steps of another's."""
    if isinstance(state.get("step"), Tensor):
        state["step"].copy_(leading["step"])
    elif "step" in state:
        state["step"] = leading["step"]


def held_in(state: Dict[str, Any]) -> List[Any]:
    """Returns the entries of one weight's state, without its count of steps."""
    return [item for key, item in state.items() if key != "step" and item is not None]


def _weight_ids(members: List[_Member]) -> Set[int]:
    return {id(member.tensors[0]) for member in members}


@contextmanager
def _only_weights(optimizer: Any, is_chosen: Callable[[Tensor], bool]) -> Iterator[None]:
    """Leaves only the chosen weights in the optimizer's groups, within the block."""
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, weights in groups:
            group["params"] = list(filter(is_chosen, weights))
        yield
    finally:
        for group, weights in groups:
            group["params"] = weights
