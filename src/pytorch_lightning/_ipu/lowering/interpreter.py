"""What PopTorch traces: the terms, one after the other."""

from collections import Counter
from typing import Any, Callable, Dict, List, Sequence, Set

import torch
from torch import Tensor

from ..base.calls import substitute
from ..base.imports import import_poptorch
from .core import CORE
from .lower import Lowered
from .stages import Schedule
from .terms import Term

_ON_DEVICE = {torch.double: torch.float, torch.bfloat16: torch.float}
#: Their first arguments are a tensor, a dimension and an index.
_INDEXING = {"index_select", "scatter", "scatter_add", "scatter_max"}


class Interpreter:
    """For one trace."""

    def __init__(
        self,
        weights: Dict[str, Tensor],
        feed: Callable[[Term], Tensor],
        device: torch.device,
        rivals: Sequence[Lowered] = (),
    ) -> None:
        """``rivals`` are the variants, if there are several. Each then also gets the micro-batches of the others."""
        self._indexing = [{term for term in each.terms() if term.op in _INDEXING} for each in rivals]
        self._weights, self._feed, self._device = weights, feed, device
        self._tensors: Dict[Term, Any] = {}
        self._copied: Dict[str, Tensor] = {}
        self._needs_copy: Set[str] = set()
        self._needs_keeping: Set[str] = set()
        self._frozen: Set[str] = set()

    def run(self, schedule: Schedule, is_active: Callable[[int], Any]) -> None:
        """``is_active`` gives a condition that holds for a variant's own micro-batches, or ``None`` if all are."""
        # A store must not reach the readers of the old value, and PopTorch would place a bare buffer on IPU 0.
        stored = {name for stores in schedule.stores.values() for name, _ in stores}
        self._needs_copy = schedule.passed_on | stored
        # A pipeline would take the copy again for the backward pass, after later micro-batches have stored theirs.
        self._needs_keeping = stored if schedule.recomputes else set()
        self._frozen = schedule.frozen
        latest: Dict[str, Tensor] = {}
        waiting = Counter(name for stores in schedule.stores.values() for name, _ in stores)
        for block, terms in schedule.stages:
            if block is not None:
                block.begin()
            for term in terms:
                self._tensors[term] = self._computed(term, is_active)
                if term in schedule.checkpoints:
                    self._tensors[term] = import_poptorch().recomputationCheckpoint(self._tensors[term])
                for name, variant in schedule.stores.get(term, ()):
                    new, condition = self._tensors[term], is_active(variant)
                    new = new.detach() if term.has_gradient else new
                    old = latest[name] if name in latest else self._weight(name)
                    latest[name] = new if condition is None else torch.where(condition, new, old)
                    waiting[name] -= 1
                    if not waiting[name]:
                        self._weights[name].copy_(latest[name])

    def _computed(self, term: Term, is_active: Callable[[int], Any]) -> Any:
        args: List[Any] = substitute(list(term.args), Term, self.tensor)
        users = [variant for variant, terms in enumerate(self._indexing) if term in terms]
        if 0 < len(users) < len(self._indexing) and term.args[2].op != "constant":
            args[2] = _harmless(args[2], term.args[0].shape[args[1]], list(map(is_active, users)))
        return CORE[term.op](*(_ON_DEVICE.get(each, each) if isinstance(each, torch.dtype) else each for each in args))

    def _weight(self, name: str) -> Tensor:
        if name not in self._needs_copy:
            return self._weights[name].detach() if name in self._frozen else self._weights[name]
        if name not in self._copied:
            copy = CORE["copy"](self._weights[name])
            self._copied[name] = (
                import_poptorch().recomputationCheckpoint(copy) if name in self._needs_keeping else copy
            )
        return self._copied[name]

    def tensor(self, term: Term) -> Tensor:
        if term not in self._tensors:
            if term.op == "weight":
                return self._weight(term.args[0])
            self._tensors[term] = self._feed(term) if term.op == "input" else _narrowed(term.args[0]).to(self._device)
        return self._tensors[term]


def _harmless(index: Tensor, size: int, are_active: List[Tensor]) -> Tensor:
    """On another variant's micro-batch an index may be anything, and must still stay within its tensor."""
    stays = torch.logical_and(index >= 0, index < size)
    for is_active in are_active:
        stays = torch.logical_or(stays, is_active)
    return index * stays.to(index.dtype)


def _narrowed(constant: Tensor) -> Tensor:
    """The ends of the 64-bit types, as masks use them, become those of the device's."""
    if constant.dtype in _ON_DEVICE:
        limit, constant = torch.finfo(torch.float).max, constant.double()
        return torch.where(constant.isinf(), constant, constant.clamp(-limit, limit)).float()
    return constant.clamp(-(2**31), 2**31 - 1) if constant.dtype == torch.long else constant
