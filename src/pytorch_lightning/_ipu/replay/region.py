"""A call that may be replayed: what it needs of the tape, what it does to the tape, and its work on the host."""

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
    """Returns the state of each named weight that the step has viewed or changed so far."""
    memories = tracker.weight_memories
    return (
        {name: (memories[name].value, memories[name].parts) for name in names if name in memories} if memories else {}
    )


class TapeChange(NamedTuple):
    """What a recorded call has found on the tape, and what it has left there.

    A replay requires the former, and restores the latter.
    """

    weights: Dict[str, Tensor]  #: the weights that the call uses, by name
    flags: List[bool]  #: the ``requires_grad`` of each of those
    counts_before: List[Optional[int]]  #: what the tracker had for each key of ``counts`` before the call
    counts: Dict[int, int]  #: the entries of the tracker's ``counts`` that the call has changed
    states_before: Dict[str, WeightState]  #: the states of the weights before the call
    states: Dict[str, WeightState]  #: the states of the weights after the call
    owners: Dict[Value, Tensor]  #: the weight whose ``.grad`` gets the gradient of each value
    place: Place  #: the tracker's place after the call
    numbers: Dict[Value, Any]  #: the Python numbers that the call has given the graph as inputs
    logs: List[Any]  #: its calls of ``self.log``
    effects: List[Effect]  #: its calls of metrics
    offloaded: List[Tuple[int, Offloaded]]  #: the returned host tensors that the device can compute, by their slot


class Region:
    """One recorded call, which can take the place of that call's Python.

    A ``Recording`` makes it, and the ``Replayer`` keeps it. It serves a later call with the same signature if its
    guards hold, :meth:`fits` agrees, and its work on the host passes all checks. Then :meth:`apply` finishes the
    replay.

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
        self._guards = guards
        self.older = older  #: the objects that the call reaches other than through its arguments, by their identity
        self.change = change
        self.work = work
        self.result = result
        self._preview = preview
        self._returned = returned  # the slots of the host tensors in the result
        self.replays = 0  #: how often it has been replayed
        self.result_values: List[Value] = []  #: the values of the stand-ins in the result, for checks of the word

    @property
    def is_proven(self) -> bool:
        return self._guards is not None

    def broken_guard(self) -> Optional[Guard]:
        return None if self._guards is None else self._guards.first_broken()

    def takes(self, signature: Signature) -> bool:
        """Tells whether none of the arguments is also an older object of the call. The Python could notice that."""
        return self.older.keys().isdisjoint(signature.found)

    def fits(self, tracker: Tracker, weights: Dict[str, Tensor], signature: Signature) -> bool:
        """Tells whether all that the call uses of the tape and the weights is as it was in the recording."""
        change = self.change
        arguments = list(signature.found.values())
        return (
            list(map(tracker.counts.get, change.counts)) == change.counts_before
            and self.takes(signature)
            and all(map(is_, map(weights.get, change.weights), change.weights.values()))
            and list(map(requires_grad, change.weights.values())) == change.flags
            and states_of(tracker, list(change.weights)) == change.states_before
            and all(
                tracker.inputs.earlier(self.work.outside_tensor(each.source, arguments), each.purpose) is each.value
                for each in self.work.earlier_inputs
            )
        )

    def apply(self, tracker: Tracker, signature: Signature, slots: Slots) -> Any:
        """Leaves the tape as the call would, and returns the call's result. ``slots`` come from a run of its work."""
        change, step = self.change, tracker.step
        tracker.counts.update(change.counts)
        tracker.owners.update(change.owners)
        tracker.place = change.place
        for name, (value, parts) in change.states.items():
            if name not in tracker.weight_memories:
                tracker.weight_memories[name] = Memory(step, value, name)
            memory = tracker.weight_memories[name]
            memory.value, memory.parts = value, parts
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
        """Adds the region's work to the host's log as one call, so that a forecast can repeat it for another batch."""
        inputs = [tracker.step.known[each.value] for each in self.work.inputs]
        results = [*inputs, *(slots[place] for place in self._returned)]
        if results or self.work.generators:
            call = HostCall(self._guess, tuple(arguments), {}, results, generators=list(self.work.generators))
            tracker.log.add(call)
            for tensor, each in zip(inputs, self.work.inputs):
                tracker.log.entries.append(Handover(tensor, each.value, each.purpose, True))

    def _guess(self, *arguments: Tensor) -> List[Tensor]:
        """Returns the inputs and the returned host tensors that other arguments would lead to, without any check."""
        found = self._preview.run(arguments)
        if found is None:
            raise ValueError("The region's calls do not suit these arguments.")
        inputs, returned = found
        return [*(inputs[each.value] for each in self.work.inputs), *returned]
