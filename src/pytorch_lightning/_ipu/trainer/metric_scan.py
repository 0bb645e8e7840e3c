"""Tells whether a metric's ``update`` would do the same later, so that it can wait for the device."""

import dis
from enum import Enum
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Iterator, Optional, Set

import torch
from torchmetrics import Metric

from . import hook_scan, internals

_DRAWS = {"bernoulli", "multinomial", "rand", "rand_like", "randint", "randn", "randn_like", "random", "randperm"}
_FIXED = (bool, bytes, float, int, str, type(None), Enum, torch.device, torch.dtype)
_LIBRARIES = ("builtins", "math", "numpy", "scipy", "sklearn", "torch", "torchmetrics")


@lru_cache(maxsize=None)
def may_draw(kind: Any) -> bool:
    """Tells whether the ``update`` of a class of metric may draw random numbers.

    Such an update must not wait, or it would take other numbers than on the CPU.
    """
    return hook_scan.mentions(_DRAWS, kind.update, [kind])


def keeps_to_itself(metric: Metric) -> bool:
    """Tells whether ``update`` uses nothing but its arguments, the metric's states, and settings that cannot change.

    That is taken for granted of torchmetrics' own. A user's may call the model, or read what a hook changes.
    """
    kind: Any = type(metric)
    if _is_of_library(kind.update):
        return True
    reach = _reach_of(kind)
    if reach is None or not all(internals.is_state(name, vars(metric)) for name in reach.written):
        return False
    held = {**vars(metric), **dict(metric.named_children()), **dict(metric.named_parameters(recurse=False))}
    held.update(metric.named_buffers(recurse=False))
    names = (reach.read & held.keys()) - {"compute", "update"}  # torchmetrics keeps its wrappers of those there
    settings = (held[name] for name in names if not internals.is_state(name, vars(metric)))
    return all(_is_fixed(each) or (isinstance(each, Metric) and keeps_to_itself(each)) for each in settings)


class _Reach:
    """The attributes that a class's ``update``, and the user's functions that it may call, read and write."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._seen: Set[FunctionType] = set()
        self.read: Set[str] = set()
        self.written: Set[str] = set()

    def follow(self, item: Any) -> bool:
        """Notes what using this object may lead to, and tells whether none of that lies outside the metric."""
        item = getattr(item, "__func__", getattr(item, "fget", item))
        if _is_fixed(item) or _is_of_library(item):
            return True
        if not isinstance(item, FunctionType) or set(item.__code__.co_freevars) - {"__class__"}:
            return False
        if item in self._seen:
            return True
        self._seen.add(item)
        return all(self._follow_instruction(each, item) for each in _instructions(item.__code__))

    def _follow_instruction(self, instruction: dis.Instruction, function: FunctionType) -> bool:
        name = instruction.argval
        if instruction.opname == "STORE_ATTR":
            self.written.add(name)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            self.read.add(name)
            own = (vars(each)[name] for each in self._kind.__mro__ if name in vars(each) and not _is_of_library(each))
            return all(map(self.follow, own))
        elif instruction.opname == "LOAD_GLOBAL":
            return self.follow(function.__globals__.get(name))  # a built-in gives `None`
        return instruction.opname != "STORE_GLOBAL"


@lru_cache(maxsize=None)
def _reach_of(kind: Any) -> Optional[_Reach]:
    reach = _Reach(kind)
    return reach if reach.follow(kind.update) else None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_fixed(item: Any) -> bool:
    if isinstance(item, (tuple, frozenset)):
        return all(map(_is_fixed, item))
    return isinstance(item, _FIXED)


def _is_of_library(item: Any) -> bool:
    """Tells whether the object is a module, a class or a function of one of the libraries that metrics compute with."""
    if not isinstance(item, (BuiltinFunctionType, FunctionType, ModuleType, type)):
        return False
    name = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return str(name).partition(".")[0] in _LIBRARIES
