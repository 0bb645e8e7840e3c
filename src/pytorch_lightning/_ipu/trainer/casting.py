"""Which tensors of a batch the host casts to float16, before the step and for it."""

from typing import TYPE_CHECKING, Any, Dict, Hashable, List, Set, Tuple

import torch
from torch import Tensor

from ..base import trees
from ..base.private import version_of
from ..batching.halving import halved
from ..tape.step import Step

if TYPE_CHECKING:
    from ...plugins.precision.ipu import IPUPrecision


class BatchCaster:
    """Under ``"16-mixed"`` the step gets the batch's own values, as under autocast. The cast is for the device."""

    def __init__(self, precision: "IPUPrecision") -> None:
        self._precision = precision
        self._needed: Dict[Hashable, Set[int]] = {}  # for each loader, the tensors that float16 operators take
        self._cast: List[Tuple[int, Tensor, Tensor, int]] = []
        self._positions: Dict[int, int] = {}

    def as_seen_by_step(self, batch: Any) -> Any:
        return self._precision.cast_batch(batch) if self._precision.precision == "16-true" else batch

    def cast(self, batch: Any, stage: Hashable, dataloader_idx: int) -> Any:
        if self._precision.precision != "16-mixed":
            return self._precision.cast_batch(batch)
        needed, positions, self._cast = self._needed.get((stage, dataloader_idx)), iter(range(2**62)), []

        def cast_leaf(leaf: Any) -> Any:
            position = next(positions)
            if not (isinstance(leaf, Tensor) and leaf.dtype == torch.float) or (
                needed is not None and position not in needed
            ):
                return leaf
            try:
                with torch.inference_mode(False):  # so that it counts its changes
                    half = halved(leaf.detach(), "", "")
            except ValueError:  # it is refused if a float16 operator does take it
                return leaf
            self._cast.append((position, half, leaf, version_of(half)))
            return half

        cast = trees.map_leaves(batch, cast_leaf)
        return cast if self._cast else batch

    def restore(self, batch: Any) -> Dict[int, Tensor]:
        """Gives the cast tensors their own values back. Returns the float16 values, by the tensors' identity."""
        halves, self._positions = {}, {}
        with torch.inference_mode(False):
            for position, tensor, original, version in self._cast:
                if version_of(tensor) != version:  # a hook has changed it
                    tensor.data = tensor.float()
                    continue
                half = halves[id(tensor)] = tensor.detach()
                tensor.data, self._positions[id(half)] = (
                    original.clone() if original.is_inference() else original.detach(),
                    position,
                )
        self._cast = []
        return halves

    def learn(self, stage: Hashable, dataloader_idx: int, step: Step) -> None:
        if self._precision.precision == "16-mixed":
            used = [half for value, half in step.halved.items() if value in step.plan.halved]
            self._needed.setdefault((stage, dataloader_idx), set()).update(self._positions[id(half)] for half in used)
