"""The Python values that a program was compiled with, and whether they still hold."""

from collections import deque
from types import SimpleNamespace
from typing import Any, Dict, List, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..data.trees import PRIMITIVES

CONTAINERS = (list, dict, deque, set, SimpleNamespace)
ABSENT = object()
_DEEPEST = 6
_MOST_VALUES_COMPARED = 64


class Source(NamedTuple):
    owner: Any
    name: str
    label: str  #: as the user would write it

    def read(self) -> Any:
        return getattr(self.owner, self.name, ABSENT)


def is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return isinstance(value, (*PRIMITIVES, np.generic)) and value == value  # not NaN


def fingerprint(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or value.device.type != "cpu":
            return id(value)
        if value.numel() <= _MOST_VALUES_COMPARED:  # an edit through `.data` moves no version
            return id(value), repr(value.tolist())
        return id(value), 0 if value.is_inference() else value._version
    if is_immutable(value):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if depth < _DEEPEST and isinstance(value, (*CONTAINERS, tuple)):
        items = vars(value) if isinstance(value, SimpleNamespace) else value
        return [fingerprint(item, depth + 1) for item in (items.items() if isinstance(items, dict) else items)]
    return repr(value) if isinstance(value, (float, np.generic)) else id(value)


class Guards:
    def __init__(self, values: Dict[str, Any], sources: Dict[str, Source]) -> None:
        self._simple = [sources[label] for label, value in values.items() if is_immutable(value)]
        self._owners, self._names = [each.owner for each in self._simple], [each.name for each in self._simple]
        self._values = [values[each.label] for each in self._simple]
        # The values stay alive here, so that no other object can get their identity.
        self._others = [(sources[label], fingerprint(v), v) for label, v in values.items() if not is_immutable(v)]

    def hold(self) -> bool:
        try:
            simple_hold = list(map(getattr, self._owners, self._names)) == self._values
        except (AttributeError, RuntimeError, ValueError):  # deleted, or now a tensor or an array
            return False
        return simple_hold and (not self._others or all(fingerprint(s.read()) == was for s, was, _ in self._others))

    def broken(self) -> List[Source]:
        expected = [*zip(self._simple, self._values), *((source, value) for source, value, _ in self._others)]
        return [source for source, value in expected if fingerprint(source.read()) != value]
