"""Finds the masks at which a gradient may arrive as NaN, and has them drop it as torch does.

PopART's ``where`` multiplies the gradient by its mask, which leaves a NaN as it is. The core's ``select`` drops it, but
costs a gather. So it is used only near the two usual sources of NaN: floats of the batch, as with unknown targets, and
masks that fill in an infinity. A layer ends their reach, since its weights would take the NaN on the CPU too.
"""

from enum import Flag, auto
from typing import Container, Dict, Set

from .terms import Term, needed_for

_PRODUCTS = {"convolution", "lstm", "matmul"}
_MASKS = {"index_select", "where"}
#: The gradients of these do not depend on the values of their operands.
_LINEAR = {
    *_MASKS, "add", "cast", "cat", "copy", "cumsum", "expand", "flip", "mean", "neg", "pad", "permute", "reshape",
    "slice", "sub", "sum",
}  # fmt: skip


class Origin(Flag):
    """Says what a term follows from."""

    WEIGHTS = auto()
    INPUTS = auto()  #: any tensor of the batch
    # The others hold only if no layer lies in between.
    BATCH = auto()
    FLOATS_OF_BATCH = auto()
    INFINITY = auto()


_MAY_BE_NAN = Origin.FLOATS_OF_BATCH | Origin.INFINITY


class Origins:
    """Works out the origins of one builder's terms. Its methods have to run outside all modes."""

    def __init__(self) -> None:
        self._found: Dict[Term, Origin] = {}

    def of(self, term: Term) -> Origin:
        if term not in self._found:
            for each in needed_for([term], self._found.__contains__):
                self._found[each] = self._from_operands(each)
        return self._found[term]

    def may_be_nan(self, term: Term) -> bool:
        return bool(self.of(term) & _MAY_BE_NAN)

    def is_layer(self, term: Term) -> bool:
        """Tells whether the term is a product with a weight, or of two operands that both take a gradient."""
        if term.op not in _PRODUCTS:
            return False
        has_weight = any(self.of(each) & (Origin.WEIGHTS | Origin.INPUTS) == Origin.WEIGHTS for each in term.operands)
        return has_weight or sum(each.has_gradient for each in term.operands) > 1

    def _from_operands(self, term: Term) -> Origin:
        found = Origin(0)
        if term.op == "weight":
            found = Origin.WEIGHTS
        elif term.op == "input" and term.shape:
            found = Origin.INPUTS | Origin.BATCH | Origin.FLOATS_OF_BATCH
        elif term.op == "constant" and not term.args[0].double().isfinite().all():
            found = Origin.INFINITY
        for operand in term.operands:
            found |= self._found[operand]
        if self.is_layer(term):
            return found & (Origin.WEIGHTS | Origin.INPUTS)
        return found if term.dtype.is_floating_point else found & ~_MAY_BE_NAN


def select_at_masks(loss: Term, origins: Origins, shields: Container[Term]) -> None:
    """Turns each ``where`` before the loss into a ``select`` if it may get a NaN that torch would drop there.

    No NaN arrives at the ``shields``, or gets past them.
    """
    # Each set has the terms of which something holds on the way to the loss, before the next layer.
    before_loss: Set[Term] = {loss}
    before_floats: Set[Term] = set()  # a gradient that depends on floats of the batch
    before_mask: Set[Term] = set()
    before_masked_values: Set[Term] = set()  # a gradient that depends on values, and then a mask that may hide a NaN
    for term in reversed(needed_for([loss], lambda each: not each.has_gradient)):
        if origins.is_layer(term):
            continue
        operands, uses_values = term.operands, term.op not in _LINEAR
        if term in before_loss:
            before_loss.update(operands)
            has_floats = any(origins.of(each) & Origin.FLOATS_OF_BATCH for each in operands)
            if term in before_floats or (uses_values and has_floats):
                before_floats.update(operands)
        is_hidden = term in before_masked_values and term not in shields
        if is_hidden or (uses_values and term in before_mask):
            before_masked_values.update(operands)
        if term not in shields and (term in before_mask or term.op in _MASKS):
            before_mask.update(operands)
        if term.op == "where":
            masks_floats = term in before_floats and origins.of(operands[0]) & Origin.BATCH
            if masks_floats or (is_hidden and origins.of(term) & Origin.INFINITY):
                term.op = "select"
