"""Argument checks that the public names share."""

from numbers import Integral
from typing import Any


def whole_number(name: str, value: Any, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` is {value!r}, a {type(value).__name__}. Pass an integer of at least {minimum}.")
    if value < minimum:
        raise ValueError(f"`{name}` is {value}, which is too small. Pass an integer of at least {minimum}.")
    return int(value)
