"""Rules for the classification losses."""

from typing import Any

import torch
import torch.nn.functional as F

from ...base.calls import Arguments, Keywords, bound
from ..protocol import RecorderProtocol
from .registry import rule


@rule("nll_loss")
def _picking_loss(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Records a loss that picks one score of each row. Under "16-true" its sum is a call of its own, and so float32.

    With class probabilities, torch's mean is a sum too.
    """
    reduction = kwargs.get("reduction") if recorder.precision == "16-true" else None
    is_old_way = kwargs.get("reduce") is not None or kwargs.get("size_average") is not None
    if is_old_way or not (reduction == "sum" or (reduction == "mean" and args[1].is_floating_point())):
        return recorder.record(func, name, args, kwargs)
    return recorder.call(getattr(torch, reduction), recorder.record(func, name, args, {**kwargs, "reduction": "none"}))


@rule("cross_entropy")
def _cross_entropy(recorder: RecorderProtocol, func: Any, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Spells out label smoothing, since torch's way to count the targets looks like a data-dependent shape."""
    if not kwargs.get("label_smoothing") or func is not F.cross_entropy:
        return _picking_loss(recorder, func, name, args, kwargs)
    given = bound(func, args, kwargs)
    scores, target, weight, smoothing = given["input"], given["target"], given["weight"], given["label_smoothing"]
    dim, reduction = min(1, scores.dim() - 1), given["reduction"]
    if given["reduce"] is not None or given["size_average"] is not None:  # the old way to say it
        if given["reduce"] is False:
            reduction = "none"
        else:
            reduction = "sum" if given["size_average"] is False else "mean"
    with recorder.functions:
        if target.is_floating_point():
            target = target * (1 - smoothing) + smoothing / scores.shape[dim]
            return F.cross_entropy(scores, target, weight, reduction=reduction)
        log_probabilities, is_counted = scores.log_softmax(dim), target != given["ignore_index"]
        sharp = F.nll_loss(log_probabilities, target, weight, ignore_index=given["ignore_index"], reduction="none")
        if weight is not None:
            log_probabilities = log_probabilities * weight.view(-1, *[1] * (scores.dim() - dim - 1))
        # If no target counts, the mean is NaN, and no gradient may come of that.
        losses = torch.where(is_counted, sharp.lerp(-log_probabilities.mean(dim), smoothing), 0.0)
        if reduction != "mean":
            return losses.sum() if reduction == "sum" else losses
        return losses.sum() / (is_counted if weight is None else weight[target * is_counted] * is_counted).sum()
