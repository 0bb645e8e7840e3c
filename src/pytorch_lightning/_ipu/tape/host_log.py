"""Logs the torch calls that a step makes on the host, and the host tensors that it hands to the device."""

from typing import (
    Any,
    Callable,
    ContextManager,
    Dict,
    List,
    NamedTuple,
    Optional,
    Protocol,
    Sequence,
    Set,
    Tuple,
    Union,
)

import torch
from torch import Tensor

from ..base import trees
from ..base.calls import Arguments, Keywords, map_tensors, tensors_in, written_by
from ..base.storages import storage_id
from .graph import Value

_LIFT_FRESH = torch.ops.aten.lift_fresh.default


class HostCall(NamedTuple):
    """One call that the host has made, of a torch function or of an operator that no function has led to."""

    func: Callable
    args: Arguments
    kwargs: Keywords
    results: List[Tensor]
    outcome: Any = None  #: what Python can tell of the result. It is noted only for a witness
    written: Sequence[Tensor] = ()
    generators: Sequence[torch.Generator] = ()  #: those that it has drawn from
    needs_widening: bool = False  #: whether torch can only make it beneath ``Widening``


class Handover(NamedTuple):
    """Notes that a host tensor has become an input of the graph."""

    tensor: Tensor
    value: Value
    purpose: str
    is_new: bool  #: if not, the step has handed it over before, with the same values


LogEntry = Union[HostCall, Handover]


class Witness(Protocol):
    """Watches a part of the step in order to replay it later. The tape tells it what that part does."""

    def forbid(self, reason: str) -> None:
        """Is told that the step has done something that a replay would not do again."""

    def tape_call(self, func: Callable, name: str, args: Arguments, kwargs: Keywords) -> ContextManager:
        """Returns the context for a call that goes onto the tape."""

    def note_host_call(self, call: HostCall, is_operator: bool) -> None:
        """Is told of each new entry for a call on the host."""

    def note_handover(self, tensor: Tensor) -> None:
        """Is told that a host tensor becomes an input."""

    def note_question(self, name: str, args: Arguments) -> None:
        """Is told that the step asks for a tensor's shape or the like."""

    def note_weight(self, weight: Tensor) -> None:
        """Is told that the step uses this weight."""


def outcome_of(result: Any) -> Any:
    """Returns all that Python can learn of a call's result without another call: a shape, or else a value."""
    if isinstance(result, Tensor):
        return result.shape
    return tuple(map(outcome_of, result)) if isinstance(result, (list, tuple)) else repr(result)


class HostLog:
    """Holds the entries of one step, in order. The ``Tracker`` makes one for each step.

    The log keeps the entries' tensors alive, so that their identities stay unique.
    """

    def __init__(self, batch: Any) -> None:
        self.batch = trees.tensors_of(batch)
        self.entries: List[LogEntry] = []
        self.witness: Optional[Witness] = None
        self.draws = False  #: whether any call has drawn random numbers
        self.is_in_call = False  #: while it is set, operators count as parts of the call that is under way
        self._writes: Dict[int, int] = {}  # how often each storage has been written to
        # What the operators of the call that is under way have done so far.
        self._written: List[Tensor] = []
        self._generators: List[torch.Generator] = []
        self._needs_widening = False
        # The storages that follow from the batch or from random numbers, as of the first `_followed` entries.
        self._varying: Optional[Set[int]] = None
        self._followed = 0

    def forbid_replay(self, reason: str) -> None:
        """Tells the witness, if there is one, why the part that it watches must not be replayed."""
        if self.witness is not None:
            self.witness.forbid(reason)

    def run_call(self, func: Callable, args: Arguments, kwargs: Keywords) -> Tuple[Any, HostCall]:
        """Makes the call, and returns its result and its entry."""
        self.is_in_call = True
        try:
            result = func(*args, **kwargs)
        except BaseException:
            self.forbid_replay("a torch call raises an exception")
            raise
        finally:
            self.is_in_call = False
        if list in map(type, args) or list in map(type, kwargs.values()):  # the step may change it later
            args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor)
        return result, self._add_call(func, args, kwargs, result, is_operator=False)

    def add_operator(self, op: Any, args: Arguments, kwargs: Keywords, result: Any, is_widened: bool = False) -> None:
        """Notes an ATen operator that has run."""
        written = written_by(op, args, kwargs)
        if written:
            self._written += written
            self.note_writes(written)
        if torch.Tag.nondeterministic_seeded in op.tags:
            given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
            self._generators += given or [torch.default_generator]
        self._needs_widening |= is_widened
        if not self.is_in_call:  # what `torch.tensor` has made is new in each step
            self._add_call(torch.clone if op is _LIFT_FRESH else op, args, kwargs, result, is_operator=True)

    def _add_call(self, func: Callable, args: Arguments, kwargs: Keywords, result: Any, is_operator: bool) -> HostCall:
        results = [result] if isinstance(result, Tensor) else []
        if isinstance(result, (list, tuple)) and result and isinstance(result[0], Tensor):
            results = tensors_in(result)
        outcome = None if self.witness is None else outcome_of(result)
        call = HostCall(func, args, kwargs, results, outcome, self._written, self._generators, self._needs_widening)
        self._written, self._generators, self._needs_widening = [], [], False
        self.add(call)
        if self.witness is not None:
            self.witness.note_host_call(call, is_operator)
        return call

    def add(self, call: HostCall) -> None:
        self.entries.append(call)
        self.draws |= bool(call.generators)

    def add_handover(self, tensor: Tensor, value: Value, purpose: str, is_new: bool) -> None:
        if is_new or self.witness is not None:
            self.entries.append(Handover(tensor, value, purpose, is_new))
        if self.witness is not None:
            self.witness.note_handover(tensor)

    def note_writes(self, tensors: Sequence[Tensor]) -> None:
        for storage in map(storage_id, tensors):
            self._writes[storage] = self._writes.get(storage, 0) + 1

    def count_writes(self, tensor: Tensor) -> int:
        """Tells how often the step has written to the tensor's memory so far."""
        return self._writes.get(storage_id(tensor), 0) if self._writes else 0

    def varies(self, tensor: Tensor) -> bool:
        """Tells whether the tensor follows from the batch or from random numbers."""
        if self._varying is None:
            self._varying = set(map(storage_id, self.batch))
        for call in self.entries[self._followed :]:
            if isinstance(call, HostCall) and (call.generators or not self._varying.isdisjoint(storages_read(call))):
                self._varying.update(storages_changed(call))
        self._followed = len(self.entries)
        return storage_id(tensor) in self._varying


def storages_read(call: HostCall) -> Set[int]:
    """Returns the storages of the call's arguments."""
    return set(map(storage_id, tensors_in((call.args, call.kwargs))))


def storages_changed(call: HostCall) -> Set[int]:
    """Returns the storages of the call's results, and those that it writes to."""
    return set(map(storage_id, (*call.results, *call.written)))
