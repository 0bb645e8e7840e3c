"""Temporary changes to objects and classes."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterator, Tuple

_ABSENT = object()
_LOCK = threading.Lock()


@dataclass
class _WrappedMember:
    """Remembers how to undo :func:`wrapped`, and when."""

    original: Any  #: ``_ABSENT`` if the owner had no such member of its own
    users: int = 0  #: the number of open blocks that need the wrapper


_WRAPPED: Dict[Tuple[int, str], _WrappedMember] = {}  # by the owner's identity and the member's name


class shadowed:  # a generator would take three times as long, several times in each step
    """A context that puts ``attributes`` into an instance's own dictionary, and restores that afterwards.

    No ``__setattr__`` of the instance runs.
    """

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
    """Sets an attribute for the length of the block. Unlike :class:`shadowed`, it also works for a property."""
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces a member of a class or a module with ``wrap(member)`` for the length of the block.

    All threads share the owner, so the wrapper must act as the original does for anybody else. Blocks that overlap
    share the first one's wrapper, and the last to end restores the original.
    """
    key = id(owner), name
    with _LOCK:
        if key not in _WRAPPED:
            _WRAPPED[key] = _WrappedMember(vars(owner).get(name, _ABSENT))
            setattr(owner, name, wrap(getattr(owner, name, None)))
        member = _WRAPPED[key]
        member.users += 1
    try:
        yield
    finally:
        with _LOCK:
            member.users -= 1
            if not member.users:
                del _WRAPPED[key]
                if member.original is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, member.original)
