"""The tensors that ``Options.anchorTensor`` returns beside the model's outputs."""

from typing import TYPE_CHECKING, Dict, List, Sequence, Tuple

from torch import Tensor

from ..errors import not_emulated
from ..popart_options import scales_loss_automatically
from .outputs import OutputStream

if TYPE_CHECKING:
    from ..options import Options

_GRADIENT, _UPDATED, _LOSS_SCALE = "Gradient___", "UpdatedVar___", "finalLossScale"


class Anchors:
    """Each method that takes streams takes one for every entry of ``modes``."""

    def __init__(self, options: "Options", weights: Sequence[str], trained: Sequence[str]) -> None:
        self.available = [*weights, *(prefix + name for prefix in (_GRADIENT, _UPDATED) for name in trained)]
        if trained and scales_loss_automatically(options):
            self.available.append(_LOSS_SCALE)
        self.modes: List[Tuple[int, int]] = []
        self._names: List[str] = []
        for name, follows_outputs, mode, period in options.anchored_tensors.values():
            if name not in self.available:
                raise not_emulated(f"the anchor {name!r}", "only those of `getTensorNames()` exist without PopART's IR")
            self._names.append(name)
            self.modes.append(
                (options.output_mode, options.output_return_period) if follows_outputs else (mode, period)
            )
        self._gradient_names = [_GRADIENT + name for name in trained]
        self._steps, self._replicas = options.Training.gradient_accumulation, options.replication_factor

    def after_micro_batch(
        self,
        streams: Sequence[OutputStream],
        weights: Dict[str, Tensor],
        gradients: Sequence[Tensor],
        loss_scale: Sequence[Tensor],
        iteration: int,
        replica: int,
    ) -> None:
        """``gradients`` and ``loss_scale`` are empty in inference."""
        tensors = {**weights, **dict(zip(self._gradient_names, gradients)), **dict(zip([_LOSS_SCALE], loss_scale))}
        for name, stream in zip(self._names, streams):
            if name in tensors:
                stream.add(tensors[name].clone(), iteration, replica)

    def after_update(self, streams: Sequence[OutputStream], weights: Dict[str, Tensor], iteration: int) -> None:
        for name, stream in zip(self._names, streams):
            if name.startswith(_UPDATED):
                updated = weights[name[len(_UPDATED) :]].clone()
                for position in range(self._steps * self._replicas):
                    stream.add(updated, iteration, position % self._replicas)
