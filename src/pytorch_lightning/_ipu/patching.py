"""Temporary changes to single objects."""

from contextlib import contextmanager
from typing import Any, Iterator

_ABSENT = object()


@contextmanager
def shadowed(instance: Any, **attributes: Any) -> Iterator[None]:
    """Puts ``attributes`` into the instance's own dictionary, past any ``__setattr__``."""
    store = vars(instance)
    before = {name: store.get(name, _ABSENT) for name in attributes}
    store.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                store.pop(name, None)
            else:
                store[name] = value


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Like :func:`shadowed`, for a class or a property."""
    before = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
