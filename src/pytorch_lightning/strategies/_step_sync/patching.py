"""Replaces attributes for the length of a fit."""

from contextlib import ExitStack
from functools import partial
from typing import Any


def replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    previous = vars(owner).get(name)
    undo.callback(partial(delattr, owner, name) if previous is None else partial(setattr, owner, name, previous))
    setattr(owner, name, value)
