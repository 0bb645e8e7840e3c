"""The part of a proven call that the host does again for each batch: the torch calls on host tensors.

Each torch call comes with a check of its outcome, since the Python may have branched on that. A tensor is *from
outside* if no logged torch call has made it, as holds for the arguments and for a module's attributes.
"""

from enum import IntEnum
from functools import partial
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor

from ..base import private
from ..base.calls import function_name, map_tensors, tensors_in
from ..base.storages import storage_id
from ..base.tensors import copy_of, is_same
from ..tape.graph import Value
from ..tape.host_log import HostCall, LogEntry, outcome_of, storages_changed, storages_read
from ..tape.inputs import constant_for
from ..tape.offloading import has_fixed_shape
from ..tape.script import Script, Slots, SlotTable
from .knowledge import Unproven


class _ChangeRate(IntEnum):
    """How often the contents of a storage can change."""

    NEVER = 0  #: it follows from Python's constants
    WITH_THE_USER = 1  #: it follows from tensors outside the call, which only the user's Python changes
    WITH_EACH_BATCH = 2


class HostInput(NamedTuple):
    """One input of the device, and the slots in which a run of the ``HostWork`` leaves it."""

    value: Value
    purpose: str  #: as in the log's ``Handover``
    source: int  #: the slot of the tensor that the call hands over
    copy: Optional[int]  #: the slot of a copy that nobody will change, or ``None`` if the caller has to see to that


