"""Rewrites the losses with simple operators.

PopTorch takes each of its own loss operators as a candidate for what is trained, and several of them give NaN at the
ends of their range.
"""

from typing import Any, List, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .builder import REWRITES, emit, rewrite
from .pointwise import widened

# These are ATen's numbers for the reductions.
_NONE, _MEAN, _SUM = range(3)


def reduced(losses: Tensor, reduction: int, weight: Optional[Tensor] = None) -> Tensor:
    """Multiplies the losses by ``weight``, if there is one, and applies the reduction."""
    if weight is not None:
        losses = losses * weight
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _picked(scores: Tensor, labels: Tensor) -> Tensor:
    """Returns the score of each label. The classes are the second dimension, or the only one."""
    if scores.dim() == 2:
        return scores.reshape(-1).index_select(0, labels + torch.arange(len(scores)) * scores.shape[1])
    dim = min(1, scores.dim() - 1)
    return scores.gather(dim, labels.unsqueeze(dim) if labels.dim() < scores.dim() else labels).reshape(labels.shape)


@rewrite("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    scores: Tensor, target: Tensor, weight: Optional[Tensor], reduction: int, ignored: int
) -> Tuple[Tensor, Tensor]:
    """Returns the loss, and the total weight of the targets that are not ignored."""
    is_counted = target != ignored
    labels = torch.where(is_counted, target.long(), 0)
    losses = -_picked(scores, labels)
    losses = losses if reduction == _NONE else widened(losses)
    shares = is_counted if weight is None else weight.take(labels.reshape(-1)).reshape(labels.shape) * is_counted
    shares = shares.to(losses.dtype)
    losses = torch.where(is_counted, losses if weight is None else losses * shares, 0)
    total = shares.sum()
    if reduction != _MEAN:
        return reduced(losses, reduction).to(scores.dtype), total.to(scores.dtype)
    # With no target at all, torch gives NaN and the gradient zero.
    divisor = torch.maximum(total, torch.ones_like(total)) if weight is None else torch.where(total == 0, 1, total)
    mean = losses.sum() / divisor + torch.zeros_like(total) / total
    return mean.to(scores.dtype), total.to(scores.dtype)


@rewrite("binary_cross_entropy")
def _binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Optional[Tensor] = None, reduction: int = _MEAN
) -> Tensor:
    """Computes the value and the input's gradient separately, since torch bounds each in another way.

    It bounds the logarithms in the value, and the denominator in the gradient.
    """
    detached = input.detach()
    losses = (target - 1) * (-detached).log1p().clamp(min=-100) - target * detached.log().clamp(min=-100)
    slope = (detached - target.detach()) / (detached * (1 - detached)).clamp(min=1e-12)
    return reduced(losses + (input - detached) * slope, reduction, weight)


@rewrite("binary_cross_entropy_with_logits")
def _with_logits(
    input: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    positive = F.logsigmoid(input) if pos_weight is None else F.logsigmoid(input) * ((pos_weight - 1) * target + 1)
    return reduced((1 - target) * input - positive, reduction, weight)


def smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, beta: Any = 1.0) -> Tensor:
    distance = (input - target).abs()
    if not isinstance(beta, Tensor) and beta == 0:
        return reduced(distance, reduction)
    is_far = distance >= beta
    near = torch.where(is_far, 0, distance)  # the square of an infinite distance would make its gradient NaN
    return reduced(torch.where(is_far, distance - beta / 2, near * near / (2 * beta)), reduction)


@rewrite("ctc_loss")
def _ctc_loss(
    scores: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    lengths: List[Tensor] = [torch.as_tensor(each).reshape(-1) for each in (input_lengths, target_lengths)]
    if scores.dim() == 2:
        return _ctc_loss(
            scores.unsqueeze(1), targets.reshape(1, -1), *lengths, blank, reduction, zero_infinity
        ).reshape(())
    if targets.dim() == 1:  # the targets of all samples are in one row
        positions = (lengths[1].cumsum(0) - lengths[1]).unsqueeze(1) + torch.arange(min(len(targets), len(scores)))
        targets = targets[positions.clamp(max=len(targets) - 1)]
    if reduction != _NONE:
        return emit("ctc_loss", [scores, targets, lengths, blank, reduction == _MEAN, zero_infinity], (), scores.dtype)
    samples = zip(scores.split(1, 1), targets.split(1), *(each.split(1) for each in lengths))
    return torch.stack([_ctc_loss(*sample, blank, _SUM, zero_infinity) for sample in samples])


@rewrite("multi_margin_loss")
def _multi_margin_loss(
    input: Tensor, target: Tensor, p: int = 1, margin: Any = 1, weight: Any = None, reduction: int = _MEAN
) -> Tensor:
    rows, labels = input.reshape(target.numel(), -1), target.reshape(-1, 1)
    is_target = labels == torch.arange(rows.shape[1])
    margins = torch.where(is_target, 0, (margin - rows.gather(1, labels) + rows).relu()).pow(p)
    losses = margins.mean(1) if weight is None else margins.mean(1) * weight.reshape(-1)[labels[:, 0]]
    return reduced(losses.reshape(target.shape), reduction)


REWRITES.update(
    huber_loss=lambda input, target, reduction=_MEAN, delta=1.0: (
        smooth_l1_loss(input, target, reduction, delta) * delta
    ),
    mse_loss=lambda input, target, reduction=_MEAN: reduced((input - target).square(), reduction),
    smooth_l1_loss=smooth_l1_loss,
    soft_margin_loss=lambda input, target, reduction=_MEAN: reduced(-F.logsigmoid(input * target), reduction),
)
