"""Makes the float16 copy of a batch, which is what the device gets."""

from typing import Any, Dict, Hashable, List, NamedTuple, Set

import torch
from torch import Tensor

from ...plugins.precision.ipu import IPUPrecision
from ..base import trees
from ..base.private import version_of
from ..batching.halving import halved
from ..batching.staging import Staging
from ..tape.step import Step


class _HalfCopy(NamedTuple):
    """The float16 copy of one tensor of the current batch."""

    position: int  #: among the batch's tensors
    original: Tensor
    version: int  #: the original's count of changes when it was copied
    half: Tensor


class BatchCaster:
    """Casts each batch on the host, for ``IPUStrategy.batch_to_device``. A run has one.

    Under ``"16-true"`` the copy takes the batch's place. Under ``"16-mixed"`` the hooks and the step keep the batch's
    own values, as under autocast, and the copies are kept beside the batch. Of a loader's first batch, all float32
    tensors are copied. Of later batches, only those are copied that float16 operators have taken before.
    """

    def __init__(self, precision: IPUPrecision) -> None:
        self._precision = precision
        self._needed: Dict[Hashable, Set[int]] = {}  # for each loader, the positions of the tensors to copy
        self._source: Hashable = None
        self._copies: List[_HalfCopy] = []

    def cast(self, batch: Any, source: Hashable, staging: Staging) -> Any:
        """Returns the batch that the hooks and the step get. ``source`` identifies the batch's loader."""
        if self._precision.precision != "16-mixed":
            return self._precision.cast_batch(batch, staging)
        self._source = source
        self._copies = []
        needed = self._needed.get(source)
        for position, tensor in enumerate(trees.tensors_of(batch)):
            # An inference tensor does not count its changes, so it is cast when its call is made.
            if tensor.dtype == torch.float and (needed is None or position in needed) and not tensor.is_inference():
                try:
                    half = halved(tensor.detach(), "", "", staging.row_for_half(position, tensor))
                except ValueError:  # it is refused if a float16 operator does take it
                    continue
                self._copies.append(_HalfCopy(position, tensor, version_of(tensor), half))
        return batch

    def forget_copies(self) -> None:
        """Drops the copies, since a hook may have changed the batch in a way that its tensors do not count."""
        self._copies = []

    def halves(self) -> Dict[int, Tensor]:
        """Returns the copies of the tensors that no hook has changed since, by the tensors' identity."""
        return {id(each.original): each.half for each in self._copies if version_of(each.original) == each.version}

    def learn(self, step: Step) -> None:
        """Notes which copies the step has used, so that the loader's later batches get only those."""
        if self._copies:
            used = {id(half) for value, half in step.halved.items() if value in step.plan.halved}
            needed = self._needed.setdefault(self._source, set())
            needed.update(each.position for each in self._copies if id(each.half) in used)
            self._copies = []