class HostWork:
    """Repeats the torch calls that a proven call has made on the host, for other arguments.

    A ``Recording`` makes it from the host's log. Torch calls whose results nobody needs or that never change are left
    out. The rest form two scripts: the *steady* one runs only after the user's Python has run, and the *varying* one
    for each batch. Both work on a list of *slots*, which begins with the call's arguments.
    """

    def __init__(
        self, entries: Sequence[LogEntry], arguments: Sequence[Any], returned: Sequence[Tensor], known: Dict[Value, Any]
    ) -> None:
        """Builds the scripts from the log's ``entries``, or raises ``Unproven``.

        ``returned`` has the host tensors in the call's result, and ``known`` the values that the step has for its
        inputs.
        """
        self._table = SlotTable(arguments)
        self._steady, self._varying = Script(self._table), Script(self._table)
        #: The inputs that the call is the first in its step to hand to the device.
        self.inputs: List[HostInput] = []
        #: The inputs that the step has to have taken before the call.
        self.earlier_inputs: List[HostInput] = []
        given = [each for each in arguments if type(each) is Tensor]
        outside = _tensors_from_outside(entries, given, returned)
        entries, counters_by_amount = _without_counters(entries, {*outside} - {*map(storage_id, (*given, *returned))})
        entries = _without_dead_calls(entries, {*outside, *map(storage_id, returned)})
        written = {storage_id(each) for call in entries if isinstance(call, HostCall) for each in call.written}
        #: Whether it changes a tensor from outside in place, other than a counter.
        self.writes_outside = not written.isdisjoint(outside)
        varying = outside if self.writes_outside else set(map(storage_id, given))
        rates = _change_rates(entries, {*outside}, {*varying, *map(storage_id, returned)})
        self._compile(entries, rates, {*outside, *map(storage_id, returned)}, known)
        # These have to be restored after a failed check. An expanded tensor cannot be written to.
        at_risk = [each for storage in written & {*outside} for each in outside[storage] if 0 not in each.stride()]
        self._at_risk = [self._table.of_operand(each, as_at_first=True) for each in at_risk]
        #: The tensors that the call only counts up.
        self.counters = [counter for counters in counters_by_amount.values() for counter in counters]
        self._increments = [torch.tensor(amount) for amount, counters in counters_by_amount.items() for _ in counters]
        self._returned = {id(each): self._table.of_operand(each) for each in returned}
        #: The tensors from outside, other than the arguments.
        self.outside = [each for tensors in outside.values() for each in tensors if not any(each is it for it in given)]
        #: The torch calls as text, which is equal for two recordings that have done the same work.
        self.summary = [_summary(entry) for entry in entries if isinstance(entry, HostCall)]
        #: What the checks expect. Two recordings with equal outcomes have taken the same path.
        self.outcomes = [entry.outcome for entry in entries if isinstance(entry, HostCall)]
        self.generators = self._varying.generators
        self._steady_slots: Optional[Slots] = None  # the slots behind the arguments, as the steady script has left them
        self._argument_count = len(arguments)

    def slot_of(self, tensor: Any) -> Optional[int]:
        """Returns the slot of a host tensor in the recorded call's result, or ``None`` for any other object."""
        return self._returned.get(id(tensor))

    def outside_tensor(self, place: int, arguments: Sequence[Any]) -> Tensor:
        """Returns the tensor from outside that a run with these arguments has in the slot ``place``."""
        return arguments[place] if place < len(arguments) else self._table.initial[place]

    def _compile(
        self, entries: Sequence[LogEntry], rates: Dict[int, _ChangeRate], shared: Set[int], known: Dict[Value, Any]
    ) -> None:
        """Puts each torch call into its script, and notes each tensor that is handed to the device.

        ``shared`` has the storages that can be reached from outside the call.
        """
        last_writes = _last_writes(entries)
        last_outside_write = max((at for storage, at in last_writes.items() if storage in shared), default=-1)
        taken: Dict[Value, Tuple[int, Optional[int]]] = {}  # the position of each input's first handover, and its copy
        for position, entry in enumerate(entries):
            if isinstance(entry, HostCall):
                rate = _rate_of(entry, rates)
                if rate is not _ChangeRate.NEVER:
                    self._script_for(rate).append(entry)
                continue
            storage = storage_id(entry.tensor)
            # Tensors from outside may share their memory in another run.
            last_write = max(last_writes.get(storage, -1), last_outside_write if storage in shared else -1)
            source, rate = self._table.of_operand(entry.tensor), rates.get(storage, _ChangeRate.NEVER)
            if entry.is_new:
                copy = self._add_copy(entry.value, source, rate, last_write > position, storage in shared, known)
                self.inputs.append(HostInput(entry.value, entry.purpose, source, copy))
                taken[entry.value] = position, copy
            elif entry.value not in taken:
                if last_write >= 0 or storage not in shared:
                    raise Unproven("it changes a host tensor that the step has handed to the device before")
                self.earlier_inputs.append(HostInput(entry.value, entry.purpose, source, None))
                taken[entry.value] = position, None
            else:
                taken_at, copy = taken[entry.value]
                if last_write > taken_at and rate is not _ChangeRate.NEVER:
                    # The write has left the values as they were this time, which has to hold in each run.
                    self._script_for(rate).append_on_slots(is_same, [source, copy], outcome_of(True))  # type: ignore[list-item]

    def _script_for(self, rate: _ChangeRate) -> Script:
        return self._steady if rate is _ChangeRate.WITH_THE_USER else self._varying

    def _add_copy(
        self,
        value: Value,
        source: int,
        rate: _ChangeRate,
        is_written_later: bool,
        is_shared: bool,
        known: Dict[Value, Any],
    ) -> Optional[int]:
        """Returns the slot that will hold an input's values in a memory that nobody changes.

        Returns ``None`` if only the caller of :meth:`run` can tell whether a copy is needed.
        """
        if rate is _ChangeRate.NEVER:
            return self._table.new(known[value] if known[value] is value.node.constant else copy_of(known[value]))
        if rate is _ChangeRate.WITH_THE_USER:
            return self._steady.append_on_slots(partial(_snapshot, value), [source])
        if is_written_later or value.node.constant is not None:
            return self._varying.append_on_slots(partial(_snapshot, value), [source])
        return None if is_shared else source

    def run(self, arguments: Sequence[Any], is_undisturbed: bool = False) -> Optional[Slots]:
        """Does the work for these arguments, and returns the slots.

        If a check fails, it undoes its changes and returns ``None``. ``is_undisturbed`` tells that none of the user's
        Python has run since the last run.
        """
        if self._steady_slots is None or (self._steady and not is_undisturbed):
            self._steady_slots = None
            slots = self._table.filled_with([None] * self._argument_count)
            if not self._steady.run(slots):
                return None
            self._steady_slots = slots[self._argument_count :]
        slots = [*arguments, *self._steady_slots]
        backups = [(slots[place], copy_of(slots[place])) for place in self._at_risk]
        states = [(generator, generator.get_state()) for generator in self.generators]
        if not self._varying.run(slots):
            for tensor, values in backups:
                tensor.copy_(values)
            for generator, state in states:
                generator.set_state(state)
            return None
        if self.counters:
            private.add_to_each(self.counters, self._increments)
        return slots


def _snapshot(value: Value, tensor: Tensor) -> Tensor:
    """Returns the tensor's current values: the programs' constant for this input if that is equal, or a copy."""
    constant = constant_for(value, tensor)
    return copy_of(tensor) if constant is None else constant


