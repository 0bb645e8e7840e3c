"""Replaces attributes for the length of a fit."""

from contextlib import ExitStack
from typing import Any


def replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Sets an attribute of `owner`, and has `undo` restore the one that it had, or remove it."""
    previous = vars(owner).get(name)
    if previous is None:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, previous)
    setattr(owner, name, value)
