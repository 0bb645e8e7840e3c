"""Marks the functions of ours that a step's Python runs into, so that a proof for replay knows how to treat them."""

from types import CodeType
from typing import Callable, Set, TypeVar

_Function = TypeVar("_Function", bound=Callable)

TRUSTED_CODE: Set[CodeType] = set()
TRANSPARENT_CODE: Set[CodeType] = set()


def trusted(function: _Function) -> _Function:
    """Marks a function within which a proof watches nothing.

    The function must call ``forbid_replay`` itself if it does more than add to the tape.
    """
    TRUSTED_CODE.add(function.__code__)
    return function


def transparent(function: _Function) -> _Function:
    """Marks a wrapper that only passes a call on.

    A proof watches the functions that the wrapper calls, but not the wrapper's own instructions.
    """
    TRANSPARENT_CODE.add(function.__code__)
    return function
