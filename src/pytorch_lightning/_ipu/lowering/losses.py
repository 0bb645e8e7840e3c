"""The cross entropies that PopTorch cannot lower, in operators that it can."""

from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import Arguments, Keywords, bound


def spelled_out(func: Callable, args: Arguments, kwargs: Keywords) -> Tensor:
    """For ``F.cross_entropy`` and ``F.nll_loss``, if they have class weights or label smoothing."""
    if func not in (F.cross_entropy, F.nll_loss):
        return func(*args, **kwargs)
    given = bound(func, args, kwargs)
    scores, target, weight, smoothing = given["input"], given["target"], given["weight"], given.get("label_smoothing")
    uses_legacy_reduction = given["size_average"] is not None or given["reduce"] is not None
    if (weight is None and not smoothing) or target.is_floating_point() or uses_legacy_reduction:
        return func(*args, **kwargs)

    scores = scores.transpose(0, 1) if scores.dim() > 1 else scores  # the classes come first from here on
    log_probabilities = scores.log_softmax(0) if func is F.cross_entropy else scores
    is_counted = target != given["ignore_index"]
    labels = torch.where(is_counted, target, torch.zeros_like(target))
    shares = is_counted.to(scores.dtype)
    if weight is not None:
        log_probabilities = log_probabilities * weight.view(-1, *[1] * target.dim())
        shares = shares * weight.index_select(0, labels.reshape(-1)).view(target.shape)
    losses = -log_probabilities.gather(0, labels.unsqueeze(0)).squeeze(0)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(0)
    losses = torch.where(is_counted, losses, torch.zeros_like(losses))
    if given["reduction"] == "none":
        return losses
    return losses.sum() / shares.sum() if given["reduction"] == "mean" else losses.sum()
