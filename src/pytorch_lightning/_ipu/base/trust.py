"""Marks the functions of ours that a step's Python runs into, so that a proof for replay knows how to treat them."""

from types import CodeType
from typing import Callable, Set, TypeVar

_Function = TypeVar("_Function", bound=Callable)

TRUSTED_CODE: Set[CodeType] = set()
TRANSPARENT_CODE: Set[CodeType] = set()


def trusted(function: _Function) -> _Function:
    """A proof watches nothing within it. It must forbid the replay itself if it does more than add to the tape."""
    TRUSTED_CODE.add(function.__code__)
    return function


def transparent(function: _Function) -> _Function:
    """It only passes a call on. A proof watches the functions that it calls, and not its own instructions."""
    TRANSPARENT_CODE.add(function.__code__)
    return function
