"""What a step does on the host, so that its inputs to the device can be made for another batch without its Python."""

from contextlib import nullcontext
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor

from ..base import trees
from ..base.calls import Arguments, Keywords, map_tensors, substitute, tensors_in, written_by
from ..base.storages import storage_id
from .graph import Operand, Value
from .widening import run_operator

_LIFT = torch.ops.aten.lift_fresh.default


class Entry(NamedTuple):
    op: Any  #: an ATen operator, or the input that the one argument becomes
    args: Arguments
    kwargs: Keywords
    result: Any


def _draws(op: Any) -> bool:
    return not isinstance(op, Value) and torch.Tag.nondeterministic_seeded in op.tags


class HostLog:
    """The operators that one step has run on the host. It keeps their tensors alive, so that identities stay unique."""

    def __init__(self, batch: Any) -> None:
        self.batch = trees.tensors_of(batch)
        self.entries: List[Entry] = []
        self._varying: Optional[Set[int]] = None
        self._followed = 0

    def add(self, op: Any, args: Arguments, kwargs: Keywords, result: Any) -> None:
        self.entries.append(Entry(op, args, kwargs, result))

    def varies(self, tensor: Tensor) -> bool:
        """Whether it follows from the batch or from random numbers."""
        if self._varying is None:
            self._varying = set(map(storage_id, self.batch))
        for op, args, kwargs, result in self.entries[self._followed :]:
            if _draws(op) or not self._varying.isdisjoint(map(storage_id, tensors_in((args, kwargs)))):
                self._varying.update(map(storage_id, tensors_in(result)))
        self._followed = len(self.entries)
        return storage_id(tensor) in self._varying

    def has_written(self, tensor: Tensor) -> bool:
        calls = (entry[:3] for entry in self.entries if not isinstance(entry.op, Value))
        return any(storage_id(each) == storage_id(tensor) for call in calls for each in written_by(*call))

    def draws(self) -> bool:
        return any(_draws(entry.op) for entry in self.entries)


class Script:
    """Tensors from outside the step are taken as they are when it is played. Python's numbers stay as they were."""

    def __init__(self, log: HostLog, inputs: Optional[Iterable[Value]] = None) -> None:
        """With ``inputs`` it makes only those, and changes nothing that outlives a step."""
        entries = log.entries if inputs is None else _needed(log.entries, set(inputs))
        #: Those that it draws from.
        self.generators = {
            each.kwargs.get("generator") or torch.default_generator for each in entries if _draws(each.op)
        }
        self._computes = not all(type(entry.op) is Value for entry in entries)
        self.forms = forms_of(log.batch)
        slots = {id(tensor): position for position, tensor in enumerate(log.batch)}
        self._size = len(log.batch)
        self._lines: List[Tuple[Any, Any, List[int]]] = []
        self._copies_first = inputs is not None and any(
            not isinstance(entry.op, Value) and written_by(*entry[:3]) for entry in entries
        )
        self._kept: Dict[int, Tensor] = {}

        def slot(tensor: Tensor) -> int:
            slots[id(tensor)], self._size = self._size, self._size + 1
            return self._size - 1

        def operand(tensor: Tensor) -> Operand:
            if id(tensor) not in slots:
                self._kept[slot(tensor)] = tensor
            return Operand(slots[id(tensor)])

        for op, args, kwargs, result in entries:
            arguments = map_tensors((args, kwargs), operand)
            # What `torch.tensor` has made is new in each step.
            op = torch.ops.aten.clone.default if op is _LIFT else op
            self._lines.append((op, arguments, [slot(tensor) for tensor in tensors_in(result)]))

    def fits(self, batch: Any) -> bool:
        return forms_of(batch) == self.forms

    def is_like(self, other: "Script") -> bool:
        def plain(script: Script) -> Any:
            return [(op, substitute(arguments, Operand, lambda each: each.index)) for op, arguments, _ in script._lines]

        pairs = zip(self._kept.values(), other._kept.values())
        return repr(plain(self)) == repr(plain(other)) and all(
            one is two or torch.equal(one, two) for one, two in pairs
        )

    def play(self, batch: Any) -> Dict[Value, Tensor]:
        tensors = dict(enumerate(trees.tensors_of(batch)))
        tensors.update(self._kept)
        if self._copies_first:
            tensors = {position: tensor.detach().clone() for position, tensor in tensors.items()}
        inputs = {}
        with torch.no_grad() if self._computes else nullcontext():
            for op, (args, kwargs), results in self._lines:
                if type(op) is Value:
                    inputs[op] = copy_of(tensors[args[0].index])
                    continue
                args, kwargs = substitute((args, kwargs), Operand, lambda operand: tensors[operand.index])
                result = run_operator(op, args, kwargs)
                tensors.update(zip(results, [result] if type(result) is Tensor else tensors_in(result)))
        return inputs


def copy_of(tensor: Tensor) -> Tensor:
    return (tensor.detach() if tensor.requires_grad else tensor).clone()


def forms_of(batch: Any) -> List[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in trees.tensors_of(batch)]


def _needed(entries: List[Entry], inputs: Set[Value]) -> List[Entry]:
    """Every draw is needed, since it moves the generator."""
    storages: Set[int] = set()
    needed = []
    for entry in reversed(entries):
        op, args, kwargs, result = entry
        if op in inputs or _draws(op) or not storages.isdisjoint(map(storage_id, tensors_in(result))):
            storages.update(map(storage_id, tensors_in((args, kwargs))))
            needed.append(entry)
    return needed[::-1]
