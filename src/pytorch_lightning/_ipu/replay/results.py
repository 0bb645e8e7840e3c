"""Makes a call's result again: new containers, new stand-ins for the same values, and this run's host tensors."""

import collections
from typing import Any, Callable, Container, Dict, List, Optional

from torch import Tensor

from ..tape import stand_ins
from ..tape.graph import Value
from ..tape.script import Slots
from ..tape.stand_ins import Alias, Handle, Memory, StandIn
from ..tape.step import Step, is_temporary
from .knowledge import ATOMS, Unproven
from .signature import has_only_attributes

_Made = Dict[int, Any]  # what one run has built so far, by the identity of the original
_Maker = Callable[[Step, Slots, _Made], Any]


class ResultPattern:
    """Builds an object like a recorded call's result for each replay.

    It turns the result into a tree of *makers*, functions that each build one object. Objects that were the same in the
    recorded result are the same in each later one, and stand-ins that shared a memory share one again.
    """

    def __init__(
        self,
        result: Any,
        slot_of: Callable[[Any], Optional[int]],
        older: Container[int],
        foreign_memories: Container[int] = (),
        value_of: Callable[[Any], Value] = lambda stand_in: stand_in.handle.value,
    ) -> None:
        """Takes ``result`` apart, or raises ``Unproven`` if it cannot be built again.

        ``slot_of`` gives the slot of an argument or a host tensor, and ``None`` for anything else. The objects whose
        identities are in ``older`` are returned as they are. ``foreign_memories`` has the identities of the arguments'
        memories, of which the result must hold no view.
        """
        self._slot_of = slot_of
        self._older = older
        self._foreign = foreign_memories
        self._value_of = value_of
        self._makers: Dict[int, Optional[_Maker]] = {}  # by an object's identity; `None` while it is being taken apart
        self._alive: List[Any] = []  # so that identities stay unique
        self.stand_ins: List[int] = []  #: the identities of the stand-ins in the recorded result
        self._make = self._maker(result)
        # The pattern must not keep the recorded result, or its stand-ins, alive.
        del self._slot_of, self._older, self._foreign, self._value_of, self._makers, self._alive

    def build(self, step: Step, slots: Slots) -> Any:
        """Returns a new result, with stand-ins of ``step`` and the host tensors in ``slots``."""
        return self._make(step, slots, {})

    def _maker(self, item: Any) -> _Maker:
        if type(item) in ATOMS or id(item) in self._older:
            return lambda step, slots, made: item
        place, key = self._slot_of(item), id(item)
        if place is not None:
            return lambda step, slots, made: slots[place]
        if key not in self._makers:
            self._makers[key] = None
            self._alive.append(item)
            self._makers[key] = _once(key, self._new_maker(item))
        maker = self._makers[key]
        if maker is None:
            raise Unproven("it returns a container that holds itself")
        return maker

    def _new_maker(self, item: Any) -> _Maker:
        kind: Any = type(item)
        if kind is StandIn:
            return self._stand_in_maker(item)
        if isinstance(item, (list, tuple)) and not kind.__dictoffset__:
            parts, new = list(map(self._maker, item)), getattr(kind, "_make", kind)
            return lambda step, slots, made: new([part(step, slots, made) for part in parts])
        is_plain = kind in (dict, collections.OrderedDict) or has_only_attributes(kind, dict, collections.OrderedDict)
        if not is_plain or isinstance(item, Tensor):
            raise Unproven(f"it returns a `{kind.__name__}`")
        return self._object_maker(item)

    def _object_maker(self, item: Any) -> _Maker:
        """Returns the maker of a dictionary or a plain object.

        The maker runs none of the class's own Python, since that was a part of the recorded call.
        """
        kind = type(item)
        base: Any = next(each for each in (collections.OrderedDict, dict, object) if issubclass(kind, each))
        entries = []
        if base is not object:
            entries = [(self._maker(key), self._maker(each)) for key, each in base.items(item)]
        attributes = []
        if kind is not dict:
            attributes = [(name, self._maker(each)) for name, each in vars(item).items()]

        def make(step: Step, slots: Slots, made: _Made) -> Any:
            new = base.__new__(kind)
            for key, part in entries:
                base.__setitem__(new, key(step, slots, made), part(step, slots, made))
            for name, part in attributes:
                vars(new)[name] = part(step, slots, made)
            return new

        return make

    def _stand_in_maker(self, stand_in: StandIn) -> _Maker:
        value, requires_grad = self._value_of(stand_in), stand_in.requires_grad
        memory, alias = stand_in.handle.memory, stand_in.handle.alias
        is_own = memory is None or (is_temporary(memory) and memory.link is None and id(memory) not in self._foreign)
        if not is_own or len(vars(stand_in)) > 1 or (alias is not None and alias.history is not None):
            raise Unproven("it returns a view of an argument or of a weight")
        self.stand_ins.append(id(stand_in))
        self._alive += [memory, alias]
        new_memory, new_alias = _memory_maker(memory), _alias_maker(alias)

        def make(step: Step, slots: Slots, made: _Made) -> StandIn:
            handle = Handle(step, value, new_memory(step, slots, made), new_alias(step, slots, made))
            new = stand_ins.make(handle, requires_grad)
            step.hold(new)
            return new

        return make


def _once(key: int, make: _Maker) -> _Maker:
    """Returns a maker that builds its object only once for each result, however often the result refers to it."""

    def make_once(step: Step, slots: Slots, made: _Made) -> Any:
        if key not in made:
            made[key] = make(step, slots, made)
        return made[key]

    return make_once


def _nothing(step: Step, slots: Slots, made: _Made) -> None:
    return None


def _memory_maker(memory: Optional[Memory]) -> _Maker:
    if memory is None:
        return _nothing
    value, parts = memory.value, memory.parts

    def make(step: Step, slots: Slots, made: _Made) -> Memory:
        new = Memory(step, value)
        new.parts = parts
        return new

    return _once(id(memory), make)


def _alias_maker(alias: Optional[Alias]) -> _Maker:
    if alias is None:
        return _nothing
    has_own_version = alias.has_own_version
    return _once(id(alias), lambda step, slots, made: Alias(has_own_version))
