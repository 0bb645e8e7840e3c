"""The float16 copy of a batch, which is what the device gets."""

from typing import TYPE_CHECKING, Any, Dict, Hashable, List, NamedTuple, Set

import torch
from torch import Tensor

from ..base import trees
from ..base.private import version_of
from ..batching.halving import halved
from ..batching.staging import Staging
from ..tape.step import Step

if TYPE_CHECKING:
    from ...plugins.precision.ipu import IPUPrecision


class _Copy(NamedTuple):
    position: int  #: among the batch's tensors
    original: Tensor
    version: int  #: of the original when it was copied
    half: Tensor


class BatchCaster:
    """Under ``"16-true"`` the copy takes the batch's place.

    Under ``"16-mixed"`` hooks and step keep the batch's own values, as under autocast, and the copy goes beside it. It
    holds the tensors that float16 operators have taken of this loader's earlier batches, and all of its first.
    """

    def __init__(self, precision: "IPUPrecision") -> None:
        self._precision = precision
        self._needed: Dict[Hashable, Set[int]] = {}
        self._source: Hashable = None
        self._copies: List[_Copy] = []

    def cast(self, batch: Any, source: Hashable, staging: Staging) -> Any:
        """Returns the batch for hooks and step. ``source`` names its loader."""
        if self._precision.precision != "16-mixed":
            return self._precision.cast_batch(batch, staging)
        self._source, self._copies, needed = source, [], self._needed.get(source)
        for position, tensor in enumerate(trees.tensors_of(batch)):
            # An inference tensor does not count its changes, so it is cast when its call is made.
            if tensor.dtype == torch.float and (needed is None or position in needed) and not tensor.is_inference():
                try:
                    half = halved(tensor.detach(), "", "", staging.row_for_half(position, tensor))
                except ValueError:  # it is refused if a float16 operator does take it
                    continue
                self._copies.append(_Copy(position, tensor, version_of(tensor), half))
        return batch

    def forget_copies(self) -> None:
        """A hook may have changed the batch in a way that its tensors do not count."""
        self._copies = []

    def halves(self) -> Dict[int, Tensor]:
        """Returns the copies of the tensors that no hook has changed since, by the tensors' identity."""
        return {id(each.original): each.half for each in self._copies if version_of(each.original) == each.version}

    def learn(self, step: Step) -> None:
        if self._copies:
            used = {id(half) for value, half in step.halved.items() if value in step.plan.halved}
            needed = self._needed.setdefault(self._source, set())
            needed.update(each.position for each in self._copies if id(each.half) in used)
            self._copies = []
