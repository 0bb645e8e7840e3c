"""The factor that keeps float16 gradients from underflowing."""

import math
from typing import Any, Dict, List, Optional, Sequence, Union

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_info
from ..base.modes import in_plain_torch
from ..tape.graph import Call, Value, ancestors
from ..tape.step import HAVE_NO_CPU_FORM, Step
from ..tape.widening import Widening

# The largest gradient becomes 32: it may grow 2,000 times, and one that is 5e8 times smaller still counts.
_LARGEST_GRADIENT = 32.0
# A tiny gradient may be the start of a warm-up. So a scale beyond the first number lifts it only to the second.
_USUAL_SCALE, _LARGEST_TINY_GRADIENT = 4096.0, 0.125
_LIMIT = 2.0**40
_CALM_UPDATES, _MOST_OVERFLOWS = 2000, 50


@in_plain_torch
def measure(step: Step, roots: Sequence[Value]) -> float:
    """The power of two that suits this step, from a backward pass on the host in float32."""
    nodes = ancestors(roots)
    if any(node.name in HAVE_NO_CPU_FORM for node in nodes):
        return 1.0
    tensors: Dict[Value, Any] = {}
    largest: List[float] = []

    def watched(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(lambda gradient: largest.append(float(gradient.to_dense().norm(math.inf))))
        return tensor

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]), Widening():
        for node in nodes:
            if isinstance(node, Call):
                operands = [tensors[value] for value in node.operands]
                for index, dtype in node.casts.items():
                    operands[index] = watched(operands[index]) if dtype == torch.half else operands[index]
                results = node.in_float32().run(operands)
            else:
                results = [step.leaf(node.results[0])]
            for value, result in zip(node.results, results):
                if isinstance(result, Tensor):
                    result = _with_flag(result.float() if result.dtype == torch.half else result, value)
                    result = watched(result) if value.form.dtype == torch.half and result.numel() else result
                tensors[value] = result
        torch.autograd.backward([tensors[root].sum() for root in roots])
    peak = max(filter(math.isfinite, largest), default=0.0)
    if not peak:
        return 1.0
    scale = min(_LARGEST_GRADIENT / peak, max(_USUAL_SCALE, _LARGEST_TINY_GRADIENT / peak))
    return min(max(2.0 ** math.floor(math.log2(scale)), 1 / _LIMIT), _LIMIT)


def _with_flag(tensor: Tensor, value: Value) -> Tensor:
    needs = value.form.requires_grad
    return tensor if needs == tensor.requires_grad else tensor.detach().clone().requires_grad_(needs)


class LossScale:
    """A number that the user has chosen stays. Where the step makes the update itself, any other follows overflows."""

    def __init__(self, setting: Union[float, str, None], precision: str) -> None:
        self.setting = setting
        self.is_needed = setting is not None or precision == "16-mixed"
        #: ``None`` until the first step has been measured.
        self.value: Optional[float] = float(setting) if isinstance(setting, (int, float)) else None
        self._calm = self._overflows = 0

    def note_update(self, is_finite: bool) -> None:
        assert self.value is not None
        self._calm, self._overflows = (self._calm + 1, 0) if is_finite else (0, self._overflows + 1)
        if self._overflows == 1:
            rank_zero_info(f"IPU: an update is skipped, since its gradients overflow at the loss scale {self.value:g}")
        if self._overflows == _MOST_OVERFLOWS:
            raise MisconfigurationException(
                f"The gradients of the last {_MOST_OVERFLOWS} updates were not finite, so all were skipped. The loss"
                f" scale is {self.value:g}. Look for NaN in the data, or use `precision='32-true'`."
            )
        if not isinstance(self.setting, (int, float)) and (self._overflows or self._calm == _CALM_UPDATES):
            self.value, self._calm = min(self.value * (2 if is_finite else 0.5), _LIMIT), 0

    def state_dict(self) -> Dict[str, Any]:
        return {} if self.value is None else {"loss_scale": self.value, "calm_updates": self._calm}

    def load_state_dict(self, saved: Dict[str, Any]) -> None:
        if "loss_scale" in saved and self.is_needed and not isinstance(self.setting, (int, float)):
            self.value, self._calm = saved["loss_scale"], saved["calm_updates"]
