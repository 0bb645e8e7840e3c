"""The lowered graph: operators of the core, on operands of one type, with no views and no writes."""

from itertools import count
from typing import Any, Callable, Dict, Hashable, Iterable, List, Optional, Sequence

import torch
from torch import Tensor

from ..base.calls import find, substitute
from ..base.errors import Line
from ..tape.graph import Node, Place

_ORDER = count()
#: No gradient passes through these. Their operands are detached, so that PopART never looks for one.
_WITHOUT_GRADIENT = {"argmax", "argmin", "ceil", "floor", "fmod", "rand", "round", "sign", "top_indices"}
_NEVER_FOLDED = {"dropout", "input", "poptorch", "rand", "weight"}


class Unsupported(Exception):
    """Says what an IPU cannot do, and the way out."""


class Term:
    """One tensor. ``op`` names an operator of the core, or is ``weight``, ``input`` or ``constant``."""

    def __init__(
        self,
        op: str,
        args: Sequence[Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        place: Optional[Place] = None,
        line: Optional[Line] = None,
    ) -> None:
        self.op, self.args, self.shape, self.dtype = op, tuple(args), tuple(shape), dtype
        self.place, self.line, self.order = place, line, next(_ORDER)
        self.call: Optional[Node] = None  #: of the graph, for which it was first made
        self.operands: List[Term] = find(self.args, Term)
        self.has_gradient: bool = op != "detach" and any(operand.has_gradient for operand in self.operands)
        #: Whether PopTorch works it out while it compiles.
        self.is_folded: bool = op not in _NEVER_FOLDED and all(operand.is_folded for operand in self.operands)

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()


def needed_for(terms: Iterable[Term], is_known: Callable[[Term], bool] = lambda _: False) -> List[Term]:
    """Each after its operands."""
    found: Dict[Term, None] = {}
    waiting = list(terms)
    while waiting:
        term = waiting.pop()
        if term not in found and not is_known(term):
            found[term] = None
            waiting += term.operands
    return sorted(found, key=lambda term: term.order)


def replace(old: Term, new: Term, terms: List[Term]) -> None:
    """Has the users of ``old`` take ``new``, and moves all that follows it in ``terms`` behind that."""
    for term in terms[terms.index(old) + 1 :]:
        if old in term.operands:
            term.args = tuple(substitute(list(term.args), Term, lambda each: new if each is old else each))
            term.operands = find(term.args, Term)
        term.order = next(_ORDER)


def _hashable(item: Any) -> Hashable:
    if isinstance(item, (list, tuple)):
        return tuple(map(_hashable, item))
    return repr(item) if isinstance(item, (bool, int, float)) else item


class Terms:
    """Makes terms, and each only once."""

    def __init__(self) -> None:
        self.place = Place()
        self.line: Optional[Line] = None
        self.call: Optional[Node] = None
        self._made: Dict[Hashable, Term] = {}

    def make(self, op: str, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Term:
        if op != "detach" and (op in _WITHOUT_GRADIENT or not dtype.is_floating_point):
            args = [self.detach(each) if isinstance(each, Term) else each for each in args]
        key = op, _hashable(args), tuple(shape), dtype, self.place
        if key not in self._made or op in ("dropout", "rand", "poptorch"):
            self._made[key] = Term(op, args, shape, dtype, self.place, self.line)
            self._made[key].call = self.call
        return self._made[key]

    def detach(self, term: Term) -> Term:
        return self.make("detach", [term], term.shape, term.dtype) if term.has_gradient else term

    def reshape(self, term: Term, shape: Sequence[int]) -> Term:
        if term.op == "reshape" and term.place is self.place:
            term = term.args[0]
        return term if term.shape == tuple(shape) else self.make("reshape", [term, tuple(shape)], shape, term.dtype)

    def permute(self, term: Term, order: Sequence[int]) -> Term:
        if list(order) == sorted(order):
            return term
        return self.make("permute", [term, tuple(order)], [term.shape[dim] for dim in order], term.dtype)

    def expand(self, term: Term, shape: Sequence[int]) -> Term:
        return term if term.shape == tuple(shape) else self.make("expand", [term, tuple(shape)], shape, term.dtype)

    def slice(self, term: Term, dim: int, part: range) -> Term:
        if len(part) == term.shape[dim]:
            return term
        shape = [len(part) if axis == dim else size for axis, size in enumerate(term.shape)]
        return self.make(
            "slice", [term, dim, part[0], part[-1] + 1, part.step if len(part) > 1 else 1], shape, term.dtype
        )

    def cat(self, parts: Sequence[Term], dim: int) -> Term:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return parts[0] if len(parts) == 1 else self.make("cat", [list(parts), dim], shape, parts[0].dtype)

    def constant(self, values: Tensor) -> Term:
        """Only what differs is compiled in. Call this outside all modes."""
        compact = values
        for dim, size in enumerate(values.shape):
            if size > 1 and torch.equal(compact, compact.narrow(dim, 0, 1).expand_as(compact)):
                compact = compact.narrow(dim, 0, 1)
        compact = compact.clone(memory_format=torch.contiguous_format)
        return self.expand(Term("constant", [compact], compact.shape, compact.dtype), values.shape)
