"""What PopTorch traces: the terms, one after the other."""

from collections import Counter
from typing import Any, Callable, Dict, List, Set

import torch
from torch import Tensor

from ..base.calls import substitute
from .core import CORE
from .stages import Schedule
from .terms import Term

_ON_DEVICE = {torch.double: torch.float, torch.bfloat16: torch.float}


class Interpreter:
    """For one trace."""

    def __init__(self, weights: Dict[str, Tensor], feed: Callable[[Term], Tensor], device: torch.device) -> None:
        self._weights, self._feed, self._device = weights, feed, device
        self._tensors: Dict[Term, Any] = {}
        self._copied: Dict[str, Tensor] = {}
        self._needs_copy: Set[str] = set()

    def run(self, schedule: Schedule, is_active: Callable[[int], Any]) -> None:
        """``is_active`` gives a condition that holds for a variant's own micro-batches, or ``None`` if all are."""
        # A store must not reach the readers of the old value, and PopTorch would place a bare buffer on IPU 0.
        self._needs_copy = schedule.passed_on | {name for stores in schedule.stores.values() for name, _ in stores}
        latest: Dict[str, Tensor] = {}
        waiting = Counter(name for stores in schedule.stores.values() for name, _ in stores)
        for block, terms in schedule.stages:
            if block is not None:
                block.begin()
            for term in terms:
                self._tensors[term] = self._computed(term)
                for name, variant in schedule.stores.get(term, ()):
                    new, condition = self._tensors[term], is_active(variant)
                    new = new.detach() if term.has_gradient else new
                    old = latest[name] if name in latest else self._weight(name)
                    latest[name] = new if condition is None else torch.where(condition, new, old)
                    waiting[name] -= 1
                    if not waiting[name]:
                        self._weights[name].copy_(latest[name])

    def _computed(self, term: Term) -> Any:
        args: List[Any] = substitute(list(term.args), Term, self.tensor)
        return CORE[term.op](*(_ON_DEVICE.get(each, each) if isinstance(each, torch.dtype) else each for each in args))

    def _weight(self, name: str) -> Tensor:
        if name not in self._needs_copy:
            return self._weights[name]
        if name not in self._copied:
            self._copied[name] = CORE["copy"](self._weights[name])
        return self._copied[name]

    def tensor(self, term: Term) -> Tensor:
        if term not in self._tensors:
            if term.op == "weight":
                return self._weight(term.args[0])
            self._tensors[term] = self._feed(term) if term.op == "input" else _narrowed(term.args[0]).to(self._device)
        return self._tensors[term]


def _narrowed(constant: Tensor) -> Tensor:
    """The ends of the 64-bit types, as masks use them, become those of the device's."""
    if constant.dtype in _ON_DEVICE:
        limit, constant = torch.finfo(torch.float).max, constant.double()
        return torch.where(constant.isinf(), constant, constant.clamp(-limit, limit)).float()
    return constant.clamp(-(2**31), 2**31 - 1) if constant.dtype == torch.long else constant
