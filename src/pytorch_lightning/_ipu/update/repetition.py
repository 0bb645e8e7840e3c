"""Repeats the update of one of torch's own optimizers in a later whole step, without recording it again.

All that changes from one such update to the next are its numbers, such as the rate and the bias correction. So the
optimizer's Python runs only for each team's leader, in a *rehearsal* that changes nothing, and gives those numbers.
"""

from collections import defaultdict
from typing import Any, Dict, List, NamedTuple, Optional

from torch import Tensor

from ..base.patching import shadowed
from ..base.private import note_step
from ..tape.recorder import Recorder
from ..tape.step import Step
from .followers import Team, follow_count, has_followers, held_in


class Rehearsal(NamedTuple):
    """What the optimizer's Python has worked out for one team."""

    numbers: List[Any]  #: in the order of the team's formula
    state: Dict[str, Any]  #: a copy of the leader's, with its new count of steps


def _contents(optimizer: Any) -> List[Any]:
    """Lists the optimizer's weights group by group, and the objects of its state but for the counts of steps."""
    found: List[Any] = []
    for group in optimizer.param_groups:
        found += [group, *group["params"]]
    for weight, state in optimizer.state.items():
        found += [weight, state, *held_in(state)]
    return found


class OptimizerRepetition:
    """One recorded update, in which each weight with a gradient has belonged to one of these teams.

    ``trainer/whole_step.py`` makes it at the end of that step. Call its methods with the recorder paused.
    """

    def __init__(self, optimizer: Any, teams: List[Team], recorder: Recorder) -> None:
        self.optimizer, self._teams, self._recorder = optimizer, teams, recorder
        self._place = recorder.tracker.place
        self._contents = _contents(optimizer)  # it keeps the identities unique
        self._identities = list(map(id, self._contents))

    def _finds_same_teams(self) -> bool:
        optimizer = self.optimizer
        if not has_followers(optimizer, optimizer.step) or list(map(id, _contents(optimizer))) != self._identities:
            return False
        return all(len({float(state.get("step", 0)) for state in team.states}) == 1 for team in self._teams)

    def rehearse(self) -> Optional[List[Rehearsal]]:
        """Runs the optimizer for the leaders, in a step that is going to be dropped.

        Returns ``None`` unless it has made the recorded calls, so that the recorded plan holds for the next update.
        """
        if not self._finds_same_teams():
            return None
        optimizer, recorder, tracker = self.optimizer, self._recorder, self._recorder.tracker
        tracker.place = self._place
        states = {team.leader: _copy_of_state(team.states[0]) for team in self._teams}
        leaders = set(map(id, states))
        groups = [
            {**group, "params": [each for each in group["params"] if id(each) in leaders], "fused": False}
            for group in optimizer.param_groups
        ]
        for team in self._teams:
            recorder.autograd.gradient_holder.set_gradient(team.leader, tracker.stand_in(team.gradient))
        with shadowed(optimizer, state=defaultdict(dict, states), param_groups=groups), recorder.resumed():
            type(optimizer).step(optimizer)
        rehearsals = []
        for team, state in zip(self._teams, states.values()):
            new_weight, _, *new_state = team.formula.results
            if list(map(tracker.value, (team.leader, *held_in(state)))) != [new_weight, *new_state]:
                return None
            rehearsals.append(Rehearsal([tracker.step.known[leaf] for leaf in team.formula.numbers], state))
        return rehearsals

    def apply(self, step: Step, rehearsals: List[Rehearsal]) -> None:
        """Gives a repeated step the numbers of its update, and counts that update in the optimizer."""
        for team, (numbers, new_state) in zip(self._teams, rehearsals):
            for leaves, number in zip(team.leaves, numbers):
                if step.known[leaves[0]] != number:
                    step.known.update(dict.fromkeys(leaves, number))
                    for leaf in leaves:
                        leaf.node.constant = None
            for state in team.states:
                follow_count(state, new_state)
        note_step(self.optimizer)


def _copy_of_state(state: Dict[str, Any]) -> Dict[str, Any]:
    """Returns a weight's state with a count of steps of its own."""
    count = state.get("step")
    return {**state, "step": count.clone()} if isinstance(count, Tensor) else dict(state)