def _summary(call: HostCall) -> str:
    """Returns the torch call as text, without its tensors."""
    return f"{function_name(call.func)}{map_tensors((call.args, call.kwargs), lambda tensor: None)}"


def _operands(entry: LogEntry) -> List[Tensor]:
    return tensors_in((entry.args, entry.kwargs)) if isinstance(entry, HostCall) else [entry.tensor]


def _last_writes(entries: Sequence[LogEntry]) -> Dict[int, int]:
    """Returns for each storage that is changed in place the position of the last entry that changes it."""
    positions = {}
    for position, entry in enumerate(entries):
        if isinstance(entry, HostCall):
            for tensor in entry.written:
                positions[storage_id(tensor)] = position
    return positions


def _tensors_from_outside(
    entries: Sequence[LogEntry], arguments: Sequence[Tensor], returned: Sequence[Tensor]
) -> Dict[int, List[Tensor]]:
    """Returns the tensors that no logged call has made, by their storage."""
    outside = {id(each): each for each in arguments}
    made: Set[int] = set()
    for entry in entries:
        outside.update({id(each): each for each in _operands(entry) if id(each) not in made})
        if isinstance(entry, HostCall):
            made.update(map(id, entry.results))
    outside.update({id(each): each for each in returned if id(each) not in made})
    by_storage: Dict[int, List[Tensor]] = {}
    for tensor in outside.values():
        by_storage.setdefault(storage_id(tensor), []).append(tensor)
    return by_storage


def _without_counters(entries: Sequence[LogEntry], outside: Set[int]) -> Tuple[List[LogEntry], Dict[int, List[Tensor]]]:
    """Separates the calls that only add an integer to an otherwise unused tensor, as batch norm's counter does.

    Returns the other entries, and the counters by their increment. Those can all be advanced at once, at the end.
    """

    def only_counts(entry: LogEntry) -> bool:
        if not isinstance(entry, HostCall) or function_name(entry.func) not in ("__iadd__", "add_") or entry.kwargs:
            return False
        return len(entry.args) == 2 and type(entry.args[1]) is int and entry.args[0].dtype == torch.long

    used = {storage_id(each) for entry in entries if not only_counts(entry) for each in _operands(entry)}
    others: List[LogEntry] = []
    counters_by_amount: Dict[int, List[Tensor]] = {}
    for entry in entries:
        if isinstance(entry, HostCall) and only_counts(entry) and storage_id(entry.args[0]) in outside - used:
            counters_by_amount.setdefault(entry.args[1], []).append(entry.args[0])
        else:
            others.append(entry)
    return others, counters_by_amount


def _without_dead_calls(entries: Sequence[LogEntry], visible: Set[int]) -> List[LogEntry]:
    """Returns the entries without the calls whose results reach neither the device nor a ``visible`` storage.

    A call also stays if its success or the shape of its result may depend on values.
    """
    needed: Set[int] = set()
    alive = []
    for entry in reversed(entries):
        if isinstance(entry, HostCall) and has_fixed_shape(function_name(entry.func), entry):
            is_seen = not visible.isdisjoint(storages_changed(entry))
            if not is_seen and needed.isdisjoint(storages_changed(entry)):
                continue
        needed.update(map(storage_id, _operands(entry)))
        alive.append(entry)
    return alive[::-1]


def _rate_of(call: HostCall, rates: Dict[int, _ChangeRate]) -> _ChangeRate:
    """Returns how often a call has to run, which is as often as any storage that it uses can change."""
    if call.generators:
        return _ChangeRate.WITH_EACH_BATCH
    return max(
        (rates.get(each, _ChangeRate.NEVER) for each in storages_read(call) | storages_changed(call)),
        default=_ChangeRate.NEVER,
    )


def _change_rates(entries: Sequence[LogEntry], outside: Set[int], varying: Set[int]) -> Dict[int, _ChangeRate]:
    """Returns how often each storage can change.

    A storage has to be computed again whenever a call runs that changes it, or that reads it before its last change.
    """
    rates = {**dict.fromkeys(outside, _ChangeRate.WITH_THE_USER), **dict.fromkeys(varying, _ChangeRate.WITH_EACH_BATCH)}
    calls = [entry for entry in entries if isinstance(entry, HostCall)]
    last_writes = _last_writes(calls)
    before: Optional[Dict[int, _ChangeRate]] = None
    while rates != before:
        before = dict(rates)
        for position, call in enumerate(calls):
            overwritten = {each for each in storages_read(call) if last_writes.get(each, -1) > position}
            rates.update(dict.fromkeys(storages_changed(call) | overwritten, _rate_of(call, rates)))
    return rates
