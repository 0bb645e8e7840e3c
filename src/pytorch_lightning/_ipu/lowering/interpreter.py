"""Runs the terms one after the other, as the torch calls that PopTorch traces."""

from collections import Counter
from typing import Any, Callable, Dict, Iterable, List, Sequence, Set

import torch
from torch import Tensor

from ..base.calls import substitute
from ..base.imports import import_poptorch
from .core import CORE
from .lower import Lowered
from .stages import Schedule
from .terms import Term

#: The types that an IPU lacks, and what it uses in their place.
_ON_DEVICE = {torch.double: torch.float, torch.bfloat16: torch.float}
#: The first arguments of these operators are a tensor, a dimension and an index.
_INDEXING = {"index_select", "scatter", "scatter_add", "scatter_max"}


class Interpreter:
    """Runs the terms of a schedule on PopTorch's tensors, and writes the new values of the weights.

    ``device/code.py`` makes one for each trace. A *variant* is one of several graphs that share a program.
    """

    def __init__(
        self,
        weights: Dict[str, Tensor],
        feed: Callable[[Term], Tensor],
        device: torch.device,
        variants: Sequence[Lowered] = (),
    ) -> None:
        """``feed`` returns the tensor for an input's term.

        ``variants`` is empty unless there are several. Each of them then also runs on the micro-batches of the others.
        """
        self._weights, self._feed, self._device = weights, feed, device
        #: For each variant, its terms that take an index.
        self._indexing = [{term for term in variant.terms() if term.op in _INDEXING} for variant in variants]
        #: The result of each term so far. It is a list for an operator with several results.
        self._tensors: Dict[Term, Any] = {}
        #: The weights that are read through a copy, and the copies that have been made.
        self._needs_copy: Set[str] = set()
        self._copied: Dict[str, Tensor] = {}
        #: The weights whose copy a pipeline must keep for the backward pass.
        self._needs_checkpoint: Set[str] = set()
        #: The weights that are detached in the stage that uses them.
        self._frozen: Set[str] = set()

    def run(self, schedule: Schedule, is_active: Callable[[int], Any], results: Iterable[Term]) -> None:
        """Runs all stages. A weight is written once, after the last of its stores.

        ``is_active`` takes a variant's number. It returns a condition that holds for that variant's own micro-batches,
        or ``None`` if all micro-batches are its own. Afterwards, only the tensors of ``results`` are left.
        """
        # A store must not reach the readers of the old value, and PopTorch would place a bare buffer on IPU 0.
        stored = {name for stores in schedule.stores.values() for name, _ in stores}
        self._needs_copy = schedule.passed_on | stored
        # A pipeline would take the copy again for the backward pass, after later micro-batches have stored theirs.
        self._needs_checkpoint = stored if schedule.recomputes else set()
        self._frozen = schedule.frozen
        latest: Dict[str, Tensor] = {}
        stores_left = Counter(name for stores in schedule.stores.values() for name, _ in stores)
        operands = (operand for stage in schedule.stages for term in stage.terms for operand in term.operands)
        uses_left = Counter(map(_key, (*results, *operands)))
        uses_left.update(stores_left)
        for block, terms in schedule.stages:
            if block is not None:
                block.begin()
            for term in terms:
                self._tensors[term] = self._compute(term, is_active)
                if term in schedule.checkpoints:
                    self._tensors[term] = import_poptorch().recomputationCheckpoint(self._tensors[term])
                for name, variant in schedule.stores.get(term, ()):
                    condition = is_active(variant)
                    new = self._tensors[term].detach() if term.has_gradient else self._tensors[term]
                    old = latest[name] if name in latest else self._weight(name)
                    latest[name] = new if condition is None else torch.where(condition, new, old)
                    stores_left[name] -= 1
                    if not stores_left[name]:
                        self._weights[name].copy_(latest.pop(name))
                self._let_go(term, [name for name, _ in schedule.stores.get(term, ())], uses_left)

    def _let_go(self, term: Term, stored: List[str], uses_left: Dict[Any, int]) -> None:
        """Drops the tensors that ``term`` and its stores were the last to use, as a model's own code would."""
        for key in (*map(_key, term.operands), *stored):
            uses_left[key] -= 1
        for key in (term, *map(_key, term.operands), *stored):
            if not uses_left[key]:
                (self._tensors if isinstance(key, Term) else self._copied).pop(key, None)  # type: ignore[arg-type]

    def _compute(self, term: Term, is_active: Callable[[int], Any]) -> Any:
        args: List[Any] = substitute(list(term.args), Term, self.tensor)
        users = [variant for variant, terms in enumerate(self._indexing) if term in terms]
        if 0 < len(users) < len(self._indexing):
            indexed, dim, index = term.args[:3]
            if index.op != "constant":
                args[2] = _index_in_bounds(self.tensor(index), indexed.shape[dim], list(map(is_active, users)))
        args = [_ON_DEVICE.get(each, each) if isinstance(each, torch.dtype) else each for each in args]
        return CORE[term.op](*args)

    def _weight(self, name: str) -> Tensor:
        """Returns the tensor through which terms read a weight, which is the weight itself or its one copy."""
        if name not in self._needs_copy:
            return self._weights[name].detach() if name in self._frozen else self._weights[name]
        if name not in self._copied:
            copy = CORE["copy"](self._weights[name])
            if name in self._needs_checkpoint:
                copy = import_poptorch().recomputationCheckpoint(copy)
            self._copied[name] = copy
        return self._copied[name]

    def tensor(self, term: Term) -> Tensor:
        """Returns the tensor of a leaf, or of a term that has run."""
        if term in self._tensors:
            return self._tensors[term]
        if term.op == "weight":
            return self._weight(term.args[0])
        if term.op == "input":
            self._tensors[term] = self._feed(term)
        else:
            self._tensors[term] = _narrowed(term.args[0]).to(self._device)
        return self._tensors[term]


def _key(term: Term) -> Any:
    """Returns what a term's uses are counted by. For a weight that is its name, which its stores have too."""
    return term.args[0] if term.op == "weight" else term


def _index_in_bounds(index: Tensor, size: int, are_active: List[Tensor]) -> Tensor:
    """Returns the index with zero for each entry that is out of bounds, unless one of ``are_active`` holds.

    On another variant's micro-batch an index may be anything, and must still stay within its tensor.
    """
    stays = torch.logical_and(index >= 0, index < size)
    for is_active in are_active:
        stays = torch.logical_or(stays, is_active)
    return index * stays.to(index.dtype)


def _narrowed(constant: Tensor) -> Tensor:
    """Clamps a constant to the range of the device's 32-bit types, since masks use the ends of the 64-bit ones."""
    if constant.dtype in _ON_DEVICE:
        limit = torch.finfo(torch.float).max
        constant = constant.double()
        return torch.where(constant.isinf(), constant, constant.clamp(-limit, limit)).float()
    return constant.clamp(-(2**31), 2**31 - 1) if constant.dtype == torch.long else constant
