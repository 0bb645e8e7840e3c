"""Guards: what a proven call has read of older objects, and a quick way to see that all of it still holds."""

from collections import defaultdict
from itertools import chain
from operator import attrgetter, is_
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

from torch import Tensor

from ..base.cpython import DictionaryTags
from ..base.errors import Line
from ..base.private import without_modes

_form = attrgetter("shape", "dtype", "requires_grad", "__class__")


def form_of(tensor: Tensor) -> Any:
    """Returns all that a guard compares of a host tensor: shape, type, ``requires_grad``, class and strides."""
    with without_modes():
        return _form(tensor), tensor.stride()


def items_of(walk: Callable, container: Any) -> List[Any]:
    """Returns the items that ``walk``, such as ``dict.values``, yields for the container."""
    return list(walk(container))


class Guard(NamedTuple):
    """One fact that a proven call relies on: ``read(*arguments)`` has to give ``expected`` again.

    A ``Footprint`` collects the guards while the call is being proven.
    """

    read: Callable
    arguments: Tuple[Any, ...]
    expected: Any
    line: Optional[Line]  #: the user's line at which the call has first read the guarded thing

    def holds(self) -> bool:
        found, expected = self.read(*self.arguments), self.expected
        if self.read is form_of:
            return found == expected
        if self.read is items_of:
            return len(found) == len(expected) and all(map(_is_alike, found, expected))
        return _is_alike(found, expected)

    def subject(self) -> str:
        """Returns the name or the type of the guarded thing, for a message."""
        name = next((each for each in self.arguments if type(each) is str), None)
        owners = (each for each in self.arguments if not callable(each))
        return f"a `{type(next(owners, None)).__name__}`" if name is None else f"`{name}`"


def _is_alike(first: Any, second: Any) -> bool:
    """Tells whether two objects are identical, or are numbers or strings that Python code cannot tell apart.

    Being equal is not enough, since ``1 == True`` and ``0.0 == -0.0``.
    """
    is_value = type(first) is type(second) and type(first) in (bytes, float, int, str)
    return first is second or (is_value and repr(first) == repr(second))


class _GuardGroup:
    """Guards with the same reading function, which are checked together by one ``map`` that runs in C."""

    def __init__(self, read: Callable, guards: List[Guard]) -> None:
        self._read, self._guards = read, guards
        self._arguments = list(zip(*(guard.arguments for guard in guards)))
        self._expected = [guard.expected for guard in guards]
        if read is items_of:
            self._items, self._lengths = list(chain(*self._expected)), list(map(len, self._expected))

    def first_broken(self) -> Optional[Guard]:
        return None if self._is_unchanged() else next((each for each in self._guards if not each.holds()), None)

    def _is_unchanged(self) -> bool:
        """Tells quickly that all guards hold. If it says no, they may still hold, with values that are alike."""
        if self._read is form_of:
            with without_modes():
                (tensors,) = self._arguments
                return list(zip(map(_form, tensors), map(Tensor.stride, tensors))) == self._expected
        found = map(self._read, *self._arguments)
        if self._read is items_of:
            lists = list(found)
            return list(map(len, lists)) == self._lengths and all(map(is_, chain(*lists), self._items))
        return all(map(is_, found, self._expected))


class Guards:
    """All guards of one region, arranged so that they can be checked for each batch.

    Most guards concern a dictionary, and are read only when the dictionary's version tag shows a write.
    """

    def __init__(self, guards: List[Guard]) -> None:
        by_dictionary: Dict[int, List[Guard]] = defaultdict(list)
        by_function: Dict[Callable, List[Guard]] = defaultdict(list)
        dictionaries = {}
        for guard in guards:
            dictionary = _dictionary_of(guard)
            if dictionary is None:
                by_function[guard.read].append(guard)
            else:
                by_dictionary[id(dictionary)].append(guard)
                dictionaries[id(dictionary)] = dictionary
        self._tags = DictionaryTags(list(dictionaries.values()))
        self._of_dictionaries = list(by_dictionary.values())
        # The guards that call a function come last, since an earlier guard may tell that the call is now harmful.
        self._groups = [
            _GuardGroup(read, each) for read, each in sorted(by_function.items(), key=lambda item: item[0] is ask)
        ]

    def first_broken(self) -> Optional[Guard]:
        """Returns a guard that no longer holds, or ``None`` if all hold."""
        for position in self._tags.changed():
            for guard in self._of_dictionaries[position]:
                if guard.read(*guard.arguments) is not guard.expected and not guard.holds():
                    return guard
        self._tags.accept()
        for group in self._groups:
            broken = group.first_broken()
            if broken is not None:
                return broken
        return None


def ask(function: Callable[[], Any]) -> Any:
    """Returns the result of ``function``, for a guard on a state that only a call reveals.

    After an exception it returns a new object, so that the guard fails.
    """
    try:
        return function()
    except Exception:  # the step's own Python will come to that error, if it matters
        return object()


def _dictionary_of(guard: Guard) -> Optional[Dict[Any, Any]]:
    """Returns the dictionary whose tag covers the guard, if there is one."""
    if guard.read in (dict.get, dict.__len__):
        return guard.arguments[0]
    is_in_plain_order = guard.read is items_of and guard.arguments[0] in (dict.__iter__, dict.values)
    return guard.arguments[1] if is_in_plain_order else None
