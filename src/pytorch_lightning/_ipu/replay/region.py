"""A call that may be replayed: what it needs of the tape, what it does to it, and its work on the host."""

from operator import attrgetter, is_
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from torch import Tensor

from ..tape.graph import Place, Value
from ..tape.host_log import Handover, HostCall
from ..tape.inputs import Offloaded
from ..tape.script import Preview, Slots
from ..tape.stand_ins import Memory
from ..tape.step import Effect, Step
from ..tape.tracker import Tracker
from .guards import Guard, Guards
from .host_work import HostWork
from .results import ResultPattern
from .signature import Signature

requires_grad = attrgetter("requires_grad")
WeightState = Tuple[Value, Tuple[Value, ...]]  #: the value and the parts of a weight's memory


def states_of(tracker: Tracker, names: Sequence[str]) -> Dict[str, WeightState]:
    """Leaves out the weights that the step has neither viewed nor changed."""
    memories = tracker.weight_memories
    return (
        {name: (memories[name].value, memories[name].parts) for name in names if name in memories} if memories else {}
    )


class TapeChange(NamedTuple):
    """What a call has found on the tape, and what it has left there."""

    weights: Dict[str, Tensor]  #: those that it uses, by name
    flags: List[bool]  #: their ``requires_grad``
    counts_before: List[Optional[int]]
    counts: Dict[int, int]
    states_before: Dict[str, WeightState]
    states: Dict[str, WeightState]
    owners: Dict[Value, Tensor]
    place: Place
    numbers: Dict[Value, Any]
    logs: List[Any]
    effects: List[Effect]
    offloaded: List[Tuple[int, Offloaded]]  #: the returned host tensors that the device can compute, by their slot


class Region:
    """One proven call. It holds for calls with its signature, as long as its guards and its checks hold.

    A region that rests on the user's word has no guards. Call the methods outside of all modes and subclass handlers.
    """

    def __init__(
        self,
        guards: Optional[Guards],
        older: Dict[int, Any],
        change: TapeChange,
        work: HostWork,
        result: ResultPattern,
        preview: Preview,
        returned: List[int],
    ) -> None:
        """``older`` has the objects that it reaches without its arguments, and ``returned`` the slots of its result."""
        self._guards, self.older, self.change, self.work, self.result = guards, older, change, work, result
        self._preview, self._returned = preview, returned
        self.replays = 0
        self.summary: Any = None  #: for a region on the user's word, the values in its result

    @property
    def is_proven(self) -> bool:
        return self._guards is not None

    def broken_guard(self) -> Optional[Guard]:
        return None if self._guards is None else self._guards.first_broken()

    def takes(self, signature: Signature) -> bool:
        """The Python could tell if an argument were also one of the objects that it reaches in another way."""
        return self.older.keys().isdisjoint(signature.found)

    def fits(self, tracker: Tracker, weights: Dict[str, Tensor], signature: Signature) -> bool:
        """Tells whether the tape is as the call has found it, as far as the call is concerned."""
        change, slots = self.change, list(signature.found.values())
        return (
            list(map(tracker.counts.get, change.counts)) == change.counts_before
            and self.takes(signature)
            and all(map(is_, map(weights.get, change.weights), change.weights.values()))
            and list(map(requires_grad, change.weights.values())) == change.flags
            and states_of(tracker, list(change.weights)) == change.states_before
            and all(
                tracker.inputs.earlier(self.work.outside_tensor(each.source, slots), each.purpose) is each.value
                for each in self.work.earlier_inputs
            )
        )

    def apply(self, tracker: Tracker, signature: Signature, slots: Slots) -> Any:
        """Leaves the tape as the call would, after a run of its work, and returns the call's result."""
        change, step = self.change, tracker.step
        tracker.counts.update(change.counts)
        tracker.owners.update(change.owners)
        tracker.place = change.place
        for name, (value, parts) in change.states.items():
            if name not in tracker.weight_memories:
                tracker.weight_memories[name] = Memory(step, value, name)
            tracker.weight_memories[name].value, tracker.weight_memories[name].parts = value, parts
        arguments = [each for each in signature.found.values() if type(each) is Tensor]
        if self.work.writes_outside:
            tracker.log.note_writes([*arguments, *self.work.outside])
        for value, purpose, source, copy in self.work.inputs:
            tracker.inputs.give(value, slots[source], purpose, None if copy is None else slots[copy])
        for place, offloaded in change.offloaded:
            tracker.inputs.note_offloaded(slots[place], offloaded)
        self._log(tracker, arguments, slots)
        self.add_to(step)
        return self.result.build(step, slots)

    def add_to(self, step: Step) -> None:
        """Gives the step the call's numbers, logs and effects."""
        self.replays += 1
        step.known.update(self.change.numbers)
        step.logs += self.change.logs
        for effect in self.change.effects:
            step.add_effect(effect)

    def _log(self, tracker: Tracker, arguments: List[Tensor], slots: Slots) -> None:
        """Enters all its work as one call, from which a forecast can make the inputs of another batch."""
        inputs = [tracker.step.known[each.value] for each in self.work.inputs]
        results = [*inputs, *(slots[place] for place in self._returned)]
        if results or self.work.generators:
            call = HostCall(self._guess, tuple(arguments), {}, results, generators=list(self.work.generators))
            tracker.log.add(call)
            tracker.log.entries += [Handover(each, *it[:2], True) for each, it in zip(inputs, self.work.inputs)]

    def _guess(self, *arguments: Tensor) -> List[Tensor]:
        found = self._preview.run(arguments)
        if found is None:
            raise ValueError("The region's calls do not suit these arguments.")
        return [*(found[0][each.value] for each in self.work.inputs), *found[1]]
