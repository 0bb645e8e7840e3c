"""Repeats a step that is replayed as a whole. That takes no tape: its plan is known, and only its inputs are new."""

from operator import attrgetter
from typing import Any, Dict, Hashable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..base import private, trees
from ..batching.staging import Staging
from ..replay.host_work import HostInput
from ..replay.knowledge import Unproven
from ..replay.proof import can_prove
from ..replay.replayer import Replayed, Replayer, arguments_without_index
from ..replay.results import ResultPattern
from ..replay.signature import Signature, switches
from ..tape.graph import Kind
from ..tape.step import Step
from .caller import Caller
from .recorded import RecordedStep


class Offer(NamedTuple):
    """A loop's statement that it has only called the module's step, and done what it can repeat by itself."""

    result: Any  #: what the loop hands on to Lightning
    note: Any  #: what the loop needs to repeat its own part, which is ``None`` in evaluation
    has_update: bool = False  #: whether the step's plan includes an optimizer's work, as a whole step's may
    effects: int = 0  #: how many of the step's effects are the loop's own


class Repetition:
    """One path through a replayed step, with its plan, its inputs and the pattern of its result.

    The ``Repeater`` makes it from a step on the tape, and fills later steps from it.
    """

    def __init__(self, step: Step, replayed: Replayed, recorded: RecordedStep, offer: Offer) -> None:
        self.region, self.recorded, self.note, self.plan = replayed.region, recorded, offer.note, step.plan
        places = {id(each): place for place, each in enumerate(replayed.slots) if each is not None}
        self.result = ResultPattern(offer.result, lambda item: places.get(id(item)), self.region.older)
        self.inputs: List[HostInput] = [each for each in self.region.work.inputs if each.value in step.plan.inputs]
        self.carried, self.draws, self.has_update = step.carried, step.draws, offer.has_update
        #: It has the shapes of the batch, which is all that logs and messages need of one, and takes no memory.
        self.outline = trees.map_leaves(step.batch, _outline)
        self.checked_in = -1  #: the last period of quiet in which its guards have held
        _ = recorded.preview  # making it lets go of the batch


def _outline(leaf: Any) -> Any:
    """Returns a tensor of the same shape and type that takes no memory. Any other leaf stays as it is."""
    return torch.zeros((), dtype=leaf.dtype).expand(leaf.shape) if isinstance(leaf, Tensor) else leaf


class Match(NamedTuple):
    """A repetition that suits a batch, as far as can be told without running its work on the host."""

    repetition: Repetition
    arguments: List[Any]  #: what the signature has found in the step's arguments
    is_undisturbed: bool  #: whether none of the user's Python has run since the guards were checked


