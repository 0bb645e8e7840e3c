"""Temporary changes to objects and classes."""

import threading
from contextlib import contextmanager
from typing import Any, Callable, Dict, Iterator, List, Tuple

_ABSENT = object()
_LOCK = threading.Lock()
_WRAPPED: Dict[Tuple[int, str], List[Any]] = {}  # the original, and the number of runs that need the wrapper


@contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Puts ``attributes`` into the instance's own dictionary, past any ``__setattr__``."""
    store = vars(instance)
    before = {name: store.get(name, _ABSENT) for name in attributes}
    try:
        store.update(attributes)
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                store.pop(name, None)
            else:
                store[name] = value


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
            setattr(owner, name, wrap(getattr(owner, name)))
        _WRAPPED[key][1] += 1
    try:
        yield
    finally:
        with _LOCK:
            _WRAPPED[key][1] -= 1
            if not _WRAPPED[key][1]:
                original, _ = _WRAPPED.pop(key)
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)
