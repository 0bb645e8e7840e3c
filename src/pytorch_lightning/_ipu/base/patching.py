"""Temporary changes to objects and classes."""

import threading
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Tuple

_ABSENT = object()
_LOCK = threading.Lock()
_WRAPPED: Dict[Tuple[int, str], List[Any]] = {}  # the original, and the number of runs that need the wrapper


class shadowed:  # a generator would take three times as long, several times in each step
    """Puts ``attributes`` into the instance's own dictionary, past any ``__setattr__``."""

    __slots__ = ("_attributes", "_before", "_store")

    def __init__(self, instance: Any, **attributes: Any) -> None:
        self._store, self._attributes = vars(instance), attributes

    def __enter__(self) -> None:
        store = self._store
        self._before = [(name, store.get(name, _ABSENT)) for name in self._attributes]
        store.update(self._attributes)

    def __exit__(self, *exception: Any) -> None:
        for name, value in self._before:
            if value is _ABSENT:
                self._store.pop(name, None)
            else:
                self._store[name] = value


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Like :func:`shadowed`, for a property."""
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """For a class or a module, which all threads share. The wrapper must act as the original does for anyone else."""
    key = id(owner), name
    with _LOCK:
        if key not in _WRAPPED:
            _WRAPPED[key] = [vars(owner).get(name, _ABSENT), 0]
            setattr(owner, name, wrap(getattr(owner, name, None)))
        _WRAPPED[key][1] += 1
    try:
        yield
    finally:
        with _LOCK:
            _WRAPPED[key][1] -= 1
            if not _WRAPPED[key][1]:
                original, _ = _WRAPPED.pop(key)
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
