"""Makes a step's calls on the host again, for other tensors and without the step's Python."""

from operator import itemgetter
from typing import Any, Callable, Collection, Dict, Iterable, List, NamedTuple, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor

from ..base.calls import map_tensors, substitute, tensors_in
from ..base.private import without_subclasses
from ..base.storages import storage_id
from ..base.tensors import copy_of
from .graph import Operand, Value
from .host_log import Handover, HostCall, LogEntry, outcome_of, storages_changed, storages_read
from .widening import Widening

#: The tensors and the other arguments of one run of a script, at the places that a ``SlotTable`` has given them.
Slots = List[Any]


class _ScriptedCall(NamedTuple):
    """One instruction of a script."""

    run: Callable[[Slots], Any]
    results: List[int]  #: the slots that get the tensors of its result
    outcome: Any


class SlotTable:
    """Gives each tensor of a step, and each other argument of a call, a place in a list."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        """Gives the first slots to ``arguments``, which are the tensors that differ from run to run."""
        self.initial: Slots = [None] * len(arguments)  #: it holds the tensors from outside, and the constants
        self._count = len(arguments)
        self._places = {id(tensor): place for place, tensor in reversed(list(enumerate(arguments)))}
        self._first_places = dict(self._places)

    def new(self, content: Any = None) -> int:
        """Returns a new slot, which holds ``content`` at the start of each run."""
        self.initial.append(content)
        return len(self.initial) - 1

    def of_operand(self, item: Any, as_at_first: bool = False) -> int:
        """Returns the slot from which a call takes this argument.

        A tensor that no earlier call has made comes from outside, and is taken as it is at each run. A call in place
        gives a tensor a new slot, which is empty until that call has run. ``as_at_first`` asks for the slot before
        that.
        """
        if not isinstance(item, Tensor):
            return self.new(item)
        if id(item) not in self._places:
            self._places[id(item)] = self._first_places[id(item)] = self.new(item)
        return self._first_places[id(item)] if as_at_first else self._places[id(item)]

    def of_result(self, tensor: Tensor) -> int:
        """Returns a new slot for a call's result, from which later calls take that tensor."""
        self._places[id(tensor)] = self.new()
        return self._places[id(tensor)]

    def filled_with(self, arguments: Sequence[Any]) -> Slots:
        """Returns the slots at the start of a run for these arguments."""
        return [*arguments, *self.initial[self._count :]]


class Script:
    """A list of host calls that can run again on other tensors.

    Python's numbers stay as they were, and each outcome that was noted is checked.
    """

    def __init__(self, table: SlotTable) -> None:
        self._table = table
        self._instructions: List[_ScriptedCall] = []
        self.generators: Set[torch.Generator] = set()

    def __bool__(self) -> bool:
        return bool(self._instructions)

    def append(self, call: HostCall) -> List[int]:
        """Adds a call from a step's log, and returns the slots of its results."""
        run = _runner(call, self._table)
        self.generators.update(call.generators)
        results = list(map(self._table.of_result, call.results))
        self._instructions.append(_ScriptedCall(_widened(run) if call.needs_widening else run, results, call.outcome))
        return results

    def append_on_slots(self, func: Callable, operands: Sequence[int], outcome: Any = None) -> int:
        """Adds a call of our own, and returns the slot of its result."""
        result = self._table.new()
        self._instructions.append(_ScriptedCall(lambda slots: func(*[slots[at] for at in operands]), [result], outcome))
        return result

    def run(self, slots: Slots) -> bool:
        """Fills the slots, and tells whether each call has had its former outcome."""
        for run, results, outcome in self._instructions:
            try:
                result = run(slots)
            except Exception:  # the step's own Python will come to this call, and show the error
                return False
            if type(result) is Tensor and len(results) == 1:
                slots[results[0]] = result
                if outcome is not None and result.shape != outcome and outcome_of(result) != outcome:
                    return False
            elif outcome is not None and outcome_of(result) != outcome:
                return False
            elif results:
                for place, tensor in zip(results, tensors_in(result)):
                    slots[place] = tensor
        return True


def _runner(call: HostCall, table: SlotTable) -> Callable[[Slots], Any]:
    """Returns a function that makes the call with the tensors in the slots."""
    func, args, kwargs = call.func, call.args, call.kwargs
    is_flat = not tensors_in([kwargs, [each for each in args if not isinstance(each, Tensor)]])
    if is_flat and len(args) > 1:
        pick = itemgetter(*map(table.of_operand, args))
        return lambda slots: func(*pick(slots), **kwargs)
    template = map_tensors((args, kwargs), lambda tensor: Operand(table.of_operand(tensor)))

    def run(slots: Slots) -> Any:
        args, kwargs = substitute(template, Operand, lambda operand: slots[operand.index])
        return func(*args, **kwargs)

    return run


def _widened(run: Callable[[Slots], Any]) -> Callable[[Slots], Any]:
    def run_widened(slots: Slots) -> Any:
        with Widening():
            return run(slots)

    return run_widened


class Preview:
    """Computes what a step would hand to the device for other arguments, and changes nothing but the generators.

    It checks nothing, so its results are guesses.
    """

    def __init__(
        self,
        entries: Sequence[LogEntry],
        arguments: Sequence[Tensor],
        inputs: Collection[Value],
        tensors: Sequence[Tensor] = (),
    ) -> None:
        """Takes those of a step's ``entries`` that lead to the ``inputs``, or to ``tensors``."""
        entries = _needed(entries, inputs, tensors)
        self._table = table = SlotTable(arguments)
        self._script = Script(table)
        self._inputs: Dict[Value, int] = {}
        self._changes_tensors = any(isinstance(entry, HostCall) and entry.written for entry in entries)
        for entry in entries:
            if isinstance(entry, HostCall):
                self._script.append(entry._replace(outcome=None))
            elif self._changes_tensors:
                self._inputs[entry.value] = self._script.append_on_slots(copy_of, [table.of_operand(entry.tensor)])
            else:
                self._inputs[entry.value] = table.of_operand(entry.tensor)
        self._tensors = list(map(table.of_operand, tensors))
        self.generators = self._script.generators

    def run(self, arguments: Sequence[Tensor]) -> Optional[Tuple[Dict[Value, Tensor], List[Tensor]]]:
        """Returns the inputs and the tensors, or ``None`` if a call fails for these arguments.

        They may lie in the memory of the arguments, or of a tensor from outside.
        """
        slots = self._table.filled_with(arguments)
        with without_subclasses(), torch.no_grad():
            if self._changes_tensors:
                slots = [copy_of(each) if isinstance(each, Tensor) else each for each in slots]
            if not self._script.run(slots):
                return None
        return {value: slots[place] for value, place in self._inputs.items()}, [slots[each] for each in self._tensors]


def _needed(entries: Sequence[LogEntry], inputs: Collection[Value], tensors: Iterable[Tensor]) -> List[LogEntry]:
    """Returns the entries that the inputs and the tensors follow from.

    Every draw is among them, since it moves the generator.
    """
    storages = set(map(storage_id, tensors))
    needed: List[LogEntry] = []
    for entry in reversed(entries):
        if isinstance(entry, Handover):
            if entry.is_new and entry.value in inputs:
                storages.add(storage_id(entry.tensor))
                needed.append(entry)
        elif entry.generators or not storages.isdisjoint(storages_changed(entry)):
            storages.update(storages_read(entry))
            needed.append(entry)
    return needed[::-1]
