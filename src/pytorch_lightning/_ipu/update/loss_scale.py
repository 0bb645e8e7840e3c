"""Chooses the loss scale, which is the factor that keeps float16 gradients from underflowing."""

import math
from functools import partial
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from ...utilities.exceptions import MisconfigurationException
from ...utilities.rank_zero import rank_zero_info
from ..base.calls import substitute
from ..base.modes import in_plain_torch
from ..tape.graph import Call, Node, Value, ancestors
from ..tape.step import HAVE_NO_CPU_FORM
from ..tape.widening import Widening

#: The scale brings the largest gradient to this size. It may then grow 2,000 times, and one that is 5e8 times smaller
#: still counts.
_LARGEST_GRADIENT = 32.0
#: A tiny gradient may be the start of a warm-up. So a scale above the usual one lifts it only to the smaller size.
_USUAL_SCALE = 4096.0
_LARGEST_TINY_GRADIENT = 0.125
#: Another batch may have a gradient as large as the loss. So a scale above the usual one lifts that only to this size.
_LARGEST_LOSS = 2.0**14
#: A gradient that is this many times larger than any weight's may be one that a mask drops, as of ``x / eps``.
_OUTLIER = 256.0
#: No scale that we choose is above this, and no measured one is below its inverse.
_LIMIT = 2.0**40
#: A float16 loss is one number, whose gradient is the scale itself. That does not grow, and so needs less room.
_SHARE_OF_A_SCALAR = 1 / 128
_LARGEST_HALF = torch.finfo(torch.half).max
_WIDER = {torch.half: torch.float}

#: In a whole step, the scale doubles after this many updates without an overflow.
_CALM_UPDATES = 2000
#: The fit ends with an error after this many overflows in a row, or once they have made the scale so much smaller.
_MOST_OVERFLOWS = 50
_DEEPEST_FALL = 2.0**20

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
    gauge = _Gauge()
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]), Widening():
        tensors = _forward(nodes, leaf, gauge)
        losses = [tensors[root].sum() for root in roots]
        peak = gauge.find_peak(losses)
        size = sum(abs(each.item()) for each in losses)
    if not peak:
        return None
    lifted = min(_LARGEST_TINY_GRADIENT / peak, _LARGEST_LOSS / size if 0 < size < math.inf else math.inf)
    scale = min(_LARGEST_GRADIENT / peak, max(_USUAL_SCALE, lifted))
    return min(max(2.0 ** math.floor(math.log2(scale)), 1 / _LIMIT), _LIMIT)


class _Gauge:
    """Notes the sizes of the gradients in a backward pass on the host."""

    def __init__(self) -> None:
        self._peaks: List[float] = []  # of the gradients that the device would have in float16
        self._of_weights: List[float] = []
        self._cap = math.inf  # the size beyond which an element of a gradient is dropped

    def watch(self, tensor: Tensor, share: float = 1.0) -> Tensor:
        """Returns the tensor with a hook that notes the size of its gradient, multiplied by ``share``."""
        if tensor.requires_grad:
            tensor = tensor.clone()
            tensor.register_hook(partial(self._note, share))
        return tensor

    def watch_weight(self, weight: Tensor, is_half: bool) -> Tensor:
        """Returns a float32 copy of a trained weight. Its gradient ends in a number, so it takes no ``.grad``."""
        copy = weight.detach().to(torch.float, copy=True)
        copy.add_(torch.zeros((), requires_grad=True))
        if copy.numel():
            copy.register_hook(partial(self._note_weight, is_half))
        return copy

    def _note(self, share: float, gradient: Optional[Tensor]) -> Optional[Tensor]:
        if gradient is None:
            return None
        if self._cap < math.inf and gradient.dim() and not gradient.is_sparse:
            gradient = torch.where(gradient.abs() > self._cap, 0, gradient)
        self._peaks.append(share * _largest(gradient))
        return gradient

    def _note_weight(self, is_half: bool, gradient: Optional[Tensor]) -> None:
        if gradient is not None:
            self._of_weights.append(_largest(gradient))
            self._peaks += self._of_weights[-1:] if is_half else []

    def _run(self, losses: List[Tensor]) -> Tuple[float, List[float]]:
        """Returns the largest finite size among the float16 gradients, and the size of each weight's gradient."""
        self._peaks, self._of_weights = [], []
        torch.autograd.backward(losses, retain_graph=True)
        return max(filter(math.isfinite, self._peaks), default=0.0), self._of_weights

    def find_peak(self, losses: List[Tensor]) -> float:
        """Returns the size of the largest float16 gradient, but for huge elements that have no effect on the weights.

        Those may saturate on the device. A scale that made room for them would let all the others underflow.
        """
        peak, of_weights = self._run(losses)
        self._cap = _OUTLIER * max(filter(math.isfinite, of_weights), default=0.0)
        if not self._cap or peak <= max(self._cap, _LARGEST_GRADIENT / _USUAL_SCALE):
            return peak
        lower_peak, without_outliers = self._run(losses)
        is_alike = all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(of_weights, without_outliers))
        return lower_peak if is_alike else peak


def _largest(gradient: Tensor) -> float:
    return float(gradient.to_dense().norm(math.inf))


def _forward(nodes: List[Node], leaf: Callable[[Value], Any], gauge: _Gauge) -> Dict[Value, Any]:
    """Computes the nodes in float32, and has the gauge watch each tensor that is float16 on the device."""
    tensors: Dict[Value, Any] = {}
    for node in nodes:
        if isinstance(node, Call):
            operands = [tensors[value] for value in node.operands]
            for index, dtype in node.casts.items():
                if dtype == torch.half:
                    operands[index] = gauge.watch(operands[index])
            wide = node.in_float32()
            wide.arguments = substitute(wide.arguments, torch.dtype, lambda each: _WIDER.get(each, each))
            results = wide.run(operands)
        elif node.results[0].form.requires_grad:
            tensors[node.results[0]] = gauge.watch_weight(
                leaf(node.results[0]), node.results[0].form.dtype == torch.half
            )
            continue
        else:
            results = [leaf(node.results[0])]
        for value, result in zip(node.results, results):
            if isinstance(result, Tensor):
                result = _with_requires_grad_of(result.float() if result.dtype == torch.half else result, value)
                if value.form.dtype == torch.half and result.numel():
                    is_computed_scalar = isinstance(node, Call) and not result.dim()
                    result = gauge.watch(result, _SHARE_OF_A_SCALAR if is_computed_scalar else 1)
            tensors[value] = result
    return tensors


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
        #: For a whole step: the scale below which the gradients that matter would underflow.
        self._least = 0.0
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
        self._least = max(self._least, min(self.value, _USUAL_SCALE) / _DEEPEST_FALL)
        if self.value <= self._least and self._overflows:
            raise MisconfigurationException(
                f"Overflows have taken the loss scale down to {self.value:g}, and the gradients are still not finite."
                " Look for NaN in the data, and for a division by a tiny number, as in `F.normalize` of padding. Call"
                " `.float()` before that, or use `precision='32-true'`."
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
