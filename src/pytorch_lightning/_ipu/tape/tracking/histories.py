"""Gives values the history that torch's autograd would give their tensors."""

from typing import Dict, Set

import torch
from torch import Tensor

from ..derivatives import as_leaf, is_leaf
from ..graph import TensorMetadata, Value
from ..matching import Matcher
from ..stand_ins import Memory
from ..windows import replace_window, window_of


def pass_gradient(old: Tensor, new: Tensor) -> Tensor:
    """Returns the values of ``new`` with the gradient of ``old``, as a write leaves them that autograd does not see."""
    finite = torch.where(old.detach().isfinite(), old, 0.0)
    return new.detach() + (finite - finite.detach())


class HistoryTracker(Matcher):
    """Adds the nodes that cut, begin or keep a history, which is the way that a gradient takes from a value.

    Its methods take values and return values. They know nothing of the tensors that share a memory.
    """

    #: For each value that collects a gradient, the tensor whose ``.grad`` gets it.
    owners: Dict[Value, Tensor]
    #: The values that have been changed without autograd's notice, as through ``.data``.
    overwritten: Set[Value]

    def _detached(self, value: Value) -> Value:
        if not value.form.requires_grad:
            return value
        return self.derive(Tensor.detach, [value], value.form._replace(requires_grad=False))

    def _with_flag(self, value: Value) -> Value:
        """Returns an equal value that has ``requires_grad``, and passes no gradient on."""
        return self.derive(as_leaf, [self._detached(value)], value.form._replace(requires_grad=True))

    def _as_leaf(self, value: Value, owner: Tensor) -> Value:
        """Returns an equal value without a history.

        If ``owner`` has ``requires_grad``, it collects the gradient of that value.
        """
        if not owner.requires_grad:
            return self._detached(value)
        value = self._with_flag(value)
        self.owners[value] = owner
        return value

    def _with_history_of(self, old: Value, new: Value) -> Value:
        """Returns a value that equals ``new`` and has the history of ``old``, as after a write unseen by autograd."""
        if old in self.owners and is_leaf(old.node):
            return self._as_leaf(new, self.owners[old])
        new = self._detached(new)
        return self.derive(pass_gradient, [old, new], old.form) if old.form.requires_grad else new

    def _placed(self, value: Value, form: TensorMetadata) -> Value:
        """Returns an equal value with the strides and the offset of ``form``."""
        if value.form.matches_but_for_gradient(form):
            return value
        return self.derive(Tensor.clone, [value], form._replace(requires_grad=value.form.requires_grad))

    def _written(self, old: Value, place: TensorMetadata, part: Value) -> Value:
        """Returns the value of a whole memory, which has been ``old``, after ``part`` is written to ``place``."""
        whole = old.form
        if part.form.requires_grad and not whole.requires_grad:
            whole = whole._replace(requires_grad=True)
        if place.matches_but_for_gradient(whole):
            return self._placed(part, whole)
        return self.derive(replace_window, [old, part], whole, window_of(whole, whole), window_of(place, whole))

    def _note_overwritten(self, memory: Memory) -> None:
        self.overwritten.update((memory.value, *memory.parts))
