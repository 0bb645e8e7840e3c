"""Keeps an infinite or NaN gradient from a place that torch cuts off.

Where a mask or a clamp drops an element, torch sets its gradient to zero, and PopART multiplies it by zero. So
``x.clamp(min=0).sqrt()`` would get NaN. An operator with a pole is therefore derived at a harmless value there.
"""

from functools import reduce
from typing import Any, Dict, List, Optional, Set

import torch

from .core import UNARY
from .terms import Term, Terms, needed_for

_FINITE_ABOVE_ZERO = {"log", "log1p", "pow", "reciprocal", "rsqrt", "sqrt"}
_WITH_POLES = {*_FINITE_ABOVE_ZERO, "acos", "acosh", "asin", "atanh", "div", "log_softmax"}
_MOVING = {"expand", "flip", "permute", "reshape", "slice"}
_ELEMENTWISE = {*UNARY, "add", "cast", "copy", "div", "dropout", "gelu", "mul", "pow", "sub"}
_ALONG_DIMENSIONS = {"log_softmax", "mean", "softmax", "sum"}
_FOLLOWED = {*_MOVING, *_ELEMENTWISE, *_ALONG_DIMENSIONS, "hardtanh", "index_select", "where"}


class Cutoffs:
    """Knows which elements of a term are cut off from the weights, and shields operators there.

    Its methods make constants, so they have to run outside all modes.
    """

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        #: For a term, the elements whose gradient gets to no weight. ``None`` if none are known.
        self._masks: Dict[Term, Optional[Term]] = {}
        #: The masks that give a softmax harmless values in place of a row that is masked entirely.
        self.shields: Set[Term] = set()

    def shielded(self, term: Term) -> Term:
        """Returns a term of the same values, whose gradient is torch's."""
        if term.has_gradient and term.op == "where":
            return self._like(term, [term.args[0], *map(self._with_shielded_softmax, term.args[1:])])
        return self._shield(term) if term.has_gradient and term.op in _WITH_POLES else term

    def _with_shielded_softmax(self, term: Term) -> Term:
        """A row that is masked entirely is NaN. Only a second mask makes that harmless, so others pay nothing."""
        if term.op in ("cast", "permute", "reshape"):
            return self._like(term, [self._with_shielded_softmax(term.args[0]), *term.args[1:]])
        return self._shield(term) if term.op == "softmax" else term

    def _shield(self, term: Term) -> Term:
        """Computes the operator twice: detached for the elements that are cut off, and with a gradient for the rest."""
        mask = self._mask(term) if self._may_meet_pole(term) else None
        if mask is None:
            return term
        harmless = self._number(2 if term.op == "acosh" else 0.5, term.dtype)
        derived = [
            self._where(mask, harmless, each)
            if isinstance(each, Term) and (each.has_gradient or term.op == "div")
            else each
            for each in term.args
        ]
        if term.op in ("log_softmax", "softmax"):
            self.shields.add(derived[0])
        fixed = [self._terms.detach(each) if isinstance(each, Term) else each for each in term.args]
        result = self._where(mask, self._like(term, fixed), self._like(term, derived))
        self._masks[result] = mask
        return result

    def _may_meet_pole(self, term: Term) -> bool:
        """Rules out the common cases that need no shield, such as ``x.clamp(min=1e-6).log()``."""
        first = term.args[0]
        if term.op == "div":
            divisor = _source(term.args[1])
            if divisor.op == "maximum" and any(_lies_above(each, 0) for each in divisor.args):
                return False
            return divisor.op != "constant" or not divisor.args[0].all()
        if term.op in ("log_softmax", "softmax"):
            masked = (each for each in needed_for([first], _ends_search) if each.op == "where")
            return not all(_lies_above(filler, -torch.inf) for each in masked for filler in _fillers(each))
        if term.op in _FINITE_ABOVE_ZERO and first.op == "where" and all(_lies_above(x, 0) for x in _fillers(first)):
            return any(self._mask(each) is not None for each in first.args[1:] if each.has_gradient)
        return True

    def _mask(self, term: Term) -> Optional[Term]:
        """Returns a term that holds for the elements that are cut off, or ``None`` if none are known to be."""
        for each in needed_for([term], lambda each: each in self._masks or _ends_search(each)):
            mask = self._from_operands(each)
            self._masks[each] = mask and self._terms.expand(mask, each.shape)
        return self._masks.get(term)

    def _from_operands(self, term: Term) -> Optional[Term]:
        """Works out a term's mask from those of its operands, which are known already."""
        if term.op == "relu":
            return self._flags("le", term, self._number(0, term.dtype))
        if term.op == "hardtanh":
            low, high = (self._number(each, term.dtype) for each in term.args[1:])
            return self._flags("logical_or", self._flags("le", term, low), self._flags("ge", term, high))
        if term.op == "where":
            return self._of_where(*term.args)
        masks: List[Any] = [self._masks.get(each) for each in term.operands if each.has_gradient]
        if None in masks:
            return None
        if term.op in _MOVING:
            return self._terms.make(term.op, [masks[0], *term.args[1:]], term.shape, torch.bool)
        if term.op == "index_select":
            numbers = self._terms.make("cast", [masks[0], torch.float], masks[0].shape, torch.float)
            picked = self._terms.make(term.op, [numbers, *term.args[1:]], term.shape, torch.float)
            return self._flags("gt", picked, self._number(0, torch.float))
        if term.op in _ALONG_DIMENSIONS:
            return self._all(masks[0], term.args[1])
        return reduce(lambda first, second: self._flags("logical_and", first, second), masks)

    def _of_where(self, condition: Term, first: Term, second: Term) -> Optional[Term]:
        parts = []
        for is_chosen, branch in ((condition, first), (self._flags("logical_not", condition), second)):
            mask = self._masks.get(branch)
            if not branch.has_gradient or mask is not None:
                parts.append(is_chosen if mask is None else self._flags("logical_and", is_chosen, mask))
        return self._flags("logical_or", *parts) if len(parts) == 2 else next(iter(parts), None)

    def _all(self, mask: Term, dims: Any) -> Term:
        """Reduces a mask along dimensions, and keeps them."""
        dims = [dims] if isinstance(dims, int) else dims
        shape = [1 if dim in dims else size for dim, size in enumerate(mask.shape)]
        numbers = self._terms.make("cast", [mask, torch.float], mask.shape, torch.float)
        least = self._terms.make("amin", [numbers, dims, True], shape, torch.float)
        return self._flags("gt", least, self._number(0, torch.float))

    def _flags(self, op: str, *operands: Term) -> Term:
        return self._terms.make(op, operands, torch.broadcast_shapes(*(each.shape for each in operands)), torch.bool)

    def _where(self, mask: Term, first: Term, second: Term) -> Term:
        return self._terms.make("where", [mask, first, second], mask.shape, second.dtype)

    def _number(self, value: float, dtype: torch.dtype) -> Term:
        return self._terms.constant(torch.tensor(value, dtype=dtype))

    def _like(self, term: Term, args: List[Any]) -> Term:
        """Returns the same operator on other arguments."""
        return term if tuple(args) == term.args else self._terms.make(term.op, args, term.shape, term.dtype)


def _ends_search(term: Term) -> bool:
    return not term.has_gradient or term.op not in _FOLLOWED


def _source(term: Term) -> Term:
    """Looks through casts and changes of shape."""
    while term.op in ("cast", "expand", "reshape"):
        term = term.args[0]
    return term


def _fillers(where: Term) -> List[Term]:
    """Returns the branches that have no gradient."""
    return [each for each in where.args[1:] if not each.has_gradient]


def _lies_above(term: Term, bound: float) -> bool:
    source = _source(term)
    return source.op == "constant" and bool((source.args[0].float() > bound).all())
