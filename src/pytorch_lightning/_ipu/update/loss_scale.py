"""Chooses the loss scale, which is the factor that keeps float16 gradients from underflowing."""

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

#: The scale brings the largest gradient to this size. It may then grow 2,000 times, and one that is 5e8 times smaller
#: still counts.
_LARGEST_GRADIENT = 32.0
#: A tiny gradient may be the start of a warm-up. So a scale above the usual one lifts it only to the smaller size.
_USUAL_SCALE = 4096.0
_LARGEST_TINY_GRADIENT = 0.125
#: No scale that we choose is above this, and no measured one is below its inverse.
_LIMIT = 2.0**40
#: A float16 loss is one number, whose gradient is the scale itself. That does not grow, and so needs less room.
_SHARE_OF_A_SCALAR = 1 / 128
_LARGEST_HALF = torch.finfo(torch.half).max
_WIDER = {torch.half: torch.float}

#: In a whole step, the scale doubles after this many updates without an overflow.
_CALM_UPDATES = 2000
#: The fit ends with an error after this many overflows in a row.
_MOST_OVERFLOWS = 50

#: In a native update, the scale is measured again once the loss has been this many times higher, or lower, than at the
#: last measurement, for several calls in a row.
_RISE = 32.0
_FALL = 1024.0
_CALLS_IN_A_ROW = 4
#: It is also measured after this many updates, and again whenever their number has doubled.
_FIRST_CHECK = 4096
#: A measured scale is adopted only if it differs from the current one by this factor or more.
_TOLERANCE = 8.0
#: One measurement raises the scale by this factor at most.
_MOST_GROWTH = 256.0


@in_plain_torch
def measure(leaf: Callable[[Value], Any], roots: Sequence[Value]) -> Optional[float]:
    """Returns the power of two that suits a step as its loss scale, from a float32 backward pass on the host.

    ``roots`` are the step's losses, and ``leaf`` returns the value of a weight, an input or a number. The result is
    ``None`` if the host cannot run the step, or if no float16 tensor gets a finite gradient other than zero.
    """
    nodes = ancestors(roots)
    if any(node.name in HAVE_NO_CPU_FORM for node in nodes):
        return None
    tensors: Dict[Value, Any] = {}
    largest: List[float] = []

    def note(share: float, gradient: Optional[Tensor]) -> None:
        if gradient is not None:
            largest.append(share * float(gradient.to_dense().norm(math.inf)))

    def watch(tensor: Tensor, share: float = 1.0) -> Tensor:
        """Returns the tensor with a hook that notes the size of its gradient, multiplied by ``share``."""
        if tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(partial(note, share))
        return tensor

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]), Widening():
        for node in nodes:
            if isinstance(node, Call):
                operands = [tensors[value] for value in node.operands]
                for index, dtype in node.casts.items():
                    if dtype == torch.half:
                        operands[index] = watch(operands[index])
                wide = node.in_float32()
                wide.arguments = substitute(wide.arguments, torch.dtype, lambda each: _WIDER.get(each, each))
                results = wide.run(operands)
            elif node.results[0].form.dtype == torch.half and node.results[0].form.requires_grad:
                # Its gradient ends in a number, so a weight takes one float32 copy and no `.grad`.
                weight = leaf(node.results[0]).detach().to(torch.float, copy=True)
                weight.add_(torch.zeros((), requires_grad=True))
                if weight.numel():
                    weight.register_hook(partial(note, 1.0))
                tensors[node.results[0]] = weight
                continue
            else:
                results = [leaf(node.results[0])]
            for value, result in zip(node.results, results):
                if isinstance(result, Tensor):
                    result = _with_requires_grad_of(result.float() if result.dtype == torch.half else result, value)
                    if value.form.dtype == torch.half and result.numel():
                        is_computed_scalar = isinstance(node, Call) and not result.dim()
                        result = watch(result, _SHARE_OF_A_SCALAR if is_computed_scalar else 1)
                tensors[value] = result
        torch.autograd.backward([tensors[root].sum() for root in roots])
    peak = max(filter(math.isfinite, largest), default=0.0)
    if not peak:
        return None
    scale = min(_LARGEST_GRADIENT / peak, max(_USUAL_SCALE, _LARGEST_TINY_GRADIENT / peak))
    return min(max(2.0 ** math.floor(math.log2(scale)), 1 / _LIMIT), _LIMIT)


