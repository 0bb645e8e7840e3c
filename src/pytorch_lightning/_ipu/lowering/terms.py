"""The lowered graph is made of terms: operators of the core, on operands of one type, with no views and no writes."""

from itertools import count
from typing import Any, Callable, Dict, Hashable, Iterable, List, Optional, Sequence

import torch
from torch import Tensor

from ..base.calls import find
from ..base.errors import Line
from ..tape.graph import Place

_ORDER = count()
#: No gradient passes through these. Their operands are detached, so that PopART never looks for one.
_WITHOUT_GRADIENT = {"argmax", "argmin", "ceil", "floor", "fmod", "rand", "round", "sign", "top_indices"}
#: PopTorch cannot work these out while it compiles, whatever their operands are.
_NEVER_FOLDED = {"dropout", "input", "poptorch", "rand", "weight"}
#: Two of these may give different results for the same arguments.
_NEVER_SHARED = {"dropout", "poptorch", "rand"}


class Unsupported(Exception):
    """A rewrite raises this for a call that an IPU cannot make. The message gives the cause and the way out."""


class Term:
    """One tensor of the lowered graph, with the operator that computes it.

    ``Terms`` makes nearly all of them, and ``lower.py`` makes the weights and the inputs. Terms compare by identity.
    """

    def __init__(
        self,
        op: str,
        args: Sequence[Any],
        shape: Sequence[int],
        dtype: torch.dtype,
        place: Optional[Place] = None,
        line: Optional[Line] = None,
    ) -> None:
        #: A key of ``core.CORE``, or one of the leaves ``weight``, ``input`` and ``constant``.
        self.op = op
        #: The operator's arguments. A leaf has the weight's name, the graph's value or the constant tensor.
        self.args = tuple(args)
        self.shape = tuple(shape)
        self.dtype = dtype
        #: The blocks that the step had begun, which decide the IPU. A leaf has no place.
        self.place = place
        #: The user's line that the term comes from, for error messages.
        self.line = line
        #: Grows with each new term, so a term sorts after its operands.
        self.order = next(_ORDER)
        #: The terms among the arguments.
        self.operands: List[Term] = find(self.args, Term)
        #: Whether a gradient passes through the term.
        self.has_gradient: bool = op != "detach" and any(operand.has_gradient for operand in self.operands)
        #: Whether PopTorch works the term out while it compiles.
        self.is_folded: bool = op not in _NEVER_FOLDED and all(operand.is_folded for operand in self.operands)

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()


def needed_for(terms: Iterable[Term], is_known: Callable[[Term], bool] = lambda _: False) -> List[Term]:
    """Returns the given terms and all that they depend on, each after its operands.

    The search leaves out a term for which ``is_known`` holds, and does not go past it.
    """
    found: Dict[Term, None] = {}
    waiting = list(terms)
    while waiting:
        term = waiting.pop()
        if term not in found and not is_known(term):
            found[term] = None
            waiting += term.operands
    return sorted(found, key=lambda term: term.order)


def _hashable(item: Any) -> Hashable:
    """Returns a key for an argument. Numbers become text, since ``1``, ``1.0`` and ``True`` compare as equal."""
    if isinstance(item, (list, tuple)):
        return tuple(map(_hashable, item))
    return repr(item) if isinstance(item, (bool, int, float)) else item


class Terms:
    """The factory of one ``Builder``'s terms. Equal operators on the same operands in the same place are one term.

    The methods for reshaping, slicing and joining return the operand itself if there is nothing to do.
    """

    def __init__(self) -> None:
        #: The place and the user's line that new terms get. The lowering sets both before each call.
        self.place = Place()
        self.line: Optional[Line] = None
        self._made: Dict[Hashable, Term] = {}

    def make(self, op: str, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Term:
        """Returns the term for an operator of the core, which is made unless an equal one exists."""
        if op != "detach" and (op in _WITHOUT_GRADIENT or not dtype.is_floating_point):
            args = [self.detach(each) if isinstance(each, Term) else each for each in args]
        key = op, _hashable(args), tuple(shape), dtype, self.place
        if key not in self._made or op in _NEVER_SHARED:
            self._made[key] = Term(op, args, shape, dtype, self.place, self.line)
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
        step = part.step if len(part) > 1 else 1
        return self.make("slice", [term, dim, part[0], part[-1] + 1, step], shape, term.dtype)

    def cat(self, parts: Sequence[Term], dim: int) -> Term:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return parts[0] if len(parts) == 1 else self.make("cat", [list(parts), dim], shape, parts[0].dtype)

    def constant(self, values: Tensor) -> Term:
        """Returns a term for known values. Call this outside all dispatch modes.

        A dimension along which the values repeat is stored once and expanded, which keeps the program small.
        """
        compact = values
        for dim, size in enumerate(values.shape):
            if size > 1 and torch.equal(compact, compact.narrow(dim, 0, 1).expand_as(compact)):
                compact = compact.narrow(dim, 0, 1)
        compact = compact.clone(memory_format=torch.contiguous_format)
        return self.expand(Term("constant", [compact], compact.shape, compact.dtype), values.shape)
