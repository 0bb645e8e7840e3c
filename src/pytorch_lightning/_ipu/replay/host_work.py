"""The part of a proven call that the host does again for each batch: its calls on host tensors, each with a check."""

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


class _Pace(IntEnum):
    """How often the contents of a storage can change."""

    NEVER = 0  #: it follows from Python's constants
    WITH_THE_USER = 1  #: it follows from tensors outside the call, which only the user's Python changes
    WITH_EACH_BATCH = 2


class HostInput(NamedTuple):
    """One input of the device, and the slots in which a run leaves it."""

    value: Value
    purpose: str
    source: int  #: the tensor that the call hands over
    copy: Optional[int]  #: its values in a memory that nobody will change, unless the caller has to see to that


class HostWork:
    """Of the logged calls it leaves out those that only offloaded calls need, and those that never change."""

    def __init__(
        self, entries: Sequence[LogEntry], arguments: Sequence[Any], returned: Sequence[Tensor], known: Dict[Value, Any]
    ) -> None:
        """``returned`` are the host tensors in the call's result, and ``known`` has the inputs as they were taken."""
        self._table = SlotTable(arguments)
        self._steady, self._varying = Script(self._table), Script(self._table)
        self.inputs: List[HostInput] = []
        #: The inputs that the step has to have taken before the call.
        self.earlier_inputs: List[HostInput] = []
        given = [each for each in arguments if type(each) is Tensor]
        outside = _tensors_from_outside(entries, given, returned)
        entries, tallies = _without_tallies(entries, {*outside} - {*map(storage_id, (*given, *returned))})
        entries = _without_dead_calls(entries, {*outside, *map(storage_id, returned)})
        written = {storage_id(each) for call in entries if isinstance(call, HostCall) for each in call.written}
        self.writes_outside = not written.isdisjoint(outside)
        varying = outside if self.writes_outside else set(map(storage_id, given))
        paces = _paces(entries, {*outside}, {*varying, *map(storage_id, returned)})
        self._compile(entries, paces, {*outside, *map(storage_id, returned)}, known)
        at_risk = [each for storage in written & {*outside} for each in outside[storage] if 0 not in each.stride()]
        self._at_risk = [self._table.of_operand(each, as_at_first=True) for each in at_risk]
        #: The tensors that it only counts up, and their increments.
        self.counters = [counter for counters in tallies.values() for counter in counters]
        self._increments = [torch.tensor(amount) for amount, counters in tallies.items() for _ in counters]
        self._returned = {id(each): self._table.of_operand(each) for each in returned}
        self.outside = [each for tensors in outside.values() for each in tensors if not any(each is it for it in given)]
        #: It is equal for calls that have done the same.
        self.summary = [_summary(entry) for entry in entries if isinstance(entry, HostCall)]
        self.outcomes = [entry.outcome for entry in entries if isinstance(entry, HostCall)]
        self.generators = self._varying.generators
        self._steady_slots: Optional[Slots] = None
        self._count = len(arguments)

    def slot_of(self, tensor: Any) -> Optional[int]:
        return self._returned.get(id(tensor))

    def outside_tensor(self, place: int, arguments: Sequence[Any]) -> Tensor:
        return arguments[place] if place < len(arguments) else self._table.initial[place]

    def _compile(
        self, entries: Sequence[LogEntry], paces: Dict[int, _Pace], shared: Set[int], known: Dict[Value, Any]
    ) -> None:
        last_writes = {
            storage_id(each): at
            for at, call in enumerate(entries)
            if isinstance(call, HostCall)
            for each in call.written
        }
        last_outside_write = max((at for storage, at in last_writes.items() if storage in shared), default=-1)
        taken: Dict[Value, Tuple[int, Optional[int]]] = {}  # where, and into which slot
        for position, entry in enumerate(entries):
            if isinstance(entry, HostCall):
                pace = _pace_of(entry, paces)
                if pace is not _Pace.NEVER:
                    (self._steady if pace is _Pace.WITH_THE_USER else self._varying).append(entry)
                continue
            storage = storage_id(entry.tensor)
            # Tensors from outside may share their memory in another run.
            last_write = max(last_writes.get(storage, -1), last_outside_write if storage in shared else -1)
            source, pace = self._table.of_operand(entry.tensor), paces.get(storage, _Pace.NEVER)
            if entry.is_new:
                copy = self._add_copy(entry.value, source, pace, last_write > position, storage in shared, known)
                self.inputs.append(HostInput(entry.value, entry.purpose, source, copy))
                taken[entry.value] = position, copy
            elif entry.value not in taken:
                if last_write >= 0 or storage not in shared:
                    raise Unproven("it changes a host tensor that the step has handed to the device before")
                self.earlier_inputs.append(HostInput(entry.value, entry.purpose, source, None))
                taken[entry.value] = position, None
            elif last_write > taken[entry.value][0] and pace is not _Pace.NEVER:  # that write may have changed nothing
                script = self._steady if pace is _Pace.WITH_THE_USER else self._varying
                script.append_on_slots(is_same, [source, taken[entry.value][1]], outcome_of(True))  # type: ignore[list-item]

    def _add_copy(
        self, value: Value, source: int, pace: _Pace, is_written_later: bool, is_shared: bool, known: Dict[Value, Any]
    ) -> Optional[int]:
        if pace is _Pace.NEVER:
            return self._table.new(known[value] if known[value] is value.node.constant else copy_of(known[value]))
        if pace is _Pace.WITH_THE_USER:
            return self._steady.append_on_slots(partial(_snapshot, value), [source])
        if is_written_later or value.node.constant is not None:
            return self._varying.append_on_slots(partial(_snapshot, value), [source])
        return None if is_shared else source

    def run(self, arguments: Sequence[Any], is_undisturbed: bool = False) -> Optional[Slots]:
        """Returns the slots, or ``None`` if a check fails. Then nothing has changed.

        ``is_undisturbed`` tells that none of the user's Python has run since the last time.
        """
        if self._steady_slots is None or (self._steady and not is_undisturbed):
            self._steady_slots, slots = None, self._table.filled_with([None] * self._count)
            if not self._steady.run(slots):
                return None
            self._steady_slots = slots[self._count :]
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
    constant = constant_for(value, tensor)
    return copy_of(tensor) if constant is None else constant