class Repeater:
    """Learns a ``Repetition`` from each step that is replayed as a whole, and fills later steps without the tape.

    It is true while it has any. It forgets all of them once anything else may have changed.
    """

    def __init__(self, caller: Caller, replayer: Replayer, staging: Staging) -> None:
        self._weights, self._plans, self._replayer, self._staging = caller.weights, caller.plans, replayer, staging
        self._repetitions: Dict[Hashable, List[Repetition]] = {}
        self._state: Any = None
        self._period = 0  # moves whenever the user's Python may have run
        self.offer: Optional[Offer] = None  #: for the step that is running
        self.is_loader_plain = False  #: whether fetching a batch runs none of the user's Python

    def __bool__(self) -> bool:
        return bool(self._repetitions)

    def forget(self) -> None:
        self._repetitions.clear()

    def note_users_python(self) -> None:
        """Notes that the user's Python may have run since the last step, so that the next checks its guards."""
        self._period += 1

    def _current_state(self) -> Any:
        """Returns a value that stays equal for as long as the repetitions fit the weights and the plans.

        While the weights' watch lasts, none has been frozen, edited or given a hook outside of a step.
        """
        return self._weights.watches, self._plans.generation

    def learn(self, step: Step, recorded: RecordedStep) -> None:
        """Makes a repetition of this step, if it was replayed as a whole. Call it after each step on the tape."""
        replayed, self._replayer.replayed = self._replayer.replayed, None
        offer, self.offer = self.offer, None
        if replayed is None or self._state != self._current_state():
            self.forget()
        self._state = self._current_state()
        if replayed is None or offer is None or not _is_all_of(step, replayed, offer):
            return
        try:
            with private.without_subclasses():
                repetition = Repetition(step, replayed, recorded, offer)
        except Unproven:
            return
        known = self._repetitions.setdefault((replayed.signature.key, replayed.switches), [])
        others = [each for each in known if each.region is not replayed.region or each.has_update != offer.has_update]
        known[:] = sorted([*others, repetition], key=attrgetter("has_update"))  # most steps make no update

    def matches(self, arguments: Sequence[Any]) -> Iterator[Match]:
        """Yields the repetitions that may suit a step with these arguments. It changes nothing."""
        word = self._replayer.word
        if not self._repetitions or private.count_function_modes() or private.count_dispatch_modes():
            return
        try:
            signature = Signature(arguments_without_index(arguments), None)
        except Unproven:
            return
        for repetition in self._repetitions.get((signature.key, switches()), ()):
            region, is_undisturbed = repetition.region, repetition.checked_in == self._period
            is_allowed = can_prove() if region.is_proven else word is not None and not word.is_next_step_checked
            if is_allowed and region.takes(signature) and (is_undisturbed or self._still_holds(repetition)):
                yield Match(repetition, list(signature.found.values()), is_undisturbed)

    def _still_holds(self, repetition: Repetition) -> bool:
        is_current = self._state == self._current_state() and self._weights.is_untouched()
        return is_current and repetition.region.broken_guard() is None

    def fill(self, step: Step, match: Match, halved: Dict[int, Tensor]) -> Optional[Tuple[Any]]:
        """Runs the host work of a repetition, and makes ``step`` a finished step.

        Returns the step's result in a tuple of one, since that may be ``None``, or else ``None`` if a check fails.
        """
        repetition, staging = match.repetition, self._staging
        work, plan = repetition.region.work, repetition.plan
        if work.writes_outside:
            staging.recall_loans()
        slots = work.run(match.arguments, match.is_undisturbed)
        if slots is None:
            return None
        if work.writes_outside or work.counters:  # another way through the step may read those tensors
            self._period += 1
        repetition.checked_in = self._period
        for value, _, source, copy in repetition.inputs:
            half = None if copy is not None or work.writes_outside else halved.get(id(slots[source]))
            if half is not None and value in plan.halved:
                step.halved[value] = half
            if copy is not None or (half is not None and value in plan.only_halved):
                step.known[value] = half if copy is None else slots[copy]
            elif work.writes_outside:
                step.known[value] = staging.copy(value, slots[source])
            else:
                staging.keep(step.known, value, slots[source], self.is_loader_plain)
        repetition.region.add_to(step)
        step.known.update(repetition.recorded.numbers)
        step.plan, step.carried, step.draws = plan, repetition.carried, repetition.draws
        step.batch, step.is_running = repetition.outline, False
        if step.context is not None:
            step.context.batch = repetition.outline
        if self._replayer.word is not None:
            self._replayer.word.begin_step()
        return (repetition.result.build(step, slots),)


def _is_all_of(step: Step, replayed: Replayed, offer: Offer) -> bool:
    """Tells whether the step has no input, log or effect but the region's and the loop's."""
    change, inputs = replayed.region.change, {each.value for each in replayed.region.work.inputs}
    has_others = any(value.node.kind is Kind.INPUT and value not in inputs for value in step.known)
    is_plain = not (has_others or step.reads or step.on_host or replayed.region.work.earlier_inputs)
    return is_plain and (len(step.logs), len(step.effects)) == (len(change.logs), len(change.effects) + offer.effects)
