"""The factor that keeps float16 gradients from underflowing."""

import math
from functools import partial
from typing import Any, Callable, Dict, List, Optional, Sequence, Union

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_info
from ..base.calls import substitute
from ..base.modes import in_plain_torch
from ..tape.graph import Call, Value, ancestors
from ..tape.step import HAVE_NO_CPU_FORM
from ..tape.widening import Widening

# The largest gradient becomes 32: it may grow 2,000 times, and one that is 5e8 times smaller still counts.
_LARGEST_GRADIENT = 32.0
# A tiny gradient may be the start of a warm-up. So a scale beyond the first number lifts it only to the second.
_USUAL_SCALE, _LARGEST_TINY_GRADIENT = 4096.0, 0.125
_LIMIT = 2.0**40
_WIDER = {torch.half: torch.float}
# A float16 loss is one number, whose gradient is the scale itself. That does not grow, and so needs less room.
_SHARE_OF_A_SCALAR = 1 / 128
_CALM_UPDATES, _MOST_OVERFLOWS = 2000, 50
_LARGEST_HALF = torch.finfo(torch.half).max
# PopART's update is measured again if the loss has risen or fallen so far in so many calls on end,
_RISE, _FALL, _CALLS_ON_END = 32.0, 1024.0, 4
# and when the number of updates has doubled, from this one on. Only a scale that is far off is replaced.
_FIRST_CHECK, _TOLERANCE, _MOST_GROWTH = 4096, 8.0, 256.0


@in_plain_torch
def measure(leaf: Callable[[Value], Any], roots: Sequence[Value]) -> Optional[float]:
    """The power of two that suits a step, from a backward pass on the host in float32, if any."""
    nodes = ancestors(roots)
    if any(node.name in HAVE_NO_CPU_FORM for node in nodes):
        return None
    tensors: Dict[Value, Any] = {}
    largest: List[float] = []

    def note(share: float, gradient: Optional[Tensor]) -> None:
        if gradient is not None:
            largest.append(share * float(gradient.to_dense().norm(math.inf)))

    def watched(tensor: Tensor, share: float = 1.0) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(partial(note, share))
        return tensor

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]), Widening():
        for node in nodes:
            if isinstance(node, Call):
                operands = [tensors[value] for value in node.operands]
                for index, dtype in node.casts.items():
                    operands[index] = watched(operands[index]) if dtype == torch.half else operands[index]
                wide = node.in_float32()
                wide.arguments = substitute(wide.arguments, torch.dtype, lambda each: _WIDER.get(each, each))
                results = wide.run(operands)
            else:
                results = [leaf(node.results[0])]
            for value, result in zip(node.results, results):
                if isinstance(result, Tensor):
                    result = _with_flag(result.float() if result.dtype == torch.half else result, value)
                    if value.form.dtype == torch.half and result.numel():
                        result = watched(
                            result, _SHARE_OF_A_SCALAR if isinstance(node, Call) and not result.dim() else 1
                        )
                tensors[value] = result
        torch.autograd.backward([tensors[root].sum() for root in roots])
    peak = max(filter(math.isfinite, largest), default=0.0)
    if not peak:
        return None
    scale = min(_LARGEST_GRADIENT / peak, max(_USUAL_SCALE, _LARGEST_TINY_GRADIENT / peak))
    return min(max(2.0 ** math.floor(math.log2(scale)), 1 / _LIMIT), _LIMIT)


def _with_flag(tensor: Tensor, value: Value) -> Tensor:
    needs = value.form.requires_grad
    return tensor if needs == tensor.requires_grad else tensor.detach().clone().requires_grad_(needs)


class LossScale:
    """A number that the user has chosen stays. Any other follows the gradients.

    A whole step tells of each overflow. PopART's update tells nothing, so the host measures again from time to time.
    """

    def __init__(self, setting: Union[float, str, None], precision: str) -> None:
        self.setting, self._has_half = setting, precision != "32-true"
        self.is_needed = setting is not None or self._has_half
        self._is_fixed = isinstance(setting, (int, float))
        #: ``None`` until the first step has been measured.
        self.value: Optional[float] = float(setting) if isinstance(setting, (int, float)) else None
        self._calm = self._overflows = 0
        self._updates, self._next_check = 0, _FIRST_CHECK
        self._measured_loss, self._calls_away = 0.0, 0

    @property
    def limit(self) -> Optional[float]:
        """From this size on, a float16 gradient counts as an overflow. The margin is for those within an operator."""
        return None if not self._has_half else _LARGEST_HALF if self._is_fixed else _LARGEST_HALF / 8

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
        if not self._is_fixed and (self._overflows or self._calm == _CALM_UPDATES):
            self.value, self._calm = min(self.value * (2 if is_finite else 0.5), _LIMIT), 0

    def is_due(self, updates: int, loss: float) -> bool:
        """Notes a call of PopART's update, and tells whether to measure again. A loss of zero tells nothing."""
        self._updates += updates
        if loss and math.isfinite(loss):
            self._measured_loss = self._measured_loss or abs(loss)
            is_near = self._measured_loss / _FALL < abs(loss) < self._measured_loss * _RISE
            self._calls_away = 0 if is_near else self._calls_away + 1
        if self._calls_away < _CALLS_ON_END and self._updates < self._next_check:
            return False
        self._measured_loss, self._calls_away = 0.0, 0
        self._next_check = max(self._next_check, 2 * self._updates)
        return True

    def after(self, measured: float) -> float:
        """The scale to go on with. One batch may be much easier than the next, so it grows only by steps."""
        assert self.value is not None
        is_near = self.value / _TOLERANCE < measured < self.value * _TOLERANCE
        return self.value if is_near else min(measured, self.value * _MOST_GROWTH)

    def state_dict(self) -> Dict[str, Any]:
        if self.value is None:
            return {}
        watch = [self._updates, self._next_check, self._measured_loss, self._calls_away]
        return {"loss_scale": self.value, "calm_updates": self._calm, "scale_watch": watch}

    def load_state_dict(self, saved: Dict[str, Any]) -> None:
        if "loss_scale" in saved and self.is_needed and not self._is_fixed:
            self.value, self._calm = saved["loss_scale"], saved["calm_updates"]
            watch = saved.get("scale_watch", (0, _FIRST_CHECK, 0.0, 0))
            self._updates, self._next_check, self._measured_loss, self._calls_away = watch