def _summary(call: HostCall) -> str:
    return f"{function_name(call.func)}{map_tensors((call.args, call.kwargs), lambda tensor: None)}"


def _operands(entry: LogEntry) -> List[Tensor]:
    return tensors_in((entry.args, entry.kwargs)) if isinstance(entry, HostCall) else [entry.tensor]


def _tensors_from_outside(
    entries: Sequence[LogEntry], arguments: Sequence[Tensor], returned: Sequence[Tensor]
) -> Dict[int, List[Tensor]]:
    """Returns those that no call has made, by their storage."""
    outside = {id(each): each for each in arguments}
    made: Set[int] = set()
    for entry in entries:
        outside.update({id(each): each for each in _operands(entry) if id(each) not in made})
        made.update(map(id, entry.results if isinstance(entry, HostCall) else ()))
    outside.update({id(each): each for each in returned if id(each) not in made})
    by_storage: Dict[int, List[Tensor]] = {}
    for tensor in outside.values():
        by_storage.setdefault(storage_id(tensor), []).append(tensor)
    return by_storage


def _without_tallies(entries: Sequence[LogEntry], outside: Set[int]) -> Tuple[List[LogEntry], Dict[int, List[Tensor]]]:
    """Picks out the calls that only count, as each batch norm's does. They can all be made at once, at the end."""

    def counts(entry: LogEntry) -> bool:
        if not isinstance(entry, HostCall) or function_name(entry.func) not in ("__iadd__", "add_") or entry.kwargs:
            return False
        return len(entry.args) == 2 and type(entry.args[1]) is int and entry.args[0].dtype == torch.long

    used = {storage_id(each) for entry in entries if not counts(entry) for each in _operands(entry)}
    others: List[LogEntry] = []
    tallies: Dict[int, List[Tensor]] = {}
    for entry in entries:
        if isinstance(entry, HostCall) and counts(entry) and storage_id(entry.args[0]) in outside - used:
            tallies.setdefault(entry.args[1], []).append(entry.args[0])
        else:
            others.append(entry)
    return others, tallies


def _without_dead_calls(entries: Sequence[LogEntry], visible: Set[int]) -> List[LogEntry]:
    """A call stays if anything uses its result, or if its success or its shape may depend on values."""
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


def _pace_of(call: HostCall, paces: Dict[int, _Pace]) -> _Pace:
    if call.generators:
        return _Pace.WITH_EACH_BATCH
    return max(
        (paces.get(each, _Pace.NEVER) for each in storages_read(call) | storages_changed(call)), default=_Pace.NEVER
    )


def _paces(entries: Sequence[LogEntry], outside: Set[int], varying: Set[int]) -> Dict[int, _Pace]:
    """A storage is as quick as each call that changes it, and as each that reads it before its last change."""
    paces = {**dict.fromkeys(outside, _Pace.WITH_THE_USER), **dict.fromkeys(varying, _Pace.WITH_EACH_BATCH)}
    calls = [entry for entry in entries if isinstance(entry, HostCall)]
    last_writes = {storage_id(each): position for position, call in enumerate(calls) for each in call.written}
    before: Optional[Dict[int, _Pace]] = None
    while paces != before:
        before = dict(paces)
        for position, call in enumerate(calls):
            overwritten = {each for each in storages_read(call) if last_writes.get(each, -1) > position}
            paces.update(dict.fromkeys(storages_changed(call) | overwritten, _pace_of(call, paces)))
    return paces