def _with_requires_grad_of(tensor: Tensor, value: Value) -> Tensor:
    """Returns the tensor, or a detached copy, so that it requires a gradient exactly if ``value`` does."""
    needs = value.form.requires_grad
    return tensor if needs == tensor.requires_grad else tensor.detach().clone().requires_grad_(needs)


class LossScale:
    """The loss scale of one fit. A number that the user has chosen stays, and any other follows the gradients.

    A whole step reports each overflow to ``note_update``. A native update reports none, so ``is_due`` tells when the
    host has to measure again. ``trainer/stages.py`` makes the object, and checkpoints hold its state.
    """

    def __init__(self, setting: Union[float, str, None], precision: str) -> None:
        #: The user's ``IPUPrecision(loss_scaling=...)``.
        self.setting = setting
        self._has_half = precision != "32-true"
        #: Whether the fit scales its loss at all.
        self.is_needed = setting is not None or self._has_half
        self._is_fixed = isinstance(setting, (int, float))
        #: The current scale. Unless the user has chosen it, it is ``None`` until the first step has been measured.
        self.value: Optional[float] = float(setting) if isinstance(setting, (int, float)) else None
        #: For a whole step: the latest updates in a row without an overflow, and with one.
        self._calm_updates = 0
        self._overflows = 0
        #: For a native update: the updates so far, and the number at which the scale is measured again.
        self._updates = 0
        self._next_check = _FIRST_CHECK
        #: The first loss since the last measurement, or zero, and how many calls in a row have been far from it.
        self._measured_loss = 0.0
        self._calls_away = 0

    @property
    def limit(self) -> Optional[float]:
        """Returns the size from which a float16 gradient counts as an overflow, or ``None`` in float32.

        A scale that adapts leaves a margin for the gradients within an operator, which nothing can watch.
        """
        if not self._has_half:
            return None
        return _LARGEST_HALF if self._is_fixed else _LARGEST_HALF / 8

    def note_update(self, is_finite: bool) -> None:
        """Notes whether a whole step's gradients were finite, and halves or doubles the scale if that is due."""
        assert self.value is not None
        if is_finite:
            self._calm_updates += 1
            self._overflows = 0
        else:
            self._calm_updates = 0
            self._overflows += 1
        if self._overflows == 1:
            rank_zero_info(f"IPU: an update is skipped, since its gradients overflow at the loss scale {self.value:g}")
        if self._overflows == _MOST_OVERFLOWS:
            raise MisconfigurationException(
                f"The gradients of the last {_MOST_OVERFLOWS} updates were not finite, so all were skipped. The loss"
                f" scale is {self.value:g}. Look for NaN in the data, or use `precision='32-true'`."
            )
        if not self._is_fixed and (self._overflows or self._calm_updates == _CALM_UPDATES):
            self.value = min(self.value * (2 if is_finite else 0.5), _LIMIT)
            self._calm_updates = 0

    def is_due(self, updates: int, loss: float) -> bool:
        """Notes a device call with native updates, and tells whether to measure again. A loss of zero is ignored."""
        self._updates += updates
        if loss and math.isfinite(loss):
            self._measured_loss = self._measured_loss or abs(loss)
            is_near = self._measured_loss / _FALL < abs(loss) < self._measured_loss * _RISE
            self._calls_away = 0 if is_near else self._calls_away + 1
        if self._calls_away < _CALLS_IN_A_ROW and self._updates < self._next_check:
            return False
        self._measured_loss, self._calls_away = 0.0, 0
        self._next_check = max(self._next_check, 2 * self._updates)
        return True

    def after(self, measured: float) -> float:
        """Returns the scale to go on with after a measurement.

        One batch may be much easier than the next, so the scale grows only by steps.
        """
        assert self.value is not None
        is_near = self.value / _TOLERANCE < measured < self.value * _TOLERANCE
        return self.value if is_near else min(measured, self.value * _MOST_GROWTH)

    def state_dict(self) -> Dict[str, Any]:
        if self.value is None:
            return {}
        counters = [self._updates, self._next_check, self._measured_loss, self._calls_away]
        return {"loss_scale": self.value, "calm_updates": self._calm_updates, "scale_watch": counters}

    def load_state_dict(self, saved: Dict[str, Any]) -> None:
        if "loss_scale" in saved and self.is_needed and not self._is_fixed:
            self.value, self._calm_updates = saved["loss_scale"], saved["calm_updates"]
            counters = saved.get("scale_watch", (0, _FIRST_CHECK, 0.0, 0))
            self._updates, self._next_check, self._measured_loss, self._calls_away = counters
